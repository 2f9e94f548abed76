//! A real control plane and fault injectors for kube-vigil's tests.
//!
//! This crate is the oracle, so it shares no code with kube-vigil. Its helpers panic with the
//! cause when something fails, unless they return a `Result`.
//!
//! ```no_run
//! use testkit::{ControlPlane, Relay, configmap, path};
//!
//! # async fn example() {
//! let plane = ControlPlane::shared().await;
//! let admin = plane.admin();
//! let namespace = admin.namespace().await;
//! admin.create(&path("configmaps", &namespace), &configmap("one", "1")).await;
//!
//! let relay = Relay::start(plane.addr());
//! let kubeconfig = plane.kubeconfig_for(relay.addr());
//! // Start a client on `kubeconfig`, then break its link:
//! relay.reset();
//! # }
//! ```

mod admin;
mod assets;
mod background;
mod controllers;
mod etcd;
mod eventually;
mod haproxy;
mod in_cluster;
mod kubelet;
mod modules;
mod net;
mod nginx;
mod node;
mod objects;
mod pki;
mod plane;
mod process;
pub mod protobuf;
mod proxy;
mod python;
mod relay;
mod replay;
mod reply;
mod tunnel;
mod writer;

pub use admin::{Admin, Answer};
pub use assets::{
    Assets, KUBERNETES_VERSION, cache_dir, conda_environment, find_program, go, hex, install_once,
};
pub use controllers::{Controllers, controller_program};
pub use etcd::Backup;
pub use eventually::{PATIENCE, eventually, soon};
pub use haproxy::Haproxy;
pub use in_cluster::in_cluster;
pub use kubelet::{ContainerLog, Dialect, Kubelet, LogCursor, LogQuery};
pub use modules::{API_RELEASES, download_releases};
pub use net::free_addr;
pub use nginx::Nginx;
pub use node::{Node, NpmPlatform, addon_file};
pub use objects::{configmap, path, pod};
pub use pki::{Authority, Identity};
pub use plane::{ControlPlane, Replica, User};
pub use process::{Process, Scratch, isolate};
pub use proxy::{Call, Proxy, Seen};
pub use python::{PROGRAMS, Python, copy_stripped};
pub use relay::Relay;
pub use replay::{Replay, State};
pub use reply::Reply;
pub use tunnel::Tunnel;
pub use writer::Writer;

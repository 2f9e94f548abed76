//! The programs that are measured.

use crate::drop_ins::{DropIn, in_python};
use crate::peers::{Driver, Peer};
use crate::shell;
use anyhow::{Context, Result};
use clap::ValueEnum;
use std::path::{Path, PathBuf};
use std::process::Command;
use testkit::ControlPlane;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Client {
    #[value(name = "kube-vigil")]
    Ours,
    /// Decodes every object in full, as kube-rs does
    #[value(name = "kube-vigil-decoding")]
    OursDecoding,
    /// The npm package's informer
    #[value(name = "node-informer")]
    OursInNode,
    /// The Python module's cache, with each object read as a dict
    #[value(name = "python-cache")]
    OursInPython,
    #[value(name = "client-go")]
    Go,
    KubeRs,
    #[value(name = "client-node")]
    Node,
    #[value(name = "fluent-client")]
    Fluent,
    /// The official client's `Watch`, with a dict as its cache
    Python,
}

impl Client {
    pub fn title(self) -> &'static str {
        match self.peer() {
            Some(peer) => peer.title(),
            None if self == Self::Ours => "kube-vigil",
            None if self == Self::OursInNode => "kube-vigil, in Node.js",
            None if self == Self::OursInPython => "kube-vigil, in Python",
            None => "kube-vigil, decoding all",
        }
    }

    pub fn is_ours(self) -> bool {
        self.peer().is_none()
    }

    pub fn is_slow(self) -> bool {
        matches!(
            self,
            Self::OursInNode | Self::OursInPython | Self::Node | Self::Fluent | Self::Python
        )
    }

    fn peer(self) -> Option<Peer> {
        match self {
            Self::Ours | Self::OursDecoding | Self::OursInNode | Self::OursInPython => None,
            Self::Go => Some(Peer::ClientGo),
            Self::KubeRs => Some(Peer::KubeRs),
            Self::Node => Some(Peer::ClientNode),
            Self::Fluent => Some(Peer::FluentClient),
            Self::Python => Some(Peer::Python),
        }
    }
}

/// Release builds.
pub struct Programs {
    pub command: PathBuf,
    pub cache_reads: PathBuf,
    pub catch_up: PathBuf,
    drivers: Vec<(Client, Driver)>,
}

/// What a client is to cache.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub kubeconfig: &'a Path,
    pub resource: &'a str,
    pub namespace: &'a str,
    pub objects: usize,
    /// It says `done` after this many further events.
    pub events: usize,
}

impl Programs {
    pub fn build(clients: &[Client]) -> Result<Self> {
        // With the features of the other sections' examples, so that the library is built once.
        let args = "--workspace --all-features --bin kubectl-vigil \
            --example cache_pods --example cache_reads --example catch_up";
        let names = ["kubectl-vigil", "cache_pods", "cache_reads", "catch_up"];
        let [command, cache_pods, cache_reads, catch_up] =
            shell::build(true, &args.split(' ').collect::<Vec<_>>(), names)?;
        let ours = Driver::of(cache_pods);
        let build = |client: Client| match client.peer() {
            Some(Peer::Python) => in_python("original", true),
            Some(peer) => peer.build(),
            None if client == Client::OursInPython => in_python("cache", true),
            None if client == Client::OursInNode => DropIn::Informer.build(true),
            None => Ok(ours.clone()),
        };
        let drivers = clients.iter().map(|&client| Ok((client, build(client)?)));
        Ok(Self { command, cache_reads, catch_up, drivers: drivers.collect::<Result<_>>()? })
    }

    pub fn driver(&self, client: Client, plane: &ControlPlane, job: Job<'_>) -> Result<Command> {
        let found = self.drivers.iter().find(|(built, _)| *built == client);
        let (_, driver) = found.with_context(|| format!("{} was not built", client.title()))?;
        let mut command = driver.command(plane, job.kubeconfig, job.resource, job.namespace);
        command.env("PEER_QUIET", "1").env("PEER_OBJECTS", job.objects.to_string());
        command.env("PEER_EVENTS", (job.objects + job.events).to_string());
        command.env("PEER_DECODE", if client == Client::OursDecoding { "1" } else { "0" });
        command.env_remove("PEER_JSON");
        Ok(command)
    }
}

//! The project's own commands: `cargo xtask --help`.
//!
//! It is no package of its own, because `cargo package --workspace` refuses one that depends on an
//! unpublished one.

mod age;
mod bench;
mod compat;
mod demo;
mod drop_ins;
mod faults;
mod fluent_alias;
mod in_cluster;
mod install_check;
mod leases;
mod npm_apps;
mod observer;
mod outside;
mod package;
mod peers;
mod release_check;
mod schema;
mod shell;
mod sidecar;
mod suite;
mod websites;
mod weight;
mod without_rust;

use anyhow::Result;
use clap::Parser;
use std::process::ExitCode;

/// Tests, demonstrates and measures kube-vigil, on servers that it starts on loopback.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Watch pods on a real API server while the link breaks in several ways
    Demo(demo::Options),
    /// Compare how quickly kube-vigil and other clients recover from faults
    Faults(faults::Options),
    /// Run other clients with their in-cluster loaders through the proxy, in a mount namespace
    InCluster {
        /// [default: all]
        peers: Vec<peers::Peer>,
    },
    /// Check takeovers beside client-go, and shards under random faults
    Leases(leases::Options),
    /// Measure the CPU, time and memory of kube-vigil and other clients
    Bench(bench::Options),
    /// Run all tests, those on a real API server included
    Test(suite::Options),
    /// Run the real-server tests on old and new Kubernetes versions
    Matrix(suite::MatrixOptions),
    /// Install the command and each package, and use the library, from outside the checkout
    InstallCheck(install_check::Options),
    /// Write the npm packages, a wheel and an archive of the command to target/dist
    Package(package::Options),
    /// Check the API and the stored files against the released commit
    Compat,
    /// Run the checks that a release needs beside .ci/run: the demo, compat, and the long installs and lints
    ReleaseCheck,
    /// Time cold builds of a program that watches, beside one on kube
    Weight,
    /// Write the protobuf table from Kubernetes' Go modules
    Schema(schema::Options),
    /// Build the other clients that we compare with
    Peers {
        /// [default: all]
        peers: Vec<peers::Peer>,
    },
}

#[tokio::main]
async fn main() -> ExitCode {
    // Ctrl-C needs no handler: testkit's processes and directories end with this program.
    match run(Task::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn run(task: Task) -> Result<()> {
    match task {
        Task::Demo(options) => demo::run(&options).await,
        Task::Faults(options) => faults::run(&options).await,
        Task::InCluster { peers } => in_cluster::run(&peers).await,
        Task::Leases(options) => leases::run(&options).await,
        Task::Bench(options) => bench::run(&options).await,
        Task::Test(options) => suite::test(&options),
        Task::Matrix(options) => suite::matrix(&options),
        Task::InstallCheck(options) => install_check::run(&options).await,
        Task::Package(options) => package::run(&options),
        Task::Compat => compat::run().await,
        Task::ReleaseCheck => release_check::run().await,
        Task::Weight => weight::run().await,
        Task::Schema(options) => schema::run(&options),
        Task::Peers { peers } => peers::build_and_list(&peers),
    }
}

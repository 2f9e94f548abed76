//! `cargo xtask test` and `cargo xtask matrix`.

use crate::shell;
use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use testkit::{Assets, KUBERNETES_VERSION};

#[derive(Args)]
pub struct Options {
    /// Passed on to `cargo test`
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    args: Vec<String>,
}

#[derive(Args)]
pub struct MatrixOptions {
    /// Test on these servers only
    #[arg(long, value_delimiter = ',')]
    servers: Vec<Server>,
    /// Run only the tests whose names contain this
    filter: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Server {
    /// Refuses streaming lists
    #[value(name = "1.25.3")]
    Oldest,
    /// Has streaming lists behind a feature gate
    #[value(name = "1.29.4")]
    Older,
    /// On an etcd that is too old for streaming lists and consistent reads from the cache
    #[value(name = "1.34.3-etcd3.4")]
    OldEtcd,
    /// Compresses streaming lists. It is built from source, which takes some minutes once
    #[value(name = "1.37.3")]
    Newest,
}

pub fn test(options: &Options) -> Result<()> {
    cargo_test(&Assets::locate()?, &options.args)
}

pub fn matrix(options: &MatrixOptions) -> Result<()> {
    let servers =
        if options.servers.is_empty() { Server::value_variants() } else { &options.servers };
    let mut args = vec!["--test".to_owned(), "real".to_owned()];
    args.extend(options.filter.clone());
    let mut outcomes = Vec::new();
    for server in servers {
        let name = server.to_possible_value().expect("no server is hidden").get_name().to_owned();
        eprintln!("Testing on Kubernetes {name}");
        let assets = match server {
            Server::Oldest | Server::Older => Assets::from_conda(&name),
            Server::Newest => Assets::newest(),
            Server::OldEtcd => Assets::from_conda(KUBERNETES_VERSION),
        };
        outcomes.push((name, assets.and_then(|assets| cargo_test(&assets, &args))));
    }
    for (name, outcome) in &outcomes {
        match outcome {
            Ok(()) => println!("{name}: passed"),
            Err(error) => println!("{name}: FAILED: {error:#}"),
        }
    }
    ensure!(
        outcomes.iter().all(|(_, outcome)| outcome.is_ok()),
        "the tests did not pass on every server"
    );
    Ok(())
}

fn cargo_test(assets: &Assets, args: &[String]) -> Result<()> {
    // Tests run some examples, and `cargo test` builds those only when it is given no filter.
    // It does not build the addon at all.
    let build = ["build", "--workspace", "--all-features", "--examples", "--lib"];
    shell::run(shell::cargo().args(build))?;
    let mut cargo_args = args.iter().take_while(|arg| *arg != "--");
    let names_package = cargo_args.any(|arg| arg.starts_with("-p") || arg.starts_with("--package"));
    let mut test = shell::cargo();
    test.args(["test", "--all-features", "--no-fail-fast"])
        .args((!names_package).then_some("--workspace"));
    let etcd = if assets.has_current_etcd()? { "current" } else { "old" };
    test.env("KUBEBUILDER_ASSETS", assets.dir()).env("KUBE_VIGIL_ETCD", etcd);
    shell::run(test.args(args))
}

//! Running cargo and other tools.

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// The checkout.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("testkit lies in crates/")
}

pub fn cargo() -> Command {
    as_from_a_shell(env::var_os("CARGO").unwrap_or("cargo".into()))
}

/// A program in the checkout, without the variables that `cargo xtask` itself was given. Those would
/// make build scripts run again, and would hide a crate that builds only inside the checkout.
pub fn as_from_a_shell(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_", "K8S_OPENAPI_"]
            .iter()
            .any(|start| name.to_string_lossy().starts_with(start))
        {
            command.env_remove(name);
        }
    }
    command.current_dir(root());
    command
}

/// Every debug build has the features that the tests have, so that nothing is compiled twice.
pub const AS_FOR_TESTS: [&str; 5] =
    ["--workspace", "--all-features", "--lib", "--bins", "--examples"];

/// Builds `kubectl-vigil`, and returns its path.
pub fn build_command(release: bool) -> Result<PathBuf> {
    let args = if release { &["--package", "kubectl-vigil"][..] } else { &AS_FOR_TESTS };
    let [command] = build(release, args, ["kubectl-vigil"])?;
    Ok(command)
}

/// Builds the Node.js addon, and returns its path. The command's programs and the Python module lie
/// beside it.
pub fn build_addon(release: bool) -> Result<PathBuf> {
    let shipped = ["-pkubectl-vigil", "-pkube-vigil-node", "-pkube-vigil-python"];
    let [command] =
        build(release, if release { &shipped } else { &AS_FOR_TESTS }, ["kubectl-vigil"])?;
    Ok(command.with_file_name(testkit::addon_file()))
}

/// Builds examples of the library, and returns their paths.
pub fn build_examples<const N: usize>(release: bool, names: [&str; N]) -> Result<[PathBuf; N]> {
    let mut args = vec!["--workspace", "--all-features"];
    args.extend(names.iter().flat_map(|name| ["--example", name]));
    build(release, &args, names)
}

/// Runs `cargo build` with these arguments, and returns the paths of these programs.
pub fn build<const N: usize>(
    release: bool,
    args: &[&str],
    names: [&str; N],
) -> Result<[PathBuf; N]> {
    let mut build = cargo();
    build.args(["build", "--message-format", "json-render-diagnostics"]);
    let messages = read(build.args(args).args(release.then_some("--release")))?;
    let mut paths = names.map(PathBuf::from);
    for (name, path) in names.iter().zip(&mut paths) {
        let messages = messages.lines().filter_map(|line| line.parse::<Value>().ok());
        let mut named = messages.filter(|message| message["target"]["name"] == *name);
        let built = named.find_map(|message| message["executable"].as_str().map(PathBuf::from));
        *path = built.with_context(|| format!("cargo did not build {name}"))?;
    }
    Ok(paths)
}

/// Runs a command that must succeed.
pub fn run(command: &mut Command) -> Result<()> {
    let status = command
        .status()
        .with_context(|| format!("cannot run {}", command.get_program().display()))?;
    ensure!(status.success(), "`{}` ended with {status}", describe(command));
    Ok(())
}

/// Runs a command that must succeed, and returns its standard output.
pub fn read(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output();
    let output =
        output.with_context(|| format!("cannot run {}", command.get_program().display()))?;
    ensure!(output.status.success(), "`{}` ended with {}", describe(command), output.status);
    Ok(String::from_utf8(output.stdout)?)
}

/// `name` as the file name of a program.
pub fn executable(name: &str) -> String {
    format!("{name}{}", env::consts::EXE_SUFFIX)
}

fn describe(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
}

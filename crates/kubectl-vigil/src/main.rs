//! `kubectl vigil`: watch, wait for and proxy Kubernetes resources, never silently stale.

mod admin;
mod args;
mod complete;
mod doctor;
mod exit;
#[cfg(target_os = "linux")]
mod init;
mod logging;
mod logs;
mod output;
mod proxy;
mod signals;
mod terminal;
mod wait;
mod watch;

use std::{io::Write, process::ExitCode};

use clap::{
    CommandFactory, FromArgMatches, Parser,
    builder::Styles,
    error::{ContextKind, ContextValue, ErrorKind},
};

use crate::{
    args::ConnectionArgs,
    exit::{Failure, Outcome},
    signals::Signals,
};

const AFTER_HELP: &str = "\
Examples:
  kubectl vigil watch pods -A
  kubectl vigil wait -f deploy/ --timeout 10m
  kubectl vigil logs job/build -f
  kubectl vigil doctor
  kubectl vigil proxy -- kubectl get pods -w

Exit codes:
  0 done, 1 error or gave up, 2 usage, 3 what was waited for failed, 4 timeout,
  130 SIGINT, 143 SIGTERM";

/// A Kubernetes watch that is either current or says that it is not
#[derive(Parser)]
#[command(name = "kubectl-vigil", version, after_help = AFTER_HELP, max_term_width = 110)]
#[command(args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// Log to stderr: 1 for each step of a watch, 2 for everything
    #[arg(short = 'v', long = "v", value_name = "LEVEL", global = true, display_order = 900)]
    verbosity: Option<u8>,

    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(clap::Subcommand)]
enum Command {
    Watch(Box<watch::WatchArgs>),
    Wait(Box<wait::WaitArgs>),
    Logs(Box<logs::LogsArgs>),
    Doctor(doctor::DoctorArgs),
    Proxy(Box<proxy::ProxyArgs>),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(kubectl-vigil completion bash)")]
    Completion {
        shell: clap_complete::Shell,
    },
}

impl Command {
    #[cfg(target_os = "linux")]
    fn signals_if_it_runs_programs(&self) -> Option<&'static [rustix::process::Signal]> {
        use rustix::process::Signal;
        match self {
            Self::Watch(args) if !args.handler.is_empty() => Some(&[Signal::INT, Signal::TERM]),
            Self::Proxy(args) if !args.command.is_empty() => Some(&signals::FORWARDED),
            _ => None,
        }
    }
}

fn main() -> ExitCode {
    let outcome = if std::env::args_os().nth(1).is_some_and(|word| word == "__complete") {
        on_runtime(complete::run(grammar()))
    } else {
        parse(grammar()).map_or_else(refuse, run)
    };
    let code = outcome.unwrap_or_else(Failure::report);
    terminal::finish();
    ExitCode::from(code)
}

/// The arguments as they are parsed.
fn grammar() -> clap::Command {
    let with_values = |command: clap::Command| command.mut_args(args::flag::with_optional_value);
    with_values(Cli::command()).mut_subcommands(with_values).mut_subcommand("wait", wait::adjust)
}

fn parse(grammar: clap::Command) -> Result<Cli, clap::Error> {
    let cli = grammar.clone().try_get_matches().and_then(|matches| Cli::from_arg_matches(&matches));
    let mut cli = cli.map_err(with_our_tips)?;
    // clap drops a global flag's values from before the subcommand if it has any after it.
    let leading = grammar.mut_arg("namespace", |flag| flag.global(false)).ignore_errors(true);
    let leading = leading.try_get_matches()?;
    cli.connection.namespace.extend(leading.get_many("namespace").into_iter().flatten().cloned());
    Ok(cli)
}

/// clap echoes an argument as it is. Only with its colours off can the two be told apart.
fn refuse(error: clap::Error) -> Outcome {
    let plain = parse(grammar().styles(Styles::plain())).err();
    let text = plain.map(|error| error.render().ansi().to_string()).unwrap_or_default();
    let escaped = Vec::from_iter(text.split('\n').map(terminal::escape)).join("\n");
    if escaped == text || !error.use_stderr() {
        error.exit();
    }
    let _ = std::io::stderr().write_all(escaped.as_bytes());
    Ok(exit::USAGE)
}

/// clap advises `--` before any unknown flag, which here would make it a program to run.
fn with_our_tips(mut error: clap::Error) -> clap::Error {
    if error.kind() == ErrorKind::UnknownArgument {
        error.remove(ContextKind::Suggested);
        let word = error.get(ContextKind::InvalidArg).map(ToString::to_string);
        if word.is_some_and(|word| !word.starts_with('-')) {
            let tip = "a program to run goes after --".into();
            error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip]));
        }
    }
    error
}

fn run(Cli { command, verbosity, connection }: Cli) -> Outcome {
    #[cfg(target_os = "linux")]
    if std::process::id() == 1
        && let Some(signals) = command.signals_if_it_runs_programs()
    {
        return init::supervise(signals)
            .map_err(|error| Failure::error(format!("cannot start: {error}")));
    }
    if connection.namespaces().len() > 1 && !matches!(command, Command::Watch(_)) {
        return Err(Failure::usage("only watch takes several namespaces").remedy("give -n once"));
    }
    logging::start(verbosity.unwrap_or(0));
    on_runtime(async {
        let mut signals = Signals::listen()?;
        match command {
            Command::Watch(args) => watch::run(*args, &connection, &mut signals).await,
            Command::Wait(args) => wait::run(*args, &connection, &mut signals).await,
            Command::Logs(args) => logs::run(*args, &connection, &mut signals).await,
            Command::Doctor(args) => doctor::run(args, &connection, &mut signals).await,
            Command::Proxy(args) => proxy::run(*args, &connection, &mut signals).await,
            Command::Completion { shell } => print_completion(shell),
        }
    })
}

fn on_runtime(work: impl Future<Output = Outcome>) -> Outcome {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|error| Failure::error(format!("cannot start: {error}")))?;
    let outcome = runtime.block_on(work);
    // Drops every task, which ends its child processes. A name lookup must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

fn print_completion(shell: clap_complete::Shell) -> Outcome {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "kubectl-vigil", &mut script);
    // For bash, the hyphen in our name is spelled in two ways that then never match.
    let script =
        String::from_utf8_lossy(&script).replace("kubectl__subcmd__vigil", "kubectl__vigil");
    output::stdout::outcome(std::io::stdout().write_all(script.as_bytes()).map(|()| Ok(exit::DONE)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_arguments_are_consistent() {
        grammar().debug_assert();
    }
}

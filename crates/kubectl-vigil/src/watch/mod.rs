//! `watch`: prints events, or hands them to a program.

mod args;
mod fields;
mod handled;
mod handler;
mod kubeconfig;
mod plain;
mod program;
mod reporting;

use std::{sync::Arc, time::Duration};

pub use args::{WatchArgs, staleness};
use futures_util::future::try_join_all;
use kube_vigil::{Client, Monitor, State};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use self::fields::Fields;
use crate::{
    admin::Admin,
    args::{ConnectionArgs, SeveralNamespaces, Target},
    exit::{self, Failure, Outcome},
    output::{Columns, Format, Formatter},
    signals::Signals,
    terminal,
};

/// After a signal, how long a blocked stdout gets to take what is on its way.
const LAST_WRITE: Duration = Duration::from_secs(1);
/// After `--timeout`, how long the watches get to start, and then to prove that they have missed nothing.
const LAST_PROOF: Duration = Duration::from_secs(5);

/// The command line, with its resources looked up.
pub struct Invocation {
    args: WatchArgs,
    targets: Vec<Target>,
    fields: Option<Arc<Fields>>,
    admin: Admin,
    /// Those of the watches that run now.
    monitors: watch::Sender<Vec<Monitor>>,
}

pub async fn run(
    mut args: WatchArgs,
    connection: &ConnectionArgs,
    signals: &mut Signals,
) -> Outcome {
    args.targets.check()?;
    args.targets.several_namespaces = several_namespaces(&args, connection)?;
    let fields = Arc::new(Fields::parse(&args.when_changed)?);
    let fields = if args.when_changed.is_empty() { None } else { Some(fields) };
    if !args.handler.is_empty() {
        signals.catch_hangup()?;
    }
    let has_label_columns = args.show_labels || !args.label_columns.is_empty();
    if has_label_columns && !matches!(args.format(), Format::Table | Format::Wide | Format::Diff) {
        return Err(Failure::usage("-L and --show-labels go only with -o table, wide and diff"));
    }
    let is_handled = args.state.is_some()
        || args.debounce.is_some()
        || args.leader_elect.is_some()
        // A plain watch tells of no end of the initial state while one namespace is refused.
        || args.watch_only && args.targets.several_namespaces.is_some()
        || !args.handler.is_empty();
    let (monitors, running) = watch::channel(Vec::new());
    if let Some(limit) = args.timeout {
        signals.set_deadline(Box::pin(verdict_after(limit, running, is_handled)));
    }
    let admin = args.admin.serve().await?;
    let (client, targets) = match signals.unless_signalled(prepare(&args, connection, &admin)).await
    {
        Ok(prepared) => prepared?,
        Err(signal) => return Ok(signal.exit_code()),
    };

    let invocation = Invocation { args, targets, fields, admin, monitors };
    if is_handled {
        handled::run(&invocation, &client, signals).await
    } else {
        plain::run(&invocation, signals).await
    }
}

fn several_namespaces(
    args: &WatchArgs,
    connection: &ConnectionArgs,
) -> Result<Option<SeveralNamespaces>, Failure> {
    let names: Vec<_> = connection.namespaces().into_iter().map(str::to_owned).collect();
    match (&args.namespace_selector, names.len()) {
        (Some(labels), 0) => Ok(Some(SeveralNamespaces::Matching(labels.clone()))),
        (Some(_), _) => Err(Failure::usage("give -n or --namespace-selector, not both")),
        (None, 2..) if !args.targets.all_namespaces => Ok(Some(SeveralNamespaces::Named(names))),
        (None, _) => Ok(None),
    }
}

impl Invocation {
    fn formatter(&self) -> Formatter {
        let Self { args, targets, .. } = self;
        let kinds = || targets.iter().map(|target| target.query.api_kind());
        let several_kinds = kinds().any(|kind| Some(kind) != kinds().next());
        let several_namespaces = (args.targets.all_namespaces
            || args.targets.several_namespaces.is_some())
            && kinds().any(|kind| kind.is_namespaced());
        let columns = Columns {
            shows_kind: several_kinds,
            shows_namespace: several_namespaces,
            label_keys: args.label_columns.clone(),
            shows_labels: args.show_labels,
            ..Columns::default()
        };
        let mut formatter = Formatter::new(args.format(), columns, !args.no_headers);
        formatter.shows_events = args.output_watch_events;
        formatter.names_resource = several_kinds && args.metadata_only;
        formatter
    }
}

/// The exit code for `--timeout`. A script must not take an outage for a quiet time.
async fn verdict_after(
    limit: Duration,
    mut running: watch::Receiver<Vec<Monitor>>,
    is_handled: bool,
) -> u8 {
    sleep(limit).await;
    // A short limit may be up before the watches have started.
    let _ = timeout(LAST_PROOF, running.wait_for(|monitors| !monitors.is_empty())).await;
    let monitors = running.borrow().clone();
    // A handler's drain takes the proof itself.
    if is_handled && !monitors.is_empty() {
        return exit::DONE;
    }
    let proofs = try_join_all(monitors.iter().map(|monitor| monitor.catch_up(LAST_PROOF))).await;
    let mut healths = monitors.iter().map(Monitor::health);
    let trouble = match proofs {
        _ if monitors.is_empty() => Some("the server was never reached".into()),
        Err(error) => Some(error.to_string()),
        Ok(_) => healths
            .find(|health| health.state != State::Live)
            .map(|health| format!("the view is {health}")),
    };
    let Some(trouble) = trouble else { return exit::DONE };
    terminal::say_last("error", &format!("the time is up, and changes may be missing: {trouble}"));
    exit::TIMEOUT
}

async fn prepare(
    args: &WatchArgs,
    connection: &ConnectionArgs,
    admin: &Admin,
) -> Result<(Client, Vec<Target>), Failure> {
    let client = connection.connect().await?;
    admin.set_unready(format_args!("waiting for {} to name its resources", client.server()));
    let targets = args.targets.resolve(&client, |lookup| args.configure_lookup(lookup)).await?;
    let configure = |target: Target| Target { query: args.configure(target.query), ..target };
    Ok((client, targets.into_iter().map(configure).collect()))
}

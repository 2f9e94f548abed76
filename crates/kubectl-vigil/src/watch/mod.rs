//! `watch`: prints events, or hands them to a program.

mod args;
mod batch;
mod fields;
mod handled;
mod memory;
mod news;
mod outlet;
mod plain;
mod program;
mod replica;

use std::{sync::Arc, time::Duration};

pub use args::{WatchArgs, staleness};
use kube_vigil::Client;

use self::fields::Fields;
use crate::{
    admin::Admin,
    args::{ConnectionArgs, Target},
    exit::{Failure, Outcome},
    output::Formatter,
    signals::Signals,
};

/// After a signal, how long a blocked stdout gets to take what is on its way.
const LAST_WRITE: Duration = Duration::from_secs(1);

/// The command line, with its resources looked up.
pub struct Job {
    args: WatchArgs,
    targets: Vec<Target>,
    fields: Option<Arc<Fields>>,
    admin: Admin,
}

pub async fn run(args: WatchArgs, connection: &ConnectionArgs, signals: &mut Signals) -> Outcome {
    args.targets.check()?;
    let fields = Arc::new(Fields::parse(&args.when_changed)?);
    let fields = Some(fields).filter(|_| !args.when_changed.is_empty());
    if !args.handler.is_empty() {
        signals.catch_hangup()?;
    }
    let admin = args.admin.serve().await?;
    let (client, targets) = match signals.unless_signalled(prepare(&args, connection, &admin)).await
    {
        Ok(prepared) => prepared?,
        Err(signal) => return Ok(signal.exit_code()),
    };

    let is_handled = args.state.is_some() || args.debounce.is_some() || !args.handler.is_empty();
    let job = Job { args, targets, fields, admin };
    match &job.args.leader_elect {
        Some(lease) => replica::run(&job, &client, lease, signals).await,
        None if is_handled => handled::run(&job, None, signals).await,
        None => plain::run(&job, signals).await,
    }
}

impl Job {
    fn formatter(&self) -> Formatter {
        let Self { args, targets, .. } = self;
        let kinds = || targets.iter().map(|target| target.query.api_kind());
        let several_kinds = kinds().any(|kind| Some(kind) != kinds().next());
        let several_namespaces =
            args.targets.all_namespaces && kinds().any(|kind| kind.is_namespaced());
        let mut formatter = Formatter::new(args.format(), several_kinds, several_namespaces);
        formatter.names_resource = several_kinds && args.metadata_only;
        formatter
    }
}

async fn prepare(
    args: &WatchArgs,
    connection: &ConnectionArgs,
    admin: &Admin,
) -> Result<(Client, Vec<Target>), Failure> {
    let client = connection.connect().await?;
    admin.set_unready(format_args!("waiting for {} to name its resources", client.server()));
    let targets = args.targets.resolve(&client, args.patience()).await?;
    let configure = |target: Target| Target { query: args.configure(target.query), ..target };
    Ok((client, targets.into_iter().map(configure).collect()))
}

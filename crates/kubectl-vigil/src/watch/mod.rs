//! `watch`: prints events, or hands them to a program.

mod args;
mod handled;
mod news;
mod plain;
mod program;

use std::time::Duration;

pub use args::{WatchArgs, staleness};

use crate::{
    admin::Admin,
    args::{ConnectionArgs, Target},
    exit::{Failure, Outcome},
    output::Formatter,
    signals::Signals,
};

/// After a signal, how long a blocked stdout gets to take what is on its way.
const LAST_WRITE: Duration = Duration::from_secs(1);

pub async fn run(args: WatchArgs, connection: &ConnectionArgs, signals: &mut Signals) -> Outcome {
    args.targets.check()?;
    let admin = args.admin.serve().await?;
    let targets = match signals.unless_signalled(prepare(&args, connection, &admin)).await {
        Ok(targets) => targets?,
        Err(signal) => return Ok(signal.exit_code()),
    };

    let kinds = || targets.iter().map(|target| target.query.api_kind());
    let several_kinds = kinds().any(|kind| Some(kind) != kinds().next());
    let several_namespaces =
        args.targets.all_namespaces && kinds().any(|kind| kind.is_namespaced());
    let mut formatter = Formatter::new(args.format(), several_kinds, several_namespaces);
    formatter.names_resource = several_kinds && args.metadata_only;
    match args.state.is_some() || !args.handler.is_empty() {
        true => handled::run(&args, &targets, formatter, &admin, signals).await,
        false => plain::run(&args, &targets, formatter, &admin, signals).await,
    }
}

async fn prepare(
    args: &WatchArgs,
    connection: &ConnectionArgs,
    admin: &Admin,
) -> Result<Vec<Target>, Failure> {
    let client = connection.connect().await?;
    admin.set_unready(format_args!("waiting for {} to name its resources", client.server()));
    let targets = args.targets.resolve(&client, args.patience()).await?;
    let configure = |target: Target| Target { query: args.configure(target.query), ..target };
    Ok(targets.into_iter().map(configure).collect())
}

//! `wait`: blocks until objects meet conditions, fail or run out of time.

use std::{
    convert::Infallible, fmt::Write as _, io::Write as _, num::NonZeroUsize, time::Duration,
};

use kube_vigil::{
    Error, ErrorKind, Object, Query, internal,
    wait::{Condition, Wait},
};
use serde::Deserialize;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

use crate::{
    args::{ConnectionArgs, Patience, TargetArgs, Untyped, duration},
    exit::{self, Failure, Outcome},
    output,
    signals::Signals,
    terminal,
};

/// In a log, a quick wait says nothing, and a long one no more than a line now and then.
const FIRST_LOG_LINE: Duration = Duration::from_secs(2);
const BETWEEN_LOG_LINES: Duration = Duration::from_secs(10);

const AFTER_HELP: &str = "\
Conditions:
  condition=TYPE[=STATUS]   an entry of status.conditions; STATUS is True unless given
  phase=PHASE               status.phase
  jsonpath={PATH}[=VALUE]   the path finds that value, or anything at all
  create, delete            the object exists, or is gone

Examples:
  # Learn that a Job completed or failed, however long it takes
  kubectl vigil wait job/build --for condition=Complete --fail-on condition=Failed

  # Three ready pods, which need not exist yet
  kubectl vigil wait pods -l app=web --for condition=Ready --min 3 --timeout 5m

  # An address for a load balancer
  kubectl vigil wait service/web --for 'jsonpath={.status.loadBalancer.ingress}'

Exit codes:
  0 met, 1 error or gave up, 2 usage, 3 failed or vanished, 4 timeout";

/// Wait until resources meet a condition, through disconnects
#[derive(clap::Args, Debug)]
#[command(after_help = AFTER_HELP)]
pub struct WaitArgs {
    #[command(flatten)]
    targets: TargetArgs,

    /// What every object must meet. If repeated, all must hold at once
    #[arg(long = "for", value_name = "COND", required = true)]
    all_of: Vec<Condition>,

    /// Exit 3 as soon as this holds for any object. May be repeated
    #[arg(long, value_name = "COND")]
    fail_on: Vec<Condition>,

    /// Exit 4 after this long; 0 checks once [default: none]
    #[arg(long, value_name = "D", value_parser = duration::parse)]
    timeout: Option<Duration>,

    /// This many objects must meet --for, whatever the others do
    #[arg(long, value_name = "N")]
    min: Option<NonZeroUsize>,

    /// One object that meets --for is enough
    #[arg(long, conflicts_with = "min")]
    any: bool,

    /// Count a status even if its observedGeneration is behind the object's generation
    #[arg(long)]
    ignore_generation: bool,

    /// Exit 1 once the view has been stale for this long
    #[arg(long, value_name = "D", value_parser = duration::positive)]
    give_up_after: Option<Duration>,

    /// For kubectl's sake: without a name or a selector, every object is meant anyway
    #[arg(long, hide = true)]
    all: bool,
}

pub async fn run(args: WaitArgs, connection: &ConnectionArgs, signals: &mut Signals) -> Outcome {
    args.targets.check()?;
    let waited = signals.unless_signalled(wait(&args, connection)).await;
    terminal::clear_progress();
    match waited {
        Ok(met) => print(&met?, args.targets.all_namespaces),
        Err(signal) => Ok(signal.exit_code()),
    }
}

async fn wait(
    args: &WaitArgs,
    connection: &ConnectionArgs,
) -> Result<Vec<Object<Untyped>>, Failure> {
    let started = Instant::now();
    let resolve = async {
        let client = connection.connect().await?;
        // A single check does not wait for the server either.
        let retry_max = (args.timeout == Some(Duration::ZERO)).then_some(0);
        let patience =
            Patience { give_up_after: args.give_up_after, retry_max, ..Patience::default() };
        args.targets.resolve(&client, patience).await
    };
    let targets = match args.timeout.filter(|limit| !limit.is_zero()) {
        None => resolve.await?,
        Some(limit) => timeout(limit, resolve).await.map_err(|_| {
            let limit = duration::show(limit);
            Failure::new(
                exit::TIMEOUT,
                format!(
                    "timed out after {limit}: the server was never reached, so nothing is known"
                ),
            )
        })??,
    };
    let mut queries = targets
        .into_iter()
        .map(|target| args.give_up_after.into_iter().fold(target.query, Query::give_up_after));
    let first = queries.next().ok_or_else(|| Failure::usage("there is nothing to wait for"))?;

    let (news, latest) = watch::channel(String::new());
    let wait = internal::widen_wait(args.goal(&first)?, queries.collect(), started);
    let wait =
        wait.on_progress(move |progress| drop(news.send_replace(format!("waiting: {progress}"))));
    tokio::select! {
        met = wait.into_future() => met.map_err(failure),
        never = show_progress(latest) => match never {},
    }
}

fn failure(error: Error) -> Failure {
    match error.kind() {
        ErrorKind::Timeout if error.to_string().contains("in a status for generation") => {
            Failure::new(exit::TIMEOUT, error).remedy(
                "no controller has seen the latest spec; --ignore-generation counts the old status",
            )
        }
        ErrorKind::Timeout => Failure::new(exit::TIMEOUT, error),
        _ => error.into(),
    }
}

impl WaitArgs {
    fn goal(&self, query: &Query<Untyped>) -> Result<Wait<Untyped>, Failure> {
        let mut all_of = self.all_of.iter().cloned();
        let first = all_of.next().ok_or_else(|| Failure::usage("--for is required"))?;
        let mut wait = all_of.fold(query.wait_until(first), Wait::and);
        wait = self.fail_on.iter().cloned().fold(wait, Wait::fail_on);
        wait = self.timeout.into_iter().fold(wait, Wait::timeout);
        wait = self
            .min
            .map(NonZeroUsize::get)
            .or(self.any.then_some(1))
            .into_iter()
            .fold(wait, Wait::at_least);
        Ok(if self.ignore_generation { wait.ignore_generation() } else { wait })
    }
}

async fn show_progress(mut latest: watch::Receiver<String>) -> Infallible {
    let is_live = terminal::is_smart_terminal(&std::io::stderr());
    if !is_live {
        sleep(FIRST_LOG_LINE).await;
    }
    while latest.changed().await.is_ok() {
        let text = latest.borrow_and_update().clone();
        if is_live {
            terminal::progress(text);
        } else {
            terminal::say(text);
            sleep(BETWEEN_LOG_LINES).await;
        }
    }
    std::future::pending().await
}

/// As kubectl does: `job.batch/build condition met`.
fn print(met: &[Object<Untyped>], with_namespace: bool) -> Outcome {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Type {
        api_version: String,
        kind: String,
    }

    let mut text = String::new();
    for object in met {
        let Type { api_version, kind } = object.view()?;
        let group = api_version.split_once('/').map(|(group, _)| format!(".{group}"));
        let place = object
            .namespace()
            .filter(|_| with_namespace)
            .map(|namespace| format!(" in {namespace}"));
        let (kind, group, place) =
            (kind.to_lowercase(), group.unwrap_or_default(), place.unwrap_or_default());
        let _ = writeln!(
            text,
            "{}",
            terminal::escape(&format!("{kind}{group}/{} condition met{place}", object.name()))
        );
    }
    let printed = terminal::above_progress(|| std::io::stdout().write_all(text.as_bytes()));
    output::stdout::outcome(printed.map(|()| Ok(exit::DONE)))
}

//! `wait`: blocks until objects meet conditions, fail or run out of time.

use std::{convert::Infallible, io::Write as _, time::Duration};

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
    args::{ConnectionArgs, Patience, TargetArgs, Untyped, duration, none_of},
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
    #[arg(long, value_name = "D", value_parser = time_limit)]
    timeout: Option<Duration>,

    /// This many objects must meet --for, whatever the others do
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    min: Option<u32>,

    /// One object that meets --for is enough
    #[arg(long, conflicts_with = "min")]
    any: bool,

    /// Count a status even if its observedGeneration is behind the object's generation
    #[arg(long)]
    ignore_generation: bool,

    /// Print the objects that met it in this form, instead of "NAME condition met"
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,

    /// How old the view may be before it is stale (5s or more). A lower limit costs more requests
    /// [default: 90s; 30s on HTTP/1.1]
    #[arg(long, value_name = "D", value_parser = crate::watch::staleness)]
    max_staleness: Option<Duration>,

    /// Exit 1 once the view has been stale for this long, which starts after --max-staleness
    #[arg(long, value_name = "D", value_parser = duration::positive)]
    give_up_after: Option<Duration>,

    /// For kubectl's sake: without a name or a selector, every object is meant anyway
    #[arg(long, hide = true)]
    all: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Format {
    Name,
    Json,
    Yaml,
}

/// To kubectl a negative timeout means a week.
fn time_limit(text: &str) -> Result<Duration, String> {
    duration::parse(if text.strip_prefix('-').is_some_and(|it| duration::parse(it).is_ok()) {
        "7d"
    } else {
        text
    })
}

pub async fn run(args: WaitArgs, connection: &ConnectionArgs, signals: &mut Signals) -> Outcome {
    args.targets.check()?;
    let waited = signals.unless_signalled(wait(&args, connection)).await;
    terminal::clear_progress();
    match waited {
        Ok(met) => print(&met?, &args),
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
    let nothing = none_of(&targets);
    let mut queries = targets.into_iter().map(|target| {
        let query = args.max_staleness.into_iter().fold(target.query, Query::max_staleness);
        args.give_up_after.into_iter().fold(query, Query::give_up_after)
    });
    let first = queries.next().ok_or_else(|| Failure::usage("there is nothing to wait for"))?;

    let (news, latest) = watch::channel(String::new());
    let wait = internal::widen_wait(args.goal(&first)?, queries.collect(), started);
    let wait =
        wait.on_progress(move |progress| drop(news.send_replace(format!("waiting: {progress}"))));
    let met = tokio::select! {
        met = wait.into_future() => met.map_err(failure)?,
        never = show_progress(latest) => match never {},
    };
    // A deletion is met by what never existed, and so by a typo too.
    if met.is_empty() {
        terminal::say(format_args!("{nothing} to wait for"));
    }
    Ok(met)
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
            .map(|least| least as usize)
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
fn print(met: &[Object<Untyped>], args: &WaitArgs) -> Outcome {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Type {
        api_version: String,
        kind: String,
    }

    let mut out = Vec::new();
    for object in met {
        if let Some(format @ (Format::Json | Format::Yaml)) = args.output {
            out.extend(output::object(&internal::json(object), format == Format::Yaml));
            continue;
        }
        let Type { api_version, kind } = object.view()?;
        let group = api_version.split_once('/').map(|(group, _)| format!(".{group}"));
        let name =
            format!("{}{}/{}", kind.to_lowercase(), group.unwrap_or_default(), object.name());
        let line = match (args.output, object.namespace()) {
            (Some(_), _) => name,
            (None, Some(place)) if args.targets.all_namespaces => {
                format!("{name} condition met in {place}")
            }
            (None, _) => format!("{name} condition met"),
        };
        let _ = writeln!(out, "{}", terminal::escape(&line));
    }
    let printed = terminal::above_progress(|| std::io::stdout().write_all(&out));
    output::stdout::outcome(printed.map(|()| Ok(exit::DONE)))
}

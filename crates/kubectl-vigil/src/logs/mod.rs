//! `logs`: prints containers' logs, and follows them through faults.

mod printer;

use std::time::{Duration, UNIX_EPOCH};

use kube_vigil::{ApiKind, Client, ErrorKind, Logs, Query};

pub use self::printer::Printer;
use crate::{
    args::{ConnectionArgs, Untyped, duration, tell_of_retries},
    exit::{self, Failure, Outcome},
    output::stdout,
    signals::Signals,
};

/// With a selector and no `--tail`, kubectl prints this many lines of each pod.
const SELECTOR_TAIL: i64 = 10;

const EXAMPLES: &str = "\
Examples:
  # All that a Job prints, from before its first pod until it has finished
  kubectl vigil logs job/build -f

  # Every pod of a Deployment, through rollouts and restarts
  kubectl vigil logs deployment/web -f --tail 20 --prefix

Exit codes:
  0 all was printed, 1 error, 2 usage, 4 no container started in time, 5 lines may be missing";

/// Print the logs of pods or of a workload, every byte once
#[derive(clap::Args, Debug)]
#[command(after_help = EXAMPLES)]
pub struct LogsArgs {
    /// POD, POD CONTAINER, RESOURCE/NAME or RESOURCE NAME
    #[arg(value_name = "RESOURCE", num_args = 0..=2, required_unless_present = "selector")]
    words: Vec<String>,

    /// The pods with these labels, such as app=web
    #[arg(short = 'l', long, value_name = "SELECTOR")]
    selector: Option<String>,

    /// Keep following: wait for pods, and pick up new ones and restarted containers
    #[arg(short, long)]
    follow: bool,

    /// This container, instead of each pod's default one
    #[arg(short, long, value_name = "NAME", conflicts_with = "all_containers")]
    container: Option<String>,

    /// Every container, init containers included
    #[arg(long)]
    all_containers: bool,

    /// The run before the last restart
    #[arg(short, long)]
    previous: bool,

    /// Start this many lines before the end; -1 for all [default: all; 10 with --selector]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(i64).range(-1..))]
    tail: Option<i64>,

    /// Leave out lines older than this
    #[arg(long, value_name = "D", value_parser = duration::parse, conflicts_with = "since_time")]
    since: Option<Duration>,

    /// Leave out lines from before this time, such as 2026-01-02T15:04:05Z
    #[arg(long, value_name = "TIME")]
    since_time: Option<jiff::Timestamp>,

    /// Start each line with its time
    #[arg(long)]
    timestamps: bool,

    /// Start each line with its pod and container
    #[arg(long)]
    prefix: bool,

    /// End each log after this many bytes
    #[arg(long, value_name = "N")]
    limit_bytes: Option<u64>,

    /// With --follow, exit 4 if no container has started after this long [default: none]
    #[arg(long, value_name = "D", value_parser = duration::positive)]
    pod_running_timeout: Option<Duration>,

    /// Exit 0 even if a log cannot be read, or lines may be missing
    #[arg(long)]
    ignore_errors: bool,

    /// Have the API server accept any certificate from the kubelet
    #[arg(long)]
    insecure_skip_tls_verify_backend: bool,

    /// For kubectl's sake: every pod is read anyway, so this only turns on --prefix
    #[arg(long, hide = true)]
    all_pods: bool,

    /// Keep about this many requests open at most, and ask for the other logs every second [default: a stream for each]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_log_requests: Option<u32>,
}

pub async fn run(args: LogsArgs, connection: &ConnectionArgs, signals: &mut Signals) -> Outcome {
    let printing = async {
        let lines =
            args.request(&connection.connect().await?).await?.await.map_err(printer::failure)?;
        let has_prefix = args.prefix || args.all_pods;
        let printer =
            Printer { has_prefix, ignores_errors: args.ignore_errors, ..Printer::default() };
        tokio::select! {
            outcome = printer.print(lines) => outcome,
            () = stdout::closed() => Ok(exit::DONE),
        }
    };
    signals.outcome_of(printing).await
}

impl LogsArgs {
    async fn request(&self, client: &Client) -> Result<Logs, Failure> {
        let (query, container) = self.subject(client).await?;
        let mut logs = query.in_namespace(client.default_namespace()).logs();
        if container.is_some() && self.container.is_some() {
            return Err(Failure::usage("name the container once"));
        }
        if let Some(name) = container.or(self.container.as_deref()) {
            logs = logs.container(name);
        }
        if let Some(lines @ 0..) = self.tail.or(self.selector.as_ref().map(|_| SELECTOR_TAIL)) {
            logs = logs.tail(lines.try_into().unwrap_or(u32::MAX));
        }
        if let Some(age) = self.since.filter(|age| !age.is_zero()) {
            logs = logs.since(age);
        }
        if let Some(time) = self.since_time {
            let since_epoch: Duration = time.as_duration().try_into().unwrap_or_default();
            logs = logs.since_time(UNIX_EPOCH + since_epoch);
        }
        if let Some(limit) = self.pod_running_timeout {
            logs = logs.start_timeout(limit);
        }
        if let Some(requests) = self.max_log_requests {
            logs = logs.max_requests(requests as usize);
        }
        if let Some(bytes @ 1..) = self.limit_bytes {
            logs = logs.limit_bytes(bytes);
        }
        if self.all_containers {
            logs = logs.all_containers();
        }
        if self.previous {
            logs = logs.previous();
        }
        if self.timestamps {
            logs = logs.timestamps();
        }
        if self.insecure_skip_tls_verify_backend {
            logs = logs.insecure_skip_tls_verify_backend();
        }
        Ok(if self.follow { logs.follow() } else { logs })
    }

    /// What the words name, and the container if they name one.
    async fn subject(&self, client: &Client) -> Result<(Query<Untyped>, Option<&str>), Failure> {
        let pods = client.dynamic(ApiKind::namespaced("v1", "Pod", "pods"));
        let words: Vec<&str> = self.words.iter().map(String::as_str).collect();
        let of_resource = async |resource: &str| {
            let lookup = client.look_up_all([resource]).on_retry(tell_of_retries());
            let lookup = if self.follow { lookup } else { lookup.retry_limit(0) };
            match &lookup.await?[..] {
                [kind] => Ok(client.dynamic(kind.clone())),
                _ => Err(Failure::usage(format!("{resource:?} names several kinds"))),
            }
        };
        let first = words.first().and_then(|word| word.split_once('/'));
        Ok(match (&self.selector, &words[..], first) {
            (Some(selector), [] | ["pods" | "pod" | "po"], _) => {
                (pods.with_label_selector(selector), None)
            }
            (Some(_), ..) => return Err(Failure::usage("give a name or --selector, not both")),
            (None, _, Some((resource, name))) => {
                (of_resource(resource).await?.named(name), words.get(1).copied())
            }
            (None, [first, second], _) => match client.resolve(first).await {
                Err(error) if error.kind() == ErrorKind::UnknownKind => {
                    (pods.named(first), Some(*second))
                }
                _ => (of_resource(first).await?.named(second), None),
            },
            (None, [pod], _) => (pods.named(pod), None),
            (None, ..) => return Err(Failure::usage("give one pod or workload")),
        })
    }
}

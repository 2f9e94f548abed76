//! `doctor`: what the path to the API server does to a watch. It only reads.

mod findings;
mod stream;

use std::time::Duration;

use anstyle::AnsiColor;
use bytes::Bytes;
use futures_util::future::{OptionFuture, join, join_all};
use kube_vigil::{ApiKind, Client, Health, Query, relay::Heartbeat};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use self::{
    findings::{Finding, Status},
    stream::{End, OVERDUE, Trace},
};
use crate::{
    args::{ConnectionArgs, Untyped, duration, in_default_namespace},
    exit::{self, Failure, Outcome},
    output::{self, stdout},
    signals::Signals,
    terminal,
};

/// Without this, a server on an old etcd may wait 3 s for its watch cache and then end the watch.
const ANY_VERSION: &[(&str, &str)] = &[("resourceVersion", "0")];
/// No object has this name, so the server reads nothing and a watch stays quiet.
const NO_NAME: &str = "kube-vigil-doctor-none";
const BRIEF_WATCH: Duration = Duration::from_secs(4);
/// The other checks are mostly over by then, and leave the connection quiet.
const BUSY: Duration = Duration::from_secs(8);
const SECOND_WATCH_AFTER: Duration = Duration::from_secs(3);
const ANSWER_PATIENCE: Duration = Duration::from_secs(8);
const PROOF_PATIENCE: Duration = Duration::from_secs(20);

const AFTER_HELP: &str = "\
Examples:
  kubectl vigil doctor
  kubectl vigil doctor secrets -n auth --duration 10m -o json

Exit codes:
  0 no problem found, 1 a problem or an error, 2 usage";

/// Find out what the path to the API server does to a watch
#[derive(clap::Args, Debug)]
#[command(after_help = AFTER_HELP)]
pub struct DoctorArgs {
    /// The kind that you want to watch
    #[arg(default_value = "pods")]
    resource: String,

    /// How long to keep a watch quiet, to find an idle cut-off below that age
    #[arg(long, value_name = "D", default_value = "75s", value_parser = quiet_time)]
    duration: Duration,

    /// Print the findings as one line of JSON
    #[arg(short, long, value_name = "FORMAT", value_parser = ["json"])]
    output: Option<String>,
}

struct Checks {
    client: Client,
    query: Query<Untyped>,
    path: String,
}

fn quiet_time(text: &str) -> Result<Duration, String> {
    let seconds = duration::parse(text)?.as_secs();
    if seconds < 5 { Err("must be 5s or more".into()) } else { Ok(Duration::from_secs(seconds)) }
}

pub async fn run(args: DoctorArgs, connection: &ConnectionArgs, signals: &mut Signals) -> Outcome {
    let work = async {
        let client = connection.connect().await?;
        let findings = tokio::select! {
            findings = examine(&client, &args, connection) => findings,
            never = count_down(args.duration) => match never {},
        };
        terminal::clear_progress();
        let findings = findings?;
        let report = match args.output {
            Some(_) => output::object(
                json!({"server": client.server(), "findings": findings}).to_string().as_bytes(),
                false,
            ),
            None => for_people(&findings).into(),
        };
        stdout::print_once(report).await?;
        let has_problem = findings.iter().any(|it| it.status == Status::Problem);
        Ok(if has_problem { exit::ERROR } else { exit::DONE })
    };
    signals.outcome_of(work).await
}

async fn examine(
    client: &Client,
    args: &DoctorArgs,
    connection: &ConnectionArgs,
) -> Result<Vec<Finding>, Failure> {
    let greeting = async {
        let request = http::Request::get("/version").body(Default::default()).unwrap_or_default();
        let head = client.transport().send(request).await?.into_parts().0;
        Ok::<_, kube_vigil::Error>((head, client.resolve(&args.resource).await?))
    };
    let (head, kind) = timeout(2 * ANSWER_PATIENCE, greeting).await.map_err(|_| {
        Failure::error(format!("{} does not answer", client.server()))
            .remedy("check the address, and any VPN or firewall")
    })??;
    let is_http2 = head.version == http::Version::HTTP_2;
    let front = head.headers.get(http::header::SERVER).and_then(|name| name.to_str().ok());
    let checks = Checks::new(client, kind)?;

    let (rights, may_watch) = checks.rights().await;
    let protocol = if connection.http1 {
        Finding::new("protocol", Status::Note, "HTTP/1.1, because of --http1")
    } else {
        findings::protocol(is_http2, front)
    };
    let mut findings = vec![protocol, rights];
    if !may_watch {
        findings.push(Finding::new(
            "streams",
            Status::Unknown,
            "the other checks need a kind that you can list and watch",
        ));
        return Ok(findings);
    }
    let (pinged, unpinged, heartbeat, streams, proof) = tokio::join!(
        checks.watch(NO_NAME, ANY_VERSION, args.duration),
        checks.unpinged_watches(args.duration),
        client.transport().heartbeat(checks.request(NO_NAME, ANY_VERSION, ANSWER_PATIENCE)),
        checks.streams(),
        checks.proof(),
    );
    let is_late = streams[0].status == Status::Problem && heartbeat != Heartbeat::WebSocket;
    let ping_bound = client.transport().ping_bound();
    findings.extend([
        findings::pings(is_http2, ping_bound, &pinged),
        findings::heartbeat(heartbeat),
        findings::idle_cutoff(&unpinged, is_http2.then_some(&pinged)),
    ]);
    findings.extend(streams);
    let has_pings = is_http2 || heartbeat == Heartbeat::WebSocket;
    findings.push(findings::proof(&proof, has_pings.then_some(ping_bound), is_late));
    Ok(findings)
}

impl Checks {
    fn new(client: &Client, kind: ApiKind) -> Result<Self, Failure> {
        let query = in_default_namespace(client, kind).request_timeout(ANSWER_PATIENCE);
        Ok(Self { client: client.clone(), path: query.collection_path()?, query })
    }

    /// Tries each request, which tells the truth whatever the authorizer. Also tells whether a watch works.
    async fn rights(&self) -> (Finding, bool) {
        let (client, resource) = (&self.client, self.query.api_kind().resource());
        let may_not_list = async |query: Query<Untyped>| {
            query.named(NO_NAME).list().await.is_err_and(|it| it.is_forbidden())
        };
        let in_namespace = |api_version, kind, plural| {
            in_default_namespace(client, ApiKind::namespaced(api_version, kind, plural))
                .request_timeout(ANSWER_PATIENCE)
        };
        let pods = in_namespace("v1", "Pod", "pods");
        let pod = pods.collection_path().unwrap_or_default() + "/" + NO_NAME;
        let may_not_get = async |path: String| {
            client.raw(&path).timeout(ANSWER_PATIENCE).await.is_err_and(|it| it.is_forbidden())
        };
        let (list, watch, pods, sets, events, log, pod) = tokio::join!(
            may_not_list(self.query.clone()),
            self.watch(NO_NAME, ANY_VERSION, Duration::from_secs(1)),
            may_not_list(pods),
            may_not_list(in_namespace("apps/v1", "ReplicaSet", "replicasets")),
            may_not_list(in_namespace("v1", "Event", "events")),
            may_not_get(format!("{pod}/log")),
            may_not_get(pod.clone()),
        );
        let refusal = match &watch.end {
            End::Refused(error) => error.status().map(|status| status.code),
            _ => None,
        };
        if refusal == Some(405) {
            let detail = format!("nobody can watch {resource}, as the server does not offer it");
            let finding = Finding::new("rights", Status::Problem, detail);
            return (finding.remedy("name another resource; wait polls this one"), false);
        }
        let watch = refusal == Some(403);
        let why = "for wait to say why";
        let all = [
            (list, format!("list {resource}"), "to sync, and to prove the age", true),
            (watch, format!("watch {resource}"), "wait polls instead, and watch fails", true),
            (pods && resource != "pods", "list pods".into(), why, false),
            (sets, "list replicasets".into(), why, false),
            (events, "list events".into(), why, false),
            (pod, "get pods".into(), "for logs", false),
            (log, "get pods/log".into(), "for logs", false),
        ];
        let missing: Vec<_> = all
            .into_iter()
            .filter(|it| it.0)
            .map(|(_, right, purpose, is_vital)| (right, purpose, is_vital))
            .collect();
        (
            findings::rights(&missing, &format!(" in namespace {}", client.default_namespace())),
            !list && !watch,
        )
    }

    async fn unpinged_watches(&self, duration: Duration) -> Vec<Trace> {
        let after = async |delay| {
            sleep(delay).await;
            let request = self.request(NO_NAME, ANY_VERSION, duration);
            Trace::record(self.client.transport().send_alone(request), duration).await
        };
        join_all([Duration::ZERO, SECOND_WATCH_AFTER].map(after)).await
    }

    /// The findings on buffering, bookmarks and streaming lists.
    async fn streams(&self) -> [Finding; 3] {
        let probe = self.query.clone().named(NO_NAME).list().await;
        // A bookmark comes only for a version past the one that its watch began at.
        let version =
            probe.ok().and_then(|list| list.resource_version().parse::<u64>().ok()?.checked_sub(1));
        let version = version.map_or("0".into(), |version| version.to_string());
        let bookmarks = ("allowWatchBookmarks", "true");
        let streaming =
            [bookmarks, ("sendInitialEvents", "true"), ("resourceVersionMatch", "NotOlderThan")];
        let from_version = [bookmarks, ("resourceVersion", &version)];
        let (list, marks) = join(
            self.watch(NO_NAME, &streaming, BRIEF_WATCH),
            self.watch(NO_NAME, &from_version, BRIEF_WATCH),
        )
        .await;

        let with_data = [&list, &marks].into_iter().find(|trace| trace.first("BOOKMARK").is_some());
        let of_an_object =
            OptionFuture::from(with_data.is_none().then(|| self.watch_of_any_object()))
                .await
                .flatten();
        [
            findings::buffering(with_data.or(of_an_object.as_ref())),
            findings::bookmarks(&marks),
            findings::streaming_lists(&list),
        ]
    }

    /// It starts with that object's present state.
    async fn watch_of_any_object(&self) -> Option<Trace> {
        let object =
            self.query.clone().metadata_only().page_size(1).list_stream().next().await?.ok()?;
        Some(self.watch(object.name(), &[("resourceVersion", "0")], BRIEF_WATCH).await)
            .filter(|it| it.refusal().is_none())
    }

    /// The health of a real watch that has just passed a barrier.
    async fn proof(&self) -> Result<Health, String> {
        let watch = self.query.clone().named(NO_NAME).watch();
        let monitor = watch.monitor();
        let proven = async {
            monitor.until(|health| health.synced).await?;
            monitor.catch_up(PROOF_PATIENCE).await
        };
        match timeout(PROOF_PATIENCE + OVERDUE, proven).await {
            Ok(outcome) => outcome.map(|()| monitor.health()).map_err(|error| error.to_string()),
            Err(_) => Err(format!("it is {}", monitor.health())),
        }
    }

    async fn watch(&self, name: &str, parameters: &[(&str, &str)], duration: Duration) -> Trace {
        let request = self.request(name, parameters, duration);
        Trace::record(self.client.transport().send(request), duration).await
    }

    fn request(
        &self,
        name: &str,
        parameters: &[(&str, &str)],
        duration: Duration,
    ) -> http::Request<Bytes> {
        let by_name = format!("metadata.name={name}");
        let parameters = [parameters, &[("fieldSelector", &by_name)]].concat();
        stream::request(&self.path, &parameters, duration)
    }
}

async fn count_down(duration: Duration) -> std::convert::Infallible {
    let (end, what) = (
        Instant::now() + duration + SECOND_WATCH_AFTER,
        "keeping a watch quiet, to see whether it is cut",
    );
    if !terminal::is_smart_terminal(&std::io::stderr()) {
        sleep(Duration::from_secs(2)).await;
        terminal::say(format_args!("{what}, for {}", duration::show(duration)));
    }
    loop {
        terminal::progress(format_args!(
            "{what}: {} s to go",
            end.saturating_duration_since(Instant::now()).as_secs()
        ));
        sleep(Duration::from_secs(1)).await;
    }
}

fn for_people(findings: &[Finding]) -> String {
    let has_colour = terminal::wants_colour(&std::io::stdout());
    let mut text = String::new();
    for Finding { check, status, detail, remedy } in findings {
        let (word, colour) = match status {
            Status::Ok => ("ok", AnsiColor::Green),
            Status::Note => ("note", AnsiColor::Cyan),
            Status::Problem => ("PROBLEM", AnsiColor::Red),
            Status::Unknown => ("unknown", AnsiColor::Yellow),
        };
        let style = if has_colour { colour.on_default() } else { anstyle::Style::new() };
        text += &format!("{style}{word:7}{style:#}  {check:15}  {}\n", terminal::escape(detail));
        text.extend(remedy.iter().map(|remedy| format!("{:26}to mend: {remedy}\n", "")));
    }
    text + &match findings.iter().filter(|finding| finding.status == Status::Problem).count() {
        0 => "No problem found.\n".into(),
        1 => "1 problem found.\n".into(),
        count => format!("{count} problems found.\n"),
    }
}

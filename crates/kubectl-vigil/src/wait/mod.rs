//! `wait`: blocks until objects meet conditions, fail or run out of time.

mod args;
mod files;
mod logs;
mod remedy;
mod report;

use std::{convert::Infallible, time::Instant};

use futures_util::future::BoxFuture;
use kube_vigil::{
    Client, Error, ErrorKind, Object,
    wait::{Hindrance, Progress, Wait},
};
use tokio::{sync::watch, time::timeout};

pub use self::args::{WaitArgs, adjust};
use self::logs::Followers;
use crate::{
    args::{ConnectionArgs, KindsLookup, Untyped, duration, none_of, tell_of_retries},
    exit::{self, Failure, Outcome},
    output::stdout,
    signals::Signals,
    terminal,
};

pub async fn run(args: WaitArgs, connection: &ConnectionArgs, signals: &mut Signals) -> Outcome {
    args.targets.check()?;
    let for_ready =
        [("--stuck-after", args.stuck_after.is_some()), ("--rules", !args.rules.is_empty())];
    if let Some((flag, _)) =
        for_ready.iter().find(|(_, is_given)| *is_given && !args.is_for("ready"))
    {
        return Err(Failure::usage(format!("{flag} goes only with --for ready")));
    }
    let work = async {
        let (progress_sender, latest) = watch::channel(None);
        let waited = wait(&args, connection, progress_sender).await;
        terminal::clear_progress();
        match waited {
            Ok(met) => stdout::print_once(report::success(&met, &args)?).await,
            Err(failure) => {
                let report = report::failure(&failure, latest.borrow().as_ref(), &args);
                let _ = stdout::print_once(report).await;
                Err(failure)
            }
        }
    };
    signals.outcome_of(work).await
}

async fn wait(
    args: &WaitArgs,
    connection: &ConnectionArgs,
    progress_sender: watch::Sender<Option<Progress>>,
) -> Result<Vec<Object<Untyped>>, Failure> {
    let (for_people, for_logs) = (progress_sender.subscribe(), progress_sender.subscribe());
    let (client, wait, nothing) = prepare_in_time(args, connection, progress_sender).await?;
    let mut followers = args.logs.then(|| Followers::start(client, args.output.is_some()));
    let outcome = tokio::select! {
        outcome = wait => outcome,
        never = report::show_progress(for_people, if args.is_for("ready") { "ready" } else { "met" }) => match never {},
        never = follow_progress(followers.as_mut(), for_logs.clone()) => match never {},
    };
    if let Some(mut followers) = followers {
        terminal::clear_progress();
        // A wait that ends at once has had no time to tell of its objects.
        follow_entries(&mut followers, for_logs.borrow().as_ref());
        for object in outcome.iter().flatten() {
            let Type { api_version, kind } = object.view()?;
            followers.follow(&api_version, &kind, object.namespace(), object.name());
        }
        followers.finish().await;
    }
    let met = outcome.map_err(|error| remedy::failure(error, for_logs.borrow().as_ref(), args))?;
    // A deletion is met by what never existed, and so by a typo too.
    if met.is_empty() {
        terminal::say(format_args!("{nothing} to wait for"));
    }
    Ok(met)
}

/// The members that tell an object's kind.
#[derive(serde::Deserialize)]
#[serde(rename_all = "camelCase")]
struct Type {
    api_version: String,
    kind: String,
}

type Waiting = BoxFuture<'static, Result<Vec<Object<Untyped>>, Error>>;

fn begin<Source>(
    wait: Wait<Untyped, Source>,
    started: Instant,
    progress_sender: watch::Sender<Option<Progress>>,
) -> Waiting
where
    Wait<Untyped, Source>: IntoFuture<IntoFuture = Waiting>,
{
    let tell =
        move |progress: &Progress| drop(progress_sender.send_replace(Some(progress.clone())));
    wait.started_at(started).on_progress(tell).into_future()
}

/// The client, the wait, and the words for there being none of it.
async fn prepare_in_time(
    args: &WaitArgs,
    connection: &ConnectionArgs,
    progress_sender: watch::Sender<Option<Progress>>,
) -> Result<(Client, Waiting, String), Failure> {
    let started = Instant::now();
    let obstacle =
        watch::Sender::new("the server was never reached, so nothing is known".to_owned());
    let configure = |mut lookup: KindsLookup| {
        if args.is_single_check() {
            lookup = lookup.retry_limit(0);
        } else if !args.is_for("delete") {
            lookup = lookup.await_crd();
        }
        if let Some(limit) = args.give_up_after {
            lookup = lookup.give_up_after(limit);
        }
        let (obstacle, mut tell) = (obstacle.clone(), tell_of_retries());
        lookup.on_retry(move |error| {
            if error.kind() == ErrorKind::UnknownKind {
                obstacle.send_replace(error.to_string());
            }
            tell(error);
        })
    };
    let prepare = async {
        let manifests = files::read(args.files.clone(), args.recursive).await?;
        let client = connection.connect().await?;
        if !manifests.is_empty() {
            let wait = begin(args.wait_for_files(&client, &manifests), started, progress_sender);
            return Ok((client, wait, "none of those objects".into()));
        }
        let targets = args.targets.resolve(&client, configure).await?;
        let nothing = none_of(&targets);
        let wait = args.wait_for_queries(targets.into_iter().map(|it| it.query).collect());
        let wait = wait.ok_or_else(|| Failure::usage("there is nothing to wait for"))?;
        Ok((client, begin(wait, started, progress_sender), nothing))
    };
    let Some(limit) = args.timeout.filter(|limit| !limit.is_zero()) else { return prepare.await };
    timeout(limit, prepare).await.map_err(|_| {
        Failure::new(
            exit::TIMEOUT,
            format!("timed out after {}: {}", duration::show(limit), *obstacle.borrow()),
        )
    })?
}

async fn follow_progress(
    followers: Option<&mut Followers>,
    mut latest: watch::Receiver<Option<Progress>>,
) -> Infallible {
    if let Some(followers) = followers {
        while latest.changed().await.is_ok() {
            follow_entries(followers, latest.borrow_and_update().as_ref());
        }
    }
    std::future::pending().await
}

fn follow_entries(followers: &mut Followers, progress: Option<&Progress>) {
    let entries = progress.into_iter().flat_map(|progress| &progress.entries);
    for entry in entries.filter(|it| {
        !matches!(
            it.hindrance,
            Some(Hindrance::Missing | Hindrance::UnknownKind | Hindrance::OtherRevision)
        )
    }) {
        followers.follow(&entry.api_version, &entry.kind, entry.namespace.as_deref(), &entry.name);
    }
}

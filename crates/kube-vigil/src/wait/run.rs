//! Feeds the judge from the watches and the diagnoses, and keeps the time.

mod explain;

use std::{
    collections::HashMap,
    future::poll_fn,
    mem::take,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, OptionFuture},
};
use kube_vigil_proto::StreamingLists;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, timeout};

use super::{
    OnProgress, Progress, Wait,
    causes::Cause,
    diagnostics::Diagnostics,
    fetch::causes_of,
    judge::{Judge, Topic},
    limits::Limits,
    progress::Standing,
    questions,
    verdict::Finding,
};
use crate::{
    ApiKind, Client, Event, Object, Result, State, clock,
    error::invalid,
    tracker::{Step, Tracker},
};

const TICK: Duration = Duration::from_millis(200);
/// How long past its timeout a wait may take for its last list, and again for the last causes.
const GRACE: Duration = Duration::from_secs(2);
const READ_TIMEOUT: Duration = Duration::from_secs(20);
/// An answer that leaves an object unmet may change, as when a StorageClass is made.
const ASK_AGAIN: Duration = Duration::from_secs(10);

/// The view and the topic that were asked about, and the answer unless the question failed.
type Answer = (usize, Topic, Option<Finding>);
/// The state that was diagnosed, and the causes that were found unless the lists failed.
type Diagnosed<K> = (Object<K>, Option<Vec<Cause>>);

struct Run<K> {
    client: Client,
    judge: Judge<K>,
    views: Vec<WatchState<K>>,
    /// The view that is asked first for its next step, so that a busy one starves no other.
    turn: usize,
    /// Only the first complete view is judged.
    is_single_check: bool,
    has_timed_out: bool,
    diagnostics: Diagnostics,
    limits: Limits,
    /// When each topic of each view was last asked about.
    asked: HashMap<(usize, Topic), Instant>,
    /// Since when each generation of an object, by UID, has been about to end the wait.
    endangered_since: HashMap<(String, Option<i64>, Duration), Instant>,
    /// The wait's state, and since when it has been that.
    standstill: Option<(u64, Instant)>,
    on_progress: Option<OnProgress>,
    reported: Option<Progress>,
}

/// What a wait knows of one of its watches.
struct WatchState<K> {
    tracker: Tracker<K>,
    kind: ApiKind,
    current_until: Option<clock::Instant>,
    /// Its latest age is only presumed, so a condition that holds needs a list to prove it.
    is_unproven: bool,
    last_list: LastList,
    /// A single check has its list. Nothing that follows matters, not even a refused watch.
    is_done: bool,
}

/// The list that a wait takes before it times out.
#[derive(Clone, Copy, PartialEq, Eq)]
enum LastList {
    NotAwaited,
    Asked,
    /// Its age comes next.
    Ended,
}

pub(crate) async fn run<K: 'static, Source>(wait: Wait<K, Source>) -> Result<Vec<Object<K>>> {
    let Wait { mut subjects, goal, timeout, stuck_after, started, on_progress, .. } = wait;
    let collections =
        subjects.iter_mut().map(|it| Ok((it.spec.selection.collection()?, take(&mut it.names))));
    let judge = Judge::new(goal, collections.collect::<Result<_>>()?)?;
    if subjects.iter().any(|subject| subject.spec.options.from_version.is_some()) {
        return Err(invalid("a wait judges the current state, and cannot start from a version"));
    }
    // A `fail_on` that can never hold would let the wait pass over a failure.
    if subjects.iter().any(|subject| subject.spec.options.metadata_only)
        && let Some(condition) =
            judge.goal.all_of.iter().chain(&judge.goal.fail_on).find(|it| it.needs_whole_objects())
    {
        return Err(invalid(format!("{condition} needs whole objects, so drop "))
            .then_option("metadata_only", ""));
    }
    let Some(first) = subjects.first() else { return Err(invalid("there is nothing to wait for")) };
    let client = first.spec.client.clone();
    if !subjects.iter().all(|subject| subject.spec.client.is(&client)) {
        return Err(invalid("the queries of one wait must be of one client"));
    }
    let is_single_check = timeout == Some(Duration::ZERO);
    let views = subjects.into_iter().map(|mut subject| {
        // One check needs only the right to list, and a streaming list is a watch.
        if is_single_check {
            subject.spec.options.settings.streaming_lists = StreamingLists::Never;
        }
        WatchState {
            kind: subject.spec.selection.kind.clone(),
            tracker: Tracker::start(subject.spec),
            current_until: None,
            is_unproven: false,
            last_list: LastList::NotAwaited,
            is_done: false,
        }
    });
    let limit = if is_single_check { Some(client.request_timeout()) } else { timeout };
    // Where some objects are enough, one that is stuck decides nothing.
    let limits = match judge.goal.at_least {
        Some(_) => Limits::default(),
        None => Limits::new(stuck_after, timeout),
    };
    let mut run = Run {
        client,
        judge,
        views: views.collect(),
        turn: 0,
        is_single_check,
        has_timed_out: false,
        diagnostics: Diagnostics::new(limits.trouble, Instant::now()),
        limits,
        asked: HashMap::new(),
        standstill: None,
        endangered_since: HashMap::new(),
        on_progress,
        reported: None,
    };
    let spent = started.as_ref().map_or(Duration::ZERO, Instant::elapsed);
    let error = match run.until_decided(limit.map(|limit| limit.saturating_sub(spent))).await {
        Ok(true) => return Ok(run.judge.into_met()),
        Ok(false) => run.explain_timeout(limit.unwrap_or_default()).await,
        Err(error) => run.explain_failure(error).await,
    };
    run.report();
    Err(error)
}

impl<K: 'static> Run<K> {
    /// Tells whether the wait is met. If not, its time is up.
    async fn until_decided(&mut self, time_left: Option<Duration>) -> Result<bool> {
        let mut deadline = std::pin::pin!(sleep(time_left.unwrap_or_default()));
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let is_readiness = self.judge.goal.is_readiness();
        let needs_ticks = is_readiness || self.on_progress.is_some();
        let mut diagnosing: Option<BoxFuture<'static, Diagnosed<K>>> = None;
        let mut asking = None;
        loop {
            tokio::select! {
                biased;
                () = &mut deadline, if time_left.is_some() => {
                    if std::mem::replace(&mut self.has_timed_out, true) || self.is_single_check {
                        return Ok(false);
                    }
                    self.ask_for_last_lists();
                    deadline.as_mut().reset(Instant::now() + GRACE);
                }
                _ = ticks.tick(), if needs_ticks => {
                    if is_readiness {
                        asking = asking.or_else(|| self.ask());
                        self.end_for_lasting_trouble()?;
                        self.end_for_standstill()?;
                        let due = self.diagnostics.review(&self.judge.unmet(), Instant::now());
                        diagnosing = diagnosing.or(due.map(|object| self.diagnose(object, READ_TIMEOUT)));
                    }
                    self.report();
                }
                Some(diagnosed) = OptionFuture::from(diagnosing.as_mut()) => {
                    diagnosing = None;
                    self.take_diagnosis(diagnosed)?;
                }
                Some((view, topic, answer)) = OptionFuture::from(asking.as_mut()) => {
                    if let Some(answer) = answer {
                        self.judge.take_answer(view, topic, answer)?;
                    }
                    asking = self.ask();
                }
                (view, step) = poll_fn(|cx| next_step(&mut self.views, &mut self.turn, cx)) => {
                    self.take_step(view, step?)?;
                }
            }
            if self.is_met() {
                return Ok(true);
            }
            if self.judge.is_met() {
                self.list_where_unproven();
            }
            let has_last_lists =
                self.views.iter().all(|view| view.last_list == LastList::NotAwaited);
            if self.views.iter().all(|view| view.is_done) {
                asking = asking.or_else(|| self.ask());
                if asking.is_none() {
                    return Ok(false);
                }
            }
            if self.has_timed_out && has_last_lists {
                return Ok(false);
            }
        }
    }

    fn take_step(&mut self, index: usize, step: Step<K>) -> Result<()> {
        let view = &mut self.views[index];
        match step {
            Step::Whole(whole) => {
                if whole && view.last_list == LastList::Asked {
                    view.last_list = LastList::Ended;
                }
                self.judge.set_whole(index, whole);
            }
            Step::CurrentUntil(until) => {
                (view.current_until, view.is_unproven) = (until, false);
                view.is_done = self.is_single_check;
                if until.is_some() {
                    self.judge.trust(index);
                }
                if view.last_list == LastList::Ended {
                    view.last_list = LastList::NotAwaited;
                }
            }
            Step::RolledBack => self.judge.distrust(index),
            Step::Unproven => view.is_unproven = true,
            Step::Event(event) => {
                if let Some(object) = event.object() {
                    self.judge.observe(index, object.clone())?;
                }
                // A last state can meet a condition, but what is gone is not ready.
                if let Event::Deleted { id, .. } = &event
                    && (!self.is_met() || self.judge.goal.is_readiness())
                {
                    self.judge.remove(index, id)?;
                }
            }
        }
        Ok(())
    }

    fn diagnose(&self, object: Object<K>, limit: Duration) -> BoxFuture<'static, Diagnosed<K>> {
        let client = self.client.clone();
        let diagnose = async move {
            let found = timeout(limit, async { causes_of(&client, &object.view()?).await }).await;
            (object, found.ok().and_then(Result::ok))
        };
        diagnose.boxed()
    }

    fn take_diagnosis(&mut self, (object, causes): Diagnosed<K>) -> Result<()> {
        // The object may have a newer spec by now.
        self.diagnostics.review(&self.judge.unmet(), Instant::now());
        let is_stuck = self.diagnostics.record(&object, causes, Instant::now());
        match self.limits.trouble {
            Some(limit) if is_stuck && self.is_live() => {
                self.judge.give_up_as_stuck(&object, limit)
            }
            _ => Ok(()),
        }
    }

    /// A view that is recovering may lack the change that has mended an object.
    fn is_live(&self) -> bool {
        self.is_current() && self.views.iter().all(|it| it.tracker.monitor().state() == State::Live)
    }

    fn end_for_lasting_trouble(&mut self) -> Result<()> {
        let (now, earlier) = (Instant::now(), take(&mut self.endangered_since));
        let mut overdue = None;
        for (object, finding) in self.judge.findings() {
            let Some(limit) = self.limits.with_object(finding) else { continue };
            let key = (object.uid().to_owned(), object.generation(), limit);
            let since = earlier.get(&key).copied().unwrap_or(now);
            self.endangered_since.insert(key, since);
            if now >= since + limit && overdue.is_none() {
                overdue = Some((object.clone(), matches!(finding, Finding::Failing(_)), limit));
            }
        }
        match overdue {
            Some(_) if !self.is_live() => Ok(()),
            Some((object, true, _)) => self.judge.give_up_on(&object, Standing::Failed, "failed"),
            Some((object, false, limit)) => self.judge.give_up_as_stuck(&object, limit),
            None => Ok(()),
        }
    }

    fn end_for_standstill(&mut self) -> Result<()> {
        let earlier = self.standstill.take();
        // An outage that has made our view stale may have stopped the controllers too, so the time
        // starts again after it.
        if !self.is_current() {
            return Ok(());
        }
        let Some((limit, state)) = self.judge.standstill(&self.limits) else { return Ok(()) };
        let since = earlier.filter(|it| it.0 == state).map_or_else(Instant::now, |it| it.1);
        self.standstill = Some((state, since));
        if since.elapsed() >= limit && self.is_live() {
            return self.judge.give_up_at_standstill(limit);
        }
        Ok(())
    }

    fn ask(&mut self) -> Option<BoxFuture<'static, Answer>> {
        let is_due = |view: usize, topic: &Topic| {
            let asked_at = self.asked.get(&(view, topic.clone()));
            asked_at.is_none_or(|at| !self.is_single_check && at.elapsed() >= ASK_AGAIN)
        };
        let (view, topic, object) = self.judge.topics().find(|it| is_due(it.0, it.1))?;
        self.asked.insert((view, topic.clone()), Instant::now());
        let (client, kind) = (self.client.clone(), self.views[view].kind.clone());
        let (topic, object) = (topic.clone(), object.clone());
        let ask = async move {
            let answer =
                async { questions::answer(&client, topic.0, &kind, &object.view()?).await };
            let answer = timeout(READ_TIMEOUT, answer).await.ok().and_then(Result::ok);
            (view, topic, answer)
        };
        Some(ask.boxed())
    }

    fn is_current(&self) -> bool {
        let now = clock::Instant::now();
        self.views.iter().all(|view| view.current_until.is_some_and(|until| now < until))
    }

    fn is_met(&self) -> bool {
        self.judge.is_met() && (self.is_checked() || self.is_current())
    }

    /// Whether a single check has all its lists. One counts only once it is known to be of etcd's
    /// history.
    fn is_checked(&self) -> bool {
        self.views.iter().all(|view| view.is_done && view.current_until.is_some())
    }

    /// A list is a proof where the watch can give none.
    fn list_where_unproven(&mut self) {
        for view in self.views.iter_mut().filter(|view| view.is_unproven) {
            view.is_unproven = !view.tracker.list_again();
        }
    }

    /// An event may be held up on its way, so only a list can say that the condition is not met.
    fn ask_for_last_lists(&mut self) {
        for view in &mut self.views {
            if view.tracker.list_again() {
                view.last_list = LastList::Asked;
            }
        }
    }
}

fn next_step<K: 'static>(
    views: &mut [WatchState<K>],
    turn: &mut usize,
    cx: &mut Context<'_>,
) -> Poll<(usize, Result<Step<K>>)> {
    for _ in 0..views.len() {
        *turn = (*turn + 1) % views.len();
        if !views[*turn].is_done
            && let Poll::Ready(step) = views[*turn].tracker.poll_step(cx)
        {
            return Poll::Ready((*turn, step));
        }
    }
    Poll::Pending
}

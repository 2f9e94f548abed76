//! Runs a query in several namespaces, with one watch for each, and gives all their changes to one
//! sink.

mod member;
mod roster;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use futures_util::future::BoxFuture;
use kube_vigil_proto::{FORBIDDEN_GRACE, Identity, Start, Time};
use parking_lot::Mutex;
use tokio::sync::Notify;

use self::member::{Member, MemberSink, PausedWatches};
use super::{Change, Delivery, Engine, Monitor, Sink, Verb, WatchSpec, driver};
use crate::{
    Error, Result, State,
    error::invalid,
    selection::namespaces::{Follower, Namespaces},
};

/// How many namespaces list at once. A thousand together would be answered with 429.
const MOST_STARTING: usize = 16;
/// Once a namespace has synced, the start waits this long for any progress of the others.
const PATIENCE: Duration = Duration::from_secs(10);

/// What an [`Engine`] of several namespaces has beside its settings.
pub(super) struct Plan {
    /// It has no namespace.
    spec: WatchSpec,
    namespaces: Namespaces,
    roster: Option<Engine>,
}

struct Supervisor {
    spec: WatchSpec,
    monitor: Monitor,
    is_fixed: bool,
    pins_api_version: bool,
    state: Mutex<SupervisorState>,
    /// A namespace has joined, and waits to be started.
    joined: Notify,
    paused: Arc<PausedWatches>,
}

struct SupervisorState {
    sink: Box<dyn Sink>,
    members: BTreeMap<String, Member>,
    /// By namespace, what an earlier run has delivered. There is none once the names are known.
    restored: Option<HashMap<String, Vec<Identity>>>,
    /// When a first list last brought anything.
    progressed_at: Time,
    has_delivered_synced: bool,
    has_ended: bool,
}

impl Plan {
    /// Makes `engine`, which spans all namespaces, span only these.
    pub(super) fn attach(
        spec: WatchSpec,
        namespaces: Namespaces,
        engine: &mut Engine,
    ) -> Result<()> {
        if matches!(engine.settings.start, Start::At { .. }) {
            let why = " needs a single watch, and each of several namespaces has its own";
            return Err(invalid("").then_option("from_version", why));
        }
        engine.monitor = engine.monitor.for_several_namespaces();
        let mut roster = None;
        if let Namespaces::Matching(selector) = &namespaces {
            let mut watch = roster::spec(&spec, selector).engine()?;
            watch.monitor = engine.monitor.adopt(&watch.monitor);
            engine.monitor.edit_members(|members| members.roster = Some(watch.monitor.clone()));
            roster = Some(watch);
        }
        engine.namespaces = Some(Box::new(Self { spec, namespaces, roster }));
        Ok(())
    }

    pub(super) fn start(self, engine: Engine, sink: Box<dyn Sink>) {
        let (Self { spec, namespaces, roster }, closed) = (self, engine.closed());
        let mut restored = HashMap::<_, Vec<_>>::new();
        if let Start::Restored { known, .. } = engine.settings.start {
            for id in known {
                restored.entry(id.namespace().to_owned()).or_default().push(id);
            }
        }
        let state = SupervisorState {
            sink,
            members: BTreeMap::new(),
            restored: Some(restored),
            progressed_at: Time::ZERO,
            has_delivered_synced: false,
            has_ended: false,
        };
        let supervisor = Arc::new(Supervisor {
            spec,
            monitor: engine.monitor,
            is_fixed: matches!(namespaces, Namespaces::Fixed(_)),
            pins_api_version: engine.source.kind.is_some_and(|kind| !kind.is_any_version),
            state: Mutex::new(state),
            joined: Notify::new(),
            paused: Arc::default(),
        });
        let Ok(runtime) = tokio::runtime::Handle::try_current() else {
            return supervisor.end(Some(driver::no_runtime()));
        };
        match namespaces {
            Namespaces::Fixed(names) => supervisor.follow(&names),
            Namespaces::Changing(set) => set.add_follower(&supervisor),
            Namespaces::Matching(_) => {}
        }
        if let Some(roster) = roster {
            roster.start(roster::RosterSink::new(supervisor.clone()));
        }
        runtime.spawn(Task(supervisor).run(closed));
    }
}

/// It reports the end when it is dropped, so that a runtime that shuts down cannot skip that.
struct Task(Arc<Supervisor>);

impl Task {
    async fn run(self, closed: BoxFuture<'static, ()>) {
        let Supervisor { monitor, joined, .. } = &*self.0;
        let supervise = async {
            // Most of the time no namespace is syncing, and the others' news is of no interest.
            while monitor
                .until(|_| !self.0.advance())
                .await
                .is_ok_and(|it| it.state != State::Ended)
            {
                joined.notified().await;
            }
        };
        tokio::select! {
            biased;
            () = closed => {}
            () = supervise => {}
        }
        self.0.end(None);
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.end(driver::why_dropped(&self.0.monitor));
    }
}

impl Follower for Supervisor {
    fn follow(&self, names: &BTreeSet<String>) {
        let mut state = self.state.lock();
        if state.has_ended {
            return;
        }
        let gone: Vec<_> = state.members.extract_if(.., |name, _| !names.contains(name)).collect();
        let mut restored = state.restored.take().unwrap_or_default();
        for name in names {
            if !state.members.contains_key(name) {
                let member = match self.new_member(name, restored.remove(name)) {
                    Ok(member) => member,
                    Err(error) => {
                        drop(state);
                        return self.end(Some(error));
                    }
                };
                self.monitor.add_member(name, &member.monitor);
                state.sink.join(name, &member.monitor);
                state.members.insert(name.clone(), member);
            }
        }
        for (name, mut member) in gone {
            state.sink.begin_leave(&name);
            state.sink.deliver_from(&name, Delivery::ListStarted);
            for id in std::mem::take(&mut member.known).into_values() {
                state.sink.deliver_from(&name, left_the_view(id));
            }
            state.sink.leave(&name);
            self.monitor.remove_member(&name);
        }
        for id in restored.into_values().flatten() {
            state.sink.deliver(left_the_view(id));
        }
        self.monitor.edit_members(|members| members.are_known = true);
        self.tell_of_sync(&mut state);
        state.sink.flush();
        self.joined.notify_one();
    }
}

impl Supervisor {
    fn new_member(&self, namespace: &str, known: Option<Vec<Identity>>) -> Result<Member> {
        let mut spec = self.spec.clone();
        spec.selection.set_namespace(namespace)?;
        // Its RoleBinding may be on the way. `cannot_start` judges the refusals of all together.
        spec.options.settings.retries_refusals = true;
        let mut engine = spec.engine()?;
        engine.monitor = self.monitor.adopt(&engine.monitor);
        if self.pins_api_version {
            engine.pin_api_version();
        }
        Ok(Member::new(engine, known))
    }

    /// Starts the watches whose turn has come. Tells whether a first list is still waited for.
    fn advance(self: &Arc<Self>) -> bool {
        let mut state = self.state.lock();
        if state.has_ended {
            return false;
        }
        if let Some(error) = self.cannot_start(&state) {
            drop(state);
            self.end(Some(error));
            return false;
        }
        self.tell_of_sync(&mut state);
        let (mut starting, mut is_busy) = (0, false);
        for member in state.members.values().filter(|member| !member.is_synced) {
            starting +=
                usize::from(member.engine.is_none() && !member.monitor.has_failed_to_sync());
            let is_held_back = member.monitor.cannot_sync().is_some();
            if is_held_back {
                member.monitor.tell_if_held_back(true);
            }
            is_busy |= !is_held_back || !self.monitor.is_underway();
        }
        let waiting = state.members.iter_mut();
        let waiting = waiting.filter_map(|(name, it)| Some((name.clone(), it.engine.take()?)));
        let next: Vec<_> = waiting.take(MOST_STARTING.saturating_sub(starting)).collect();
        // A watch that cannot be spawned ends at once, which takes the lock.
        drop(state);
        for (namespace, engine) in next {
            let monitor = engine.monitor.clone();
            engine.start(MemberSink { supervisor: self.clone(), namespace, monitor });
        }
        is_busy
    }

    /// What would have ended a single watch at its start, if every namespace has such an error.
    fn cannot_start(&self, state: &SupervisorState) -> Option<Error> {
        let settings = &self.spec.options.settings;
        if self.monitor.is_underway() || settings.retries_refusals {
            return None;
        }
        let is_final = |error: &Error| match error.code() {
            // Where namespaces come and go, so do rights.
            Some(403) => self.is_fixed && self.monitor.now() >= FORBIDDEN_GRACE,
            Some(404) => !settings.awaits_kind,
            _ => !error.is_transient(),
        };
        let errors = state.members.values().map(|it| it.monitor.cannot_sync().filter(is_final));
        errors.collect::<Option<Vec<_>>>()?.into_iter().next()
    }

    /// Tells the sink when the others need no longer wait for a namespace, and when all have synced.
    fn tell_of_sync(&self, state: &mut SupervisorState) {
        if state.has_delivered_synced || state.restored.is_some() {
            return;
        }
        let each = || state.members.values();
        let are_all_synced = each().all(|member| member.is_synced);
        let refusal = |it: &Member| it.monitor.cannot_sync().filter(|error| !error.is_transient());
        let is_underway = if each().any(|it| it.is_synced) {
            self.monitor.now() > state.progressed_at + PATIENCE
                || each().all(|it| it.is_synced || refusal(it).is_some())
        } else {
            !self.is_fixed && each().all(|it| refusal(it).is_some_and(|error| error.is_forbidden()))
        };
        if is_underway && !self.monitor.is_underway() {
            each().filter(|it| !it.is_synced).for_each(|it| it.monitor.tell_if_held_back(true));
            if !are_all_synced {
                state.sink.get_underway();
            }
            self.monitor.edit_members(|members| members.is_underway = true);
        }
        if are_all_synced {
            state.has_delivered_synced = true;
            state.sink.deliver(Delivery::Synced);
            state.sink.flush();
        }
    }

    /// Only the first end counts. There is no error if the watch was closed.
    fn end(&self, error: Option<Error>) {
        let mut state = self.state.lock();
        if !std::mem::replace(&mut state.has_ended, true) {
            self.monitor.finish(Default::default(), error.clone());
            self.monitor.watches().iter().for_each(Monitor::close);
            state.members.clear();
            state.sink.end(error);
            self.joined.notify_one();
        }
    }
}

fn left_the_view(id: Identity) -> Delivery<'static> {
    Delivery::Change(Change { verb: Verb::Deleted { inferred: true }, id, body: None })
}

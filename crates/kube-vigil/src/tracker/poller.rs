//! Lists again and again, and gives the differences as a watch would.

use std::{
    collections::{HashMap, VecDeque},
    task::{Context, Poll, ready},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use http::Method;
use kube_vigil_proto::{Format, scan_object};
use tokio::time::sleep;

use super::{Step, cancelled};
use crate::clock::Instant;
use crate::{
    Error, ErrorKind, Event, Object, ObjectId, ObjectKey, Result, State,
    call::{Call, unless_missing},
    engine::WatchSpec,
    error::bad_data,
    failure::may_pass,
    listing::Listing,
    object::{Incoming, TypeFields},
    selection::path,
    wire::media::{self, Extent},
};

const INTERVAL: Duration = Duration::from_secs(2);
/// The pause is at least this many times as long as the last list took.
const DUTY_CYCLE: u32 = 5;
const MAX_STALENESS: Duration = Duration::from_secs(30);

/// The objects, and when they were asked for.
type Reading<K> = (Result<Vec<Object<K>>>, Instant);

pub(super) struct Poller<K> {
    spec: WatchSpec,
    /// Why the watch ended. It is the better error if the first list is refused too.
    refusal: Option<Error>,
    reading: BoxFuture<'static, Reading<K>>,
    steps: VecDeque<Step<K>>,
    is_hurried: bool,
    current_until: Instant,
    pub(super) last_error: Option<Error>,
}

impl<K: 'static> Poller<K> {
    pub(super) fn new(spec: WatchSpec, refusal: Error) -> Self {
        Self {
            reading: read_after(Duration::ZERO, spec.clone()).boxed(),
            spec,
            refusal: Some(refusal),
            steps: VecDeque::new(),
            is_hurried: false,
            current_until: Instant::now(),
            last_error: None,
        }
    }

    pub(super) fn poll_step(
        &mut self,
        cx: &mut Context<'_>,
        known: &HashMap<ObjectKey, ObjectId>,
    ) -> Poll<Result<Step<K>>> {
        let cancellation = self.spec.options.cancellation.as_mut();
        if cancellation.is_some_and(|signal| signal.poll_unpin(cx).is_ready()) {
            return Poll::Ready(Err(cancelled()));
        }
        loop {
            if let Some(step) = self.steps.pop_front() {
                return Poll::Ready(Ok(step));
            }
            if std::mem::take(&mut self.is_hurried) {
                self.reading = read_after(Duration::ZERO, self.spec.clone()).boxed();
            }
            let (objects, asked_at) = ready!(self.reading.poll_unpin(cx));
            let pause = match objects {
                Ok(objects) => {
                    self.take(objects, asked_at, known);
                    INTERVAL.max(asked_at.elapsed() * DUTY_CYCLE).min(self.limit() / 2)
                }
                Err(error) => self.bear(error).map(|()| INTERVAL)?,
            };
            self.reading = read_after(pause, self.spec.clone()).boxed();
        }
    }

    fn take(
        &mut self,
        objects: Vec<Object<K>>,
        asked_at: Instant,
        known: &HashMap<ObjectKey, ObjectId>,
    ) {
        if let Some(refusal) = self.refusal.take() {
            tracing::warn!("polling, so a brief state can be missed: {refusal}");
        }
        (self.current_until, self.last_error) = (asked_at + self.limit(), None);
        let uids: HashMap<_, _> =
            objects.iter().map(|object| (object.key(), object.uid())).collect();
        let gone = known.iter().filter(|(key, id)| uids.get(key) != Some(&id.uid()));
        let mut events: Vec<_> = gone
            .map(|(_, id)| Event::Deleted { id: id.clone(), last: None, inferred: true })
            .collect();
        for object in objects {
            match known.get(&object.key()).filter(|id| id.uid() == object.uid()) {
                None => events.push(Event::Added { object }),
                // Kinds that cannot be watched often have no versions.
                Some(id) if id == object.id() && !id.resource_version().is_empty() => {}
                Some(_) => events.push(Event::Modified { object, old: None }),
            }
        }
        self.steps.push_back(Step::Whole(false));
        self.steps.extend(events.into_iter().map(Step::Event));
        self.steps.extend([Step::Whole(true), Step::CurrentUntil(Some(self.current_until))]);
    }

    /// As for a watch, everything is retried once a list has worked.
    fn bear(&mut self, error: Error) -> Result<()> {
        if let Some(refusal) = self.refusal.clone().filter(|_| !may_pass(&error)) {
            return Err(refusal);
        }
        let patience = self.spec.options.settings.give_up_after;
        if patience.is_some_and(|patience| self.current_until.elapsed() > patience) {
            return Err(error.context("gave up, stale for too long").with_kind(ErrorKind::GaveUp));
        }
        self.last_error = Some(error);
        Ok(())
    }
}

impl<K> Poller<K> {
    pub(super) fn hurry(&mut self) {
        self.is_hurried = true;
    }

    pub(super) fn state(&self) -> State {
        match &self.last_error {
            _ if self.refusal.is_some() => State::Syncing,
            _ if Instant::now() >= self.current_until => State::Stale,
            Some(_) => State::Reconnecting,
            None => State::Live,
        }
    }

    fn limit(&self) -> Duration {
        let limit = self.spec.options.settings.max_staleness;
        limit.unwrap_or(MAX_STALENESS).min(crate::duration::LONGEST_TIMEOUT)
    }
}

async fn read_after<K>(pause: Duration, spec: WatchSpec) -> Reading<K> {
    sleep(pause).await;
    let asked_at = Instant::now();
    (read(&spec).await, asked_at)
}

/// A role that may not list one named object may still get it.
async fn read<K>(WatchSpec { client, selection, options }: &WatchSpec) -> Result<Vec<Object<K>>> {
    let collection = selection.collection()?;
    let refusal = match Listing::new(client, &collection, options.metadata_only).all().await {
        Err(error) if matches!(error.code(), Some(403 | 405)) => error,
        listed => return Ok(listed?.0),
    };
    let is_one_object = selection.labels.is_empty()
        && selection.fields.is_empty()
        && collection.namespace.is_some() == collection.kind.is_namespaced();
    let name = collection.name.as_deref().filter(|_| is_one_object).ok_or(refusal)?;
    let extent = if options.metadata_only { Extent::Metadata } else { Extent::Whole };
    let path = path::object(&collection.path, name)?;
    let call = Call::new(client, Method::GET, path).accept(&media::accept(extent, Format::Json));
    let Some(json) = unless_missing(call.bytes().await)? else { return Ok(Vec::new()) };
    let scanned = &scan_object(json.trim_ascii()).map_err(bad_data)?;
    let types = &TypeFields::new(collection.kind.api_version(), collection.kind.kind());
    Ok(vec![Incoming { id: &scanned.identity(), scanned, types }.to_object()])
}

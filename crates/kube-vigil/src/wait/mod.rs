//! Waiting for objects to reach a state, through disconnects.
//!
//! ```no_run
//! use k8s_openapi::api::apps::v1::Deployment;
//! use kube_vigil::{Client, DurationExt, wait::ready};
//!
//! # async fn example(k8s: Client) -> kube_vigil::Result<()> {
//! let web = k8s.kind::<Deployment>().in_namespace("shop").named("web");
//! web.wait_until(ready()).timeout(10.minutes()).await?;
//! # Ok(()) }
//! ```

mod causes;
mod comparison;
pub(crate) mod condition;
mod diagnostics;
mod fetch;
pub(crate) mod jsonpath;
pub(crate) mod judge;
pub(crate) mod limits;
mod progress;
mod questions;
mod readiness;
pub(crate) mod revision;
#[cfg_attr(not(feature = "rules"), path = "no_rules.rs")]
mod rules;
pub(crate) mod run;
pub(crate) mod status;
mod verdict;

use std::{marker::PhantomData, time::Duration};

use futures_util::future::BoxFuture;
use tokio::time::Instant;

use self::judge::{Goal, Names};
#[cfg(feature = "rules")]
pub use self::rules::Rules;
pub use self::{
    causes::Cause,
    condition::{
        Condition, IntoCondition, condition, condition_is, deleted, exists, jsonpath, jsonpath_is,
        phase, ready,
    },
    progress::{Entry, Progress, Standing},
    verdict::{Hindrance, Verdict, verdict},
};
use crate::{Object, Result, duration::LONGEST_TIMEOUT, engine::WatchSpec};

/// A wait, made by [`Query::wait_until`](crate::Query::wait_until), or by `Client::wait_for` for
/// the objects of files. Awaiting it gives the objects that met the condition, in the state in
/// which they did. Dropping it closes its watches.
///
/// It fails with [`WaitFailed`](crate::ErrorKind::WaitFailed) if a [`fail_on`](Self::fail_on)
/// holds, if a named object vanishes without having met the condition, or if an object will not
/// become [`ready`].
#[derive(derive_more::Debug)]
#[must_use = "nothing is watched until this is awaited"]
#[debug("Wait({subjects:?}, {goal:?}, timeout: {timeout:?})")]
pub struct Wait<K, Source = ()> {
    /// Several things can be judged together.
    pub(crate) subjects: Vec<Subject>,
    /// What further subjects are made from, once their kinds have been looked up.
    #[cfg_attr(not(feature = "manifests"), expect(dead_code))]
    pub(crate) source: Source,
    pub(crate) goal: Goal,
    pub(crate) timeout: Option<Duration>,
    pub(crate) stuck_after: Option<Duration>,
    /// When the timeout began to run, if earlier than the wait.
    pub(crate) started: Option<Instant>,
    pub(crate) on_progress: Option<OnProgress>,
    kind: PhantomData<fn() -> K>,
}

type OnProgress = Box<dyn FnMut(&Progress) + Send>;

impl<K, Source> Wait<K, Source> {
    pub(crate) fn new(subjects: Vec<Subject>, source: Source, condition: Condition) -> Self {
        let goal = Goal {
            all_of: vec![condition],
            fail_on: Vec::new(),
            at_least: None,
            check_generation: true,
            rules: Default::default(),
        };
        let (timeout, stuck_after, started, on_progress) = Default::default();
        let kind = PhantomData;
        Self { subjects, source, goal, timeout, stuck_after, started, on_progress, kind }
    }

    /// This must hold too, on the same version of the object.
    pub fn and(mut self, condition: impl IntoCondition<K>) -> Self {
        self.goal.all_of.push(condition.into_condition());
        self
    }

    /// Fails as soon as this holds for any object, with that object's reason and message.
    /// It can be given several times, and wins over success.
    pub fn fail_on(mut self, condition: impl IntoCondition<K>) -> Self {
        self.goal.fail_on.push(condition.into_condition());
        self
    }

    /// One object that meets the condition is enough.
    pub fn any(self) -> Self {
        self.at_least(1)
    }

    /// This many objects must meet the condition, whatever the others do.
    pub fn at_least(mut self, objects: usize) -> Self {
        self.goal.at_least = Some(objects);
        self
    }

    /// Counts a status even if its `observedGeneration` is behind the object's generation.
    pub fn ignore_generation(mut self) -> Self {
        self.goal.check_generation = false;
        self
    }

    /// Fails with [`Timeout`](crate::ErrorKind::Timeout) after this long, saying what is unmet and
    /// whether the view was current. It first lists once more, for up to 2 s. Zero judges the first
    /// complete view and no other. By default there is no timeout.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Counts the [`timeout`](Self::timeout) from this earlier time, so that it covers connecting too.
    pub fn started_at(mut self, time: std::time::Instant) -> Self {
        self.started = Some(time.into());
        self
    }

    /// For [`ready`]: fails once an image pull, a crash loop, the lack of a node, a quota, or a status
    /// that is bad or cannot be read, has held an object up for this long. The default is a minute,
    /// and zero means never.
    ///
    /// A wait without a [`timeout`](Self::timeout) also fails when nothing has changed for ten times
    /// as long, unless an object says that it is busy.
    pub fn stuck_after(mut self, limit: Duration) -> Self {
        self.stuck_after = Some(limit.min(LONGEST_TIMEOUT));
        self
    }

    /// For [`ready`]: judges the kinds of these rules by them. Where two calls have a rule for the
    /// same kind, the later counts.
    #[cfg(feature = "rules")]
    pub fn rules(mut self, rules: Rules) -> Self {
        self.goal.rules.extend(rules);
        self
    }

    /// Calls `report` when there is news, at most five times a second, and as the wait fails.
    pub fn on_progress(mut self, report: impl FnMut(&Progress) + Send + 'static) -> Self {
        self.on_progress = Some(Box::new(report));
        self
    }
}

impl<K: 'static> IntoFuture for Wait<K> {
    type Output = Result<Vec<Object<K>>>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(run::run(self))
    }
}

/// One watch of a wait.
#[derive(Debug)]
pub(crate) struct Subject {
    pub(crate) spec: WatchSpec,
    pub(crate) names: Names,
}

impl From<WatchSpec> for Subject {
    fn from(spec: WatchSpec) -> Self {
        Self { spec, names: Names::new() }
    }
}

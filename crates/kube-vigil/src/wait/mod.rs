//! Waiting for objects to reach a state, through disconnects.
//!
//! ```no_run
//! use k8s_openapi::api::batch::v1::Job;
//! use kube_vigil::{Client, DurationExt, wait::condition};
//!
//! # async fn example(k8s: Client) -> kube_vigil::Result<()> {
//! let build = k8s.kind::<Job>().in_namespace("ci").named("build");
//! build.wait_until(condition("Complete")).fail_on(condition("Failed")).timeout(10.minutes()).await?;
//! # Ok(()) }
//! ```

mod condition;
pub(crate) mod jsonpath;
mod judge;
mod run;
mod status;

use futures_util::future::BoxFuture;
use std::{fmt, marker::PhantomData, time::Duration};

use tokio::time::Instant;

pub use self::condition::{
    Condition, IntoCondition, condition, condition_is, deleted, exists, jsonpath, jsonpath_is,
    phase,
};
use self::judge::Goal;
use crate::{Object, Result, engine::WatchSpec};

/// A wait, made by [`Query::wait_until`](crate::Query::wait_until). Awaiting it gives the objects that met the condition, in
/// the state in which they did. Dropping it closes its watch.
///
/// It fails with [`WaitFailed`](crate::ErrorKind::WaitFailed) if a [`fail_on`](Self::fail_on)
/// holds, or if a named object vanishes without having met the condition.
#[must_use = "nothing is watched until this is awaited"]
pub struct Wait<K> {
    /// The command can name several things, which are judged together.
    pub(crate) specs: Vec<WatchSpec>,
    goal: Goal,
    timeout: Option<Duration>,
    /// When the timeout began to run, if earlier than the wait.
    pub(crate) started: Option<Instant>,
    on_progress: Option<OnProgress>,
    kind: PhantomData<fn() -> K>,
}

type OnProgress = Box<dyn FnMut(&Progress) + Send>;

impl<K> Wait<K> {
    pub(crate) fn new(spec: WatchSpec, condition: Condition) -> Self {
        let goal = Goal {
            all_of: vec![condition],
            fail_on: Vec::new(),
            at_least: None,
            check_generation: true,
        };
        let kind = PhantomData;
        Self { specs: vec![spec], goal, timeout: None, started: None, on_progress: None, kind }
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

    /// Calls `report` when there is news, at most five times a second.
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

impl<K> fmt::Debug for Wait<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { specs, goal, timeout, .. } = self;
        f.debug_struct("Wait")
            .field("queries", specs)
            .field("goal", goal)
            .field("timeout", timeout)
            .finish()
    }
}

/// How far a wait has come. It displays as what is still unmet, and any trouble with the view.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// How many objects meet the condition.
    pub met: usize,
    /// How many do not.
    pub unmet: usize,
    summary: String,
}

impl fmt::Display for Progress {
    /// The cluster chooses part of the text, and it ends up in logs and terminals.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.summary.replace(char::is_control, " "))
    }
}

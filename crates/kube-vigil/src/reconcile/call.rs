//! One call: the finalizer, the user's function, and the limits on both.

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;

use super::{Context, Failure, Next, departure};
use crate::{
    Object,
    lease::Term,
    queue::{Aborted, attempt},
    writes::{CALL, CallScope, LATE_WRITES},
};

type Function<K> =
    Box<dyn Fn(Object<K>, Context) -> BoxFuture<'static, Result<Next, Failure>> + Send + Sync>;

pub(super) struct Calls<K> {
    pub(super) reconcile: Function<K>,
    pub(super) finalizer: Option<Finalizer<K>>,
    pub(super) timeout: Duration,
}

pub(super) struct Finalizer<K> {
    pub(super) name: Arc<str>,
    pub(super) cleanup: Function<K>,
}

pub(super) enum Outcome {
    Succeeded(Next),
    /// The object has gone from the cache. It is news if it still exists with our finalizer, and no
    /// replica has told of that.
    Departed {
        is_news: bool,
    },
    Failed(Failure),
    Aborted(Aborted),
    /// The term ended. Whoever has the next one reconciles every object.
    Cancelled,
}

impl<K> Calls<K> {
    /// The call keeps its Lease from being released until it has ended. There is no object if it has
    /// gone from the cache.
    pub(super) async fn make(
        &self,
        object: Option<Object<K>>,
        cx: Context,
        term: Option<Arc<Term>>,
    ) -> Outcome {
        let scope = CallScope {
            term_began_at: term.as_deref().map(Term::began_at),
            tenant: cx.origin().namespaces.clone().zip(cx.object().namespace().map(Into::into)),
        };
        let call = attempt(Some(self.timeout), || self.steps(object, cx));
        let call = LATE_WRITES.scope(Default::default(), call);
        let call = CALL.scope(scope, call);
        let outcome = match &term {
            Some(term) => term.run(call).await,
            None => Some(call.await),
        };
        match outcome {
            Some(Ok(result)) => result.unwrap_or_else(Outcome::Failed),
            Some(Err(aborted)) => Outcome::Aborted(aborted),
            None => Outcome::Cancelled,
        }
    }

    async fn steps(&self, object: Option<Object<K>>, cx: Context) -> Result<Outcome, Failure> {
        let (object, Finalizer { name, cleanup }) = match (object, &self.finalizer) {
            (Some(object), Some(finalizer)) => (object, finalizer),
            (Some(object), None) => {
                return (self.reconcile)(object, cx).await.map(Outcome::Succeeded);
            }
            (None, Some(Finalizer { name, .. })) => {
                return Ok(Outcome::Departed { is_news: departure::tell(&cx, name).await? });
            }
            (None, None) => return Ok(Outcome::Departed { is_news: false }),
        };
        let next = match (has_finalizer(&object, name), object.is_being_deleted()) {
            (true, false) => {
                if departure::is_told(&object, name) {
                    departure::take_back(&cx).await?;
                }
                (self.reconcile)(object, cx).await?
            }
            (false, false) => {
                // Its event sets off the first real call.
                cx.add_finalizer(name).await?;
                Next::done()
            }
            (true, true) => {
                let next = cleanup(object, cx.clone()).await?;
                if next == Next::done() {
                    cx.remove_finalizer(name).await?;
                }
                next
            }
            (false, true) => Next::done(),
        };
        Ok(Outcome::Succeeded(next))
    }
}

pub(super) fn has_finalizer<K>(object: &Object<K>, name: &str) -> bool {
    object.finalizers().iter().any(|finalizer| finalizer == name)
}

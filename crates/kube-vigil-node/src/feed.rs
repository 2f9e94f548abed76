//! Events, lines and calls, each as JSON.

use std::{
    sync::Arc,
    task::{Poll, Wake},
};

use kube_vigil_host as host;
use napi::{
    bindgen_prelude::*,
    threadsafe_function::{ThreadsafeFunction, ThreadsafeFunctionCallMode},
};
use napi_derive::napi;

use crate::error::or_throw;

#[napi]
pub struct Feed(pub(crate) Arc<host::Feed>);

struct Callback(ThreadsafeFunction<(), (), (), Status, false>);

impl Wake for Callback {
    fn wake(self: Arc<Self>) {
        self.0.call((), ThreadsafeFunctionCallMode::NonBlocking);
    }
}

#[napi]
impl Feed {
    /// `wake` is called when it is worth taking again. It keeps the process alive until the feed ends.
    #[napi(catch_unwind, ts_args_type = "wake: () => void")]
    pub fn wake_by(&self, wake: Function<(), ()>) -> Result<()> {
        self.0.wake_by(Arc::new(Callback(wake.build_threadsafe_function().build()?)).into());
        Ok(())
    }

    /// The next item, or else whether the feed is still open.
    #[napi(catch_unwind)]
    pub fn take(&self, env: &Env) -> Result<Either<String, bool>> {
        match self.0.take() {
            Poll::Ready(Some(item)) => or_throw(env, item).map(Either::A),
            polled => Ok(Either::B(polled.is_pending())),
        }
    }

    #[napi(catch_unwind)]
    pub fn settle(&self, call: i64, failure: Option<String>) {
        self.0.settle(call.cast_unsigned(), failure);
    }
}

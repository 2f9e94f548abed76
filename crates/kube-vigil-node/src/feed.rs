//! Events and calls, each as JSON.

use std::sync::Arc;

use kube_vigil_host as host;
use napi::bindgen_prelude::*;
use napi_derive::napi;

use crate::error::{or_throw, promise};

#[napi]
pub struct Feed(pub(crate) Arc<host::Feed>);

#[napi]
impl Feed {
    #[napi]
    pub async fn next_batch(&self) -> bool {
        self.0.next_batch().await
    }

    #[napi(catch_unwind)]
    pub fn take(&self, env: &Env) -> Result<Option<String>> {
        or_throw(env, self.0.take())
    }

    #[napi(catch_unwind)]
    pub fn next_call<'env>(&self, env: &'env Env) -> Result<PromiseRaw<'env, Option<String>>> {
        let feed = self.0.clone();
        promise(env, async move { feed.next_call().await })
    }

    #[napi(catch_unwind)]
    pub fn done(&self) {
        self.0.done();
    }

    #[napi(catch_unwind)]
    pub fn failed(&self) {
        self.0.failed();
    }
}

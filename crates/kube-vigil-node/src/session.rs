//! A session. Each string that stands for an object is JSON.

use std::{collections::BTreeMap, sync::Arc};

use kube_vigil_host as host;
use napi::bindgen_prelude::*;
use napi_derive::napi;

use crate::{
    error::{SPELLING, or_throw, promise},
    feed::Feed,
    store::Store,
};

#[napi]
pub struct Session(Arc<host::Session>);

#[napi]
impl Session {
    #[napi(constructor, catch_unwind)]
    pub fn new(
        env: &Env,
        #[napi(ts_arg_type = "'watch' | 'cache' | 'wait' | 'dropIn'")] purpose: String,
        kind: String,
        options: String,
        #[napi(ts_arg_type = "NodeJS.ProcessEnv")] variables: BTreeMap<String, String>,
    ) -> Result<Self> {
        let session = host::Session::new(&purpose, &kind, &options, variables, SPELLING);
        Ok(Self(or_throw(env, session)?.into()))
    }

    #[napi(catch_unwind)]
    pub fn watch<'env>(&self, env: &'env Env) -> Result<PromiseRaw<'env, Feed>> {
        let session = self.0.clone();
        promise(env, async move { session.watch().await.map(Feed) })
    }

    #[napi(catch_unwind)]
    pub fn cache<'env>(&self, env: &'env Env) -> Result<PromiseRaw<'env, Store>> {
        let session = self.0.clone();
        promise(env, async move { session.cache().await.map(Store) })
    }

    #[napi(catch_unwind)]
    pub fn subscribe<'env>(
        &self,
        env: &'env Env,
        earlier: Option<&Feed>,
    ) -> Result<PromiseRaw<'env, (Store, Feed)>> {
        let (session, earlier) = (self.0.clone(), earlier.map(|feed| feed.0.clone()));
        promise(env, async move {
            let (store, feed) = session.subscribe(earlier.as_deref()).await?;
            Ok((Store(store), Feed(feed)))
        })
    }

    #[napi(catch_unwind)]
    pub fn wait<'env>(
        &self,
        env: &'env Env,
        conditions: String,
    ) -> Result<PromiseRaw<'env, Vec<String>>> {
        let session = self.0.clone();
        promise(env, async move {
            Ok(session.wait(&conditions).await?.iter().map(host::to_json).collect())
        })
    }

    #[napi(catch_unwind)]
    pub fn health(&self) -> String {
        self.0.health().to_string()
    }

    #[napi]
    pub async fn next_notice(&self) -> Option<String> {
        self.0.next_notice().await.map(|notice| notice.to_string())
    }

    #[napi(catch_unwind)]
    pub fn close(&self) {
        self.0.close();
    }
}

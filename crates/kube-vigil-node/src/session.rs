//! A session. Each string that stands for an object is JSON.

use std::{collections::BTreeMap, sync::Arc};

use kube_vigil_host as host;
use napi::bindgen_prelude::*;
use napi_derive::napi;

use crate::{
    error::{SPELLING, or_throw, promise},
    feed::Feed,
    mirror::Mirror,
    store::Store,
};

#[napi]
pub struct Session(Arc<host::Session>);

#[napi]
impl Session {
    #[napi(constructor, catch_unwind)]
    pub fn new(
        env: &Env,
        #[napi(ts_arg_type = "'watch' | 'cache' | 'wait' | 'logs' | 'handle' | 'dropIn'")] purpose: String,
        subject: String,
        options: String,
        #[napi(ts_arg_type = "NodeJS.ProcessEnv")] variables: BTreeMap<String, String>,
        extra_authorities: String,
    ) -> Result<Self> {
        let node = host::Host { spelling: SPELLING, variables, extra_authorities };
        let session = host::Session::new(&purpose, &subject, &options, node);
        Ok(Self(or_throw(env, session)?.into()))
    }

    #[napi(catch_unwind)]
    pub fn watch<'env>(
        &self,
        env: &'env Env,
        mirror: Option<&Mirror>,
    ) -> Result<PromiseRaw<'env, Feed>> {
        let (session, mirror) = (self.0.clone(), mirror.map(|it| it.0.clone()));
        promise(env, async move { session.watch(mirror).await.map(Feed) })
    }

    #[napi(catch_unwind)]
    pub fn cache<'env>(&self, env: &'env Env) -> Result<PromiseRaw<'env, Store>> {
        let session = self.0.clone();
        promise(env, async move { session.cache().await.map(Store) })
    }

    #[napi(catch_unwind)]
    pub fn subscribe(&self, store: &Store) -> Feed {
        Feed(self.0.subscribe(&store.0, true))
    }

    #[napi(catch_unwind)]
    pub fn call_back<'env>(
        &self,
        env: &'env Env,
        mirror: &Mirror,
    ) -> Result<PromiseRaw<'env, Feed>> {
        let (session, mirror) = (self.0.clone(), mirror.0.clone());
        promise(env, async move { session.call_back(&mirror).await.map(Feed) })
    }

    #[napi(catch_unwind)]
    pub fn logs<'env>(&self, env: &'env Env) -> Result<PromiseRaw<'env, Feed>> {
        let session = self.0.clone();
        promise(env, async move { session.logs().await.map(Feed) })
    }

    #[napi(catch_unwind)]
    pub fn handle<'env>(&self, env: &'env Env) -> Result<PromiseRaw<'env, Feed>> {
        let session = self.0.clone();
        promise(env, async move { session.handle().await.map(Feed) })
    }

    #[napi(catch_unwind)]
    pub fn is_leader(&self) -> bool {
        self.0.is_leader()
    }

    #[napi]
    pub async fn shut_down(&self) {
        self.0.shut_down().await;
    }

    #[napi(catch_unwind)]
    pub fn renew(&self, kubeconfig_text: String) {
        self.0.renew(kubeconfig_text);
    }

    #[napi(catch_unwind)]
    pub fn set_namespaces(&self, env: &Env, names: String) -> Result<()> {
        or_throw(env, self.0.set_namespaces(&names))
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

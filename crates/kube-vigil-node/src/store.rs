//! A cache, which gives each object as JSON.

use kube_vigil_host::{self as host, duration, to_json};
use napi::bindgen_prelude::*;
use napi_derive::napi;

use crate::error::{or_throw, promise};

#[napi]
pub struct Store(pub(crate) host::Store);

#[napi]
impl Store {
    #[napi(catch_unwind)]
    pub fn last_known(&self) -> Store {
        Self(self.0.last_known())
    }

    #[napi(catch_unwind)]
    pub fn get(&self, env: &Env, namespace: String, name: String) -> Result<Found> {
        or_throw(env, self.0.find(|cache| cache.get(&namespace, &name))).map(Found)
    }

    #[napi(catch_unwind)]
    pub fn list(&self, env: &Env, labels: String, namespace: Option<String>) -> Result<Found> {
        let found = self.0.find(|cache| match namespace {
            Some(namespace) => cache.select_in(&namespace, &labels),
            None => cache.select(&labels),
        });
        or_throw(env, found).map(Found)
    }

    #[napi(catch_unwind)]
    pub fn by_index(&self, env: &Env, index: String, key: String) -> Result<Found> {
        or_throw(env, self.0.find(|cache| cache.by_index(&index, &key))).map(Found)
    }

    #[napi(catch_unwind)]
    pub fn size(&self, env: &Env) -> Result<f64> {
        Ok(or_throw(env, self.0.cache.len())? as f64)
    }

    #[napi(catch_unwind)]
    pub fn ensure_fresh(&self, env: &Env, limit: Option<f64>) -> Result<()> {
        let fresh = match limit {
            Some(limit) => self.0.cache.fresh_within(or_throw(env, duration(limit))?),
            None => self.0.cache.fresh(),
        };
        or_throw(env, fresh).map(drop)
    }

    #[napi(catch_unwind)]
    pub fn catch_up<'env>(&self, env: &'env Env, timeout: f64) -> Result<PromiseRaw<'env, ()>> {
        let cache = self.0.cache.clone();
        promise(env, async move { Ok(cache.catch_up(duration(timeout)?).await?) })
    }
}

/// The objects of one read.
#[napi]
pub struct Found(host::Found);

#[napi]
impl Found {
    /// Two objects with the same state are equal.
    #[napi(catch_unwind)]
    pub fn states(&self) -> Vec<String> {
        self.0.states()
    }

    #[napi(catch_unwind)]
    pub fn json(&self, index: u32) -> String {
        to_json(&self.0.objects[index as usize])
    }
}

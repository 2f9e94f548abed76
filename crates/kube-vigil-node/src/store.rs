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
    pub fn get(&self, env: &Env, namespace: String, name: String) -> Result<Option<String>> {
        Ok(or_throw(env, self.0.get(&namespace, &name))?.as_ref().map(to_json))
    }

    #[napi(catch_unwind)]
    pub fn list(
        &self,
        env: &Env,
        labels: String,
        namespace: Option<String>,
    ) -> Result<Vec<String>> {
        let objects = match namespace {
            Some(namespace) => self.0.select_in(&namespace, &labels),
            None => self.0.select(&labels),
        };
        Ok(or_throw(env, objects)?.iter().map(to_json).collect())
    }

    #[napi(catch_unwind)]
    pub fn size(&self, env: &Env) -> Result<f64> {
        Ok(or_throw(env, self.0.len())? as f64)
    }

    #[napi(catch_unwind)]
    pub fn ensure_fresh(&self, env: &Env, limit: Option<f64>) -> Result<()> {
        let fresh = match limit {
            Some(limit) => self.0.fresh_within(or_throw(env, duration(limit))?),
            None => self.0.fresh(),
        };
        or_throw(env, fresh).map(drop)
    }

    #[napi(catch_unwind)]
    pub fn catch_up<'env>(&self, env: &'env Env, timeout: f64) -> Result<PromiseRaw<'env, ()>> {
        let store = self.0.clone();
        promise(env, async move { Ok(store.catch_up(duration(timeout)?).await?) })
    }
}

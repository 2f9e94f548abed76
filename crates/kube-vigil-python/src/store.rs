//! A cache, which gives each object as JSON.

use kube_vigil_host::{self as host, duration, to_json};
use pyo3::prelude::*;

use crate::{
    error::raise,
    process::Local,
    task::{Outcome, Task},
};

#[pyclass(frozen)]
pub(crate) struct Store(pub(crate) Local<host::Store>);

impl Store {
    pub(crate) fn new(store: host::Store) -> Self {
        Self(Local::new(store))
    }
}

#[pymethods]
impl Store {
    fn last_known(&self) -> PyResult<Self> {
        Ok(Self::new(self.0.get()?.last_known()))
    }

    fn get(&self, namespace: &str, name: &str) -> PyResult<Option<String>> {
        Ok(self.0.get()?.cache.get(namespace, name).map_err(raise)?.as_ref().map(to_json))
    }

    fn list(&self, labels: &str, namespace: Option<&str>) -> PyResult<Found> {
        let cache = &self.0.get()?.cache;
        let found = match namespace {
            Some(namespace) => cache.select_in(namespace, labels),
            None => cache.select(labels),
        };
        found.map(Found::new).map_err(raise)
    }

    fn by_index(&self, index: &str, key: &str) -> PyResult<Found> {
        self.0.get()?.cache.by_index(index, key).map(Found::new).map_err(raise)
    }

    fn size(&self) -> PyResult<usize> {
        self.0.get()?.cache.len().map_err(raise)
    }

    fn ensure_fresh(&self, milliseconds: Option<f64>) -> PyResult<()> {
        let cache = &self.0.get()?.cache;
        let fresh = match milliseconds {
            Some(limit) => cache.fresh_within(duration(limit).map_err(raise)?),
            None => cache.fresh(),
        };
        fresh.map(drop).map_err(raise)
    }

    fn catch_up(&self, milliseconds: f64) -> PyResult<Task> {
        let cache = self.0.get()?.cache.clone();
        Ok(Task::start(async move {
            cache.catch_up(duration(milliseconds)?).await?;
            Ok(Outcome::Done)
        })?)
    }
}

/// The objects of one read. Each is converted by a call of its own, so other threads get their turn.
#[pyclass(frozen)]
pub(crate) struct Found(Local<Vec<host::Object>>);

impl Found {
    pub(crate) fn new(objects: Vec<host::Object>) -> Self {
        Self(Local::new(objects))
    }
}

#[pymethods]
impl Found {
    /// `None` past the last.
    fn json(&self, index: usize) -> PyResult<Option<String>> {
        Ok(self.0.get()?.get(index).map(to_json))
    }
}

//! A session. Each string that stands for an object is JSON.

use std::{collections::BTreeMap, sync::Arc};

use kube_vigil_host as host;
use pyo3::prelude::*;

use crate::{
    error::{SPELLING, raise},
    feed::Feed,
    process::Local,
    store::Store,
    task::{Outcome, Task},
};

/// Dropping it closes it.
#[pyclass(frozen)]
pub(crate) struct Session(Local<Arc<host::Session>>);

impl Session {
    fn shared(&self) -> PyResult<Arc<host::Session>> {
        self.0.get().cloned()
    }
}

fn python(variables: BTreeMap<String, String>) -> host::Host {
    host::Host { spelling: SPELLING, variables, extra_authorities: String::new() }
}

#[pymethods]
impl Session {
    #[new]
    fn new(
        purpose: &str,
        subject: &str,
        options: &str,
        variables: BTreeMap<String, String>,
    ) -> PyResult<Self> {
        let session = host::Session::new(purpose, subject, options, python(variables));
        Ok(Self(Local::new(session.map_err(raise)?.into())))
    }

    #[staticmethod]
    fn for_request(
        target: &str,
        options: &str,
        variables: BTreeMap<String, String>,
    ) -> PyResult<Self> {
        let session = host::Session::for_request(target, options, python(variables));
        Ok(Self(Local::new(session.map_err(raise)?.into())))
    }

    fn answer(&self) -> PyResult<Feed> {
        let session = self.shared()?;
        Ok(Feed::start(async move { session.answer().await })?)
    }

    fn watch(&self) -> PyResult<Feed> {
        let session = self.shared()?;
        Ok(Feed::start(async move { session.watch(None).await })?)
    }

    fn logs(&self) -> PyResult<Feed> {
        let session = self.shared()?;
        Ok(Feed::start(async move { session.logs().await })?)
    }

    fn handle(&self) -> PyResult<Feed> {
        let session = self.shared()?;
        Ok(Feed::start(async move { session.handle().await })?)
    }

    fn cache(&self) -> PyResult<Task> {
        let session = self.shared()?;
        Ok(Task::start(async move { session.cache().await.map(Outcome::Store) })?)
    }

    fn subscribe(&self, store: &Store, with_old: bool) -> PyResult<Feed> {
        Ok(Feed::of(self.0.get()?.subscribe(store.0.get()?, with_old))?)
    }

    fn wait(&self, conditions: String) -> PyResult<Task> {
        let session = self.shared()?;
        Ok(Task::start(async move { session.wait(&conditions).await.map(Outcome::Objects) })?)
    }

    fn shut_down(&self) -> PyResult<Task> {
        let session = self.shared()?;
        Ok(Task::start(async move {
            session.shut_down().await;
            Ok(Outcome::Done)
        })?)
    }

    fn is_leader(&self) -> PyResult<bool> {
        Ok(self.0.get()?.is_leader())
    }

    fn is_inherited(&self) -> bool {
        self.0.get().is_err()
    }

    fn renew(&self, kubeconfig_text: String) -> PyResult<()> {
        self.0.get().map(|session| session.renew(kubeconfig_text))
    }

    fn set_namespaces(&self, names: &str) -> PyResult<()> {
        self.0.get()?.set_namespaces(names).map_err(raise)
    }

    fn health(&self) -> PyResult<String> {
        Ok(self.0.get()?.health().to_string())
    }

    /// A child leaves its parent's session alone.
    fn close(&self) {
        let _ = self.0.get().map(|session| session.close());
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.close();
    }
}

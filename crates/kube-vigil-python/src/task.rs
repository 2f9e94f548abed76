//! Work that has one outcome.

use std::{
    io,
    sync::{Arc, OnceLock},
};

use kube_vigil_host as host;
use pyo3::{IntoPyObjectExt, prelude::*};
use tokio::task::JoinHandle;

use crate::{
    bell::Bell,
    error::raise,
    process::{Local, spawn},
    store::{Found, Store},
};

pub(crate) enum Outcome {
    Done,
    Store(host::Store),
    Objects(Vec<host::Object>),
}

/// Dropping it cancels the work.
#[pyclass(frozen)]
pub(crate) struct Task(Local<Running>);

struct Running {
    outcome: Arc<OnceLock<host::Result<Outcome>>>,
    bell: Arc<Bell>,
    task: JoinHandle<()>,
}

impl Task {
    pub(crate) fn start(
        work: impl Future<Output = host::Result<Outcome>> + Send + 'static,
    ) -> io::Result<Self> {
        let (outcome, bell) = (Arc::new(OnceLock::new()), Bell::new()?);
        let task = spawn(work, {
            let (outcome, bell) = (outcome.clone(), bell.clone());
            move |result| {
                outcome.get_or_init(|| result);
                bell.ring_for_good();
            }
        })?;
        Ok(Self(Local::new(Running { outcome, bell, task })))
    }
}

#[pymethods]
impl Task {
    fn bell(&self) -> PyResult<i64> {
        Ok(self.0.get()?.bell.hand_over()?)
    }

    /// `None` until it has ended.
    fn take(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        match self.0.get()?.outcome.get() {
            None => Ok(py.None()),
            Some(Err(error)) => Err(raise(error.clone())),
            Some(Ok(Outcome::Done)) => true.into_py_any(py),
            Some(Ok(Outcome::Store(store))) => Store::new(store.clone()).into_py_any(py),
            Some(Ok(Outcome::Objects(objects))) => Found::new(objects.clone()).into_py_any(py),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.task.abort();
    }
}

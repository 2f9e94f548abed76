//! Events, lines and calls, each as text.

use std::{
    io,
    sync::{Arc, OnceLock},
    task::Poll,
};

use kube_vigil_host as host;
use pyo3::{IntoPyObjectExt, prelude::*};

use crate::{
    bell::Bell,
    error::raise,
    process::{Local, spawn},
};

/// Dropping it closes it.
#[pyclass(frozen)]
pub(crate) struct Feed(Local<Open>);

struct Open {
    started: Arc<OnceLock<host::Result<Arc<host::Feed>>>>,
    bell: Arc<Bell>,
    /// Each later take gives it again, since a Ctrl-C can take an exception's place.
    failure: OnceLock<host::Error>,
}

impl Feed {
    pub(crate) fn start(
        start: impl Future<Output = host::Result<Arc<host::Feed>>> + Send + 'static,
    ) -> io::Result<Self> {
        let open = Open { started: Arc::default(), bell: Bell::new()?, failure: OnceLock::new() };
        let (started, bell) = (open.started.clone(), open.bell.clone());
        spawn(start, move |outcome| {
            if let Ok(feed) = &outcome {
                feed.wake_by(bell.clone().into());
            }
            started.get_or_init(|| outcome);
            bell.ring();
        })?;
        Ok(Self(Local::new(open)))
    }

    pub(crate) fn of(feed: Arc<host::Feed>) -> io::Result<Self> {
        let bell = Bell::new()?;
        feed.wake_by(bell.clone().into());
        let started = OnceLock::from(Ok(feed)).into();
        Ok(Self(Local::new(Open { started, bell, failure: OnceLock::new() })))
    }
}

impl Open {
    fn feed(&self) -> host::Result<Option<&Arc<host::Feed>>> {
        self.started.get().map(|started| started.as_ref().map_err(Clone::clone)).transpose()
    }

    fn take(&self) -> Poll<Option<host::Result<String>>> {
        if let Some(error) = self.failure.get() {
            return Poll::Ready(Some(Err(error.clone())));
        }
        let polled = match self.feed() {
            Ok(feed) => feed.map_or(Poll::Pending, |feed| feed.take()),
            Err(error) => Poll::Ready(Some(Err(error))),
        };
        if let Poll::Ready(Some(Err(error))) = &polled {
            self.failure.get_or_init(|| error.clone());
        }
        if let Poll::Ready(None | Some(Err(_))) = polled {
            self.bell.ring_for_good();
        }
        polled
    }

    fn close(&self) {
        if let Ok(Some(feed)) = self.feed() {
            feed.close();
        }
    }
}

#[pymethods]
impl Feed {
    fn bell(&self) -> PyResult<i64> {
        Ok(self.0.get()?.bell.hand_over()?)
    }

    /// `None` until then.
    fn has_started(&self) -> PyResult<Option<bool>> {
        Ok(self.0.get()?.feed().map_err(raise)?.map(|_| true))
    }

    /// The next item, `None` if there is none yet, or `False` after the end.
    fn take(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        match self.0.get()?.take() {
            Poll::Pending => Ok(py.None()),
            Poll::Ready(None) => false.into_py_any(py),
            Poll::Ready(Some(item)) => item.map_err(raise)?.into_py_any(py),
        }
    }

    fn settle(&self, call: u64, failure: Option<String>) -> PyResult<()> {
        if let Ok(Some(feed)) = self.0.get()?.feed() {
            feed.settle(call, failure);
        }
        Ok(())
    }

    fn close(&self) {
        let _ = self.0.get().map(Open::close);
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.close();
    }
}

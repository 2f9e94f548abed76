//! What belongs to one process. A forked child has its parent's memory, and none of its threads.

use std::{io, panic::AssertUnwindSafe, process, sync::mpsc, time::Duration};

use futures_util::FutureExt;
use kube_vigil_host as host;
use parking_lot::Mutex;
use pyo3::prelude::*;
use tokio::{
    runtime::{Builder, Runtime},
    task::JoinHandle,
};

use crate::error::{aborted, raise};

/// A fork goes ahead after this long, even if our thread is still busy.
const PAUSE_PATIENCE: Duration = Duration::from_secs(2);

/// It is never dropped: that would wait for its thread, which a child lacks.
static RUNTIME: Mutex<Option<(u32, &Runtime)>> = Mutex::new(None);
/// How many forks are under way, and what lets our thread go on when it is dropped.
static PAUSE: Mutex<(usize, Option<mpsc::Sender<()>>)> = Mutex::new((0, None));

/// A value that a forked child may neither use nor drop, since it shares the parent's sockets.
pub(crate) struct Local<T>(u32, Option<T>);

impl<T> Local<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(process::id(), Some(value))
    }

    pub(crate) fn get(&self) -> PyResult<&T> {
        let why = "this belongs to the process that we were forked from; start a new one here";
        self.1.as_ref().filter(|_| self.0 == process::id()).ok_or_else(|| raise(aborted(why)))
    }
}

impl<T> Drop for Local<T> {
    fn drop(&mut self) {
        if self.0 != process::id() {
            std::mem::forget(self.1.take());
        }
    }
}

fn running() -> Option<&'static Runtime> {
    RUNTIME.lock().filter(|(owner, _)| *owner == process::id()).map(|(_, runtime)| runtime)
}

fn runtime() -> io::Result<&'static Runtime> {
    if let Some(runtime) = running() {
        return Ok(runtime);
    }
    // Python takes one event at a time, so one thread is enough to fetch them. No other may be left
    // idle, because at a fork it would be waiting in a queue that the child inherits.
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(1).thread_keep_alive(Duration::ZERO).thread_name("kube-vigil");
    let runtime = Box::leak(Box::new(builder.enable_all().build()?));
    *RUNTIME.lock() = Some((process::id(), runtime));
    Ok(runtime)
}

/// Gives the outcome to `finish`, also after a panic.
pub(crate) fn spawn<T: Send + 'static>(
    work: impl Future<Output = host::Result<T>> + Send + 'static,
    finish: impl FnOnce(host::Result<T>) + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    let work = AssertUnwindSafe(work).catch_unwind();
    Ok(runtime()?.spawn(work.map(|it| finish(it.unwrap_or_else(|_| Err(aborted("it panicked")))))))
}

/// Stops our thread between two tasks, where it holds no lock that a child would inherit.
#[pyfunction]
pub(crate) fn pause() {
    let (forks, pause) = &mut *PAUSE.lock();
    *forks += 1;
    let Some(runtime) = running().filter(|_| pause.is_none()) else { return };
    let ((stopped, has_stopped), (go_on, may_go_on)) = (mpsc::channel::<()>(), mpsc::channel());
    *pause = Some(go_on);
    runtime.spawn(async move {
        drop(stopped);
        let _ = may_go_on.recv();
    });
    let _ = has_stopped.recv_timeout(PAUSE_PATIENCE);
}

/// Call it after the fork, in both processes.
#[pyfunction]
pub(crate) fn resume() {
    let (forks, pause) = &mut *PAUSE.lock();
    if running().is_none() {
        *forks = 0;
        std::mem::forget(pause.take());
    }
    *forks = forks.saturating_sub(1);
    pause.take_if(|_| *forks == 0);
}

//! The extension module under the package in `python/`. It only converts types, to and from
//! kube-vigil-host's.
//!
//! No call blocks or runs Python code, and no thread of ours touches the interpreter. Python waits on
//! a [socket](bell) instead, so Ctrl-C, cancellation, gevent and the interpreter's exit need no care.

mod bell;
mod error;
mod feed;
mod log;
mod process;
mod session;
mod store;
mod task;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        error::Failure,
        feed::Feed,
        log::{listen_to_log, take_log},
        process::{pause, resume},
        session::Session,
        store::{Found, Store},
        task::Task,
    };
}

//! The addon under the npm package in `node/`. It only converts types, to and from kube-vigil-host's.
//!
//! Each synchronous call catches panics, and napi does that for the asynchronous ones.

pub mod error;
pub mod feed;
pub mod mirror;
pub mod session;
pub mod store;

/// JavaScript takes events on one thread, so one is enough to fetch them. With more, an event would
/// wake several.
#[napi_derive::module_init]
fn start_runtime() {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    if let Ok(runtime) = builder.worker_threads(1).thread_name("kube-vigil").enable_all().build() {
        napi::bindgen_prelude::create_custom_tokio_runtime(runtime);
    }
}

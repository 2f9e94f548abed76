//! The addon under the npm package in `node/`. It only converts types, to and from kube-vigil-host's.
//!
//! Each synchronous call catches panics, and napi does that for the asynchronous ones.

pub mod error;
pub mod feed;
pub mod session;
pub mod store;

/// By default there would be a thread for each of the node's cores, whatever the pod's limit.
#[napi_derive::module_init]
fn start_runtime() {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    if let Ok(runtime) = builder.worker_threads(2).thread_name("kube-vigil").enable_all().build() {
        napi::bindgen_prelude::create_custom_tokio_runtime(runtime);
    }
}

//! The addon under the npm package in `node/`, whose `native.ts` has these types.
//!
//! It decides nothing. Settings come in as JSON, and objects go out as JSON when JavaScript asks
//! for them. Each synchronous call catches panics, and napi does that for the asynchronous ones.

pub mod connection;
pub mod feed;
mod lookup;
pub mod monitor;
pub mod query;
pub mod store;

use std::time::Duration;

use serde::{Serialize, de::DeserializeOwned};
use serde_json::json;

type Object = kube_vigil::Object<serde_json::Value>;

/// By default there would be a thread for each of the node's cores, whatever the pod's limit.
#[napi_derive::module_init]
fn start_runtime() {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    if let Ok(runtime) = builder.worker_threads(2).thread_name("kube-vigil").enable_all().build() {
        napi::bindgen_prelude::create_custom_tokio_runtime(runtime);
    }
}

/// A JavaScript error can carry only a message from here, so that is the error's JSON.
fn thrown(error: impl Serialize) -> napi::Error {
    napi::Error::from_reason(json!(error).to_string())
}

fn invalid(message: impl ToString) -> napi::Error {
    thrown(json!({"kind": kube_vigil::ErrorKind::InvalidInput, "message": message.to_string()}))
}

fn parse<T: DeserializeOwned>(json: &str) -> napi::Result<T> {
    // By way of a tree, so that the message names no line of a text that the user never saw.
    serde_json::from_str(json).and_then(serde_json::from_value).map_err(invalid)
}

fn duration(name: &str, milliseconds: f64) -> napi::Result<Duration> {
    Duration::try_from_secs_f64(milliseconds / 1000.0).map_err(|_| {
        invalid(format!("{name} must be a number of milliseconds, not {milliseconds}"))
    })
}

fn text(object: &Object) -> String {
    String::from_utf8_lossy(&object.json()).into_owned()
}

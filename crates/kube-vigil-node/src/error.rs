//! Errors as instances of the package's own class. Others, such as a panic's, stay plain errors.

use heck::ToLowerCamelCase;
use kube_vigil_host as host;
use napi::bindgen_prelude::*;
use napi_derive::napi;

pub(crate) const SPELLING: host::Spelling = str::to_lower_camel_case;

type Factory = FunctionRef<String, Unknown<'static>>;

/// `make` gets the JSON of each error's details, and gives what is thrown. Each thread sets its own.
#[napi(catch_unwind, ts_args_type = "make: (details: string) => Error")]
pub fn set_error_factory(env: &Env, make: Factory) -> Result<()> {
    env.set_instance_data(make, (), |_| {})
}

pub(crate) fn or_throw<T>(
    env: &Env,
    outcome: std::result::Result<T, impl Into<host::Error>>,
) -> Result<T> {
    outcome.or_else(|error| {
        let details = error.into().details(SPELLING).to_string();
        let make =
            env.get_instance_data::<Factory>()?.ok_or_else(|| Error::from_reason(&details))?;
        Err(make.borrow_back(env)?.call(details)?.into())
    })
}

/// An `async fn` would make its error on another thread, where it can have only a message.
pub(crate) fn promise<T: ToNapiValue + Send + 'static>(
    env: &Env,
    work: impl Future<Output = host::Result<T>> + Send + 'static,
) -> Result<PromiseRaw<'_, T>> {
    env.spawn_future_with_callback(async { Ok(work.await) }, or_throw)
}

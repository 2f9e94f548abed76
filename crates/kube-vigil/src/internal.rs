//! For `kubectl-vigil` alone, which is released together with this crate. It promises no stability.

use std::borrow::Cow;

use crate::Object;
pub use crate::watch::relay::{Relay, RelayRequest, Relayed, relay};

/// An object as valid JSON on one line.
pub fn json<K>(object: &Object<K>) -> Cow<'_, [u8]> {
    object.json()
}

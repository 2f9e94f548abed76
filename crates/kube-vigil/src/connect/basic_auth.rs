//! HTTP Basic authentication, for servers, proxies and identity providers.

use base64::{Engine, prelude::BASE64_STANDARD};
use http::HeaderValue;

pub(super) fn basic_authorization(user: &str, password: &str) -> HeaderValue {
    let encoded = BASE64_STANDARD.encode(format!("{user}:{password}"));
    let mut value =
        HeaderValue::try_from(format!("Basic {encoded}")).expect("base64 is valid in a header");
    value.set_sensitive(true);
    value
}

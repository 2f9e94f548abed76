//! Counts the requests of all clients in the process, for the metrics.

use std::collections::BTreeMap;

use http::{Method, StatusCode, Uri};
use parking_lot::Mutex;

/// By the server's host, the method, and the status if there was an answer.
pub(crate) type Tally = BTreeMap<(String, &'static str, Option<StatusCode>), u64>;

static TALLY: Mutex<Tally> = Mutex::new(BTreeMap::new());

/// A relay's clients choose the method, so all others count as one.
const METHODS: [&str; 6] = ["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD"];

pub(super) fn count(uri: &Uri, method: &Method, status: Option<StatusCode>) {
    let host = uri.authority().map(ToString::to_string).unwrap_or_default();
    let method = METHODS.into_iter().find(|known| method == known).unwrap_or("OTHER");
    *TALLY.lock().entry((host, method, status)).or_default() += 1;
}

pub(crate) fn requests_so_far() -> Tally {
    TALLY.lock().clone()
}

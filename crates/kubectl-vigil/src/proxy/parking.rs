//! Keeps an audited watch running from the end of a client's request to its next one.
//!
//! Clients ask anew every few minutes. A new relay knows nothing of what the last one passed on,
//! so it could not notice what the server withheld from that one.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use http::{HeaderName, HeaderValue, header};
use kube_vigil::relay::{Relay, RelayRequest};
use parking_lot::Mutex;
use tokio::time::sleep;

const KEPT_FOR: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Parking(Mutex<Places>);

#[derive(Default)]
struct Places {
    parked: BTreeMap<u64, Parked>,
    next_key: u64,
}

struct Parked {
    relay: Relay,
    request: RelayRequest,
    reached: Reached,
}

/// The versions from which a client that has had all that was sent may resume.
#[derive(Default)]
pub struct Reached {
    event: Option<String>,
    /// One since that event. Not every client heeds bookmarks.
    bookmark: Option<String>,
}

impl Reached {
    pub fn event(&mut self, version: &str) {
        *self = Self { event: Some(version.to_owned()), bookmark: None };
    }

    pub fn bookmark(&mut self, object: &[u8]) {
        let object: serde_json::Value = serde_json::from_slice(object).unwrap_or_default();
        self.bookmark = object["metadata"]["resourceVersion"].as_str().map(str::to_owned);
    }

    fn holds(&self, version: &str) -> bool {
        [&self.event, &self.bookmark].into_iter().flatten().any(|reached| reached == version)
    }
}

impl Parking {
    pub fn park(self: &Arc<Self>, relay: Relay, request: RelayRequest, reached: Reached) {
        // The runtime may be shutting down.
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        let mut places = self.0.lock();
        places.next_key += 1;
        let (this, key) = (Arc::clone(self), places.next_key);
        places.parked.insert(key, Parked { relay, request, reached });
        drop(places);
        runtime.spawn(async move {
            sleep(KEPT_FOR).await;
            this.0.lock().parked.remove(&key);
        });
    }

    /// A relay whose next event is the first after the version that `request` gives.
    pub fn take(&self, request: &RelayRequest) -> Option<(Relay, Reached)> {
        let version = request.version.as_deref()?;
        let fits =
            |_: &u64, it: &mut Parked| it.reached.holds(version) && is_same(&it.request, request);
        let (_, parked) = self.0.lock().parked.extract_if(.., fits).next()?;
        Some((parked.relay, parked.reached))
    }
}

fn is_same(one: &RelayRequest, other: &RelayRequest) -> bool {
    one.path == other.path
        && one.label_selector == other.label_selector
        && one.field_selector == other.field_selector
        && one.parameters == other.parameters
        && telling_headers(one).eq(telling_headers(other))
}

/// Those that decide who asks, and what form the events have.
fn telling_headers(request: &RelayRequest) -> impl Iterator<Item = (&HeaderName, &HeaderValue)> {
    let is_telling = |name: &HeaderName| {
        [header::ACCEPT, header::USER_AGENT].contains(name)
            || name.as_str().starts_with("impersonate-")
    };
    let mut headers: Vec<_> = request.headers.iter().filter(|(name, _)| is_telling(name)).collect();
    headers.sort_by_key(|(name, _)| name.as_str());
    headers.into_iter()
}

//! What to do when the server stops serving the API version that a watch uses.

use std::task::{Context, Poll};

use futures_util::{FutureExt, future::BoxFuture};

use crate::{ApiKind, Client};

/// Asks discovery for the kind's preferred version, one look-up at a time.
#[derive(Default)]
pub(super) struct Rediscovery(Option<BoxFuture<'static, Option<ApiKind>>>);

impl Rediscovery {
    pub(super) fn start(&mut self, client: &Client, kind: &ApiKind) {
        let (client, kind) = (client.clone(), kind.clone());
        self.0.get_or_insert_with(|| {
            let look_up = async move {
                let name = format!("{}.{}", kind.plural(), kind.group());
                let found = client.resolve_names([name], false).await.ok()?.pop()?;
                let is_successor = (found.group(), found.kind()) == (kind.group(), kind.kind())
                    && found.api_version() != kind.api_version();
                is_successor.then_some(found)
            };
            look_up.boxed()
        });
    }

    /// The same kind at another version, once that has been found.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Option<ApiKind> {
        let Poll::Ready(found) = self.0.as_mut()?.poll_unpin(cx) else { return None };
        self.0 = None;
        found
    }
}

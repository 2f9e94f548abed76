//! A watch that ends at a set time, as one with the server's `timeoutSeconds` does.

use std::{task::Poll, time::Duration};

use futures_util::{FutureExt, Stream, StreamExt, stream};
use kube_vigil::{ErrorKind, State, Watch};
use serde_json::Value;
use tokio::time::{sleep, timeout};

use crate::{Error, Event, Result};

/// A slow program can hold up the end of the first sync, which then gets this much longer.
const SYNC_GRACE: Duration = Duration::from_secs(5);

/// A clean end says that all is well, and that the program has had all that came. So it waits until
/// no event does, and there is an error in its place unless the watch was live.
pub(crate) fn end_after(
    mut watch: Watch<Value>,
    left: Duration,
) -> impl Stream<Item = Result<Event>> {
    let (monitor, timer) = (watch.monitor(), sleep(left));
    let verdict = async move {
        timer.await;
        let settled = monitor.until(|it| it.state != State::Syncing || it.objects == 0);
        let _ = timeout(SYNC_GRACE, settled).await;
        let state = monitor.health().state;
        (state != State::Live).then(|| not_live(state))
    };
    let (mut verdict, mut end) = (verdict.boxed().fuse(), None);
    stream::poll_fn(move |cx| {
        if let Poll::Ready(error) = verdict.poll_unpin(cx) {
            end = Some(error);
        }
        match (watch.poll_next_unpin(cx), &mut end) {
            (Poll::Pending, Some(error)) => Poll::Ready(error.take().map(Err)),
            (polled, _) => polled.map_err(Error::from),
        }
    })
}

pub(crate) fn not_live(state: State) -> Error {
    let state = format!("{state:?}").to_lowercase();
    Error::Host(ErrorKind::Stale, format!("the watch was {state} at its timeout"))
}

//! How a consumer stands on the engine.

use std::task::{Context, Poll};

use kube_vigil_proto::{Basis, Scanned, Time};

use super::{Change, Monitor};
use crate::{Error, object::Incoming};

/// What the engine hands to a sink, in order.
pub(crate) enum Delivery<'a> {
    Change(Change<Incoming<'a>>),
    /// Until `ListEnded`, the events so far add up to no state that the server ever had. It comes
    /// again if the list has to start over.
    ListStarted,
    ListEnded,
    /// The initial state is complete. It comes once.
    Synced,
    /// Everything up to this version has been delivered, and a watch could resume from it.
    Reached(&'a str),
    /// The view's age has changed. This speaks of the deliveries before it.
    Claimed {
        /// The server's version at the time that the view is current as of, or empty.
        version: &'a str,
        /// By [`Monitor::now`](super::Monitor::now). `None` if the view is not current now.
        current_until: Option<Time>,
        basis: Option<Basis>,
    },
    /// A list or an audit has compared all that was delivered with the server's state.
    Verified,
    /// What was delivered may be of a history that etcd has abandoned.
    RolledBack,
    Bookmark(&'a Scanned<'a>),
    /// Headers, some of which are warnings.
    Warnings(&'a http::HeaderMap),
}

/// Its methods run on the engine's task, and must not block.
pub(crate) trait Sink: Send + 'static {
    fn deliver(&mut self, delivery: Delivery<'_>);

    /// Takes the place of `deliver` where a query has several namespaces. Their lists, versions and
    /// proofs each speak of one namespace, and so are dropped unless the sink keeps them apart.
    fn deliver_from(&mut self, _namespace: &str, delivery: Delivery<'_>) {
        if let Delivery::Change(_) | Delivery::Warnings(_) = delivery {
            self.deliver(delivery);
        }
    }

    /// One of several namespaces has joined, and this is its watch.
    fn join(&mut self, _namespace: &str, _watch: &Monitor) {}

    /// The deletions that follow in such a namespace are those of its leaving.
    fn begin_leave(&mut self, _namespace: &str) {}

    /// Such a namespace has left. This ends a list that has deleted all its objects.
    fn leave(&mut self, _namespace: &str) {}

    /// Each of several namespaces has synced, or has shown that it cannot. `Synced` waits for all.
    fn get_underway(&mut self) {}

    /// Nothing more is waiting to be delivered right now.
    fn flush(&mut self) {}

    /// While this is pending the engine reads nothing, and counts the time as consumer lag. It is
    /// asked between chunks, so a full sink still gets the rest of one.
    fn poll_ready(&mut self, _cx: &mut Context<'_>) -> Poll<()> {
        Poll::Ready(())
    }

    /// Called once, last. There is no error if the watch was closed.
    fn end(&mut self, error: Option<Error>);
}

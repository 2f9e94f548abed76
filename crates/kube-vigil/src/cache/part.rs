//! What a cache keeps for each of its watches: one, or one for each of several namespaces.

use kube_vigil_proto::version::has_reached;
use parking_lot::Mutex;

use super::unseen::UnseenWrites;
use crate::Monitor;

pub(super) struct Part {
    pub(super) monitor: Monitor,
    pub(super) position: Mutex<Position>,
    pub(super) unseen: Mutex<UnseenWrites>,
}

/// How far the watch has come.
#[derive(Default)]
pub(super) struct Position {
    pub(super) streamed: String,
    /// The server's version at the last proof, which the stream need not have reached.
    pub(super) proven: String,
}

impl Part {
    pub(super) fn new(monitor: Monitor) -> Self {
        Self { monitor, position: Mutex::default(), unseen: Mutex::default() }
    }

    pub(super) fn has_reached(&self, version: &str) -> bool {
        let Position { streamed, proven } = &*self.position.lock();
        has_reached(streamed, version) || has_reached(proven, version)
    }
}

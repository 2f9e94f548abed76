//! Drives the state machine with tokio.

#[derive(Clone, Debug, Default)]
pub(crate) struct Options {}

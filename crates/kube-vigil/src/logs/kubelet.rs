//! The kubelet's words for its failures. Nothing else here depends on them.

use crate::{Error, ErrorKind};

const UNPARSABLE: &str = "failed to get parse function";
/// A kubelet sends its head before it opens the log. So it can tell of a failure only in the body
/// of a 200, with no timestamp and no newline.
const FAILURES: [&str; 13] = [
    "context cancel",
    "failed to create fsnotify watcher",
    UNPARSABLE,
    "failed to open log file",
    "failed to read log file",
    "failed to reset seek in log file",
    "failed to seek ",
    "failed to tail ",
    "failed to try resolving symlinks",
    "failed to watch ",
    "rpc error",
    "unable to retrieve container logs",
    "unexpected stream type",
];

pub(super) fn is_failure(text: &[u8]) -> bool {
    FAILURES.iter().any(|words| text.starts_with(words.as_bytes()))
}

/// The kubelet has no such log at present.
pub(super) fn is_refusal(error: &Error) -> bool {
    matches!(error.code(), Some(400 | 404)) || error.kind() == ErrorKind::BadData
}

/// The first record that was asked for is in no format that the kubelet knows.
pub(super) fn is_unparsable(error: &Error) -> bool {
    error.to_string().contains(UNPARSABLE)
}

/// Some kubelets end a stream like this when the container was removed after its last line.
pub(super) fn is_container_removed(error: &Error) -> bool {
    error.to_string().contains("code = NotFound")
}

//! One line of a log, as a program gets it.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;

/// One line of a container's log.
#[derive(Clone, Debug)]
pub struct LogLine {
    origin: Arc<Origin>,
    bytes: Bytes,
    is_cut: bool,
    /// Made on request, for a line that is not UTF-8.
    lossy: OnceLock<String>,
}

#[derive(Clone, Debug)]
pub(super) struct Origin {
    pub(super) namespace: String,
    pub(super) pod: String,
    pub(super) container: String,
}

impl Origin {
    pub(super) fn describe(&self) -> String {
        format!("container {} of pod {}", self.container, self.pod)
    }
}

impl LogLine {
    pub(super) fn new(origin: &Arc<Origin>, bytes: Bytes, is_cut: bool) -> Self {
        Self { origin: origin.clone(), bytes, is_cut, lossy: OnceLock::new() }
    }

    /// The pod's namespace.
    pub fn namespace(&self) -> &str {
        &self.origin.namespace
    }

    /// The pod's name.
    pub fn pod(&self) -> &str {
        &self.origin.pod
    }

    /// The container's name.
    pub fn container(&self) -> &str {
        &self.origin.container
    }

    /// What the container wrote, with the line's ending. A run's last line may have none.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The line without its ending, and with any control characters that the container wrote.
    /// What is not UTF-8 becomes U+FFFD.
    pub fn text(&self) -> &str {
        let bytes = self.bytes();
        let line = bytes.strip_suffix(b"\r\n").or(bytes.strip_suffix(b"\n")).unwrap_or(bytes);
        str::from_utf8(line)
            .unwrap_or_else(|_| self.lossy.get_or_init(|| String::from_utf8_lossy(line).into()))
    }

    /// A line of more than 1 MiB arrives in pieces. This tells that the container's next one goes
    /// on with the same line.
    pub fn is_cut(&self) -> bool {
        self.is_cut
    }
}

//! What an error means for the next attempt. Everything that retries asks here.

use kube_vigil_proto::Failure;

use crate::{Error, ErrorKind};

impl Error {
    /// Whether the same request may work later, with nobody's help, as after an outage or a 429. A
    /// 401 or a 403 does not pass by itself.
    pub fn is_transient(&self) -> bool {
        match classify(self) {
            // Such an error may quote the answer that led to it, and is final all the same.
            _ if self.status().is_some() && self.kind() != ErrorKind::Api => false,
            Failure::Expired => false,
            failure => !failure.is_permanent(),
        }
    }
}

/// Whether the request or its answer was lost on the way. A timeout may be a dial's or a PING's.
pub(crate) fn is_link_fault(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Network | ErrorKind::Timeout)
}

/// The error as the state machine sees it.
pub(crate) fn classify(error: &Error) -> Failure {
    let Some(status) = error.status() else {
        let is_link = is_link_fault(error) || error.kind() == ErrorKind::BadData;
        return if is_link { Failure::Network } else { Failure::Setup };
    };
    // The watch cache says the first two, though not always both, and etcd the last.
    let is_too_new = status.causes.iter().any(|cause| cause.reason == "ResourceVersionTooLarge")
        || status.message.to_lowercase().contains("too large resource version")
        || status.message.contains("future revision");
    let retry_after = status.retry_after;
    match status.code {
        410 => Failure::Expired,
        _ if is_too_new => Failure::TooNew,
        502..=504 if status.reason.is_empty() => Failure::Gateway { retry_after },
        code => Failure::Refused { code, retry_after },
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Status;

    #[test]
    fn only_load_outages_and_lost_answers_pass_by_themselves() {
        let refusal = |code| Error::from_status(Status { code, ..Status::default() });
        for code in [408, 429, 500, 502, 503, 504] {
            assert!(refusal(code).is_transient(), "{code}");
        }
        for code in [302, 400, 401, 403, 404, 410, 422] {
            assert!(!refusal(code).is_transient(), "{code}");
        }
        assert!(!refusal(503).with_kind(ErrorKind::UnknownKind).is_transient());
        assert!(Error::new(ErrorKind::Network, "reset").is_transient());
        assert!(!Error::new(ErrorKind::Certificate, "untrusted").is_transient());
    }
}

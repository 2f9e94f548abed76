//! How the program ends: exit codes, and errors with a cause and a remedy.

use std::fmt::Display;

use kube_vigil::{Error, ErrorKind, Reason};

use crate::terminal;

pub const DONE: u8 = 0;
pub const ERROR: u8 = 1;
pub const USAGE: u8 = 2;
pub const WAIT_FAILED: u8 = 3;
pub const TIMEOUT: u8 = 4;
pub const LINES_MISSING: u8 = 5;

/// What a subcommand returns: an exit code with nothing more to say, or a failure to report.
pub type Outcome = Result<u8, Failure>;

#[derive(Debug)]
pub struct Failure {
    code: u8,
    cause: String,
    remedy: Option<String>,
}

impl Failure {
    pub fn new(code: u8, cause: impl Display) -> Self {
        Self { code, cause: cause.to_string(), remedy: None }
    }

    pub fn error(cause: impl Display) -> Self {
        Self::new(ERROR, cause)
    }

    pub fn usage(cause: impl Display) -> Self {
        Self::new(USAGE, cause)
    }

    pub fn remedy(self, remedy: impl Display) -> Self {
        Self { remedy: Some(remedy.to_string()), ..self }
    }

    pub fn code(&self) -> u8 {
        self.code
    }

    pub fn cause(&self) -> &str {
        &self.cause
    }

    /// Tells the user, and gives the exit code.
    pub fn report(self) -> u8 {
        terminal::say_last("error", &self.cause);
        if let Some(remedy) = self.remedy {
            terminal::say_last("hint", &remedy);
        }
        self.code
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let code = match error.kind() {
            ErrorKind::InvalidInput => USAGE,
            ErrorKind::WaitFailed => WAIT_FAILED,
            _ => ERROR,
        };
        let remedy = remedy(&error).map(Into::into);
        Self { code, cause: with_flags(error).to_string(), remedy }
    }
}

/// The library names an option by its method, and our users know it by its flag.
pub fn with_flags(error: Error) -> Error {
    error.respell(|method| match method {
        "impersonate" => "--as".into(),
        _ => format!("--{}", method.replace('_', "-")),
    })
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        let remedy = error.downcast_ref().and_then(remedy).map(Into::into);
        // The library's text already has that of its sources.
        let links =
            error.chain().position(|link| link.is::<Error>()).map_or(usize::MAX, |at| at + 1);
        let texts: Vec<_> = error.chain().take(links).map(ToString::to_string).collect();
        Self { code: ERROR, cause: texts.join(": "), remedy }
    }
}

fn remedy(error: &Error) -> Option<&'static str> {
    Some(match (error.kind(), error.status().map(|status| status.code)) {
        (ErrorKind::Config, _) => {
            "check the kubeconfig, or choose one with --kubeconfig and --context"
        }
        (ErrorKind::Credentials, _) | (_, Some(401)) => {
            "log in to the cluster again, or check --token and the kubeconfig's user"
        }
        (ErrorKind::Certificate, _) => {
            "check the kubeconfig's certificates, or give --certificate-authority or --tls-server-name"
        }
        _ if error.reason() == Some(&Reason::CheckpointLocked) => {
            "stop the other process first: with a file each, both would handle every event"
        }
        (ErrorKind::Checkpoint, _) => {
            "mend the cause and start again, or give --state a new file to start over"
        }
        (ErrorKind::UnknownKind, _) => "`kubectl api-resources` lists what this server has",
        (ErrorKind::VersionExpired, _) => {
            "leave out --resource-version, or add --relist-if-expired to start from the current state"
        }
        (_, Some(403)) if error.status().is_some_and(|it| it.message.starts_with("leases.")) => {
            "--leader-elect needs get, create, update, list and watch on leases"
        }
        (_, Some(403)) => {
            "watching needs the verbs list and watch; `kubectl auth can-i --list` shows yours"
        }
        (_, Some(400)) if error.status().is_some_and(|status| status.reason.is_empty()) => {
            "no API server answered this: check the server's scheme, host and port"
        }
        (_, Some(400 | 422)) => "check --selector, --field-selector and --resource-version",
        (_, Some(405)) => "`kubectl api-resources --verbs=list,watch` lists what can be watched",
        _ => return None,
    })
}

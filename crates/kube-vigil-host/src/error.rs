//! The library's errors, and those that arise here.

use kube_vigil::ErrorKind;
use serde_json::{Value, json};

use crate::Spelling;

/// The result of every fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong.
#[derive(Clone, Debug)]
pub enum Error {
    /// The library failed. Its message may name an option as Rust does.
    Library(kube_vigil::Error),
    /// This crate failed, with this message.
    Host(ErrorKind, String),
}

impl Error {
    /// Its `kind` and `message`, and the server's `status` if there is one.
    pub fn details(self, spelling: Spelling) -> Value {
        match self {
            Self::Library(error) => json!(error.respell(spelling)),
            Self::Host(kind, message) => json!({"kind": kind, "message": message}),
        }
    }
}

impl From<kube_vigil::Error> for Error {
    fn from(error: kube_vigil::Error) -> Self {
        Self::Library(error)
    }
}

pub(crate) fn invalid(message: impl ToString) -> Error {
    Error::Host(ErrorKind::InvalidInput, message.to_string())
}

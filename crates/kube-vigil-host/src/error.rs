//! The library's errors, and those that arise here.

use kube_vigil::{ErrorKind, wait::Entry};
use serde_json::{Value, json};

use crate::Spelling;

/// The result of every fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong.
#[derive(Clone, Debug)]
pub enum Error {
    /// The library failed. Its message may name an option as Rust does.
    Library(kube_vigil::Error),
    /// A wait failed, with its objects standing so.
    Wait(kube_vigil::Error, Vec<Entry>),
    /// This crate failed, with this message.
    Host(ErrorKind, String),
}

impl Error {
    /// Its `kind` and `message`, the server's `status` if there is one, and a wait's `objects`.
    pub fn details(self, spelling: Spelling) -> Value {
        match self {
            Self::Library(error) => json!(error.respell(spelling)),
            Self::Wait(error, objects) => {
                let mut details = json!(error.respell(spelling));
                details["objects"] = json!(objects);
                details
            }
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

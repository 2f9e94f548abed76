//! Tells the user why the lookup of a kind takes long.

use kube_vigil::{Error, ErrorKind};

use crate::terminal;

/// A listener that tells each cause once.
pub fn tell_of_retries() -> impl FnMut(&Error) + Send {
    let mut told = String::new();
    move |error| {
        let line = match error.kind() {
            ErrorKind::UnknownKind => format!("waiting for a CRD: {error}"),
            _ => format!("{error}; retrying"),
        };
        if line != told {
            terminal::say(&line);
            told = line;
        }
    }
}

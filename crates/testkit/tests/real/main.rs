//! The other crates' tests trust these tools, so each fault is shown to really happen.

mod assets;
#[cfg(unix)]
mod cleanup;
mod faults;
mod plane;

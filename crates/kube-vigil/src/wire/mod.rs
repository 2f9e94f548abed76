//! What goes over HTTP: which format to ask for, which one came, and errors.
//!
//! Framing, scanning and protobuf need no I/O, and are in `kube-vigil-proto`.

pub(crate) mod media;
pub(crate) mod status;
pub(crate) mod table;

//! All that knows a format.

pub(crate) mod status;

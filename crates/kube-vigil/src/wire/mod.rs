//! All that knows a format.

pub(crate) mod line;
pub(crate) mod status;

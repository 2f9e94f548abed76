//! Where events wait for their consumer.

mod bounded;

pub(crate) use self::bounded::Queue;

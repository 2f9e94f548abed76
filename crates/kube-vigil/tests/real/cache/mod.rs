//! The cache, through the public API.

mod freshness;
mod reading;
mod subscribers;

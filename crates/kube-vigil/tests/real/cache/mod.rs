//! The cache, through the public API.

mod age;
mod freshness;
mod reading;
mod refusals;
mod subscribers;

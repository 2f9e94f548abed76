//! The cache, through the public API.

mod age;
mod freshness;
mod mirror;
mod reading;
mod refusals;
mod slow_link;
mod subscribers;

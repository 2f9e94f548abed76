//! One watcher, its network and its server, on a simulated clock.

mod cluster;
mod faults;
mod network;
mod oracle;
mod setup;
mod store;
mod world;

use std::time::Duration;

pub use cluster::{Reads, refused};
pub use faults::{Fault, Trouble};
pub use setup::{Bend, Bookmarks, Front, Setup, Streaming};
pub use world::World;

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub const fn millis(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

pub fn between(rng: &mut fastrand::Rng, least: Duration, most: Duration) -> Duration {
    least + (most - least).mul_f64(rng.f64())
}

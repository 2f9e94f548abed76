//! The other crates' tests trust these tools, so each fault is shown to really happen.

mod plane;

//! A watch's health and notices.

use kube_vigil::{Notice, Notices};
use napi_derive::napi;
use serde_json::json;
use tokio::sync::Mutex;

#[napi]
pub struct Monitor {
    watch: kube_vigil::Monitor,
    notices: Mutex<Notices>,
}

#[napi]
impl Monitor {
    pub(crate) fn new(watch: kube_vigil::Monitor) -> Self {
        Self { notices: watch.notices().into(), watch }
    }

    #[napi(catch_unwind)]
    pub fn health(&self) -> String {
        json!(self.watch.health()).to_string()
    }

    /// None once the watch has ended. While a call is pending, the process stays alive.
    #[napi]
    pub async fn next_notice(&self) -> Option<String> {
        let mut notices = self.notices.lock().await;
        loop {
            match notices.next().await? {
                // These are routine, and would wake the event loop for nothing.
                Notice::VersionAdvanced { .. } | Notice::Bookmark { .. } => {}
                notice => return Some(json!(notice).to_string()),
            }
        }
    }
}

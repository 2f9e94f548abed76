//! The example operator in a scenario. It is judged by what it has made of the server's objects.

use super::Lab;
use super::link::Link;
use super::scenario::Scenario;
use super::table::Cell;
use crate::websites::Websites;
use anyhow::Result;
use parking_lot::Mutex;
use std::net::SocketAddr;
use std::time::{Duration, Instant};
use testkit::{ControlPlane, Process, User};

pub struct Operator {
    pub sites: Websites,
    pub link: Link,
    pub user: User,
    process: Mutex<Process>,
}

impl Operator {
    pub async fn start(
        lab: &Lab,
        plane: &ControlPlane,
        upstream: SocketAddr,
        scenario: Scenario,
    ) -> Result<Self> {
        let (sites, user) = (Websites::new(plane).await, plane.superuser());
        for number in 0..10 {
            sites.create(&format!("site-{number}")).await;
        }
        let link = Link::start(plane, upstream, scenario.route()).await?;
        let kubeconfig = plane.kubeconfig_in(link.entrance, &user.token, &sites.namespace);
        let log = lab.logs.join(format!("{scenario}-operator.log"));
        std::fs::write(&log, "")?;
        let process = Process::logged(&mut plane.command(&lab.operator, &kubeconfig), &log)?;
        Ok(Self { sites, link, user, process: process.into() })
    }

    /// The seconds from `since` until every site is right.
    pub async fn recovery(&self, since: Instant, cutoff: Duration) -> Cell {
        loop {
            let is_right = self.sites.wrong().await.is_empty();
            if self.process.lock().exited().is_some() {
                return Cell::Exited;
            } else if is_right {
                return Cell::Seconds(since.elapsed().as_secs_f64());
            } else if since.elapsed() > cutoff {
                return Cell::Over(cutoff);
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }
}

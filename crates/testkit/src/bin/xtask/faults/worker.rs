//! A client that prints no events. It is judged by what it has made of the server's objects.

use super::Lab;
use super::client::Client;
use super::controller::Duty;
use super::link::Link;
use super::scenario::Scenario;
use super::table::Cell;
use crate::websites::Websites;
use anyhow::Result;
use parking_lot::Mutex;
use std::net::SocketAddr;
use std::time::{Duration, Instant};
use testkit::{ControlPlane, Process, User};
use tokio::time::sleep;

/// A controller may get its work done, and then still exit over a Lease that it could not renew.
const LEASE_DURATION: Duration = Duration::from_secs(15);

pub struct Worker {
    pub client: Client,
    pub link: Link,
    pub user: User,
    pub started: Instant,
    work: Work,
    process: Mutex<Process>,
}

enum Work {
    Sites(Websites),
    Duty(Duty),
}

impl Worker {
    pub async fn start(
        lab: &Lab,
        plane: &ControlPlane,
        upstream: SocketAddr,
        scenario: Scenario,
        client: Client,
    ) -> Result<Self> {
        let (link, user) =
            (Link::start(plane, upstream, scenario.route()).await?, plane.superuser());
        let (work, mut command) = if let Some(controller) = client.controller() {
            let duty = Duty::new(plane, controller, client).await;
            let mut kubeconfig = plane.kubeconfig_as(link.entrance, &user);
            let mut command = plane.command(controller.program()?, &kubeconfig);
            if client.is_proxied() {
                command = lab.proxy(plane, &kubeconfig, scenario);
                kubeconfig = plane.scratch().fresh("proxied");
                command
                    .arg("--write-kubeconfig")
                    .arg(&kubeconfig)
                    .arg("--")
                    .arg(controller.program()?);
            }
            command.args(duty.arguments(plane, &kubeconfig));
            (Work::Duty(duty), command)
        } else {
            let sites = Websites::new(plane).await;
            for number in 0..10 {
                sites.create(&format!("site-{number}")).await;
            }
            let kubeconfig = plane.kubeconfig_in(link.entrance, &user.token, &sites.namespace);
            (Work::Sites(sites), plane.command(&lab.operator, &kubeconfig))
        };
        let log = lab.logs.join(format!("{scenario}-{client}.log"));
        std::fs::write(&log, "")?;
        let process = Process::logged(&mut command, &log)?.into();
        Ok(Self { client, link, user, started: Instant::now(), work, process })
    }

    /// Gives it work to do.
    pub async fn disturb(&self) {
        match &self.work {
            Work::Sites(sites) => sites.disturb().await,
            Work::Duty(duty) => duty.disturb().await,
        }
    }

    /// Puts this text into one of the objects that it watches.
    pub async fn rewrite(&self, text: &str) {
        match &self.work {
            Work::Sites(sites) => drop(sites.set_content("site-0", text).await),
            Work::Duty(duty) => duty.annotate(text).await,
        }
    }

    /// The seconds from `since` until its work is done, if it lives on after that.
    pub async fn recovery(&self, since: Instant, cutoff: Duration) -> Cell {
        let cell = self.until_done(since, cutoff).await;
        if matches!((&self.work, cell), (Work::Duty(_), Cell::Seconds(_))) {
            sleep(LEASE_DURATION).await;
        }
        if self.has_exited() { Cell::Exited } else { cell }
    }

    pub async fn until_done(&self, since: Instant, cutoff: Duration) -> Cell {
        loop {
            let is_done = match &self.work {
                Work::Sites(sites) => sites.wrong().await.is_empty(),
                Work::Duty(duty) => duty.is_done().await,
            };
            if self.has_exited() {
                return Cell::Exited;
            } else if is_done {
                return Cell::Seconds(since.elapsed().as_secs_f64());
            } else if since.elapsed() > cutoff {
                return Cell::Over(cutoff);
            }
            sleep(Duration::from_millis(200)).await;
        }
    }

    fn has_exited(&self) -> bool {
        self.process.lock().exited().is_some()
    }
}

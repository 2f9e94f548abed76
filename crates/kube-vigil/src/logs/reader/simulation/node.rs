//! The node as a reader reaches it: late, in chunks of any size, and through faults.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use fastrand::Rng;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use serde_json::json;
use testkit::{ContainerLog, Dialect, LogCursor, LogQuery};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep},
};

use super::super::{Body, Host, Line, LogOptions};
use crate::{Error, ErrorKind, Result, logs::pod::Status};

/// What happens to the answers that are open.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Break {
    Reset,
    /// It ends as if all were well.
    Cut,
    Stall,
}

pub(super) struct Node {
    pub(super) log: ContainerLog,
    pub(super) has_pod_ended: bool,
    pub(super) status: watch::Sender<Status>,
    pub(super) breaks: Vec<Break>,
    pub(super) is_unreachable: bool,
    /// One in so many answers that are not followed is cut, but never two of three in a row.
    pub(super) cuts_one_in: Option<u8>,
    answers_since_cut: u8,
    pub(super) output: Vec<u8>,
    pub(super) gaps: Vec<String>,
    pub(super) diary: Vec<String>,
    pub(super) changed: Arc<Notify>,
    rng: Rng,
    began: Instant,
}

pub(super) struct Link {
    pub(super) node: Arc<Mutex<Node>>,
    pub(super) stops_at_gap: bool,
}

impl Node {
    pub(super) fn new(dialect: Dialect, rng: Rng) -> Self {
        let mut log = ContainerLog::default();
        log.dialect = dialect;
        let (has_pod_ended, status, breaks, is_unreachable, cuts_one_in, answers_since_cut) =
            Default::default();
        let (output, gaps, diary, changed) = Default::default();
        let began = Instant::now();
        Self {
            log,
            has_pod_ended,
            status,
            breaks,
            is_unreachable,
            cuts_one_in,
            answers_since_cut,
            output,
            gaps,
            diary,
            changed,
            rng,
            began,
        }
    }

    pub(super) fn note(&mut self, what: String) {
        self.diary.push(format!("{:8.3} {what}", self.began.elapsed().as_secs_f64()));
    }

    pub(super) fn report(&mut self) {
        let phase = if self.has_pod_ended { "Succeeded" } else { "Running" };
        let pod =
            json!({"status": {"phase": phase, "containerStatuses": [self.log.status("app")]}});
        let mut status = self.status.borrow().clone();
        status.update(&serde_json::from_value(pod).unwrap(), "app");
        if status != *self.status.borrow() {
            self.note(format!(
                "status {:?} {:?} {}",
                status.latest, status.previous, status.is_running
            ));
            self.status.send_replace(status);
        }
    }

    pub(super) fn is_reported(&self) -> bool {
        self.status.borrow().latest.as_ref().map(|it| &it.id) == self.log.ids()[0].as_ref()
    }
}

/// The pod's status lags behind the kubelet, and skips states.
pub(super) async fn report_status(node: Arc<Mutex<Node>>) {
    let changed = node.lock().changed.clone();
    loop {
        let change = changed.notified();
        let lag = node.lock().rng.u64(..1500);
        sleep(Duration::from_millis(lag)).await;
        if !node.lock().is_unreachable {
            node.lock().report();
        }
        change.await;
    }
}

struct Answer {
    node: Arc<Mutex<Node>>,
    cursor: LogCursor,
    follows: bool,
    breaks_before: usize,
    /// It is cut once so many records have gone.
    cut_in: Option<usize>,
    unsent: Bytes,
    is_over: bool,
}

impl Answer {
    async fn next(&mut self) -> Option<Result<Bytes>> {
        let changed = self.node.lock().changed.clone();
        loop {
            let change = changed.notified();
            {
                let node = &mut *self.node.lock();
                let fault = node.breaks.get(self.breaks_before).copied();
                let is_cut = fault == Some(Break::Cut) || self.cut_in == Some(0);
                match fault {
                    Some(Break::Reset) => {
                        return Some(Err(Error::new(ErrorKind::Network, "reset")));
                    }
                    Some(Break::Stall) => {}
                    _ if !self.unsent.is_empty() => {
                        let length = if node.rng.u8(..4) == 0 {
                            node.rng.usize(1..=self.unsent.len())
                        } else {
                            self.unsent.len()
                        };
                        return Some(Ok(self.unsent.split_to(length)));
                    }
                    _ if self.is_over => return None,
                    _ => {
                        let records = if self.cut_in.is_some() { 1 } else { node.rng.usize(1..50) };
                        self.unsent = self.cursor.read(&node.log, records)?.into();
                        self.cut_in = self.cut_in.map(|it| it.saturating_sub(1));
                        if is_cut {
                            let half = node.rng.usize(..=self.unsent.len());
                            self.unsent.truncate(if node.rng.bool() { half } else { 0 });
                            self.is_over = true;
                        }
                        if is_cut || !self.unsent.is_empty() || !self.follows {
                            continue;
                        }
                    }
                }
            }
            change.await;
        }
    }
}

impl Host for Link {
    async fn open(&self, options: LogOptions, _: bool) -> Result<Body> {
        let latency = self.node.lock().rng.u64(1..60);
        sleep(Duration::from_millis(latency)).await;
        let LogOptions { follow, previous, timestamps, tail_lines, since_time: since, .. } =
            options;
        let node = &mut *self.node.lock();
        node.note(format!(
            "  GET follow={follow} previous={previous} stamps={timestamps} tail={tail_lines:?}"
        ));
        if node.is_unreachable {
            return Err(Error::new(ErrorKind::Network, "refused"));
        }
        let query = LogQuery { follow, previous, timestamps, tail_lines, since, limit_bytes: None };
        let refusal = |message| {
            Error::from_status(crate::Status { code: 400, message, ..Default::default() })
        };
        let cursor = node.log.open(query).map_err(refusal)?;
        node.answers_since_cut = node.answers_since_cut.saturating_add(1);
        let is_cut = !follow
            && node.answers_since_cut > 3
            && node.cuts_one_in.is_some_and(|it| node.rng.u8(..it) == 0);
        let cut_in = is_cut.then(|| node.rng.choice([0, 1, 2, 5, 20]).unwrap());
        if is_cut {
            node.answers_since_cut = 0;
            node.note(format!("    cut in {cut_in:?}"));
        }
        let answer = Answer {
            node: self.node.clone(),
            cursor,
            follows: follow,
            breaks_before: node.breaks.len(),
            cut_in,
            unsent: Bytes::new(),
            is_over: false,
        };
        Ok(stream::unfold(answer, |mut answer| async { Some((answer.next().await?, answer)) })
            .boxed())
    }

    async fn send(&mut self, lines: Vec<Line>) -> Result<()> {
        let node = &mut *self.node.lock();
        lines.iter().for_each(|(bytes, _)| node.output.extend_from_slice(bytes));
        node.note(format!("  sent {} lines, {} bytes in all", lines.len(), node.output.len()));
        Ok(())
    }

    async fn tell_of_gap(&mut self, gap: Error) -> Result<()> {
        let node = &mut *self.node.lock();
        node.note(format!("  {gap}"));
        node.gaps.push(gap.to_string());
        if self.stops_at_gap { Err(gap) } else { Ok(()) }
    }

    fn give_up_after(&self) -> Option<Duration> {
        None
    }

    fn name(&self) -> String {
        "the log".into()
    }
}

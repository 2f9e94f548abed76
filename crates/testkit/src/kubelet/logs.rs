//! Serves logs by the rules of the kubelet's own reader, `ReadLogs` in k8s.io/cri-client:
//!
//! - `tailLines` counts from the file's end, and `sinceTime` then drops each line that is older.
//!   The API server has cut that time down to a whole second.
//! - A timestamp has nine digits of a second.
//! - Only the present file is read. An open stream goes on into the file after a rotation.
//! - A followed log ends when its container has stopped.
//! - `previous` is the run before the latest, or the latest while it waits for a restart.

use crate::{Reply, Seen};
use bytes::Bytes;
use futures_util::stream;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::Value;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

#[derive(Default)]
pub(super) struct Logs {
    pods: Mutex<HashMap<String, Log>>,
    faults: Mutex<Vec<Fault>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fault {
    Cut,
    Stall,
}

#[derive(Default)]
struct Log {
    uid: Value,
    runs: Vec<Run>,
    has_started: bool,
    awaits_restart: bool,
    clock: Option<Timestamp>,
}

#[derive(Default)]
struct Run {
    lines: Vec<(Timestamp, String)>,
    /// The present file starts at this line.
    rotated_at: usize,
    has_stopped: bool,
}

impl Log {
    fn latest(&mut self) -> &mut Run {
        if self.runs.is_empty() {
            self.runs.push(Run::default());
        }
        self.runs.last_mut().expect("there is a run")
    }

    fn append(&mut self, text: &str, later: Duration) {
        let time = self.clock.unwrap_or_else(Timestamp::now) + later;
        self.clock = Some(time);
        self.latest().lines.push((time, text.into()));
    }
}

impl Logs {
    fn with<T>(&self, pod: &str, action: impl FnOnce(&mut Log) -> T) -> T {
        action(self.pods.lock().entry(pod.into()).or_default())
    }

    pub(super) fn append(&self, pod: &str, text: &str, later: Duration) {
        self.with(pod, |log| log.append(text, later));
    }

    pub(super) fn rotate(&self, pod: &str) {
        self.with(pod, |log| log.latest().rotated_at = log.latest().lines.len());
    }

    pub(super) fn stop(&self, pod: &str) {
        self.with(pod, |log| log.latest().has_stopped = true);
    }

    pub(super) fn restart(&self, pod: &str) {
        self.with(pod, |log| {
            log.latest().has_stopped = true;
            log.runs.push(Run::default());
            log.clock = log.clock.map(|time| time + Duration::from_millis(1));
        });
    }

    pub(super) fn inject(&self, fault: Fault) {
        self.faults.lock().push(fault);
    }

    /// Starts and stops the container's log as its status does.
    pub(super) fn follow_status(&self, pod: &str, uid: &Value, status: &Value) {
        let container = &status["containerStatuses"][0];
        let awaits_restart = container["state"]["waiting"]["reason"] == "CrashLoopBackOff";
        let has_stopped = awaits_restart || container["state"]["terminated"].is_object();
        self.with(pod, |log| {
            if !log.uid.is_null() && log.uid != *uid {
                *log = Log::default();
            }
            (log.uid, log.awaits_restart) = (uid.clone(), awaits_restart);
            let is_started = has_stopped || container["state"]["running"].is_object();
            let image = container["image"].as_str().unwrap_or_default();
            if is_started && !log.has_started && (image == "crash" || image.starts_with("exit-")) {
                log.append(&format!("{image} was here\n"), Duration::ZERO);
            }
            log.has_started |= is_started;
            log.latest().has_stopped |= has_stopped;
        });
    }

    pub(super) fn serve(self: &Arc<Self>, request: &Seen) -> Reply {
        let pod = request.path.split('/').nth(3).unwrap_or_default().to_owned();
        let is_set = |name| request.param(name) == Some("true");
        let start = self.with(&pod, |log| {
            let back = usize::from(is_set("previous") && !log.awaits_restart);
            let run = log.runs.len().checked_sub(1 + back).filter(|_| log.has_started)?;
            let Run { lines, rotated_at, .. } = &log.runs[run];
            let tail = request
                .param("tailLines")
                .map_or(usize::MAX, |lines| lines.parse().expect("a number"));
            Some((run, lines.len().saturating_sub(tail).max(*rotated_at)))
        });
        let Some((run, line)) = start else {
            return Reply::text(
                400,
                format!("container in pod {pod:?} is waiting to start, or has no previous run"),
            );
        };
        let ago = request
            .param("sinceSeconds")
            .map(|it| Timestamp::now() - Duration::from_secs(it.parse().expect("seconds")));
        let since = request.param("sinceTime").map(|time| time.parse().expect("a time")).or(ago);
        let reader = Reader {
            logs: self.clone(),
            faults_before: self.faults.lock().len(),
            follows: is_set("follow"),
            has_timestamps: is_set("timestamps"),
            is_over: false,
            pod,
            run,
            line,
            since,
        };
        Reply::text(200, "").map_body(|_| {
            stream::unfold(reader, |mut reader| async { Some((Ok(reader.next().await?), reader)) })
        })
    }
}

struct Reader {
    logs: Arc<Logs>,
    pod: String,
    run: usize,
    line: usize,
    since: Option<Timestamp>,
    follows: bool,
    has_timestamps: bool,
    faults_before: usize,
    is_over: bool,
}

impl Reader {
    async fn next(&mut self) -> Option<Bytes> {
        while !self.is_over {
            let fault = self.logs.faults.lock().get(self.faults_before).copied();
            if fault == Some(Fault::Stall) {
                std::future::pending::<()>().await;
            }
            let (lines, has_stopped) = self.logs.with(&self.pod, |log| {
                log.runs.get(self.run).map(|run| {
                    (run.lines.get(self.line..).unwrap_or_default().to_vec(), run.has_stopped)
                })
            })?;
            self.line += lines.len();
            self.is_over = has_stopped || !self.follows;
            let wanted = lines.iter().filter(|(time, _)| Some(*time) >= self.since);
            let mut text: String =
                wanted
                    .map(|(time, text)| {
                        if self.has_timestamps { format!("{time:.9} {text}") } else { text.clone() }
                    })
                    .collect();
            if let Some(end) = text.find('\n').filter(|_| fault == Some(Fault::Cut)) {
                text.truncate(text.floor_char_boundary(end.saturating_sub(2)));
                self.is_over = true;
            }
            if !text.is_empty() {
                return Some(text.into());
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        None
    }
}

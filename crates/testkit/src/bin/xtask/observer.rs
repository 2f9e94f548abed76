//! Runs a program that prints watch events as JSON lines, and keeps the view that they add up to.

use crate::age::{History, Shown};
use anyhow::{Context, Result};
use serde_json::Value;
use std::collections::{BTreeSet, HashMap};
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use testkit::{Process, Replay, State};
use tokio::sync::watch;

pub struct Observer {
    /// The view is right once it has the last version of each UID that the server has.
    pub goes_by_uid: bool,
    view: watch::Receiver<View>,
    _process: Process,
}

struct View {
    replay: Replay,
    /// The last version of each UID.
    versions: HashMap<String, String>,
    changed_at: Instant,
    /// What was wrong with each event that was not exact.
    inexact: Vec<String>,
    /// From the first status event on, which only kube-vigil has.
    shown: Vec<Shown>,
}

impl View {
    fn take(&mut self, event: &Value) {
        let was_current = self.shown.last().map(|shown| shown.is_current);
        let is_current = match event["type"].as_str() {
            Some("SYNCED" | "LIVE") => Some(true),
            Some("STALE") => Some(false),
            _ => {
                self.changed_at = Instant::now();
                let text =
                    |field: &str| event["object"]["metadata"][field].as_str().map(str::to_owned);
                self.versions.extend(text("uid").zip(text("resourceVersion")));
                self.inexact
                    .extend(self.replay.try_apply_json(event).err().map(|error| error.to_string()));
                was_current
            }
        };
        if let Some(is_current) = is_current {
            self.shown.push(Shown {
                since: Instant::now(),
                state: self.replay.state().clone(),
                is_current,
            });
        }
    }
}

/// Why a view did not become right.
#[derive(Clone, Copy, Debug)]
pub enum Miss {
    Exited,
    TimedOut,
}

impl Observer {
    /// `show` sees each event. Versions may go backwards only if `rollback` is set.
    pub fn start(command: &mut Command, rollback: bool, show: fn(&Value)) -> Result<Self> {
        let mut process = Process::spawn(command.stdin(Stdio::null()).stdout(Stdio::piped()))?;
        let stdout = process.child.stdout.take().context("the output is piped")?;
        let mut replay = Replay::new();
        if rollback {
            replay.allow_rollback();
        }
        let (sender, view) = watch::channel(View {
            replay,
            versions: HashMap::new(),
            changed_at: Instant::now(),
            inexact: Vec::new(),
            shown: Vec::new(),
        });
        std::thread::spawn(move || {
            for line in BufReader::new(stdout).lines().map_while(Result::ok) {
                let event = serde_json::from_str(&line).unwrap_or_default();
                show(&event);
                sender.send_modify(|view| view.take(&event));
            }
        });
        Ok(Self { goes_by_uid: false, view, _process: process })
    }

    /// Waits until the view equals `state`, and returns when the event came that made it so.
    pub async fn reaches(&self, state: &State, deadline: Instant) -> Result<Instant, Miss> {
        let is_right = |view: &View| match self.goes_by_uid {
            true => state.values().all(|(uid, version)| view.versions.get(uid) == Some(version)),
            false => view.replay.state() == state,
        };
        self.wait_for(is_right, deadline).await
    }

    async fn wait_for(
        &self,
        is_met: impl Fn(&View) -> bool,
        deadline: Instant,
    ) -> Result<Instant, Miss> {
        let mut view = self.view.clone();
        match tokio::time::timeout_at(deadline.into(), view.wait_for(is_met)).await {
            Ok(Ok(view)) => Ok(view.changed_at),
            Ok(Err(_)) => Err(Miss::Exited),
            Err(_) => Err(Miss::TimedOut),
        }
    }

    /// The names under which the view and `state` differ.
    pub fn differences(&self, state: &State) -> BTreeSet<String> {
        let view = self.view.borrow();
        let seen = view.replay.state();
        seen.keys()
            .chain(state.keys())
            .filter(|name| seen.get(*name) != state.get(*name))
            .cloned()
            .collect()
    }

    /// `None` for a program that never says whether it is current.
    pub fn oldest_passed(&self, history: &History) -> Option<Duration> {
        let shown = &self.view.borrow().shown;
        (!shown.is_empty()).then(|| history.oldest_passed(shown, Instant::now()))
    }

    /// Waits until the program's last word is that it is current, or that it is not.
    pub async fn says(&self, is_current: bool, deadline: Instant) -> Result<(), Miss> {
        let says_so = |view: &View| view.shown.last().is_some_and(|it| it.is_current == is_current);
        self.wait_for(says_so, deadline).await.map(drop)
    }

    pub fn events(&self) -> usize {
        self.view.borrow().replay.events()
    }

    pub fn inexact(&self) -> Vec<String> {
        self.view.borrow().inexact.clone()
    }
}

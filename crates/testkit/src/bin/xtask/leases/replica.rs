//! Runs a program that competes for Leases, and keeps what it prints.

use crate::websites::leases;
use anyhow::{Context, Result};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};
use testkit::{Admin, Process, eventually};

/// Such as `begin NAME MICROSECONDS`. A line with no time gets that of its arrival.
#[derive(Clone)]
pub struct Line {
    pub word: String,
    pub name: String,
    pub at: Duration,
}

pub struct Replica {
    pub process: Process,
    pub lines: Arc<Mutex<Vec<Line>>>,
}

/// The wall clock, which all processes share.
pub fn now() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

impl Replica {
    pub fn start(command: &mut Command) -> Result<Self> {
        let mut process = Process::spawn(
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()),
        )?;
        let stdout = BufReader::new(process.child.stdout.take().context("no pipe")?);
        let lines = Arc::<Mutex<Vec<Line>>>::default();
        let kept = lines.clone();
        std::thread::spawn(move || {
            for line in stdout.lines().map_while(Result::ok) {
                let mut words = line.split(' ').map(String::from);
                let (word, name) =
                    (words.next().unwrap_or_default(), words.next().unwrap_or_default());
                let at = words
                    .next()
                    .and_then(|it| it.parse().ok())
                    .map_or_else(now, Duration::from_micros);
                kept.lock().push(Line { word, name, at });
            }
        });
        Ok(Self { process, lines })
    }

    /// When it printed each line that starts with this word.
    pub fn said(&self, word: &str) -> Vec<Duration> {
        self.lines.lock().iter().filter(|line| line.word == word).map(|line| line.at).collect()
    }

    pub async fn says(&self, word: &str) -> Duration {
        eventually(word, async || !self.said(word).is_empty()).await;
        self.said(word)[0]
    }

    pub fn press_enter(&mut self) -> Result<()> {
        Ok(writeln!(self.process.child.stdin.as_mut().context("no pipe")?)?)
    }
}

/// How many shards each holder has, sorted.
pub async fn shares(admin: &Admin, namespace: &str) -> Vec<usize> {
    let mut shares = BTreeMap::<String, usize>::new();
    for lease in admin.list(&leases(namespace)).await {
        let holder = lease["spec"]["holderIdentity"].as_str().unwrap_or_default();
        if lease["metadata"]["name"].to_string().contains("-shard-") && !holder.is_empty() {
            *shares.entry(holder.into()).or_default() += 1;
        }
    }
    let mut shares: Vec<_> = shares.into_values().collect();
    shares.sort_unstable();
    shares
}

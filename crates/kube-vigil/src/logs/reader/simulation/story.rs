//! What happens to a container, at random.
//!
//! It leaves out what no reader of the API can notice, as docs/reference/logs.md lists it.

use std::{sync::Arc, time::Duration};

use fastrand::Rng;
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use testkit::{Dialect, LogQuery};
use tokio::time::sleep;

use super::{
    Use,
    node::{Break, Node},
};

pub(super) struct Story {
    node: Arc<Mutex<Node>>,
    usage: Use,
    rng: Rng,
    clock: Timestamp,
    lines: u32,
    has_faults: bool,
    /// Whether runs and files may go before they have been read.
    is_harsh: bool,
    has_equal_lines: bool,
    /// The last line that was written, and the first of the present file, if no other is like it.
    last_line: Vec<u8>,
    landmark: Option<Vec<u8>>,
    /// A proxied log ends with its run.
    is_recording: bool,
    pub(super) expected: Vec<u8>,
    pub(super) may_lose: bool,
}

impl Story {
    pub(super) fn new(node: Arc<Mutex<Node>>, usage: Use, mut rng: Rng) -> Self {
        let (has_faults, is_harsh, has_equal_lines) = (rng.u8(..5) > 0, rng.bool(), rng.bool());
        let clock = Timestamp::from_second(1_800_000_000).unwrap();
        let (lines, last_line, landmark, expected, may_lose) = Default::default();
        Self {
            node,
            usage,
            rng,
            clock,
            lines,
            has_faults,
            is_harsh,
            has_equal_lines,
            last_line,
            landmark,
            is_recording: true,
            expected,
            may_lose,
        }
    }

    /// Writes what is there before the request, and expects of it what one unbroken answer gives.
    pub(super) fn prepare(&mut self, tail_lines: Option<u64>) {
        if self.usage != Use::FollowNewPod {
            self.node.lock().log.start();
            if self.rng.u8(..4) == 0 {
                self.write();
                self.node.lock().log.restart();
            }
            (0..self.rng.u8(..6)).for_each(|_| self.write());
            let node = self.node.lock();
            let mut answer = node.log.open(LogQuery { tail_lines, ..LogQuery::default() }).unwrap();
            self.expected = answer.read(&node.log, usize::MAX).unwrap_or_default();
        }
        self.landmark = None;
        let mut node = self.node.lock();
        node.cuts_one_in = self.has_faults.then_some(4);
        node.report();
    }

    pub(super) async fn play(&mut self) {
        self.node.lock().log.start();
        for _ in 0..if self.usage == Use::Once { 0 } else { self.rng.u8(5..40) } {
            self.step().await;
            let pause = self.rng.choice([0, 0, 20, 300, 2000, 15_000]).unwrap();
            self.pass(pause).await;
        }
        self.act("end", |node| {
            node.log.stop();
            (node.has_pod_ended, node.is_unreachable) = (true, false);
        });
    }

    async fn step(&mut self) {
        match self.rng.u8(..20) {
            0..=3 if self.has_faults => {
                let fault = self.rng.choice([Break::Reset, Break::Cut, Break::Stall]).unwrap();
                self.act(&format!("{fault:?}"), |node| node.breaks.push(fault));
                // Two quick clean ends are how the proxy knows that the container has stopped.
                self.pass(if self.usage == Use::Proxy && fault == Break::Cut { 8000 } else { 0 })
                    .await;
            }
            4 | 5 if self.has_faults => {
                let is_down = !self.node.lock().is_unreachable;
                self.set_outage(is_down);
            }
            6 => {
                self.clock +=
                    SignedDuration::from_secs(self.rng.choice([-3600, -60, -1, 90]).unwrap());
                self.act("clock step", |_| {});
            }
            7 | 8 => self.rotate(),
            9 | 10 => self.restart().await,
            11 if self.is_harsh && self.node.lock().is_reported() => self.reboot().await,
            12 if self.usage != Use::Proxy && self.node.lock().is_reported() => {
                self.act("lost", |node| node.log.is_lost = true);
                self.may_lose |= self.is_harsh;
                self.pass(12_000).await;
                self.act("found", |node| node.log.is_lost = false);
            }
            _ => self.write(),
        }
    }

    fn set_outage(&mut self, is_down: bool) {
        self.act(&format!("outage {is_down}"), |node| {
            node.is_unreachable = is_down;
            node.breaks.extend(is_down.then_some(Break::Reset));
        });
    }

    fn rotate(&mut self) {
        let is_virtual = self.node.lock().log.dialect == Dialect::Virtual;
        let has_had_a_line = self.landmark.as_ref().is_some_and(|line| self.has_come(line));
        if !has_had_a_line || (self.has_faults || is_virtual) && !self.is_harsh {
            return;
        }
        let has_all = self.has_come(&self.last_line)
            && self.last_line.starts_with(b"line")
            && self.expected.ends_with(b"\n");
        if !self.has_faults && !has_all {
            return;
        }
        self.act("rotate", |node| node.log.rotate());
        (self.landmark, self.may_lose) = (None, self.may_lose || self.has_faults || is_virtual);
        // An empty file does not tell whether the one before had more.
        if self.has_faults {
            self.write();
        }
    }

    async fn restart(&mut self) {
        // With no pod and no line, nothing tells how often it has restarted.
        self.may_lose |=
            self.usage == Use::Proxy && self.has_faults && self.node.lock().output.is_empty();
        self.act("stop", |node| node.log.stop());
        // The kubelet restarts a container at once the first time, and later after a pause.
        if self.rng.bool() {
            self.act("back-off", |node| node.log.awaits_restart = true);
            self.pass(10_000).await;
        }
        if !self.is_harsh {
            self.set_outage(false);
            self.pass(100_000).await;
        }
        self.act("restart", |node| node.log.restart());
        self.begin_run();
        self.pass(200).await;
    }

    async fn reboot(&mut self) {
        // With no pod and no line, nothing tells one run from the next.
        if self.usage == Use::Proxy && self.node.lock().output.is_empty() {
            return;
        }
        self.set_outage(true);
        self.pass(20_000).await;
        self.act("reboot", |node| node.log.reboot());
        self.begin_run();
        self.set_outage(false);
        // A count that has fallen says nothing of the runs in between.
        self.pass(2000).await;
    }

    fn begin_run(&mut self) {
        (self.landmark, self.may_lose) = (None, self.may_lose || self.is_harsh);
        self.is_recording &= self.usage != Use::Proxy;
        // Without the pod, two silent runs cannot be told apart.
        if self.usage == Use::Proxy {
            self.write();
        }
    }

    /// One write, all of whose lines share a timestamp.
    fn write(&mut self) {
        let is_virtual = self.node.lock().log.dialect == Dialect::Virtual;
        self.clock += SignedDuration::from_nanos(self.rng.i64(1000..1_000_000));
        let mut bytes = Vec::new();
        for index in 0..self.rng.choice([1, 1, 1, 3, 30, 300]).unwrap() {
            self.lines += 1;
            let line = match self.rng.u8(..40) {
                0..10 if self.has_equal_lines && (index > 0 || !is_virtual) => b"ok\n".to_vec(),
                10 => [format!("{} caf", self.lines).as_bytes(), b"\xe9\0\r\n"].concat(),
                11 => format!(
                    "{:.9} the container's own time {}\n",
                    self.clock - SignedDuration::from_nanos(self.lines.into()),
                    self.lines
                )
                .into(),
                12 => format!(
                    "{} expires {:.9} soon\n",
                    self.lines,
                    self.clock + SignedDuration::from_secs(600)
                )
                .into(),
                13 if index == 0 => {
                    format!("{} {}\n", self.lines, "long ".repeat(self.rng.usize(3000..8000)))
                        .into()
                }
                _ => format!("line {}.\n", self.lines).into_bytes(),
            };
            if line.starts_with(b"line") {
                self.landmark.get_or_insert(line.clone());
            }
            bytes.extend(&line);
            self.last_line = line;
        }
        if self.rng.u8(..8) == 0 {
            self.last_line = format!("part {} ", self.lines).into();
            bytes.extend(&self.last_line);
        }
        self.expected.extend(bytes.iter().filter(|_| self.is_recording));
        let clock = self.clock;
        self.act(
            &format!(
                "write up to {}, ending in {:?}",
                self.lines,
                bytes.last().map(|it| *it as char)
            ),
            |node| node.log.write(clock, &bytes),
        );
    }

    fn has_come(&self, line: &[u8]) -> bool {
        memchr::memmem::rfind(&self.node.lock().output, line).is_some()
    }

    fn act(&self, what: &str, change: impl FnOnce(&mut Node)) {
        let node = &mut *self.node.lock();
        change(node);
        node.note(what.into());
        node.changed.notify_waiters();
    }

    async fn pass(&mut self, milliseconds: u64) {
        self.clock += SignedDuration::from_millis(milliseconds as i64);
        sleep(Duration::from_millis(milliseconds)).await;
    }
}

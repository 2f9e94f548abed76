//! Runs a program, and reads from `/proc` what it has used.

use anyhow::{Context, Result, bail, ensure};
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use testkit::{Process, Scratch};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

const PATIENCE: Duration = Duration::from_secs(300);

pub struct Metered {
    process: Process,
    meter: Meter,
    started: Instant,
    lines: mpsc::UnboundedReceiver<(String, Instant)>,
    log: PathBuf,
}

/// What a first sync cost, in seconds since the program's start.
#[derive(Clone, Copy)]
pub struct SyncCost {
    pub cpu: f64,
    pub wall: f64,
}

/// Reads what a running process has used.
#[derive(Clone, Copy)]
pub struct Meter {
    pub pid: u32,
}

impl Metered {
    pub fn start(mut command: Command, scratch: &Scratch) -> Result<Self> {
        let log = scratch.fresh("stderr");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(fs::File::create(&log)?);
        let started = Instant::now();
        let mut process = Process::spawn(&mut command)?;
        let stdout = BufReader::new(process.child.stdout.take().context("no pipe")?);
        let (sender, lines) = mpsc::unbounded_channel();
        std::thread::spawn(move || {
            let mut lines = stdout.lines().map_while(Result::ok);
            lines.try_for_each(|line| sender.send((line, Instant::now())))
        });
        Ok(Self { meter: Meter { pid: process.child.id() }, process, started, lines, log })
    }

    /// The next line, and the seconds from the program's start until it came.
    pub async fn line(&mut self) -> Result<(String, f64)> {
        match timeout(PATIENCE, self.lines.recv()).await {
            Ok(Some((line, at))) => Ok((line, (at - self.started).as_secs_f64())),
            _ => bail!("a client ended or fell silent: {}", fs::read_to_string(&self.log)?),
        }
    }

    /// The seconds since the program's start.
    pub fn elapsed(&self) -> f64 {
        self.started.elapsed().as_secs_f64()
    }

    pub async fn expect(&mut self, wanted: &str) -> Result<f64> {
        let (line, wall) = self.line().await?;
        ensure!(line == wanted, "a client said {line:?} in place of {wanted:?}");
        Ok(wall)
    }

    pub async fn synced(&mut self, objects: usize) -> Result<SyncCost> {
        let wall = self.expect(&format!("synced {objects}")).await?;
        Ok(SyncCost { cpu: self.cpu()?, wall })
    }

    pub fn press_enter(&mut self) -> Result<()> {
        self.type_line("")
    }

    pub fn type_line(&mut self, line: &str) -> Result<()> {
        Ok(writeln!(self.process.child.stdin.as_mut().context("no pipe")?, "{line}")?)
    }
}

impl std::ops::Deref for Metered {
    type Target = Meter;

    fn deref(&self) -> &Meter {
        &self.meter
    }
}

impl Meter {
    /// Waits until the program has all but stopped working.
    pub async fn settle(&self) -> Result<()> {
        self.settle_below(0.001).await
    }

    /// The same for a server, which is never quite at rest. A garbage collection that one client
    /// has caused must not be charged to the next.
    pub async fn settle_as_server(&self) -> Result<()> {
        self.settle_below(0.01).await
    }

    async fn settle_below(&self, seconds_per_look: f64) -> Result<()> {
        let settled = async {
            loop {
                let before = self.cpu()?;
                sleep(Duration::from_millis(200)).await;
                if self.cpu()? - before < seconds_per_look {
                    return Ok(());
                }
            }
        };
        timeout(PATIENCE, settled).await.context("a program never came to rest")?
    }

    /// Seconds on a core, user and system, of all living threads. It is exact to the nanosecond
    /// while they sleep, where the process's own total counts in ticks of 10 ms.
    pub fn cpu(&self) -> Result<f64> {
        let mut nanoseconds = 0;
        for thread in fs::read_dir(self.proc("task"))? {
            // A thread may end between the listing and the read.
            let Ok(stat) = fs::read_to_string(thread?.path().join("schedstat")) else { continue };
            nanoseconds += stat.split(' ').next().unwrap_or_default().parse::<u64>()?;
        }
        ensure!(nanoseconds > 0, "this kernel keeps no schedstat");
        Ok(nanoseconds as f64 / 1e9)
    }

    /// In MiB.
    pub fn rss(&self) -> Result<f64> {
        self.memory("VmRSS:")
    }

    /// In MiB, since the start or [`Self::forget_peak`].
    pub fn peak_rss(&self) -> Result<f64> {
        self.memory("VmHWM:")
    }

    pub fn forget_peak(&self) -> Result<()> {
        Ok(fs::write(self.proc("clear_refs"), "5")?)
    }

    fn memory(&self, field: &str) -> Result<f64> {
        let status = fs::read_to_string(self.proc("status"))?;
        let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"));
        Ok(value.context("a client has ended")?.trim().parse::<f64>()? / 1024.0)
    }

    fn proc(&self, name: &str) -> String {
        format!("/proc/{}/{name}", self.pid)
    }
}

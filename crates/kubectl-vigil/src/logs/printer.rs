//! Writes log lines on a thread of its own. While that blocks, the logs wait, and signals do not.

use std::{
    collections::HashMap,
    io::{self, IsTerminal, Read, Seek, Write},
};

use futures_util::{FutureExt, Stream, StreamExt};
use kube_vigil::{ErrorKind, LogLine, Reason};
use tempfile::SpooledTempFile;
use tokio::runtime::Handle;

use crate::{
    exit::{self, Failure, Outcome},
    output::stdout::{self, BATCH_BYTES},
    terminal,
};

const PREFIX: &str = "[pod/";
/// More of one line than this waits in a file.
const LINE_IN_MEMORY: usize = 64 << 10;

#[derive(Clone, Copy, Default)]
pub struct Printer {
    /// Each line starts with its pod and container, as with kubectl's `--prefix`.
    pub has_prefix: bool,
    pub to_stderr: bool,
    /// An error is told, and does not change the exit code.
    pub ignores_errors: bool,
    /// A last line gets the newline that it lacks, as on a terminal.
    pub ends_lines: bool,
}

impl Printer {
    /// Prints until the lines end. One log's error does not stop the others.
    pub async fn print(
        self,
        lines: impl Stream<Item = kube_vigil::Result<LogLine>> + Send + Unpin + 'static,
    ) -> Outcome {
        let runtime = Handle::current();
        let printed = tokio::task::spawn_blocking(move || self.pump(lines, &runtime)).await;
        stdout::outcome(printed.unwrap_or_else(|error| Err(error.into())))
    }

    fn pump(
        self,
        mut lines: impl Stream<Item = kube_vigil::Result<LogLine>> + Unpin,
        runtime: &Handle,
    ) -> io::Result<Outcome> {
        let (mut batch, mut outcome) = (Vec::new(), exit::DONE);
        // By their prefix: the lines whose last piece has not come yet. Others are printed meanwhile.
        let mut long_lines = HashMap::<String, SpooledTempFile>::new();
        let is_terminal =
            if self.to_stderr { io::stderr().is_terminal() } else { io::stdout().is_terminal() };
        loop {
            let item = lines.next().now_or_never();
            if !matches!(item, Some(Some(Ok(_)))) || batch.len() >= BATCH_BYTES {
                self.write(&mut batch)?;
            }
            let line = match item.unwrap_or_else(|| runtime.block_on(lines.next())) {
                None => break,
                Some(Ok(line)) => line,
                Some(Err(error)) => {
                    outcome = self.report(error, outcome);
                    continue;
                }
            };
            let needs_prefix = self.has_prefix || line.is_cut() || !long_lines.is_empty();
            let prefix = if needs_prefix {
                format!("{PREFIX}{}/{}] ", line.pod(), line.container())
            } else {
                String::new()
            };
            let text = if is_terminal {
                self.for_terminal(&line).into_bytes().into()
            } else {
                std::borrow::Cow::from(line.bytes())
            };
            if line.is_cut() {
                long_lines
                    .entry(prefix)
                    .or_insert_with(|| SpooledTempFile::new(LINE_IN_MEMORY))
                    .write_all(&text)?;
                continue;
            }
            self.begin_line(&prefix, long_lines.remove(&prefix), &mut batch)?;
            batch.extend_from_slice(&text);
            if (is_terminal || self.ends_lines) && !text.ends_with(b"\n") {
                batch.push(b'\n');
            }
        }
        // Their containers ended with a piece, or their logs with an error.
        for (prefix, start) in long_lines {
            self.begin_line(&prefix, Some(start), &mut batch)?;
            if is_terminal || self.ends_lines {
                batch.push(b'\n');
            }
        }
        self.write(&mut batch)?;
        Ok(Ok(outcome))
    }

    fn begin_line(
        self,
        prefix: &str,
        start: Option<SpooledTempFile>,
        batch: &mut Vec<u8>,
    ) -> io::Result<()> {
        if self.has_prefix {
            batch.extend_from_slice(terminal::escape(prefix).as_bytes());
        }
        let Some(mut start) = start else { return Ok(()) };
        start.rewind()?;
        while (&mut start).take(BATCH_BYTES as u64).read_to_end(batch)? > 0 {
            self.write(batch)?;
        }
        Ok(())
    }

    /// Enough spaces would wrap any text to the start of a row, so what reads as a prefix is marked.
    fn for_terminal(self, line: &LogLine) -> String {
        let text = terminal::escape_but_layout(line.text());
        match console::strip_ansi_codes(&text) {
            plain if self.has_prefix && plain.contains(PREFIX) => plain.replace(PREFIX, "[pod\\/"),
            _ => text,
        }
    }

    /// Gives the exit code so far. An error outranks a gap.
    fn report(self, error: kube_vigil::Error, outcome: u8) -> u8 {
        if !self.ignores_errors && error.kind() != ErrorKind::LogGap {
            return failure(error).report();
        }
        terminal::say_last("warning", &error.to_string());
        if self.ignores_errors || outcome != exit::DONE { outcome } else { exit::LINES_MISSING }
    }

    fn write(self, batch: &mut Vec<u8>) -> io::Result<()> {
        if batch.is_empty() {
            return Ok(());
        }
        let written = terminal::above_progress(|| {
            if self.to_stderr { io::stderr().write_all(batch) } else { stdout::write_out(batch) }
        });
        batch.clear();
        written
    }
}

/// The usual remedies are about watches.
pub fn failure(error: kube_vigil::Error) -> Failure {
    match error.kind() {
        _ if error.is_forbidden() => Failure::error(error)
            .remedy("logs need get on pods/log and on what you name, and list on pods"),
        _ if error.reason() == Some(&Reason::NoContainerStarted) => {
            Failure::new(exit::TIMEOUT, error)
        }
        ErrorKind::Api => Failure::error(error),
        _ => error.into(),
    }
}

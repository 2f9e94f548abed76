//! Writes log lines on a thread of its own. While that blocks, the logs wait, and signals do not.

use std::io::{self, IsTerminal, Write};

use futures_util::{FutureExt, Stream, StreamExt};
use kube_vigil::{ErrorKind, LogLine};
use tokio::runtime::Handle;

use crate::{
    exit::{self, Failure, Outcome},
    output::stdout::{self, BATCH_BYTES},
    terminal,
};

#[derive(Clone, Copy, Default)]
pub struct Printer {
    /// Each line starts with its pod and container, as with kubectl's `--prefix`.
    pub has_prefix: bool,
    pub to_stderr: bool,
    /// An error is told, and does not change the exit code.
    pub ignores_errors: bool,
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
        let is_terminal =
            if self.to_stderr { io::stderr().is_terminal() } else { io::stdout().is_terminal() };
        let (mut batch, mut outcome) = (String::new(), Ok(exit::DONE));
        // The source of a long line whose last piece has not come yet.
        let mut unfinished = None;
        loop {
            let item = lines.next().now_or_never();
            if !matches!(item, Some(Some(Ok(_)))) || batch.len() >= BATCH_BYTES {
                self.write(&std::mem::take(&mut batch))?;
            }
            let line = match item.unwrap_or_else(|| runtime.block_on(lines.next())) {
                None => return Ok(outcome),
                Some(Ok(line)) => line,
                Some(Err(error)) if error.kind() == ErrorKind::LogGap || self.ignores_errors => {
                    terminal::say_last("warning", &error.to_string());
                    continue;
                }
                Some(Err(error)) => {
                    let failure = failure(error);
                    outcome = Ok(failure.report());
                    continue;
                }
            };
            let source = format!("[pod/{}/{}] ", line.pod(), line.container());
            match unfinished.take() {
                Some(earlier) if earlier == source => {}
                earlier => {
                    batch.extend(earlier.map(|_| '\n'));
                    batch.extend(self.has_prefix.then(|| terminal::escape(&source)));
                }
            }
            batch += &if is_terminal {
                terminal::escape_but_layout(line.text())
            } else {
                line.text().into()
            };
            match line.is_cut() {
                true => unfinished = Some(source),
                false => batch.push('\n'),
            }
        }
    }

    fn write(self, text: &str) -> io::Result<()> {
        if text.is_empty() {
            return Ok(());
        }
        terminal::above_progress(|| match self.to_stderr {
            true => io::stderr().write_all(text.as_bytes()),
            false => stdout::write_out(text.as_bytes()),
        })
    }
}

/// The usual remedies are about watches.
pub fn failure(error: kube_vigil::Error) -> Failure {
    match error.kind() {
        _ if error.is_forbidden() => Failure::error(error)
            .remedy("logs need get on pods/log and on what you name, and list on pods"),
        ErrorKind::Timeout if error.to_string().starts_with("no container has started") => {
            Failure::new(exit::TIMEOUT, error)
        }
        ErrorKind::Api => Failure::error(error),
        _ => error.into(),
    }
}

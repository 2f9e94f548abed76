//! Writes on a thread of its own. While stdout blocks, that thread takes no events, which is
//! backpressure on the watches, and everything else goes on.

use std::{
    io::{self, IsTerminal, Write},
    time::Duration,
};

use futures_util::{FutureExt, Stream, StreamExt};
use tokio::{
    runtime::Handle,
    sync::oneshot,
    time::{Instant, timeout_at},
};

use super::{Change, Formatter, Status};
use crate::{
    exit::{self, Failure, Outcome},
    terminal,
};

/// A pipe's capacity on Linux.
pub const BATCH_BYTES: usize = 64 * 1024;
/// How long a table's first row waits for others, which together set the widths.
const FIRST_ROWS: Duration = Duration::from_millis(150);

pub enum Item {
    Change(Change),
    /// Part of the state that `--watch-only` leaves out.
    Baseline(Change),
    Status(Status),
    /// Answered once all that came before is written and flushed.
    Receipt(oneshot::Sender<()>),
    End(Outcome),
}

/// Prints until the items end or stdout closes.
pub fn print(
    items: impl Stream<Item = Item> + Send + Unpin + 'static,
    formatter: Formatter,
) -> impl Future<Output = Outcome> {
    let (finish, finished) = oneshot::channel();
    let runtime = Handle::current();
    std::thread::spawn(move || {
        let _ = finish.send(outcome(pump(items, formatter, &runtime)));
    });
    finished.map(|outcome| outcome.unwrap_or_else(|_| Err(Failure::error("printing failed"))))
}

/// Writes `text` from a thread of its own, so that a signal can end the program while that blocks.
pub async fn print_once(text: Vec<u8>) -> Outcome {
    let written =
        tokio::task::spawn_blocking(move || terminal::above_progress(|| write_out(&text))).await;
    outcome(written.unwrap_or_else(|error| Err(error.into())).map(|()| Ok(exit::DONE)))
}

/// A reader that has had enough is no error.
pub fn outcome(printed: io::Result<Outcome>) -> Outcome {
    printed.unwrap_or_else(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => Ok(exit::DONE),
        _ => Err(Failure::error(format!("cannot write to stdout: {error}"))),
    })
}

fn pump(
    mut items: impl Stream<Item = Item> + Unpin,
    mut formatter: Formatter,
    runtime: &Handle,
) -> io::Result<Outcome> {
    let _context = runtime.enter();
    let (mut batch, mut first_rows_until) = (Batch::new(), None);
    if follows_a_fragment() {
        write_out(b"\n")?;
    }
    loop {
        let item = match items.next().now_or_never() {
            Some(item) => item,
            None => {
                let first_rows = formatter.wants_more_rows().then(|| {
                    let until = *first_rows_until.get_or_insert(Instant::now() + FIRST_ROWS);
                    runtime.block_on(timeout_at(until, items.next())).ok()
                });
                match first_rows.flatten() {
                    Some(item) => item,
                    None => {
                        batch.flush(&mut formatter)?;
                        runtime.block_on(items.next())
                    }
                }
            }
        };
        match item.unwrap_or(Item::End(Ok(exit::DONE))) {
            Item::Change(change) => formatter.change(&mut batch.text, &change),
            Item::Baseline(change) => drop(formatter.remember(&change)),
            Item::Status(status) => formatter.status(&mut batch.text, &status),
            Item::Receipt(receipt) => batch.receipts.push(receipt),
            Item::End(outcome) => return batch.flush(&mut formatter).map(|()| outcome),
        }
        if batch.text.len() >= BATCH_BYTES || formatter.is_full() {
            batch.flush(&mut formatter)?;
        }
    }
}

struct Batch {
    text: Vec<u8>,
    receipts: Vec<oneshot::Sender<()>>,
    is_terminal: bool,
}

impl Batch {
    fn new() -> Self {
        Self { text: Vec::new(), receipts: Vec::new(), is_terminal: io::stdout().is_terminal() }
    }

    fn flush(&mut self, formatter: &mut Formatter) -> io::Result<()> {
        formatter.flush(&mut self.text);
        if self.is_terminal && !self.text.is_empty() {
            terminal::above_progress(|| write_out(&self.text))?;
        } else {
            write_out(&self.text)?;
        }
        self.text.clear();
        self.text.shrink_to(2 * BATCH_BYTES);
        self.receipts.drain(..).for_each(|receipt| _ = receipt.send(()));
        Ok(())
    }
}

/// Whether stdout is a file whose last line is cut off, as by a full disk or `kill -9`. The next
/// event would be glued to it. If the file cannot be read, an empty line is the lesser harm.
#[cfg(unix)]
fn follows_a_fragment() -> bool {
    use std::{
        fs::File,
        os::{fd::AsFd, unix::fs::FileExt},
    };

    let file = io::stdout().as_fd().try_clone_to_owned().and_then(|it| File::from(it).metadata());
    let Some(last) = file.ok().filter(|it| it.is_file()).and_then(|it| it.len().checked_sub(1))
    else {
        return false;
    };
    // `>>` opens the file for writing only.
    let mut byte = [0];
    let _ = File::open("/dev/stdout").and_then(|file| file.read_exact_at(&mut byte, last));
    byte != *b"\n"
}

#[cfg(not(unix))]
fn follows_a_fragment() -> bool {
    false
}

/// Some parents, Node among them, may hand down a non-blocking stdout.
pub fn write_out(mut text: &[u8]) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    loop {
        let step = match text {
            [] => stdout.flush().map(|()| None),
            _ => stdout.write(text).map(Some),
        };
        match step {
            Ok(None) => return Ok(()),
            Ok(Some(0)) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(Some(written)) => text = &text[written..],
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            #[cfg(unix)]
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                use rustix::event::{PollFd, PollFlags, poll};
                // If this is interrupted or fails, the next write tells.
                let _ = poll(&mut [PollFd::new(&stdout, PollFlags::OUT)], None);
            }
            Err(error) => return Err(error),
        }
    }
}

/// Completes when the reader of a piped stdout has gone, so that `| head -1` ends on a quiet watch.
pub async fn closed() {
    #[cfg(target_os = "linux")]
    {
        use std::os::fd::AsFd;

        use tokio::{io::Interest, net::unix::pipe::Sender};
        // Unchecked, because the checked form would make stdout non-blocking.
        if let Ok(stdout) = io::stdout().as_fd().try_clone_to_owned()
            && let Ok(stdout) = Sender::from_owned_fd_unchecked(stdout)
            && stdout.ready(Interest::ERROR).await.is_ok()
        {
            return;
        }
    }
    std::future::pending().await
}

//! The library's log, kept until a thread of Python's passes it to `logging`.

use std::{
    collections::VecDeque,
    io::{self, Write},
    sync::Arc,
};

use parking_lot::Mutex;
use pyo3::prelude::*;
use tracing::{Level, Metadata};
use tracing_subscriber::fmt::MakeWriter;

use crate::{bell::Bell, process::Local};

/// Past this many, the oldest are dropped.
const MOST_RECORDS: usize = 1000;

static RECORDS: Mutex<VecDeque<String>> = Mutex::new(VecDeque::new());
static BELL: Mutex<Option<Local<Arc<Bell>>>> = Mutex::new(None);

/// Writes records of one of Python's levels.
struct Recorder(u8);

impl MakeWriter<'_> for Recorder {
    type Writer = Self;

    fn make_writer(&self) -> Self {
        Self(self.0)
    }

    fn make_writer_for(&self, metadata: &Metadata<'_>) -> Self {
        Self(match *metadata.level() {
            Level::ERROR => 40,
            Level::WARN => 30,
            _ => 20,
        })
    }
}

impl Write for Recorder {
    fn write(&mut self, record: &[u8]) -> io::Result<usize> {
        let mut records = RECORDS.lock();
        if records.len() == MOST_RECORDS {
            records.pop_front();
        }
        records.push_back(format!("{} {}", self.0, String::from_utf8_lossy(record).trim()));
        if let Some(Ok(bell)) = BELL.lock().as_ref().map(Local::get) {
            bell.ring();
        }
        Ok(record.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Starts this process's log, and gives the socket that tells of new records.
#[pyfunction]
pub(crate) fn listen_to_log() -> io::Result<i64> {
    let bell = Bell::new()?;
    RECORDS.lock().clear();
    *BELL.lock() = Some(Local::new(bell.clone()));
    let format = tracing_subscriber::fmt().without_time().with_level(false).with_target(false);
    // A forked child has its parent's subscriber.
    let _ = format.with_ansi(false).with_writer(Recorder(20)).try_init();
    bell.hand_over()
}

/// The oldest record: its level, a space and its message.
#[pyfunction]
pub(crate) fn take_log() -> Option<String> {
    RECORDS.lock().pop_front()
}

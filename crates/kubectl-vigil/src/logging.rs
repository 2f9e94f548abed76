//! Brings the library's `tracing` events to stderr.

use std::io;

use tracing::Level;
use tracing_subscriber::{Layer, filter::filter_fn, fmt, layer::SubscriberExt};

use crate::terminal;

pub fn start(verbosity: u8) {
    let level = match verbosity {
        0 => Level::WARN,
        1 => Level::DEBUG,
        _ => Level::TRACE,
    };
    // Other crates' events may hold headers or bodies. Watches' news is worded by each subcommand.
    let wanted = filter_fn(move |event| {
        let is_news = ["kube_vigil::watch", "kube_vigil::handler"]
            .iter()
            .any(|module| event.target().starts_with(module));
        let is_ours =
            event.target().starts_with("kube_vigil") || event.target().starts_with("kubectl_vigil");
        let is_of_logs = event.target().starts_with("kube_vigil::logs");
        let level = if is_of_logs { level.max(Level::INFO) } else { level };
        is_ours && *event.level() <= level && (verbosity > 0 || !is_news)
    });
    let lines = fmt::layer().without_time().with_target(false).with_writer(|| Line);
    let subscriber = tracing_subscriber::registry().with(lines.with_filter(wanted));
    let _ = tracing::subscriber::set_global_default(subscriber);
}

/// The formatter writes each event whole.
struct Line;

impl io::Write for Line {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let line = String::from_utf8_lossy(line);
        terminal::say(line.trim().trim_start_matches("INFO "));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

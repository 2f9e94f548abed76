//! Everything that goes to stderr, and the rules for text that may reach a terminal.
//!
//! A thread does the writing, so that a blocked stderr holds up no watch, probe or signal.

use std::{
    borrow::Cow,
    collections::VecDeque,
    fmt::{Display, Write as _},
    io::{IsTerminal, Write as _},
    sync::Once,
    time::Duration,
};

use anstyle::{AnsiColor, Style};
use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::{Condvar, Mutex};

const BACKLOG_LIMIT: usize = 1000;
const FLUSH_LIMIT: Duration = Duration::from_secs(1);

/// Whether a character could move the cursor, start an escape sequence or reorder the line.
pub fn is_unsafe(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` as one harmless line.
pub fn escape(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unsafe) {
        return text.into();
    }
    let mut escaped = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        if is_unsafe(c) { escaped.extend(c.escape_default()) } else { escaped.push(c) }
    }
    escaped.into()
}

/// Like [`escape`], but tabs, newlines and colours stay, as a log or a file has them.
pub fn escape_but_layout(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for (at, c) in text.char_indices() {
        let starts_colour = c == '\x1b' && {
            let rest = text[at + 1..].strip_prefix('[').unwrap_or("?");
            rest.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';').starts_with('m')
        };
        match c {
            '\t' | '\n' => escaped.push(c),
            c if is_unsafe(c) && !starts_colour => escaped.extend(c.escape_default()),
            c => escaped.push(c),
        }
    }
    if escaped.contains('\x1b') { escaped + "\x1b[0m" } else { escaped }
}

pub fn wants_colour(stream: &impl IsTerminal) -> bool {
    let no_colour = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
    !no_colour && is_smart_terminal(stream)
}

pub fn is_smart_terminal(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}

/// The local time of day.
pub fn clock() -> impl Display {
    let time = jiff::ZonedDateTime::now().time();
    format!("{:02}:{:02}:{:02}", time.hour(), time.minute(), time.second())
}

/// One line of news on stderr, with the time. It is escaped, and this never blocks.
pub fn say(news: impl Display) {
    let line = format!("{} {}\n", paint(Style::new().dimmed(), clock()), escape(&news.to_string()));
    enqueue(|backlog| {
        if backlog.lines.len() < BACKLOG_LIMIT {
            backlog.lines.push_back(line)
        } else {
            backlog.dropped += 1
        }
    });
}

/// A closing line, such as `error: ...`. It is never dropped.
pub fn say_last(label: &str, text: &str) {
    let colour = if label == "error" { AnsiColor::Red } else { AnsiColor::Cyan };
    let line = format!("{}: {}\n", paint(colour.on_default().bold(), label), escape(text));
    enqueue(|backlog| backlog.lines.push_back(line));
}

/// Shows or updates a spinner below the other lines, if stderr is a terminal.
pub fn progress(text: impl Display) {
    progress_with_lines(text, &[]);
}

/// The same, with lines below the spinner. Those that would not fit the screen are left out.
pub fn progress_with_lines(title: impl Display, lines: &[(AnsiColor, String)]) {
    if !is_smart_terminal(&std::io::stderr()) {
        return;
    }
    let (height, width) = console::Term::stderr().size();
    let fitted = |text: &str| {
        console::truncate_str(&escape(text), usize::from(width).saturating_sub(3), "…").into_owned()
    };
    let mut text = fitted(&title.to_string());
    let room = usize::from(height).saturating_sub(3);
    for (colour, line) in lines.iter().take(room) {
        text += &format!("\n  {}", paint(colour.on_default(), fitted(line)));
    }
    if lines.len() > room {
        text += "\n  …";
    }
    enqueue(|backlog| backlog.progress = Some(Some(text)));
}

pub fn clear_progress() {
    if STARTED.is_completed() {
        enqueue(|backlog| backlog.progress = Some(None));
    }
}

/// Takes the spinner off the screen while `write` writes to it.
pub fn above_progress<T>(write: impl FnOnce() -> T) -> T {
    let spinner = SPINNER.lock().clone();
    match spinner {
        Some(spinner) => spinner.suspend(write),
        None => write(),
    }
}

/// Gives what was said a moment to get out, before the process exits.
pub fn finish() {
    clear_progress();
    CHANGED.wait_while_for(
        &mut BACKLOG.lock(),
        |backlog| backlog.is_waiting() || backlog.writing,
        FLUSH_LIMIT,
    );
}

fn paint(style: Style, text: impl Display) -> String {
    let style = if wants_colour(&std::io::stderr()) { style } else { Style::new() };
    format!("{style}{text}{style:#}")
}

struct Backlog {
    lines: VecDeque<String>,
    dropped: u64,
    /// A change to the spinner: new text, or its end.
    progress: Option<Option<String>>,
    writing: bool,
}

impl Backlog {
    fn is_waiting(&self) -> bool {
        !self.lines.is_empty() || self.progress.is_some()
    }
}

static BACKLOG: Mutex<Backlog> =
    Mutex::new(Backlog { lines: VecDeque::new(), dropped: 0, progress: None, writing: false });
static CHANGED: Condvar = Condvar::new();
static SPINNER: Mutex<Option<ProgressBar>> = Mutex::new(None);
static STARTED: Once = Once::new();

fn enqueue(change: impl FnOnce(&mut Backlog)) {
    STARTED.call_once(|| drop(std::thread::spawn(write_backlog)));
    change(&mut BACKLOG.lock());
    CHANGED.notify_all();
}

fn write_backlog() {
    loop {
        let mut backlog = BACKLOG.lock();
        backlog.writing = false;
        CHANGED.notify_all();
        CHANGED.wait_while(&mut backlog, |backlog| !backlog.is_waiting());
        backlog.writing = true;
        let mut text: String = backlog.lines.drain(..).collect();
        if let dropped @ 1.. = std::mem::take(&mut backlog.dropped) {
            let _ = writeln!(text, "({dropped} lines were dropped while stderr was blocked)");
        }
        let progress = backlog.progress.take();
        drop(backlog);

        match progress {
            Some(Some(text)) => {
                let spinner = SPINNER.lock().get_or_insert_with(new_spinner).clone();
                spinner.set_message(text);
            }
            Some(None) => {
                let spinner = SPINNER.lock().take();
                spinner.inspect(ProgressBar::finish_and_clear);
            }
            None => {}
        }
        if !text.is_empty() {
            let _ = above_progress(|| std::io::stderr().write_all(text.as_bytes()));
        }
    }
}

fn new_spinner() -> ProgressBar {
    let spinner = ProgressBar::new_spinner();
    if let Ok(style) = ProgressStyle::with_template("{spinner} {msg}") {
        spinner.set_style(style);
    }
    spinner.enable_steady_tick(Duration::from_millis(120));
    spinner
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_keeps_its_colours_and_nothing_else() {
        let escaped = escape_but_layout("\x1b[1;31mred\t\x1b[2J\x1b]0;m\r");
        assert_eq!(escaped, "\x1b[1;31mred\t\\u{1b}[2J\\u{1b}]0;m\\r\x1b[0m");
    }

    #[test]
    fn controls_are_spelled_out_and_letters_are_kept() {
        assert_eq!(escape("é\x1b[2J\n\x7f\u{9b}\u{202e}語"), r"é\u{1b}[2J\n\u{7f}\u{9b}\u{202e}語");
    }
}

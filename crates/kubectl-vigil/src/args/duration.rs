//! Durations as kubectl writes them: `30s`, `5m`, `1h30m`.

use std::time::Duration;

/// Far enough from the limits of every clock that adding it to "now" is safe.
const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
const FORM: &str = "write a number and a unit (ms, s, m, h, d), such as 30s, 5m or 1h30m";

/// A value parser for clap. Zero is allowed.
pub fn parse(text: &str) -> Result<Duration, String> {
    if text == "0" {
        return Ok(Duration::ZERO);
    }
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut seconds = 0.0;
    let mut rest = text;
    loop {
        let (number, tail) = rest.split_at(rest.find(|c| !is_numeric(c)).unwrap_or(rest.len()));
        let (unit, tail) = tail.split_at(tail.find(is_numeric).unwrap_or(tail.len()));
        let scale = match unit {
            "ns" => 1e-9,
            "us" | "µs" => 1e-6,
            "ms" => 1e-3,
            "s" => 1.0,
            "m" => 60.0,
            "h" => 3600.0,
            "d" => 86400.0,
            _ => return Err(FORM.into()),
        };
        seconds += number.parse::<f64>().map_err(|_| FORM)? * scale;
        rest = tail;
        if rest.is_empty() {
            let duration = Duration::try_from_secs_f64(seconds).ok().filter(|d| *d <= LONGEST);
            return duration.ok_or_else(|| "the longest duration is 3650d".into());
        }
    }
}

/// A value parser for clap that refuses zero.
pub fn positive(text: &str) -> Result<Duration, String> {
    Some(parse(text)?).filter(|d| !d.is_zero()).ok_or_else(|| "must be more than zero".into())
}

/// Rounded for people, in the form that [`parse`] reads.
pub fn show(duration: Duration) -> String {
    let seconds = duration.as_secs();
    match (seconds / 3600, seconds / 60 % 60, seconds % 60) {
        (0, 0, 0) => format!("{}ms", duration.as_millis()),
        (0, 0, s) => format!("{s}s"),
        (0, m, 0) => format!("{m}m"),
        (0, m, s) => format!("{m}m{s}s"),
        (h, 0, _) => format!("{h}h"),
        (h, m, _) => format!("{h}h{m}m"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_and_shows_units() {
        for (text, millis) in
            [("250ms", 250), ("30s", 30_000), ("5m", 300_000), ("1h30m", 5_400_000)]
        {
            assert_eq!(parse(text), Ok(Duration::from_millis(millis)));
            assert_eq!(show(Duration::from_millis(millis)), text);
        }
        assert_eq!(parse("1.5h"), parse("1h30m"));
    }

    #[test]
    fn refuses_the_rest() {
        for text in ["", "30", "s", "-5s", "5 s", "1..2s", "5x", "1e9s", "1h30", "∞"] {
            assert_eq!(parse(text), Err(FORM.into()), "{text}");
        }
        assert!(parse(&format!("{}h", "9".repeat(400))).unwrap_err().contains("longest"));
        assert!(positive("0s").is_err());
    }
}

//! Durations as kubectl writes them: `30s`, `5m`, `1h30m`.

use std::time::Duration;

use jiff::{SpanRelativeTo, fmt::friendly::SpanParser};

/// Far enough from the limits of every clock that adding it to "now" is safe.
const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
const FORM: &str =
    "write a number and a unit (ms, s, m, h, d), such as 30s, 5m or 1h30m; the longest is 3650d";

/// A value parser for clap. Zero is allowed.
pub fn parse(text: &str) -> Result<Duration, String> {
    if text == "0" {
        return Ok(Duration::ZERO);
    }
    // jiff would read the comma of `1,500s` as a decimal mark.
    let span = SpanParser::new().parse_span(text.replace(',', "?")).map_err(|_| FORM)?;
    let duration = span.to_duration(SpanRelativeTo::days_are_24_hours()).map_err(|_| FORM)?;
    let duration = Duration::try_from(duration).map_err(|_| FORM)?;
    if duration > LONGEST { Err(FORM.into()) } else { Ok(duration) }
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
        for (text, same) in
            [("1.5h", "1h30m"), ("2d", "48h"), ("90m0s", "5400s"), ("1000us", "1ms")]
        {
            assert_eq!(parse(text).unwrap(), parse(same).unwrap());
        }
    }

    #[test]
    fn refuses_the_rest() {
        for text in
            ["", "30", "s", "-5s", "5s ago", "1mo", "1,500s", "1..2s", "5x", "1e9s", "1h30", "∞"]
        {
            assert_eq!(parse(text), Err(FORM.into()), "{text}");
        }
        assert!(parse("3651d").unwrap_err().contains("longest"));
        assert!(parse(&format!("{}h", "9".repeat(400))).is_err());
        assert!(positive("0s").is_err());
    }
}

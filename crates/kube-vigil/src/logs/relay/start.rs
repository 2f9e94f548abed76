//! Finds the position at which a log with `tailLines` or a `since` begins.
//!
//! A resumed log repeats the last second or two, lines that the client did not ask for included.
//! Equal lines can share a timestamp, so the position has to hold all of those.

use std::collections::{BTreeMap, VecDeque};

use jiff::Timestamp;

use super::Log;
use crate::{
    Result,
    logs::{
        End,
        entries::Entries,
        position::{Mark, Position},
        request::Request,
    },
};

impl Log {
    /// Also takes the lines of the tail.
    pub(super) async fn find_start(&mut self) -> Result<()> {
        let chosen = self.request.parameters.clone();
        let tail = chosen.get("tailLines").and_then(|lines| lines.parse::<usize>().ok());
        let mut whole = chosen.clone();
        whole.retain(|name, _| !name.starts_with("since"));
        if tail.is_none() && whole == chosen {
            return Ok(());
        }
        // A position would replace the limit, which must hold until its time has come.
        let since = chosen.get("sinceTime").and_then(|time| time.parse::<Timestamp>().ok());
        let is_limit_past = whole != chosen && since.is_none_or(|time| time < Timestamp::now());
        // This comes first, so that a line that is written in between is not taken for an old one.
        let last = if is_limit_past { self.first_of_tail(&whole, 1).await? } else { None };
        let first = self.first_of_tail(&chosen, tail.unwrap_or(0) + 1).await?;
        match (first, last, tail) {
            (Some(first), _, Some(lines)) => {
                self.read_around(first, |time| time >= first.time(), lines).await
            }
            (None, Some(last), _) => {
                self.read_around(last, |time| time > last.time(), tail.unwrap_or(usize::MAX)).await
            }
            _ => Ok(()),
        }
    }

    async fn first_of_tail(
        &self,
        chosen: &BTreeMap<&'static str, String>,
        lines: usize,
    ) -> Result<Option<Mark>> {
        let parameters =
            Request::Rest.parameters(chosen, self.started_at, &self.position, Some(lines));
        let mut entries = Entries::open(self.call_with(&parameters)?, None).await?;
        Ok(entries.next().await?.map(|entry| entry.mark))
    }

    /// Reads from shortly before `mark`. It takes the last `most` of the lines from the first that
    /// is wanted, and passes over those before them.
    async fn read_around(
        &mut self,
        mark: Mark,
        is_wanted: impl Fn(Timestamp) -> bool,
        most: usize,
    ) -> Result<()> {
        let mut near = Position::default();
        near.advance(mark);
        let parameters =
            Request::Rest.parameters(&self.request.parameters, self.started_at, &near, None);
        let mut entries = Entries::open(self.call_with(&parameters)?, None).await?;
        let mut wanted = VecDeque::new();
        while let Some(entry) = entries.next().await?.filter(|entry| entry.end != End::Body) {
            if wanted.is_empty() && !is_wanted(entry.mark.time()) {
                self.position.advance(entry.mark);
                continue;
            }
            wanted.push_back(entry);
            let is_too_long = wanted.len() > most;
            if let Some(passed) = wanted.pop_front_if(|_| is_too_long) {
                self.position.advance(passed.mark);
            }
        }
        wanted.into_iter().for_each(|entry| self.take(entry));
        Ok(())
    }
}

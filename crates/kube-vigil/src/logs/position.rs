//! Where in a container's log we are. No I/O and no clock.
//!
//! The kubelet resumes only at a whole second, and many lines can share a timestamp. So a resumed
//! log repeats some lines, and those are recognised one by one, in their order.

use std::{
    collections::VecDeque,
    hash::{DefaultHasher, Hash, Hasher},
};

use jiff::Timestamp;

/// About 24 MB, for a container that writes this many lines within two seconds.
const MOST_MARKS: usize = 1 << 20;

/// One line, or one piece of a long one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Mark {
    time: Timestamp,
    hash: u64,
}

#[derive(Default)]
pub(super) struct Position {
    /// The lines that a resumed log will repeat, in their order.
    recent: VecDeque<Mark>,
    /// It will repeat others before those, such as the lines that `tail` left out.
    lacks_head: bool,
}

/// Where one reading stands against the position.
#[derive(Default)]
pub(super) struct Replay {
    /// How many of the recent lines lie behind it.
    passed: usize,
    is_over: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Repeated,
    New,
    /// It is new, but the last line that we had did not come before it. The log was rotated, or is
    /// that of another run.
    AfterBreak,
}

impl Mark {
    pub(super) fn new(time: Timestamp, text: &[u8]) -> Self {
        let mut hasher = DefaultHasher::new();
        text.hash(&mut hasher);
        Self { time, hash: hasher.finish() }
    }

    pub(super) fn time(self) -> Timestamp {
        self.time
    }
}

impl Position {
    pub(super) fn is_at_start(&self) -> bool {
        self.recent.is_empty()
    }

    /// Whether this is the last line that we had.
    pub(super) fn ends_with(&self, mark: Mark) -> bool {
        self.recent.back() == Some(&mark)
    }

    /// The first reading does not start where the log does.
    pub(super) fn skip_head(&mut self) {
        self.lacks_head = true;
    }

    /// The second to resume at. The one before the last line's allows for stdout and stderr, whose
    /// lines can be a little out of order.
    pub(super) fn resume_at(&self) -> Option<Timestamp> {
        let second = self.recent.back()?.time.as_second() - 1;
        Timestamp::from_second(second).ok().filter(|_| second > 0)
    }

    pub(super) fn judge(&self, replay: &mut Replay, mark: Mark) -> Verdict {
        if self.is_reached_by(replay) {
            replay.is_over = true;
            return Verdict::New;
        }
        let first = self.recent[0];
        let is_before_all =
            mark.time < first.time || self.lacks_head && mark.time == first.time && mark != first;
        if replay.passed == 0 && is_before_all && !self.is_out_of_order(mark) {
            return Verdict::Repeated;
        }
        // Mostly it is the very next one. A rotation takes the first ones away.
        match self.recent.range(replay.passed..).position(|known| *known == mark) {
            Some(skipped) => {
                replay.passed += skipped + 1;
                Verdict::Repeated
            }
            None => {
                replay.is_over = true;
                Verdict::AfterBreak
            }
        }
    }

    /// Whether the reading has passed the last line that we had.
    pub(super) fn is_reached_by(&self, replay: &Replay) -> bool {
        replay.is_over || replay.passed >= self.recent.len()
    }

    /// Takes in a line that was new.
    pub(super) fn advance(&mut self, mark: Mark) {
        self.recent.push_back(mark);
        let resume_at = self.resume_at();
        while self.recent.pop_front_if(|first| Some(first.time) < resume_at).is_some() {
            self.lacks_head = false;
        }
        if self.recent.len() > MOST_MARKS {
            self.recent.pop_front();
            self.lacks_head = true;
        }
    }

    /// Whether the clock has gone back, and this is among the lines since.
    fn is_out_of_order(&self, mark: Mark) -> bool {
        let has_gone_back = self.recent.back().is_some_and(|last| last.time < self.recent[0].time);
        has_gone_back && self.recent.contains(&mark)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn mark(millis: i64, text: &str) -> Mark {
        Mark::new(Timestamp::from_millisecond(100_000 + millis).unwrap(), text.as_bytes())
    }

    /// Reads `file` as the kubelet would give it, and gives the new lines and whether there was a break.
    fn read(position: &mut Position, file: &[Mark]) -> (Vec<Mark>, bool) {
        let (since, mut replay) = (position.resume_at(), Replay::default());
        let (mut new, mut has_break) = (Vec::new(), false);
        for line in file.iter().filter(|line| Some(line.time) >= since) {
            let verdict = position.judge(&mut replay, *line);
            has_break |= verdict == Verdict::AfterBreak;
            if verdict != Verdict::Repeated {
                position.advance(*line);
                new.push(*line);
            }
        }
        (new, has_break)
    }

    #[test]
    fn a_rotation_is_a_break_only_if_it_takes_the_last_line_away() {
        let file: Vec<_> = (0..10).map(|number| mark(0, &number.to_string())).collect();
        for (rotated_at, first_new, has_break) in
            [(2, 5, false), (4, 5, false), (5, 5, true), (7, 7, true)]
        {
            let mut position = Position::default();
            read(&mut position, &file[..5]);
            assert!(
                read(&mut position, &file[rotated_at..]) == (file[first_new..].into(), has_break),
                "{rotated_at}"
            );
        }
    }

    #[test]
    fn the_lines_that_tail_left_out_stay_out() {
        let file: Vec<_> = (0..10).map(|number| mark(number / 4, &number.to_string())).collect();
        let mut position = Position::default();
        position.skip_head();
        read(&mut position, &file[6..8]);
        assert!(read(&mut position, &file) == (file[8..].into(), false));
    }

    #[test]
    fn a_clock_that_is_set_back_loses_and_repeats_nothing() {
        let file = [0, 5000, 9000, 2000, 2500, 3000].map(|at| mark(at, "same"));
        let mut position = Position::default();
        read(&mut position, &file[..5]);
        assert!(read(&mut position, &file) == (file[5..].into(), false));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        /// Most lines share their time and their text with others, and some are out of order.
        #[test]
        fn readings_that_break_off_anywhere_add_up_to_the_log(
            lines in prop::collection::vec((prop::sample::select(vec![0, 0, 0, 1, -3, 400, 2500]), "[ab]"), 1..60),
            cuts in prop::collection::vec(0..60usize, 0..10),
        ) {
            let mut time = 0;
            let file: Vec<_> = lines.iter().map(|(step, text)| { time += step; mark(time, text) }).collect();
            let (mut position, mut all) = (Position::default(), Vec::new());
            for cut in cuts.into_iter().chain([60]) {
                let (new, has_break) = read(&mut position, &file[..cut.min(file.len())]);
                prop_assert!(!has_break);
                all.extend(new);
            }
            prop_assert!(all == file);
        }
    }
}

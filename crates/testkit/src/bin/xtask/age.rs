//! How old the data was that a client passed as current.

use std::time::{Duration, Instant};
use testkit::State;

/// What a client showed from some moment on.
#[derive(Clone)]
pub struct Shown {
    pub since: Instant,
    pub state: State,
    /// It has said SYNCED or LIVE, and not STALE since.
    pub is_current: bool,
}

/// The server's states, each with a time just before the writes that made it.
#[derive(Default)]
pub struct History(Vec<(Instant, State)>);

impl History {
    pub fn push(&mut self, before_the_writes: Instant, state: State) {
        self.0.push((before_the_writes, state));
    }

    /// The greatest age that the data had while the client called it current.
    pub fn oldest_passed(&self, shown: &[Shown], now: Instant) -> Duration {
        let ends = shown.iter().skip(1).map(|next| next.since).chain([now]);
        let current = shown.iter().zip(ends).filter(|(shown, _)| shown.is_current);
        current.map(|(shown, until)| self.age(&shown.state, until)).max().unwrap_or_default()
    }

    /// How long before `at` the first write was made that `view` lacks.
    fn age(&self, view: &State, at: Instant) -> Duration {
        let past = &self.0[..self.0.partition_point(|(time, _)| *time <= at)];
        let Some((_, latest)) = past.last() else { return Duration::ZERO };
        let outdated_at = |name: &String| {
            let last_right =
                past.iter().rposition(|(_, state)| state.get(name) == view.get(name))?;
            past.get(last_right + 1).map(|(time, _)| *time)
        };
        let first = view.keys().chain(latest.keys()).filter_map(outdated_at).min();
        first.map_or(Duration::ZERO, |first| at - first)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn state(objects: &[(&str, &str)]) -> State {
        objects
            .iter()
            .map(|(name, version)| (name.to_string(), ("uid".into(), version.to_string())))
            .collect()
    }

    #[test]
    fn data_ages_from_the_first_write_that_it_lacks_and_only_while_it_passes_as_current() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let states = [
            state(&[("a", "1"), ("b", "1")]),
            state(&[("a", "2"), ("b", "1")]),
            state(&[("a", "2")]),
        ];
        let mut history = History::default();
        [0, 10, 20]
            .into_iter()
            .zip(&states)
            .for_each(|(time, state)| history.push(at(time), state.clone()));
        let shown = |since, state: usize, is_current| Shown {
            since: at(since),
            state: states[state].clone(),
            is_current,
        };
        let oldest = |shown: &[Shown]| history.oldest_passed(shown, at(60)).as_secs();

        assert_eq!(oldest(&[shown(0, 0, true)]), 50);
        assert_eq!(oldest(&[shown(0, 0, true), shown(15, 0, false), shown(50, 2, true)]), 5);
        assert_eq!(oldest(&[shown(0, 0, true), shown(11, 1, true), shown(50, 2, true)]), 30);
    }
}

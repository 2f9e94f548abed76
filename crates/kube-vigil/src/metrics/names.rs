//! Watches of one query share an id, and reconcilers may share a name. Their series must differ.

use std::collections::HashSet;

/// The name that each subject was last reported under.
pub(super) struct SeriesNames<T>(Vec<(T, String)>);

impl<T> Default for SeriesNames<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Clone> SeriesNames<T> {
    /// A name for each subject. A known one keeps its own, so that its counters stay in their
    /// series. A new one gets the name that it `wants`, with the lowest number that makes it unique.
    pub(super) fn assign(
        &mut self,
        subjects: &[T],
        is_same: impl Fn(&T, &T) -> bool,
        wants: impl Fn(&T) -> String,
    ) -> Vec<String> {
        let earlier_name = |subject: &T| {
            let at = self.0.iter().position(|(known, _)| is_same(known, subject))?;
            Some(self.0.remove(at).1)
        };
        let earlier: Vec<_> = subjects.iter().map(earlier_name).collect();
        let mut taken: HashSet<_> = earlier.iter().flatten().cloned().collect();
        let mut new_name = |subject: &T| {
            let wanted = wants(subject);
            let (mut name, mut copy) = (wanted.clone(), 1);
            while !taken.insert(name.clone()) {
                copy += 1;
                name = format!("{wanted}-{copy}");
            }
            name
        };
        let names: Vec<_> = subjects
            .iter()
            .zip(earlier)
            .map(|(subject, name)| name.unwrap_or_else(|| new_name(subject)))
            .collect();
        self.0 = subjects.iter().cloned().zip(names.clone()).collect();
        names
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subject_keeps_its_name_when_an_equal_one_goes() {
        let mut names = SeriesNames::default();
        let mut assign = |subjects: &[u8]| names.assign(subjects, |a, b| a == b, |_| "w".into());
        assert_eq!(assign(&[1, 2]), ["w", "w-2"]);
        assert_eq!(assign(&[2]), ["w-2"]);
        assert_eq!(assign(&[3, 4, 2, 2]), ["w", "w-3", "w-2", "w-4"]);
    }
}

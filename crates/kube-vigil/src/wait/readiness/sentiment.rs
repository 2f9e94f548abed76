//! What the words of a status mean, whichever operator wrote them.

use crate::wait::status::is_among;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sentiment {
    Good,
    Busy,
    /// The denial of something good, such as `NotReady`. It says neither that work goes on nor
    /// that it has failed.
    Lacking,
    Bad,
}

const GOOD: &str = "accepted active admitted allocated applied approved assigned attached available \
    bound complete completed configured connected created current deployed discoverable done enabled enforced established \
    exists finished green healthy initialized installed issued latest loaded ok online operational \
    passed programmed provisioned published reachable ready reconciled registered resolved running \
    served serving stable succeed succeeded success successful successfully synced synchronized \
    updated uptodate valid validated verified";
const BUSY: &str = "inprogress init new queued rollingupdate submitted";
const BAD: &str = "abort aborted alreadyexists backoff blocked broken canceled cancelled conflict conflicted crash \
    crashed critical degraded denied err error errored errors exceeded expired fail failed failing \
    failure failures fatal faulty forbidden invalid lost mismatch notfound red refused rejected \
    stalled terminal timedout timeout unauthorized unhealthy unschedulable unsupported";
const LACKING: &str = "deleted disconnected down inactive inconclusive insufficient missing offline \
    outdated outofsync paused stale stopped suspended terminated unavailable unbound unknown \
    unreachable unready warn yellow";
/// These end in -ing and name a thing, where the others tell of work under way.
const NOUNS: &str = "alerting balancing billing binding eventing existing listening logging mapping \
    messaging monitoring networking peering ping ring routing setting streaming string tracing using \
    warning";
/// They hold for all that follows, as in "waiting for pods to be ready".
const AWAITING: &str = "awaiting pending waiting";

/// The words of `NotReady`, `not_ready` or `HPAReady`, in lower case.
pub(super) fn words(text: &str) -> Vec<String> {
    let letters: Vec<char> = text.chars().take(200).collect();
    let mut spaced = String::new();
    for (at, letter) in letters.iter().enumerate() {
        let is_lower = |at: Option<usize>| {
            at.and_then(|at| letters.get(at)).is_some_and(|it| it.is_lowercase())
        };
        if letter.is_uppercase() && (is_lower(at.checked_sub(1)) || is_lower(Some(at + 1))) {
            spaced.push(' ');
        }
        spaced.push(if letter.is_alphabetic() { letter.to_ascii_lowercase() } else { ' ' });
    }
    spaced.split_whitespace().map(Into::into).collect()
}

/// A bad word decides, then a wait, and then the last word that has a sentiment.
pub(super) fn of(text: &str) -> Option<Sentiment> {
    let words = words(text);
    let (mut sentiment, mut is_denied, mut is_awaiting) = (None, false, false);
    let mut rest = &words[..];
    while let Some(word) = rest.first() {
        // Phrases such as "up to date" and "not found" count as one word.
        let phrase =
            (2..=3).find_map(|length| Some((listed(&rest.get(..length)?.concat())?, length)));
        let (found, length) =
            phrase.map_or((of_word(word), 1), |(sentiment, length)| (Some(sentiment), length));
        sentiment = match found {
            Some(Sentiment::Bad) if !is_denied => return found,
            Some(Sentiment::Good) if words.iter().any(|word| word == "partially") => {
                Some(Sentiment::Lacking)
            }
            Some(Sentiment::Bad | Sentiment::Lacking) if is_denied => Some(Sentiment::Good),
            Some(Sentiment::Good) if is_denied => Some(Sentiment::Lacking),
            Some(Sentiment::Busy) if is_denied => sentiment,
            _ => found.or(sentiment),
        };
        is_awaiting |= !is_denied && is_among(word, AWAITING);
        is_denied = is_among(word, "no non not") && length == 1 || is_denied && found.is_none();
        rest = &rest[length..];
    }
    if is_awaiting { Some(Sentiment::Busy) } else { sentiment }
}

fn listed(word: &str) -> Option<Sentiment> {
    let lists = [
        (GOOD, Sentiment::Good),
        (BUSY, Sentiment::Busy),
        (BAD, Sentiment::Bad),
        (LACKING, Sentiment::Lacking),
    ];
    lists.into_iter().find(|(list, _)| is_among(word, list)).map(|(_, sentiment)| sentiment)
}

fn of_word(word: &str) -> Option<Sentiment> {
    listed(word).or((word.ends_with("ing") && !is_among(word, NOUNS)).then_some(Sentiment::Busy))
}

#[cfg(test)]
mod tests {
    use super::{Sentiment::*, *};

    #[test]
    fn phrases_have_the_tone_that_a_person_would_hear() {
        for (sentiment, phrases) in [
            (
                Some(Good),
                "Ready|UP_TO_DATE|ScalingActive|NoErrors|Cluster in healthy state|DNSReady",
            ),
            (Some(Busy), "Creating|in-progress|Waiting for pods to be ready|RolloutProgressing"),
            (Some(Lacking), "NotReady|not yet available|OutOfSync|PartiallyReady|Paused"),
            (
                Some(Bad),
                "UpdateFailed|BackendNotFound|HEALTH_ERR|CompletedWithErrors|PartiallyFailed",
            ),
            (None, "|Monitoring|Teal|日本語"),
        ] {
            phrases.split('|').for_each(|phrase| assert_eq!(of(phrase), sentiment, "{phrase}"));
        }
    }
}

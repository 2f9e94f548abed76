//! Records Kubernetes Events, with repeats merged and their rate limited by client-go's figures.

use std::{collections::HashMap, sync::Arc, time::Duration};

use http::Method;
use jiff::Timestamp;
use kube_vigil_proto::{Pace, Time};
use serde_json::{Value, json};
use tokio::{sync::mpsc, time::Instant};

use crate::{
    ObjectId, Result,
    cache::Origin,
    call::{Call, unless_missing},
    wire::media::{JSON, MERGE_PATCH},
};

const QUEUE_LENGTH: usize = 1000;
const LONGEST_MESSAGE: usize = 1024;
/// Each object may have this many writes of one type at once, and then one more for each refill.
const BURST: u32 = 25;
const REFILL: Duration = Duration::from_secs(5 * 60);
/// The tenth message for one reason is combined with all that follow, until the reason has rested.
const MOST_MESSAGES: usize = 10;
const REST: Duration = Duration::from_secs(10 * 60);
const MOST_OBJECTS: usize = 4096;
/// Past this many for one object, the reasons that have rested are forgotten.
const MOST_REASONS: usize = 64;

/// One thing that happened to an object.
pub(super) struct Occurrence {
    object: ObjectId,
    event_type: &'static str,
    reason: String,
    message: String,
    at: Timestamp,
}

/// A call's end of the queue. It never waits.
#[derive(Clone)]
pub(super) struct Recorder(mpsc::Sender<Option<Occurrence>>);

impl Recorder {
    /// The future writes the Events, and ends after [`close`](Self::close).
    pub(super) fn new(origin: Arc<Origin>) -> (Self, impl Future<Output = ()>) {
        let (sender, mut receiver) = mpsc::channel(QUEUE_LENGTH);
        let write_all = async move {
            let (mut history, mut is_failing, start) = (History::default(), false, Instant::now());
            while let Some(Some(occurrence)) = receiver.recv().await {
                let Some(series) = history.count(&occurrence, start.elapsed()) else { continue };
                let outcome = write(&origin, &occurrence, series).await;
                if let (Err(error), false) = (&outcome, is_failing) {
                    tracing::warn!("an Event is dropped, and so may be those after it: {error}");
                }
                is_failing = outcome.is_err();
            }
        };
        (Self(sender), write_all)
    }

    pub(super) fn record(
        &self,
        object: &ObjectId,
        event_type: &'static str,
        reason: &str,
        message: &str,
    ) {
        let shortened = |text: &str| text[..text.floor_char_boundary(LONGEST_MESSAGE)].to_owned();
        let (reason, message) = (shortened(reason), shortened(message));
        let occurrence = Occurrence {
            object: object.clone(),
            event_type,
            reason,
            message,
            at: Timestamp::now(),
        };
        if self.0.try_send(Some(occurrence)).is_err() {
            tracing::debug!("an Event of {object} is dropped, because too many wait");
        }
    }

    /// What was recorded before this is still written.
    pub(super) async fn close(&self) {
        let _ = self.0.send(None).await;
    }
}

/// By UID and type.
#[derive(Default)]
struct History(HashMap<(String, &'static str), ObjectHistory>);

struct ObjectHistory {
    writes: Pace,
    last_at: Time,
    by_reason: HashMap<String, ReasonHistory>,
}

struct ReasonHistory {
    last_at: Time,
    by_message: HashMap<String, Series>,
    combined: Option<Series>,
}

/// The occurrences that one Event stands for.
struct Series {
    first_at: Timestamp,
    count: u32,
    message: String,
    /// Makes the Event's name unique.
    suffix: u64,
    is_stored: bool,
}

impl History {
    /// Gives the series to write, unless the rate limit forbids that. Its next write has the count.
    fn count(&mut self, occurrence: &Occurrence, now: Time) -> Option<&mut Series> {
        let Occurrence { object, event_type, reason, message, at } = occurrence;
        if self.0.len() >= MOST_OBJECTS {
            let mut times: Vec<_> = self.0.values().map(|it| it.last_at).collect();
            let median = *times.select_nth_unstable(MOST_OBJECTS / 2).1;
            self.0.retain(|_, it| it.last_at > median);
        }
        let writes = Pace::new(REFILL, BURST);
        let new = || ObjectHistory { writes, last_at: now, by_reason: HashMap::new() };
        let history = self.0.entry((object.uid().into(), event_type)).or_insert_with(new);
        history.last_at = now;
        let may_write = history.writes.has_turns(1, now);
        if may_write {
            history.writes.next_turn(now);
        } else if history.by_reason.len() >= MOST_REASONS && !history.by_reason.contains_key(reason)
        {
            return None;
        }
        if history.by_reason.len() >= MOST_REASONS {
            history.by_reason.retain(|known, it| known == reason || now < it.last_at + REST);
        }

        let new = || ReasonHistory { last_at: now, by_message: HashMap::new(), combined: None };
        let similar = history.by_reason.entry(reason.clone()).or_insert_with(new);
        if now >= std::mem::replace(&mut similar.last_at, now) + REST {
            similar.by_message.retain(|known, _| known == message);
        }
        let new = || Series {
            first_at: *at,
            count: 0,
            message: message.clone(),
            suffix: fastrand::u64(..),
            is_stored: false,
        };
        let has_room = similar.by_message.len() + 1 < MOST_MESSAGES;
        let series = if has_room || similar.by_message.contains_key(message) {
            similar.by_message.entry(message.clone()).or_insert_with(new)
        } else {
            let combined = similar.combined.get_or_insert_with(new);
            combined.message = format!("(combined from similar events): {message}");
            combined
        };
        series.count = series.count.saturating_add(1);
        may_write.then_some(series)
    }
}

/// The server drops an Event after an hour, and it is then made again.
async fn write(origin: &Origin, occurrence: &Occurrence, series: &mut Series) -> Result<()> {
    let Origin { client, kind, .. } = origin;
    let Occurrence { object, event_type, reason, at, .. } = occurrence;
    let events = format!("/api/v1/namespaces/{}/events", object.namespace().unwrap_or("default"));
    let name = event_name(object.name(), series.suffix);
    let send = async |method, path: &str, media_type, body: &Value| {
        let call = Call::new(client, method, path).written_by(client.field_manager());
        call.body(media_type, body.to_string()).bytes().await
    };
    let mut event = json!({
        "count": series.count, "message": series.message, "lastTimestamp": format!("{at:.0}"),
    });
    // A creation whose answer is lost may have worked.
    if std::mem::replace(&mut series.is_stored, true) {
        let patched = send(Method::PATCH, &format!("{events}/{name}"), MERGE_PATCH, &event).await;
        if unless_missing(patched)?.is_some() {
            return Ok(());
        }
    }
    (event["apiVersion"], event["kind"]) = ("v1".into(), "Event".into());
    event["metadata"] = json!({"name": name});
    event["involvedObject"] = json!({
        "apiVersion": kind.api_version(), "kind": kind.kind(), "name": object.name(),
        "namespace": object.namespace().unwrap_or_default(), "uid": object.uid(),
    });
    (event["type"], event["reason"]) = (json!(event_type), json!(reason));
    event["source"] = json!({"component": client.field_manager()});
    event["firstTimestamp"] = format!("{:.0}", series.first_at).into();
    send(Method::POST, &events, JSON, &event).await.map(drop)
}

/// Some kinds allow names that an Event's may not have.
fn event_name(object: &str, suffix: u64) -> String {
    let words = object.split(|c: char| !c.is_ascii_alphanumeric()).filter(|it| !it.is_empty());
    let stem: String = Vec::from_iter(words).join("-").chars().take(200).collect();
    format!("{}.{suffix:x}", stem.trim_end_matches('-').to_ascii_lowercase())
        .trim_start_matches('.')
        .into()
}

#[cfg(test)]
mod tests {
    use kube_vigil_proto::Identity;

    use super::*;

    /// Gives the count and the message that would be written.
    fn count(history: &mut History, uid: &str, message: &str, now: Time) -> Option<(u32, String)> {
        let occurrence = Occurrence {
            object: ObjectId(Identity::new("ci", "a", uid, "1")),
            event_type: "Warning",
            reason: "Failed".into(),
            message: message.into(),
            at: Timestamp::UNIX_EPOCH,
        };
        history.count(&occurrence, now).map(|series| (series.count, series.message.clone()))
    }

    #[test]
    fn after_a_burst_one_write_in_five_minutes_carries_the_whole_count() {
        let (history, start) = (&mut History::default(), Time::ZERO);
        let written = (0..100).filter_map(|_| count(history, "u", "no", start)).count();
        assert_eq!(written, 25);
        assert_eq!(count(history, "another", "no", start), Some((1, "no".into())));
        assert_eq!(count(history, "u", "no", start + REFILL / 2), None);
        assert_eq!(count(history, "u", "no", start + REFILL), Some((102, "no".into())));
        assert_eq!(count(history, "u", "no", start + REFILL), None);
    }

    #[test]
    fn the_tenth_message_is_combined_until_the_reason_has_rested() {
        let (history, start) = (&mut History::default(), Time::ZERO);
        let mut all: Vec<_> =
            (1..=11).map(|n| count(history, "u", &n.to_string(), start)).collect();
        let combined = |count, n| Some((count, format!("(combined from similar events): {n}")));
        assert_eq!(all.split_off(8), [Some((1, "9".into())), combined(1, 10), combined(2, 11)]);
        assert_eq!(count(history, "u", "12", start + REST), Some((1, "12".into())));
    }

    #[test]
    fn the_history_forgets_the_oldest_objects() {
        let (history, start) = (&mut History::default(), Time::ZERO);
        let at = |n: usize| start + Duration::from_millis(n as u64);
        for n in 0..3 * MOST_OBJECTS {
            count(history, &n.to_string(), "no", at(n));
            assert!(history.0.len() <= MOST_OBJECTS);
        }
        let last = 3 * MOST_OBJECTS - 1;
        assert_eq!(count(history, &last.to_string(), "no", at(last)), Some((2, "no".into())));
    }

    #[test]
    fn any_name_gives_a_valid_one() {
        assert_eq!(event_name("system:Node.reader", 255), "system-node-reader.ff");
        assert_eq!(event_name("é", 255), "ff");
    }
}

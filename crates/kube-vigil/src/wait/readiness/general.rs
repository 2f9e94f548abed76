//! Judges a status of a kind that we have never seen. It needs a sign that the object is ready, and
//! none that it is not.

use serde_json::{Map, Value};

use super::sentiment::{self, Sentiment};
use crate::wait::{
    status::{self, MESSAGE_CHARS, is_among, scalar, text},
    verdict::{Finding, Question},
};

/// Conditions that speak for the whole object.
pub(super) const SUMMARIES: [&str; 6] =
    ["Ready", "Available", "Healthy", "Succeeded", "Programmed", "ACK.ResourceSynced"];
/// The last word of a field that names a state.
const STATES: &str = "health phase state status";
/// A field with one of these in its name tells of the past, of a wish, or of something outside.
const NOT_PRESENT: &str = "attempts desired histories history initial last old previous provider retries \
    spec target timestamps transitions";
/// Conditions with these words may well be false: an idle autoscaler is not `Active`.
const OPTIONAL: &str = "active enabled running";
/// The last word of conditions that tell only of a first step.
const FIRST_STEPS: &str = "approved created initialized";
/// The last word of a kind that runs to an end, and is not done while it runs.
const TASKS: &str = "backup build experiment job migration restore run task workflow";
/// Routes have conditions for each parent, and databases a state for each shard.
const DEPTH: usize = 2;
const SHOWN_FIELDS: usize = 20;
const SECRETS: &str = "code credential credentials key pass passphrase password pin secret token";

struct Sign {
    sentiment: Sentiment,
    /// In the object's own words.
    text: String,
}

struct Signs<'a> {
    found: Vec<Sign>,
    is_task: bool,
    /// A condition says that the whole object is ready.
    has_summary: bool,
    spec: &'a Value,
}

pub(super) fn judge(object: &Value) -> Finding {
    // By the conventions of kstatus, this alone is final.
    match status::holding(object, "Stalled") {
        Some(stalled) if status::lag(object, Some(stalled)).is_none() => {
            return Finding::Failed(status::describe("Stalled", stalled));
        }
        Some(_) => return Finding::OldStatus("it is Stalled, but on an earlier generation".into()),
        None => {}
    }
    // A CRD can give conditions as a default, and dates those at the epoch.
    let is_default = |entry: &Value| text(&entry["lastTransitionTime"]).starts_with("1970-01-01");
    if status::conditions(object).next().is_some() && status::conditions(object).all(is_default) {
        return Finding::Unattended("no controller has seen it yet".into());
    }
    let unknown =
        || outline(object).map_or(Finding::Open(Question::Status), Finding::UnknownStatus);
    by_signs(object).unwrap_or_else(unknown)
}

/// `None` if the status has no sign either way.
fn by_signs(object: &Value) -> Option<Finding> {
    let is_task =
        sentiment::words(text(&object["kind"])).last().is_some_and(|it| is_among(it, TASKS));
    let has_summary = SUMMARIES.iter().any(|kind| status::holding(object, kind).is_some());
    let mut signs = Signs { found: Vec::new(), is_task, has_summary, spec: &object["spec"] };
    let status = object.get("status").filter(|it| it.is_object())?;
    // A task that has ended keeps the failures of its earlier tries.
    let has_ended = is_task && sentiment::of(text(&status["phase"])) == Some(Sentiment::Good);
    signs.read(status, "status", if has_ended { 0 } else { DEPTH });
    signs.read_replicas(object);
    // What Crossplane manages is Synced before it exists.
    if object["spec"]["forProvider"].is_object()
        && status::entry(object, "Ready").is_none()
        && !signs.found.is_empty()
    {
        signs.add(Sentiment::Lacking, "no Ready condition yet".into());
    }
    let first = |sentiment| {
        signs.found.iter().find(|sign| sign.sentiment == sentiment).map(|sign| sign.text.clone())
    };
    Some(match (first(Sentiment::Bad), first(Sentiment::Busy), first(Sentiment::Lacking)) {
        (Some(bad), Some(busy), _) => Finding::Unmet(format!("{bad}; {busy}")),
        (Some(bad), None, _) => Finding::Troubled(bad),
        (None, Some(busy), _) => Finding::Unmet(busy),
        // What is scaled to zero on purpose may well say that it is not available.
        (None, None, Some(_)) if signs.spec["replicas"] == 0 && status["replicas"] == 0 => {
            Finding::Holds
        }
        (None, None, Some(lacking)) => Finding::Lacking(lacking),
        (None, None, None) => first(Sentiment::Good).map(|_| Finding::Holds)?,
    })
}

/// What a status with no signs does have. There is nothing for one that no controller has filled.
fn outline(object: &Value) -> Option<String> {
    let is_filled = |value: &Value| {
        !(value.is_null() || *value == serde_json::json!([]) || *value == serde_json::json!({}))
    };
    let fields = object["status"].as_object()?.iter();
    let fields = fields.filter(|(name, value)| *name != "conditions" && is_filled(value));
    let conditions = status::conditions(object).map(|it| status::describe(text(&it["type"]), it));
    let field = |(name, value): (&String, &Value)| {
        // A status can hold a password, or an address with one. A state is a few plain words.
        let is_plain = |text: &str| {
            text.len() <= 60 && text.chars().all(|it| it.is_alphabetic() || " _-".contains(it))
        };
        let is_secret = sentiment::words(name).iter().any(|word| is_among(word, SECRETS));
        if scalar(value).is_some() && !is_secret && value.as_str().is_none_or(is_plain) {
            format!("status.{name:.100} is {value}")
        } else {
            format!("status.{name:.100} is set")
        }
    };
    let parts: Vec<_> = conditions.chain(fields.map(field)).take(SHOWN_FIELDS).collect();
    (!parts.is_empty()).then(|| parts.join(", "))
}

impl Signs<'_> {
    fn add(&mut self, sentiment: Sentiment, text: String) {
        self.found.push(Sign { sentiment, text });
    }

    fn in_context(&self, sentiment: Sentiment, word: &str, path: &str) -> Sentiment {
        let ends = self.is_task || path.starts_with("status.operation");
        if ends && sentiment == Sentiment::Good && word.eq_ignore_ascii_case("running") {
            Sentiment::Busy
        } else {
            sentiment
        }
    }

    fn read(&mut self, holder: &Value, path: &str, depth: usize) {
        let Some(holder) = holder.as_object() else { return };
        let conditions =
            holder.get("conditions").and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
        self.read_conditions(conditions, if path == "status" { "" } else { path });
        for (name, value) in holder.iter().filter(|(name, _)| *name != "conditions") {
            let (words, path) = (sentiment::words(name), format!("{path}.{name:.100}"));
            if words.iter().any(|word| is_among(word, NOT_PRESENT)) {
                continue;
            }
            let sentiment =
                of_field(&words, value).map(|it| self.in_context(it, text(value), &path));
            // The summary has allowed for a part that is switched off, such as a `streamStatus`.
            let is_of_a_part = words.len() > 1 && value.is_string();
            let is_allowed_for =
                self.has_summary && is_of_a_part && sentiment == Some(Sentiment::Lacking);
            if !is_allowed_for && let Some(sentiment) = sentiment {
                let value = value.as_str().map_or_else(|| value.to_string(), Into::into);
                let mut sign = format!("{path} is {value:.MESSAGE_CHARS$}");
                let why = holder.get("message").map_or("", text);
                if !why.is_empty() && sentiment != Sentiment::Good {
                    sign += &format!(" ({why:.MESSAGE_CHARS$})");
                }
                self.add(sentiment, sign);
            }
            self.read_count(holder, name, &words, &path);
            if depth > 0 {
                self.read(value, &path, depth - 1);
                for (index, item) in status::items(value).enumerate() {
                    self.read(item, &format!("{path}[{index}]"), depth - 1);
                }
            }
        }
    }

    fn read_conditions(&mut self, conditions: &[Value], path: &str) {
        // Some operators keep a log of their states here, in lower case.
        let is_log = conditions
            .iter()
            .all(|it| it["status"] == "True" && text(&it["type"]).starts_with(char::is_lowercase));
        let conditions =
            if is_log { &conditions[conditions.len().saturating_sub(1)..] } else { conditions };
        let is_summary = |entry: &Value| SUMMARIES.contains(&text(&entry["type"]));
        let (summaries, mut others): (Vec<_>, Vec<_>) =
            conditions.iter().partition(|it| is_summary(it));
        if !summaries.is_empty() {
            // The summary has allowed for what its controller cannot know yet, and for the past.
            others.retain(|entry| entry["status"] != "Unknown" || entry["type"] == "Progressing");
            others.retain(|entry| !text(&entry["type"]).starts_with("Last"));
        }
        for entry in summaries.into_iter().chain(others) {
            let sentiment = of_condition(entry);
            if let Some(sentiment) =
                sentiment.map(|sentiment| self.in_context(sentiment, text(&entry["type"]), path))
            {
                let place = if path.is_empty() { String::new() } else { format!(" in {path}") };
                self.add(sentiment, status::describe(text(&entry["type"]), entry) + &place);
            }
        }
    }

    /// Such as `readyMembers` beside `members`, or `ready` beside `size`.
    fn read_count(
        &mut self,
        holder: &Map<String, Value>,
        name: &str,
        words: &[String],
        path: &str,
    ) {
        let fraction = match text(&holder[name]).split_once('/') {
            Some((count, all)) if words.iter().any(|it| is_among(it, "ready replicas")) => {
                count.parse().ok().zip(all.parse::<i64>().ok())
            }
            _ => None,
        };
        let Some(count) = holder[name].as_i64().or(fraction.map(|it| it.0)) else { return };
        let is_top = path.matches('.').count() == 1;
        let wanted = match words {
            [updated, replicas] if updated == "updated" && !is_top => holder.get(replicas),
            [ready] if ready == "ready" => holder.get("size").or(holder.get("total")),
            [ready, things] if is_among(ready, "available ready") => {
                // The status may still count for an earlier spec.
                let asked = self.spec.get(things).or(self.spec.get("count"));
                asked.filter(|it| it.is_i64() && is_top).or(holder.get(things))
            }
            [number, ready] if number == "number" && ready == "ready" => {
                holder.get("desiredNumberScheduled")
            }
            _ => None,
        };
        if let Some(wanted) =
            wanted.and_then(Value::as_i64).or(fraction.map(|it| it.1)).filter(|wanted| *wanted > 0)
        {
            let sentiment = if count < wanted { Sentiment::Lacking } else { Sentiment::Good };
            self.add(sentiment, format!("{path} is {count} of {wanted}"));
        }
    }

    /// A workload of its own kind mostly counts as a Deployment does.
    fn read_replicas(&mut self, object: &Value) {
        let status = &object["status"];
        let (asked, shards) =
            (self.spec["replicas"].as_i64(), self.spec["shards"].as_i64().unwrap_or(1));
        let (asked, all) =
            (asked.map(|each| each.saturating_mul(shards)), status["replicas"].as_i64());
        let (Some(wanted), Some(all)) = (asked.or(all), all.or(asked)) else { return };
        let updated = status["updatedReplicas"].as_i64().unwrap_or(all);
        let counts = ["readyReplicas", "availableReplicas", "updatedReadyReplicas"]
            .map(|field| status[field].as_i64());
        // A zero is left out, but so are counts that the kind does not have.
        let is_zero = self.found.is_empty() && status["replicas"].is_i64();
        let Some(available) = counts.into_iter().flatten().min().or(is_zero.then_some(0)) else {
            return;
        };
        match super::rollout(wanted, updated, all, available) {
            Some(reason) => self.add(Sentiment::Lacking, reason),
            None => self.add(Sentiment::Good, String::new()),
        }
    }
}

fn of_condition(entry: &Value) -> Option<Sentiment> {
    let (kind, reason) = (text(&entry["type"]), sentiment::of(text(&entry["reason"])));
    let holds = match &entry["status"] {
        Value::Bool(holds) => Some(*holds),
        // Argo CD's conditions have no status, and are there only while they hold.
        Value::Null if entry.get("reason").is_none() => Some(true),
        status => text(status).to_ascii_lowercase().parse().ok(),
    };
    let is_optional = sentiment::words(kind).iter().any(|word| is_among(word, OPTIONAL));
    match (sentiment::of(kind), holds) {
        (Some(Sentiment::Good), Some(true))
            if sentiment::words(kind).last().is_some_and(|it| is_among(it, FIRST_STEPS)) =>
        {
            None
        }
        // As in a Deployment, `Progressing` may stay true, with a reason that says it is done.
        (Some(Sentiment::Busy), _) if reason == Some(Sentiment::Good) => None,
        (sentiment, Some(true)) => sentiment,
        (Some(Sentiment::Bad | Sentiment::Lacking), _) => None,
        _ if reason == Some(Sentiment::Bad) => reason,
        (Some(Sentiment::Good), _)
            if reason == Some(Sentiment::Busy) && SUMMARIES.contains(&kind) =>
        {
            reason
        }
        (Some(Sentiment::Good), _) if !is_optional => Some(Sentiment::Lacking),
        (Some(Sentiment::Busy), None) => Some(Sentiment::Lacking),
        _ => None,
    }
}

fn of_field(name: &[String], value: &Value) -> Option<Sentiment> {
    let (first, last) = (name.first()?, name.last()?);
    let is_error = is_among(first, "err error failure")
        && (first == last || is_among(last, "description message msg reason"));
    let is_verdict = is_among(first, "applied available healthy pass ready valid");
    Some(match value {
        Value::String(state) if is_among(last, STATES) => sentiment::of(state)?,
        Value::Bool(true) if is_verdict => Sentiment::Good,
        Value::Bool(false) if is_verdict => Sentiment::Lacking,
        Value::String(level) if last == "level" => {
            sentiment::of(level).filter(|it| *it == Sentiment::Bad)?
        }
        Value::String(message) if is_error && !message.is_empty() => Sentiment::Bad,
        Value::Array(errors) if last == "errors" && !errors.is_empty() => Sentiment::Bad,
        _ => return None,
    })
}

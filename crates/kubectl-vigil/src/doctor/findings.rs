//! What each observation means, and its remedy. No I/O and no clock.

use std::time::Duration;

use kube_vigil::{Confirmation, Health, Reason, relay::Heartbeat};
use serde::Serialize;

use super::stream::{End, Trace};

#[derive(Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub status: Status,
    pub detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    /// Worth knowing, and no fault of the path.
    Note,
    Problem,
    Unknown,
}

impl Finding {
    pub fn new(check: &'static str, status: Status, detail: impl Into<String>) -> Self {
        Self { check, status, detail: detail.into(), remedy: None }
    }

    pub fn remedy(self, remedy: impl Into<String>) -> Self {
        Self { remedy: Some(remedy.into()), ..self }
    }
}

/// `front` is the `Server` header, which an API server does not send.
pub fn protocol(is_http2: bool, front: Option<&str>) -> Finding {
    let through = front.map(|front| format!(", through {front:.60}")).unwrap_or_default();
    if is_http2 {
        return Finding::new("protocol", Status::Ok, format!("HTTP/2{through}"));
    }
    let detail = format!(
        "HTTP/1.1 only{through}: each watch needs its own connection, and most clients cannot tell a dead one"
    );
    Finding::new("protocol", Status::Problem, detail).remedy(
        "have the balancer pass TCP through, or offer h2: `alpn h2,http/1.1` in haproxy, `http2 on` in nginx",
    )
}

/// The quiet watch had the connection to itself for most of its time.
pub fn pings(is_http2: bool, bound: Duration, quiet: &Trace) -> Finding {
    let finding = |status, detail: &str| Finding::new("pings", status, detail);
    let broke_with =
        |reason| matches!(&quiet.end, End::Broken(error) if error.reason() == Some(&reason));
    if !is_http2 {
        finding(Status::Note, "HTTP/1.1 has none")
    } else if broke_with(Reason::PingUnanswered) {
        finding(Status::Problem, "a PING went unanswered, so the connection was dropped without a word")
            .remedy("look for a firewall, NAT or balancer that forgets connections, and at the link's losses")
    } else if broke_with(Reason::TooManyPings) {
        finding(Status::Problem, "something on the way refuses our PINGs as too many")
            .remedy("allow a PING every 4 s there, or raise --ping-interval")
    } else if quiet.ended_after > bound.saturating_add(super::BUSY) {
        finding(Status::Ok, "answered by the nearest hop")
    } else {
        finding(Status::Unknown, "no stream was quiet for long enough to tell")
    }
}

pub fn heartbeat(heartbeat: Heartbeat) -> Finding {
    let finding = |status, detail: &str| Finding::new("heartbeat", status, detail);
    match heartbeat {
        Heartbeat::Http2 => finding(Status::Ok, "HTTP/2's PINGs reach the API server"),
        Heartbeat::WebSocket => finding(Status::Ok, "a WebSocket's PINGs reach the API server"),
        Heartbeat::Missing => finding(
            Status::Note,
            "no WebSocket gets through, so a fault behind the nearest hop shows only at the next proof",
        )
        .remedy("have what stands in front pass on the `Upgrade` and `Connection` headers"),
    }
}

/// `trace` is of a watch that had something to send at once, or 2 s before its end.
pub fn buffering(trace: Option<&Trace>) -> Finding {
    let finding = |status, detail: String| Finding::new("buffering", status, detail);
    let arrival = trace.and_then(|trace| Some((trace.events.first()?.0, trace)));
    match arrival {
        Some((at, trace)) if at + Duration::from_millis(500) < trace.ended_after => {
            finding(Status::Ok, "none: an event came as soon as it was sent".into())
        }
        Some((at, _)) => finding(
            Status::Problem,
            format!("an event was held back for {:.0} s, until its stream ended", at.as_secs_f64()),
        )
        .remedy(
            "turn response buffering off in what stands in front: `proxy_buffering off` in nginx",
        ),
        None => finding(Status::Unknown, "the server had nothing to send".into())
            .remedy("name a resource that has an object in this namespace"),
    }
}

/// The `quiet` watches had no PINGs, and each its own connection. They began some seconds apart,
/// which tells a limit on their age from one outage.
pub fn idle_cutoff(quiet: &[Trace], pinged: Option<&Trace>) -> Finding {
    let finding = |status, detail: String| Finding::new("idle cut-off", status, detail);
    let raise = "raise the idle timeout in front to 10 minutes or more: `proxy_read_timeout` in nginx, \
        `timeout server` and `timeout client` in haproxy";
    // The request's way there only adds to the age, though a front's timer may fire a little early.
    let seconds = |trace: &Trace| (trace.ended_after + Duration::from_millis(100)).as_secs();
    match quiet {
        [one, other] if one.ended_early() && other.ended_early() && one.ended_after.abs_diff(other.ended_after) < Duration::from_millis(1500) => {
            let cut = format!("a quiet stream was cut at {} s, twice", seconds(one).min(seconds(other)));
            match pinged {
                Some(pinged) if !pinged.ended_early() => {
                    finding(Status::Problem, format!("{cut}; PINGs keep ours open, but not every client sends them")).remedy(raise)
                }
                Some(_) => finding(Status::Problem, format!("{cut}, and PINGs do not prevent it"))
                    .remedy(format!("{raise}; or lift its limit on a connection's age")),
                None => finding(Status::Problem, cut).remedy(raise),
            }
        }
        _ if let Some(cut) = quiet.iter().find(|trace| trace.ended_early()) => {
            let how = match &cut.end {
                End::Refused(error) | End::Broken(error) => error.to_string(),
                End::Closed | End::Overdue => "it was closed".into(),
            };
            finding(Status::Problem, format!("a quiet stream ended after {} s, at no fixed age: {how}", seconds(cut)))
                .remedy("run this again, and if it repeats, look for restarts of the server or the balancer")
        }
        _ if quiet.iter().any(|trace| matches!(trace.end, End::Overdue)) => finding(
            Status::Problem,
            "a quiet stream never ended: it was dropped without a word, or the server ignores timeoutSeconds".into(),
        )
        .remedy(raise),
        _ => {
            let longest = quiet.iter().map(|trace| trace.asked.as_secs()).max().unwrap_or(0);
            finding(Status::Ok, format!("none within {longest} s"))
        }
    }
}

pub fn bookmarks(trace: &Trace) -> Finding {
    let finding = |status, detail: String| Finding::new("bookmarks", status, detail);
    match (trace.first("BOOKMARK"), trace.refusal()) {
        (Some(_), _) => finding(Status::Ok, "they come, and prove a quiet view current".into()),
        (None, Some(refusal)) => {
            finding(Status::Unknown, format!("the watch was refused: {refusal}"))
        }
        (None, None) => finding(
            Status::Note,
            "none came, so a quiet view may have only the weaker proof".into(),
        )
        .remedy("use etcd 3.5.13 or later, and a kind that has a watch cache; Events have none"),
    }
}

pub fn streaming_lists(trace: &Trace) -> Finding {
    let finding = |status, detail: String| Finding::new("streaming lists", status, detail);
    let why = match (trace.first("BOOKMARK"), trace.refusal()) {
        (Some(_), None) => return finding(Status::Ok, "they work".into()),
        (_, refusal) => refusal.unwrap_or_else(|| "their end is not marked".into()),
    };
    finding(Status::Note, format!("not available, so lists come in pages: {why:.200}"))
        .remedy("use Kubernetes 1.34 and etcd 3.5.13, or later")
}

/// Each comes with what needs it, and whether a watch does.
pub fn rights(missing: &[(String, &str, bool)], place: &str) -> Finding {
    if missing.is_empty() {
        return Finding::new(
            "rights",
            Status::Ok,
            format!("enough to watch this kind, and to read pods, events and logs{place}"),
        );
    }
    let status =
        if missing.iter().any(|(.., is_vital)| *is_vital) { Status::Problem } else { Status::Note };
    let each: Vec<_> =
        missing.iter().map(|(right, purpose, _)| format!("{right} ({purpose})")).collect();
    Finding::new("rights", status, format!("missing{place}: {}", each.join(", ")))
        .remedy("grant them in a Role; `kubectl auth can-i --list` shows yours")
}

/// What a real watch made of this path.
pub fn proof(
    outcome: &Result<Health, String>,
    ping_bound: Option<Duration>,
    is_buffered: bool,
) -> Finding {
    let health = match outcome {
        Ok(health) => health,
        Err(cause) => {
            return Finding::new(
                "proof",
                Status::Problem,
                format!("a watch could not prove its view current: {cause}"),
            )
            .remedy("mend the problems above; if there is none, look at the API server's etcd");
        }
    };
    let limit = health.max_staleness.as_secs();
    let by = match health.confirmed_by {
        Some(Confirmation::OnTimeClose) => {
            "the weaker proof, a probe and a watch that closes on time"
        }
        Some(Confirmation::Audit) => "audits",
        _ => "a probe that the stream reaches",
    };
    let noticed = ping_bound.map_or(limit, |bound| bound.as_secs().min(limit));
    let late = if is_buffered { ", and events come up to 15 s late" } else { "" };
    let detail = format!(
        "{by}: a view is stale after {limit} s, a dead connection is noticed within {noticed} s{late}"
    );
    Finding::new("proof", Status::Ok, detail)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn quiet(ends: [(u64, bool); 2]) -> Finding {
        let traces = ends.map(|(seconds, is_overdue)| Trace {
            asked: Duration::from_secs(75),
            events: Vec::new(),
            ended_after: Duration::from_secs(seconds),
            end: if is_overdue { End::Overdue } else { End::Closed },
        });
        idle_cutoff(&traces, None)
    }

    #[test]
    fn pings_count_as_answered_only_if_one_was_due() {
        let ended_after = Duration::from_secs(75);
        let quiet = Trace { asked: ended_after, events: Vec::new(), ended_after, end: End::Closed };
        let status = |bound| pings(true, Duration::from_secs(bound), &quiet).status;
        assert_eq!(status(9), Status::Ok);
        assert_eq!(status(305), Status::Unknown);
    }

    #[test]
    fn only_two_cuts_at_one_age_are_a_cut_off() {
        for (ends, status, words) in [
            ([(75, false), (75, false)], Status::Ok, "none within 75 s"),
            ([(60, false), (60, false)], Status::Problem, "cut at 60 s, twice"),
            ([(33, false), (30, false)], Status::Problem, "at no fixed age"),
            ([(81, true), (81, true)], Status::Problem, "never ended"),
        ] {
            let finding = quiet(ends);
            assert!(
                finding.status == status && finding.detail.contains(words),
                "{}",
                finding.detail
            );
        }
    }
}

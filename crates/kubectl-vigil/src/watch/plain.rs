//! Prints every event. A slow reader slows the watches down, and nothing is merged.

use std::{slice::from_ref, sync::Arc, time::Instant};

use futures_util::{Stream, StreamExt, future, stream};
use kube_vigil::{Event, Health, Watch};
use tokio::time::timeout;

use super::{
    Invocation, LAST_WRITE,
    reporting::{self, Reporter},
};
use crate::{
    args::{Target, Untyped},
    exit::{self, Outcome},
    output::{
        Change, Status,
        stdout::{self, Item},
    },
    signals::{Signal, Signals},
};

pub async fn run(invocation: &Invocation, signals: &mut Signals) -> Outcome {
    let targets = &invocation.targets;
    let started_at = Instant::now();
    let watches: Vec<_> = targets.iter().map(|target| target.query.watch()).collect();
    let monitors: Vec<_> = watches.iter().map(|watch| watch.monitor()).collect();
    let _reporter = Reporter::start(invocation, &monitors);

    let events = watches
        .into_iter()
        .zip(targets)
        .map(|(watch, target)| items(invocation, target, watch, started_at));
    let mut printing =
        std::pin::pin!(stdout::print(stream::select_all(events), invocation.formatter()));

    let signal = tokio::select! {
        outcome = &mut printing => return outcome,
        () = stdout::closed() => return Ok(exit::DONE),
        signal = signals.next() => signal,
    };
    if signal == Signal::Deadline(exit::DONE) {
        // That code promises every change so far, so the events that wait are printed first.
        let is_taken = |health: &Health| health.consumer_lag.is_zero();
        let taken = future::join_all(monitors.iter().map(|monitor| monitor.until(is_taken)));
        if let Err(signal) = signals.unless_signalled(taken).await {
            return Ok(signal.exit_code());
        }
        monitors.iter().for_each(|monitor| monitor.close());
        return signals.outcome_of(printing).await;
    }
    monitors.iter().for_each(|monitor| monitor.close());
    let _ = signals.unless_signalled(timeout(LAST_WRITE, printing)).await;
    Ok(signal.exit_code())
}

fn items(
    invocation: &Invocation,
    target: &Target,
    mut watch: Watch<Untyped>,
    started_at: Instant,
) -> impl Stream<Item = Item> + Unpin + use<> {
    let (kind, label) = (Arc::new(target.query.api_kind().clone()), target.label());
    let args = &invocation.args;
    if let Some(fields) = invocation.fields.clone() {
        watch = watch.when_changed(move |object| fields.values(object));
    }
    let (mut hidden, status_events) = (args.watch_only, args.status_events);
    let monitor = watch.monitor();
    let statuses = reporting::statuses(args, from_ref(target), from_ref(&monitor), false);
    let events = watch.filter_map(move |event| {
        future::ready(match event {
            Ok(Event::Synced) => {
                hidden = false;
                let status = Status::synced(label.clone(), &monitor.health(), started_at);
                status_events.then_some(Item::Status(status))
            }
            Ok(event) => {
                let item = if hidden { Item::Baseline } else { Item::Change };
                Change::new(&kind, event).map(item)
            }
            Err(error) => Some(Item::End(Err(error.into()))),
        })
    });
    reporting::interleave(events, statuses)
}

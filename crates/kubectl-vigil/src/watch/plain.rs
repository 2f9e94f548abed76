//! Prints every event. A slow reader slows the watches down, and nothing is merged.

use std::{slice::from_ref, sync::Arc, time::Instant};

use futures_util::{Stream, StreamExt, future, stream};
use kube_vigil::{Event, Watch};
use tokio::time::timeout;

use super::{
    LAST_WRITE, WatchArgs,
    news::{self, News},
};
use crate::{
    admin::Admin,
    args::{Target, Untyped},
    exit::{self, Outcome},
    output::{
        Change, Formatter, Status,
        stdout::{self, Item},
    },
    signals::Signals,
};

pub async fn run(
    args: &WatchArgs,
    targets: &[Target],
    formatter: Formatter,
    admin: &Admin,
    signals: &mut Signals,
) -> Outcome {
    let started_at = Instant::now();
    let watches: Vec<_> = targets.iter().map(|target| target.query.watch()).collect();
    let monitors: Vec<_> = watches.iter().map(|watch| watch.monitor()).collect();
    let _news = News::start(args, targets, &monitors, admin);

    let events = watches
        .into_iter()
        .zip(targets)
        .map(|(watch, target)| items(args, target, watch, started_at));
    let mut printing = std::pin::pin!(stdout::print(stream::select_all(events), formatter));

    let signal = tokio::select! {
        outcome = &mut printing => return outcome,
        () = stdout::closed() => return Ok(exit::DONE),
        signal = signals.next() => signal,
    };
    monitors.iter().for_each(|monitor| monitor.close());
    let _ = signals.unless_signalled(timeout(LAST_WRITE, printing)).await;
    Ok(signal.exit_code())
}

fn items(
    args: &WatchArgs,
    target: &Target,
    watch: Watch<Untyped>,
    started_at: Instant,
) -> impl Stream<Item = Item> + Unpin + use<> {
    let (kind, label) = (Arc::new(target.query.api_kind().clone()), target.label());
    let (mut hidden, status_events) = (args.watch_only, args.status_events);
    let monitor = watch.monitor();
    let statuses = news::statuses(args, from_ref(target), from_ref(&monitor));
    let events = watch.filter_map(move |event| {
        future::ready(match event {
            Ok(Event::Synced) => {
                hidden = false;
                let status = Status::synced(label.clone(), &monitor.health(), started_at);
                status_events.then_some(Item::Status(status))
            }
            Ok(event) => {
                Change::new(&kind, event).map(if hidden { Item::Baseline } else { Item::Change })
            }
            Err(error) => Some(Item::End(Err(error.into()))),
        })
    });
    news::interleave(events, statuses)
}

//! The library's handler, whose calls the host language takes from a feed.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::BoxStream};
use kube_vigil::{ApiKind, Handling, ObjectKey, Role};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use crate::{Event, Feed, Result, Session, feed::Source, json};

/// The handler drops its end when it cancels the call, as at the end of a term.
type Reply = oneshot::Sender<Result<(), String>>;

/// A session's hold on its handler.
#[derive(Default)]
pub(crate) struct Handler {
    pub(crate) handling: Mutex<Option<Handling>>,
    role: Arc<Mutex<Role>>,
}

struct Calls {
    kind: ApiKind,
    asked: mpsc::UnboundedReceiver<(Event, Reply)>,
    waiting: VecDeque<(Event, Reply)>,
    /// A call has no reply once it is cancelled. It may run on all the same, so its name stays taken.
    running: HashMap<u64, (ObjectKey, Option<Reply>)>,
    numbered: u64,
    /// Cancelled calls count against it too.
    concurrency: usize,
    roles: BoxStream<'static, Role>,
    role: Arc<Mutex<Role>>,
    ended: BoxFuture<'static, kube_vigil::Result<()>>,
}

impl Session {
    /// Starts a handler. Its feed has a `CALL` for each event, `CANCEL` for a call that should stop,
    /// and `SYNCED`.
    pub async fn handle(&self) -> Result<Arc<Feed>> {
        self.run(async {
            let (query, (ask, asked)) = (self.query(None).await?, mpsc::unbounded_channel());
            let mut builder = query.watch_with(move |event| {
                let (reply, outcome) = oneshot::channel();
                let _ = ask.send((event, reply));
                outcome.map(|outcome| outcome.unwrap_or_else(|_| Err("it was closed".into())))
            });
            let concurrency = self.options.concurrency.unwrap_or(1);
            builder = builder.concurrency(concurrency);
            if let Some(file) = &self.options.checkpoint {
                builder = builder.checkpoint_file(file);
            }
            if let Some(lease) = &self.options.leader_elect {
                builder = builder.leader_elect(lease.as_str());
            }
            let handling = builder.start().await?;
            let monitors = handling.roles().map(|role| role.monitors()[0].clone());
            self.status.follow_each(handling.monitor(), monitors);
            let mut roles = handling.roles().boxed();
            *self.handler.role.lock() = roles.next().await.unwrap_or_default();
            let calls = Calls {
                kind: query.api_kind().clone(),
                asked,
                waiting: VecDeque::new(),
                running: HashMap::new(),
                numbered: 0,
                concurrency,
                roles,
                role: self.handler.role.clone(),
                ended: handling.ended().boxed(),
            };
            *self.handler.handling.lock() = Some(handling);
            Ok(self.open_feed(calls))
        })
        .await
    }

    /// Whether its handler may make calls right now.
    pub fn is_leader(&self) -> bool {
        self.check_open().is_ok() && self.handler.role.lock().is_leader()
    }

    /// Starts no more calls, lets the running ones finish, saves, and gives up the Lease. The feed
    /// then ends, with the error if there is one.
    pub async fn shut_down(&self) {
        let handling = self.handler.handling.lock().take();
        if let Some(handling) = handling {
            self.closed.run_until_cancelled(handling.shutdown()).await;
        }
    }
}

impl Calls {
    fn next_cancellation(&mut self, cx: &mut Context<'_>) -> Option<String> {
        self.running.iter_mut().find_map(|(call, (_, reply))| {
            reply.take_if(|reply| reply.poll_closed(cx).is_ready())?;
            Some(format!(r#"{{"type":"CANCEL","call":{call}}}"#))
        })
    }

    fn next_call(&mut self, cx: &mut Context<'_>) -> Option<String> {
        while let Poll::Ready(Some(call)) = self.asked.poll_recv(cx) {
            self.waiting.push_back(call);
        }
        self.waiting.retain(|(_, reply)| !reply.is_closed());
        while let Poll::Ready(Some(role)) = self.roles.poll_next_unpin(cx) {
            *self.role.lock() = role;
        }
        // After a pause of the process, the term can be over before the handler has cancelled anything.
        if !self.role.lock().is_leader() || self.running.len() >= self.concurrency {
            return None;
        }
        let is_taken = |key| self.running.values().any(|(running, _)| *running == key);
        let is_free = |(event, _): &(Event, Reply)| event.id().is_none_or(|id| !is_taken(id.key()));
        let (event, reply) = self.waiting.remove(self.waiting.iter().position(is_free)?)?;
        let Some(id) = event.id() else {
            let _ = reply.send(Ok(()));
            return Some(json::SYNCED.into());
        };
        self.numbered += 1;
        self.running.insert(self.numbered, (id.key(), Some(reply)));
        Some(json::of_call(self.numbered, &event, &self.kind))
    }
}

impl Source for Calls {
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<String>>> {
        match self.next_cancellation(cx).or_else(|| self.next_call(cx)) {
            Some(item) => Poll::Ready(Some(Ok(item))),
            None => self.ended.poll_unpin(cx).map(|end| end.err().map(|error| Err(error.into()))),
        }
    }

    fn settle(&mut self, call: u64, failure: Option<String>) {
        if let Some((_, Some(reply))) = self.running.remove(&call) {
            let _ = reply.send(failure.map_or(Ok(()), Err));
        }
    }
}

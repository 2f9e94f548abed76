//! Sends probes. The watches of one resource and identity on one client share them.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared, WeakShared},
};
use http_body_util::BodyExt;
use kube_vigil_proto::{ListFramer, Protocol, Route};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::exchange::route_of;
use crate::{
    Client, Result,
    connect::{ConnectionHandle, Preference},
    error::bad_data,
    wire::{media::format_of, status},
};

/// No watch takes an answer that is older than this.
const KEPT: Duration = Duration::from_secs(60);
/// While one probe is unanswered, the next goes no sooner than this after it. All who ask
/// meanwhile share that one.
const SPACING: Duration = Duration::from_millis(25);

pub(super) struct Probe {
    /// Equal for probes whose answers are as good as each other.
    pub(super) subject: String,
    /// If the server cannot take one, the next is tried. There is at least one.
    pub(super) forms: Vec<http::Request<Bytes>>,
    /// The stream's connection. Only a probe over it speaks for the stream's server.
    pub(super) connection: Option<u64>,
    pub(super) not_before: Instant,
}

#[derive(Clone)]
pub(super) struct Answer {
    pub(super) version: String,
    pub(super) sent_at: Instant,
    pub(super) answered_at: Instant,
    pub(super) route: Route,
    /// How many of the forms the server could not take.
    pub(super) forms_refused: usize,
}

type Key = (String, Option<u64>);

/// The latest probe for each subject and connection.
#[derive(Default)]
struct Board(Mutex<HashMap<Key, Entry>>);

struct Entry {
    /// It may still lie ahead.
    sent_at: Instant,
    uri: http::Uri,
    handle: ConnectionHandle,
    /// It is cancelled when the last watch stops waiting for it.
    run: Option<WeakShared<BoxFuture<'static, Result<Answer>>>>,
    answer: Option<Answer>,
}

impl Probe {
    /// Gives the answer to come, and a hold on the connection that it takes.
    pub(super) fn start(
        self,
        client: &Client,
    ) -> (BoxFuture<'static, Result<Answer>>, ConnectionHandle) {
        let board = client.extension::<Board>();
        let mut entries = board.0.lock();
        let key = (self.subject.clone(), self.connection);
        let usable = entries
            .get(&key)
            .filter(|entry| entry.sent_at >= self.not_before && !entry.handle.is_retired());
        if let Some(entry) = usable
            && let Some(theirs) = entry.outcome()
        {
            let is_the_same = entry.uri == *self.forms[0].uri();
            let handle = entry.handle.clone();
            return (self.join(theirs, is_the_same, client.clone()).boxed(), handle);
        }

        let unanswered = entries.get(&key).filter(|entry| entry.running().is_some());
        let now = Instant::now();
        let sent_at = unanswered.map_or(now, |entry| now.max(entry.sent_at + SPACING));
        let (handle, uri) = (ConnectionHandle::default(), self.forms[0].uri().clone());
        let record = {
            let (board, key) = (Arc::clone(&board), key.clone());
            move |outcome: &Result<Answer>| {
                if let Some(entry) = board.0.lock().get_mut(&key).filter(|it| it.sent_at == sent_at)
                {
                    entry.answer = outcome.as_ref().ok().cloned();
                }
            }
        };
        let send = self.send(client.clone(), handle.clone());
        let run = async move {
            if sent_at > now {
                sleep_until(sent_at).await;
            }
            send.await
        };
        let run = run.inspect(record).boxed().shared();
        entries.retain(|_, entry| entry.sent_at.elapsed() < KEPT);
        let entry =
            Entry { sent_at, uri, handle: handle.clone(), run: run.downgrade(), answer: None };
        entries.insert(key, entry);
        (run.boxed(), handle)
    }

    async fn join(
        self,
        theirs: BoxFuture<'static, Result<Answer>>,
        is_the_same: bool,
        client: Client,
    ) -> Result<Answer> {
        match theirs.await {
            Ok(answer) if answer.route.protocol == Protocol::Http2 => {
                Ok(Answer { forms_refused: 0, ..answer })
            }
            // A refusal may be about their namespace or selectors.
            Err(error) if is_the_same || !matches!(error.code(), Some(400..429)) => Err(error),
            // Only one watch can follow a probe over an HTTP/1.1 connection.
            _ => self.send(client, ConnectionHandle::default()).await,
        }
    }

    async fn send(self, client: Client, handle: ConnectionHandle) -> Result<Answer> {
        let (mut forms, mut forms_refused) = (self.forms, 0);
        loop {
            let mut request = forms.remove(0);
            request.extensions_mut().insert(handle.clone());
            if let Some(connection) = self.connection {
                request.extensions_mut().insert(Preference { connection, is_brief: true });
            }
            match ask(&client, request, &handle).await {
                Ok(answer) => return Ok(Answer { forms_refused, ..answer }),
                Err(error)
                    if matches!(error.code(), Some(400 | 404 | 422)) && !forms.is_empty() =>
                {
                    forms_refused += 1
                }
                Err(error) => return Err(error),
            }
        }
    }
}

impl Entry {
    fn outcome(&self) -> Option<BoxFuture<'static, Result<Answer>>> {
        if let Some(answer) = self.answer.clone() {
            return Some(std::future::ready(Ok(answer)).boxed());
        }
        self.running().map(FutureExt::boxed)
    }

    fn running(&self) -> Option<Shared<BoxFuture<'static, Result<Answer>>>> {
        self.run.as_ref()?.upgrade().filter(|run| run.peek().is_none())
    }
}

async fn ask(
    client: &Client,
    request: http::Request<Bytes>,
    handle: &ConnectionHandle,
) -> Result<Answer> {
    let sent_at = Instant::now();
    let response = client.send(request).await?;
    if !response.status().is_success() {
        return Err(status::from_response(response).await);
    }
    let route = route_of(&response, handle);
    let mut framer = ListFramer::new(format_of(response.headers()));
    let mut body = response.into_body();
    while let Some(frame) = body.frame().await {
        framer.push(&frame?.into_data().unwrap_or_default(), |_| {}).map_err(bad_data)?;
    }
    let version = framer.finish(|_| {}).map_err(bad_data)?.version;
    Ok(Answer { version, sent_at, answered_at: Instant::now(), route, forms_refused: 0 })
}

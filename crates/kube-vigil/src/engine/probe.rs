//! Sends probes. The watches of one resource and identity on one client share them.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared, WeakShared, select_all},
};
use http_body_util::BodyExt;
use kube_vigil_proto::{EventFramer, Format, ListFramer, Protocol, Route, WatchFrame};
use parking_lot::Mutex;
use tokio::time::sleep;

use super::exchange::route_of;
use crate::clock::Instant;
use crate::{
    Client, Error, Result,
    connect::{ConnectionHandle, Preference, ResponseBody, has_just_gone_silent},
    error::{bad_answer, bad_data},
    failure::is_link_fault,
    wire::{media::format_of, status},
};

/// No watch takes an answer that is older than this.
const KEPT: Duration = Duration::from_secs(60);
/// While one probe is unanswered, the next goes no sooner than this after it. All who ask
/// meanwhile share that one.
const SPACING: Duration = Duration::from_millis(25);
/// When a heartbeat stops, a balancer may still keep dead connections to the server, and give one
/// to each request. So an unanswered probe is then sent again this often, until they are used up.
const COPY_DELAY: Duration = Duration::from_millis(400);
const MOST_COPIES: u32 = 5;

pub(super) struct Probe {
    /// Equal for probes whose answers are as good as each other.
    pub(super) subject: String,
    /// If the server cannot take one, the next is tried. There is at least one.
    pub(super) forms: Vec<Form>,
    /// The server has refused this watch a list a short while ago.
    pub(super) is_watch_only: bool,
    /// The stream's connection. Only a probe over it speaks for the stream's server.
    pub(super) connection: Option<u64>,
    pub(super) not_before: Instant,
}

/// One consistent read, in the two ways to ask for it.
pub(super) struct Form {
    pub(super) list: http::Request<Bytes>,
    /// A streaming list is a watch, so it serves a role that may not list. There is none where it
    /// would bring many objects.
    pub(super) stream: Option<http::Request<Bytes>>,
}

#[derive(Clone)]
pub(super) struct Answer {
    pub(super) version: String,
    pub(super) sent_at: Instant,
    pub(super) answered_at: Instant,
    pub(super) route: Route,
    /// How many of the forms the server could not take.
    pub(super) forms_refused: usize,
    pub(super) may_list: bool,
}

type Key = (String, Option<u64>);

/// The latest probe for each subject and connection.
#[derive(Default)]
struct SharedProbes(Mutex<HashMap<Key, Entry>>);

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
        let probes = client.extension::<SharedProbes>();
        let mut entries = probes.0.lock();
        let key = (self.subject.clone(), self.connection);
        let usable = entries
            .get(&key)
            .filter(|entry| entry.sent_at >= self.not_before && !entry.handle.is_retired());
        if let Some(entry) = usable
            && let Some(theirs) = entry.outcome()
        {
            let is_the_same = entry.uri == *self.forms[0].list.uri();
            let handle = entry.handle.clone();
            return (self.join(theirs, is_the_same, client.clone()).boxed(), handle);
        }

        let unanswered = entries.get(&key).filter(|entry| entry.running().is_some());
        let now = Instant::now();
        let sent_at = unanswered.map_or(now, |entry| now.max(entry.sent_at + SPACING));
        let (handle, uri) = (ConnectionHandle::default(), self.forms[0].list.uri().clone());
        let record = {
            let (probes, key) = (Arc::clone(&probes), key.clone());
            move |outcome: &Result<Answer>| {
                if let Some(entry) =
                    probes.0.lock().get_mut(&key).filter(|it| it.sent_at == sent_at)
                {
                    entry.answer = outcome.as_ref().ok().cloned();
                }
            }
        };
        let send = self.send(client.clone(), handle.clone());
        let run = async move {
            if sent_at > now {
                sleep(sent_at - now).await;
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
                // Their rights may differ from ours, in another namespace.
                let may_list = if is_the_same { answer.may_list } else { !self.is_watch_only };
                Ok(Answer { forms_refused: 0, may_list, ..answer })
            }
            // A refusal may be about their namespace or selectors.
            Err(error) if is_the_same || !matches!(error.code(), Some(400..429)) => Err(error),
            // Only one watch can follow a probe over an HTTP/1.1 connection.
            _ => self.send(client, ConnectionHandle::default()).await,
        }
    }

    async fn send(self, client: Client, handle: ConnectionHandle) -> Result<Answer> {
        let (mut forms, mut forms_refused) = (self.forms, 0);
        let ask = async |mut request: http::Request<Bytes>, may_list| {
            request.extensions_mut().insert(handle.clone());
            if let Some(connection) = self.connection {
                request.extensions_mut().insert(Preference { connection, is_brief: true });
            }
            let copies = if has_just_gone_silent(&client) { MOST_COPIES } else { 1 };
            let copies = (0..copies).map(async |copy| {
                if copy > 0 {
                    sleep(COPY_DELAY * copy).await;
                }
                ask(&client, request.clone(), &handle, may_list).await
            });
            select_all(copies.map(Box::pin)).await.0
        };
        loop {
            let Form { list, mut stream } = forms.remove(0);
            if self.is_watch_only
                && let Some(stream) = stream.take()
                && let Ok(answer) = ask(stream, false).await
            {
                return Ok(Answer { forms_refused, ..answer });
            }
            let answer = match (ask(list, true).await, stream) {
                // On a server without streaming lists, the first refusal says more than the second.
                (Err(refusal), Some(stream)) if refusal.is_forbidden() => {
                    let keep_refusal = |error| if may_pass_soon(&error) { error } else { refusal };
                    ask(stream, false).await.map_err(keep_refusal)
                }
                (answer, _) => answer,
            };
            match answer {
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

/// A server that cannot stream a list says so by 400, 422 or 500, or never marks the list's end.
fn may_pass_soon(error: &Error) -> bool {
    is_link_fault(error) || matches!(error.code(), Some(429 | 502..=504))
}

async fn ask(
    client: &Client,
    request: http::Request<Bytes>,
    handle: &ConnectionHandle,
    is_list: bool,
) -> Result<Answer> {
    let sent_at = Instant::now();
    let response = client.send(request).await?;
    if !response.status().is_success() {
        return Err(status::from_response(response).await);
    }
    let (route, format) = (route_of(&response, handle), format_of(response.headers()));
    let body = response.into_body();
    let version = if is_list {
        version_of_list(body, format).await
    } else {
        version_of_stream(body, format).await
    }?;
    let answered_at = Instant::now();
    Ok(Answer { version, sent_at, answered_at, route, forms_refused: 0, may_list: is_list })
}

async fn version_of_list(mut body: ResponseBody, format: Format) -> Result<String> {
    let mut framer = ListFramer::new(format);
    while let Some(frame) = body.frame().await {
        framer.push(&frame?.into_data().unwrap_or_default(), |_| {}).map_err(bad_data)?;
    }
    Ok(framer.finish(|_| {}).map_err(bad_data)?.version)
}

/// That of the bookmark which ends the list. The watch that would follow it is dropped.
async fn version_of_stream(mut body: ResponseBody, format: Format) -> Result<String> {
    let unmarked = || bad_answer("the streaming list did not mark its end");
    let (mut framer, mut outcome) = (EventFramer::new(format), None);
    while let Some(frame) = body.frame().await {
        let read = |frame: WatchFrame<'_>| match frame {
            WatchFrame::Bookmark(object) if object.ends_initial_events() => {
                outcome.get_or_insert(Ok(object.version().into_owned()));
            }
            WatchFrame::Error(json) => {
                let refusal = status::parse_status(json).map_or_else(unmarked, Error::from_status);
                outcome.get_or_insert(Err(refusal));
            }
            WatchFrame::Bookmark(_) | WatchFrame::Change(..) => {}
        };
        framer.push(&frame?.into_data().unwrap_or_default(), read).map_err(bad_data)?;
        if let Some(outcome) = outcome {
            return outcome;
        }
    }
    Err(unmarked())
}

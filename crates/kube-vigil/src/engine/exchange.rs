//! One request and its response, turned into input for the state machine.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream};
use http_body::Body;
use http_body_util::BodyExt;
use kube_vigil_proto::{
    BRIEF_WATCH, BadData, EventFramer, Failure, Format, Input, ListFrame, ListFramer, Page,
    Protocol, Request, Route, Scanned, Via, WatchFrame,
};
use tokio::time::Instant;

use super::{
    probe::{Answer, Probe},
    source::AsTable,
};
use crate::{
    Client, Error, Result,
    connect::{
        Compressible, ConnectionHandle, Preference, ResponseBody, Uncompressed, Upgraded,
        send_watch,
    },
    error::bad_data,
    failure::classify,
    wire::{media::format_of, status, table},
};

/// Takes what an exchange reads.
pub(super) trait Listener {
    /// `object` is the one that the input is about.
    fn input(&mut self, input: Input<'_>, object: Option<&Scanned<'_>>);
    /// A page's metadata, which may come before its items.
    fn page(&mut self, page: &Page);
    /// The headers of a list or a watch that the server accepted.
    fn headers(&mut self, headers: &http::HeaderMap);
    fn probed(&mut self, answer: Answer);
    fn failed(&mut self, failure: Failure, error: Error);
}

pub(super) struct Exchange {
    pub(super) request: Request,
    /// The format that it asked for.
    pub(super) format: Format,
    pub(super) handle: ConnectionHandle,
    state: State,
    /// There is one during a list that could have been compressed.
    stopwatch: Option<Stopwatch>,
}

/// Times the waits between a body's chunks. The wait for the first is the server's.
#[derive(Default)]
struct Stopwatch {
    has_begun: bool,
    waiting_since: Option<Instant>,
}

impl Stopwatch {
    fn note(&mut self, chunk: &Poll<Result<Option<Bytes>>>, listener: &mut impl Listener) {
        if let Poll::Ready(Ok(Some(chunk))) = chunk {
            self.has_begun = true;
            let waited = self.waiting_since.take().map(|since| since.elapsed()).unwrap_or_default();
            listener.input(Input::Downloaded { bytes: chunk.len(), waited }, None);
        } else if self.has_begun {
            self.waiting_since.get_or_insert_with(Instant::now);
        }
    }
}

enum State {
    Sending(BoxFuture<'static, Result<http::Response<ResponseBody>>>),
    Answered(Box<Result<http::Response<ResponseBody>>>),
    List(ResponseBody, Box<ListFramer>),
    Watch(ResponseBody, EventFramer, Via),
    Probing(BoxFuture<'static, Result<Answer>>),
    Probed(Box<Result<Answer>>),
    Done,
}

impl Exchange {
    pub(super) fn start(
        client: &Client,
        request: Request,
        format: Format,
        http: Result<http::Request<Bytes>>,
        connection: Option<u64>,
    ) -> Self {
        let handle = ConnectionHandle::default();
        let (client, on_request) = (client.clone(), handle.clone());
        let is_list = matches!(request, Request::List { .. } | Request::Watch { from: None, .. });
        let is_watch = matches!(request, Request::Watch { .. });
        let is_get = request == Request::Get;
        let needs_heartbeat = matches!(
            request,
            Request::Watch { from: Some(_), timeout_seconds } if timeout_seconds > BRIEF_WATCH.as_secs()
        );
        let send = async move {
            let mut http = http?;
            if is_list {
                http.extensions_mut().insert(Compressible);
            }
            http.extensions_mut().insert(on_request);
            if let Some(connection) = connection {
                http.extensions_mut().insert(Preference { connection, is_brief: false });
            }
            let is_table = http.extensions().get::<AsTable>().is_some();
            let response = if needs_heartbeat {
                Box::pin(send_watch(&client, http, format)).await?
            } else {
                client.send(http).await?
            };
            if is_get {
                as_page(response).await
            } else if response.status().is_success() {
                Ok(response
                    .map(|body| if is_table { table::convert(body, is_watch) } else { body }))
            } else {
                Err(status::from_response(response).await)
            }
        };
        Self { request, format, handle, state: State::Sending(send.boxed()), stopwatch: None }
    }

    pub(super) fn probe(
        client: &Client,
        request: Request,
        format: Format,
        probe: Result<Probe>,
    ) -> Self {
        let (answer, handle) = match probe {
            Ok(probe) => probe.start(client),
            Err(error) => (std::future::ready(Err(error)).boxed(), ConnectionHandle::default()),
        };
        Self { request, format, handle, state: State::Probing(answer), stopwatch: None }
    }

    /// Moves the request along, and reads none of the body.
    pub(super) fn poll_answer(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        match &mut self.state {
            State::Sending(it) => self.state = State::Answered(ready!(it.poll_unpin(cx)).into()),
            State::Probing(it) => self.state = State::Probed(ready!(it.poll_unpin(cx)).into()),
            _ => {}
        }
        Poll::Ready(())
    }

    /// Reads the headers or one chunk. After the end it stays pending.
    pub(super) fn poll_step(
        &mut self,
        cx: &mut Context<'_>,
        listener: &mut impl Listener,
    ) -> Poll<()> {
        ready!(self.poll_answer(cx));
        let outcome = match &mut self.state {
            State::Sending(_) | State::Probing(_) | State::Done => return Poll::Pending,
            State::Probed(outcome) => (**outcome).clone().map(|answer| {
                listener.probed(answer);
                Ok(Flow::Ended)
            }),
            State::Answered(_) => self.accept(listener),
            State::List(body, framer) => {
                ready!(poll_chunk(body, &mut self.stopwatch, listener, cx))
                    .map(|chunk| read_list(framer, chunk, listener))
            }
            State::Watch(body, framer, via) => {
                ready!(poll_chunk(body, &mut self.stopwatch, listener, cx))
                    .map(|chunk| read_watch(framer, chunk, *via, &mut self.stopwatch, listener))
            }
        };
        match outcome {
            Ok(Ok(Flow::More)) => return Poll::Ready(()),
            Ok(Ok(Flow::Ended)) => {}
            Ok(Err(bad)) => listener.failed(Failure::BadData(bad), bad_data(bad)),
            Err(error) => listener.failed(classify(&error), error),
        }
        self.state = State::Done;
        Poll::Ready(())
    }

    pub(super) fn is_done(&self) -> bool {
        matches!(self.state, State::Done)
    }

    fn accept(&mut self, listener: &mut impl Listener) -> Result<Result<Flow, BadData>> {
        if let State::Answered(answer) = std::mem::replace(&mut self.state, State::Done) {
            let response = (*answer)?;
            listener.headers(response.headers());
            self.stopwatch = response.extensions().get().map(|Uncompressed| Stopwatch::default());
            let route = route_of(&response, &self.handle);
            listener.input(Input::Accepted(route), None);
            let format = match response.extensions().get() {
                Some(&Upgraded(format)) => format,
                None => format_of(response.headers()),
            };
            self.state = match self.request {
                Request::Watch { .. } => {
                    State::Watch(response.into_body(), EventFramer::new(format), route.via)
                }
                _ => State::List(response.into_body(), ListFramer::new(format).into()),
            };
        }
        Ok(Ok(Flow::More))
    }
}

pub(super) fn route_of(
    response: &http::Response<ResponseBody>,
    handle: &ConnectionHandle,
) -> Route {
    let via = match response.extensions().get::<Upgraded>() {
        Some(_) => Via::WebSocket,
        None if handle.is_direct() => Via::Direct,
        None => Via::Unknown,
    };
    let is_http2 = response.version() == http::Version::HTTP_2;
    Route {
        protocol: if is_http2 { Protocol::Http2 } else { Protocol::Http1 },
        connection: handle.connection().unwrap_or(u64::MAX),
        via,
    }
}

/// Turns the answer to a GET into a page that has the object, or nothing.
async fn as_page(response: http::Response<ResponseBody>) -> Result<http::Response<ResponseBody>> {
    let (head, body) = response.into_parts();
    let body = match head.status {
        http::StatusCode::NOT_FOUND => ResponseBody::default(),
        status if status.is_success() => body,
        _ => return Err(status::from_response(http::Response::from_parts(head, body)).await),
    };
    let text = |text: &'static str| stream::iter([Ok(Bytes::from(text))]);
    let page = text(r#"{"metadata":{},"items":["#).chain(body.into_data_stream()).chain(text("]}"));
    Ok(http::Response::from_parts(head, ResponseBody::from_chunks(page)))
}

enum Flow {
    More,
    Ended,
}

/// There is no chunk at a clean end.
fn poll_chunk(
    body: &mut ResponseBody,
    stopwatch: &mut Option<Stopwatch>,
    listener: &mut impl Listener,
    cx: &mut Context<'_>,
) -> Poll<Result<Option<Bytes>>> {
    let chunk = Pin::new(body).poll_frame(cx).map_ok(|it| it.into_data().unwrap_or_default());
    let chunk = chunk.map(Option::transpose);
    if let Some(stopwatch) = stopwatch {
        stopwatch.note(&chunk, listener);
    }
    chunk
}

fn read_list(
    framer: &mut ListFramer,
    chunk: Option<Bytes>,
    listener: &mut impl Listener,
) -> Result<Flow, BadData> {
    listener.input(Input::Progress, None);
    let emit = |frame: ListFrame<'_>| match frame {
        ListFrame::Page(page) => listener.page(page),
        ListFrame::Item(item) => listener.input(Input::Item(item.identity()), Some(&item)),
    };
    if let Some(chunk) = chunk {
        return framer.push(&chunk, emit).map(|()| Flow::More);
    }
    let page = framer.finish(emit)?;
    listener.input(Input::PageEnded(&page), None);
    Ok(Flow::Ended)
}

fn read_watch(
    framer: &mut EventFramer,
    chunk: Option<Bytes>,
    via: Via,
    stopwatch: &mut Option<Stopwatch>,
    listener: &mut impl Listener,
) -> Result<Flow, BadData> {
    let emit = |frame: WatchFrame<'_>| match frame {
        WatchFrame::Change(event_type, object) => {
            listener.input(Input::Change(event_type, object.subject()), Some(&object));
        }
        WatchFrame::Bookmark(object) => {
            *stopwatch = None;
            let ends_initial_events = object.ends_initial_events();
            listener.input(
                Input::Bookmark { version: &object.version(), ends_initial_events },
                Some(&object),
            );
        }
        WatchFrame::Error(json) => match status::parse_status(json).map(Error::from_status) {
            Some(error) => listener.failed(classify(&error), error),
            None => listener
                .failed(Failure::BadData(BadData::NotAnEvent), bad_data(BadData::NotAnEvent)),
        },
    };
    if let Some(chunk) = chunk {
        framer.push(&chunk, emit)?;
        if framer.is_mid_event() || via == Via::WebSocket && chunk.is_empty() {
            listener.input(Input::Progress, None);
        }
        return Ok(Flow::More);
    }
    framer.finish(emit)?;
    listener.input(Input::Closed, None);
    Ok(Flow::Ended)
}

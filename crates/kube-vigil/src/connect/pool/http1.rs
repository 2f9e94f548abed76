//! One HTTP/1.1 connection, which carries one request at a time.

use std::{
    pin::{Pin, pin},
    sync::Arc,
    task::{Poll, ready},
    time::Duration,
};

use futures_util::stream;
use http::{HeaderValue, Request, Response, StatusCode, header, request::Parts};
use http_body::Body;
use http_body_util::StreamBody;
use hyper::{
    body::Incoming,
    client::conn::http1::{self, SendRequest},
};
use hyper_util::rt::TokioIo;
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{Failure, IDLE_LIMIT, Link};
use crate::{
    Result,
    connect::{
        body::{RequestBody, ResponseBody},
        dial::Dialer,
        io::Io,
    },
};

pub(super) struct Connection {
    pub(super) link: Arc<Link>,
    sender: SendRequest<RequestBody>,
    last_release: Instant,
    driver: AbortOnDropHandle<()>,
}

impl Connection {
    pub(super) async fn open(io: Box<dyn Io>, link: Arc<Link>) -> Result<Self> {
        let (sender, connection) =
            http1::handshake(TokioIo::new(io)).await.map_err(|cause| link.broken(&cause))?;
        let driver = AbortOnDropHandle::new(tokio::spawn({
            let link = Arc::clone(&link);
            async move {
                let mut connection = pin!(connection.with_upgrades());
                while timeout(IDLE_LIMIT / 4, &mut connection).await.is_err() {
                    link.prune_pool();
                }
                link.retire();
            }
        }));
        Ok(Self { link, sender, last_release: Instant::now(), driver })
    }

    pub(super) fn idle_for(&self) -> Duration {
        self.last_release.elapsed()
    }

    pub(super) async fn send(
        mut self,
        mut head: Parts,
        body: RequestBody,
        dialer: &Dialer,
    ) -> Result<Response<ResponseBody>, Failure> {
        if let Some(host) =
            head.uri.authority().and_then(|it| HeaderValue::from_str(it.as_str()).ok())
        {
            head.headers.insert(header::HOST, host);
        }
        match dialer.proxy.as_ref().filter(|proxy| proxy.forwards(&dialer.server)) {
            Some(proxy) => head
                .headers
                .extend(proxy.authorization().map(|it| (header::PROXY_AUTHORIZATION, it))),
            None => {
                head.uri = head.uri.path_and_query().cloned().map(Into::into).unwrap_or_default()
            }
        }
        head.version = http::Version::HTTP_11;

        let link = Arc::clone(&self.link);
        let failure = |cause, unsent: Option<RequestBody>| Failure {
            error: link.broken(&cause),
            unprocessed: unsent.is_some(),
            unsent,
        };
        if let Err(cause) = self.sender.ready().await {
            return Err(failure(cause, Some(body)));
        }
        let response = self.sender.try_send_request(Request::from_parts(head, body)).await;
        let response = response.map_err(|mut refusal| {
            let unsent = refusal.take_message().map(Request::into_body);
            failure(refusal.into_error(), unsent)
        })?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            // The driver ends by handing the socket to whoever awaits the upgrade.
            self.driver.detach();
            return Ok(response.map(|_| ResponseBody::default()));
        }
        Ok(response.map(|body| self.download(body)))
    }

    /// The connection goes back to the pool when the body has been read to its end.
    fn download(self, mut body: Incoming) -> ResponseBody {
        let (link, mut connection) = (Arc::clone(&self.link), Some(self));
        let mut release = move || {
            if let Some(connection) = connection.take()
                && let Some(pool) = connection.link.pool.upgrade()
            {
                pool.keep(Self { last_release: Instant::now(), ..connection });
            }
        };
        if body.is_end_stream() {
            release();
        }
        ResponseBody::new(StreamBody::new(stream::poll_fn(move |cx| {
            let frame = ready!(Pin::new(&mut body).poll_frame(cx));
            if frame.is_none() || body.is_end_stream() {
                release();
            }
            Poll::Ready(frame).map_err(|cause| link.broken(&cause))
        })))
    }
}

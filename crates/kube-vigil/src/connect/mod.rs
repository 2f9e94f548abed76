//! Configuration, credentials, TLS and the connection pool.

#[cfg(target_os = "linux")]
mod batching;
mod body;
mod builder;
mod config;
mod credentials;
mod dial;
mod endpoint;
mod flight;
mod gzip;
pub(crate) mod internal;
mod pool;
mod tls;
mod tunnel;

use std::{fmt, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{
    Extensions, HeaderMap, HeaderValue, Request, Response, StatusCode, header, request::Parts,
};
use parking_lot::Mutex;

pub(crate) use self::{
    body::RequestBody,
    builder::LONGEST_TIMEOUT,
    gzip::Compressible,
    pool::{Carrier, Preference},
};
pub use self::{body::ResponseBody, builder::ClientBuilder};
use self::{
    credentials::{Credentials, Keeper},
    endpoint::Endpoint,
    pool::Pool,
};
use crate::{Error, ErrorKind, Result};

/// A connection to one cluster. Clones share connections and credentials.
#[derive(Clone)]
pub struct Client(Arc<Shared>);

struct Shared {
    server: Endpoint,
    default_namespace: String,
    /// The User-Agent and impersonation.
    headers: HeaderMap,
    request_timeout: Duration,
    gzip_pays: bool,
    keeper: Arc<Keeper>,
    pool: Arc<Pool>,
    extensions: Mutex<Extensions>,
}

/// Put this in a request's extensions to send it over HTTP/1.1.
#[derive(Clone, Copy)]
pub(crate) struct Http1Only;

impl Client {
    /// Finds the cluster as kubectl does: in the files that `KUBECONFIG` names, else in
    /// `~/.kube/config`, else through the pod's service account.
    ///
    /// This runs the credential plugin, if there is one. The first request makes the connection.
    pub async fn infer() -> Result<Self> {
        Self::builder().build().await
    }

    /// Like [`infer`](Self::infer), with settings that override what it finds.
    pub fn builder() -> ClientBuilder {
        ClientBuilder::default()
    }

    /// The server's address, without credentials.
    pub fn server(&self) -> &str {
        self.0.server.as_str()
    }

    /// The namespace that kubectl would use: the context's, the pod's own, or `default`.
    pub fn default_namespace(&self) -> &str {
        &self.0.default_namespace
    }

    /// The deadline for a request that is not a stream.
    pub(crate) fn request_timeout(&self) -> Duration {
        self.0.request_timeout
    }

    /// Names the configured certificate authorities. Empty if there are none.
    pub(crate) async fn authority_fingerprints(&self) -> Vec<String> {
        self.0.keeper.current().await.tls.settings.trust.fingerprints()
    }

    /// The one value of this type that the client's clones share.
    pub(crate) fn extension<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        self.0.extensions.lock().get_or_insert_default::<Arc<T>>().clone()
    }

    /// The renewal of credentials that is running, if any. Holding it keeps it from being cancelled.
    pub(crate) fn renewal_under_way(&self) -> Option<BoxFuture<'static, ()>> {
        self.0.keeper.refresh_under_way()
    }

    /// Sends one request, whose URI is a path and a query. Any status is `Ok`.
    ///
    /// Only the dial has a deadline. A request is repeated only if the server did not act on it.
    pub(crate) async fn send(&self, mut request: Request<Bytes>) -> Result<Response<ResponseBody>> {
        let wants_gzip = self.0.gzip_pays && request.extensions().get::<Compressible>().is_some();
        if wants_gzip {
            request.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        }
        let response = self.send_body(request.map(RequestBody::Whole)).await?;
        Ok(if wants_gzip { gzip::inflate(response) } else { response })
    }

    /// Like [`send`](Self::send), with `time_left` of `limit` for the head of the answer.
    pub(crate) async fn send_within(
        &self,
        mut request: Request<Bytes>,
        time_left: Duration,
        limit: Duration,
    ) -> Result<(Response<ResponseBody>, Carrier)> {
        let carrier = Carrier::default();
        request.extensions_mut().insert(carrier.clone());
        let answer = tokio::time::timeout(time_left, self.send(request)).await;
        Ok((answer.map_err(|_| timed_out(&carrier, limit))??, carrier))
    }

    /// Like [`send`](Self::send), with a body that may be a stream. A stream is sent once at most.
    pub(crate) async fn send_body(
        &self,
        request: Request<RequestBody>,
    ) -> Result<Response<ResponseBody>> {
        let Shared { keeper, pool, .. } = &*self.0;
        let (head, body) = request.into_parts();
        let spare = body.try_clone();

        let used = keeper.current().await;
        let outcome = pool.send(self.address(&head, &used)?, body, &used.tls).await;
        let renewed = match &outcome {
            Ok(response) if response.status() == StatusCode::UNAUTHORIZED => {
                keeper.after_refusal(&used).await?
            }
            Err(error) if error.kind() == ErrorKind::Certificate => {
                keeper.after_failed_handshake(&used).await
            }
            _ => None,
        };
        let (Some(renewed), Some(body)) = (renewed, spare) else { return outcome };
        drop(outcome);
        pool.send(self.address(&head, &renewed)?, body, &renewed.tls).await
    }

    /// Adds the server's address and our identity.
    fn address(&self, head: &Parts, credentials: &Credentials) -> Result<Parts> {
        let mut head = head.clone();
        head.uri = self.0.server.join(&head.uri)?;
        let impersonates = |headers: &HeaderMap| {
            headers.keys().any(|name| name.as_str().starts_with("impersonate-"))
        };
        if impersonates(&head.headers) && impersonates(&self.0.headers) {
            let message =
                "the connection already impersonates a user, so a request cannot choose another";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        for name in self.0.headers.keys() {
            if name == header::USER_AGENT && head.headers.contains_key(name) {
                continue;
            }
            head.headers.remove(name);
            for value in self.0.headers.get_all(name) {
                head.headers.append(name, value.clone());
            }
        }
        if let Some(authorization) = &credentials.authorization {
            head.headers.insert(header::AUTHORIZATION, authorization.clone());
        }
        Ok(head)
    }
}

/// The connection may be dead, so the next request gets another.
pub(crate) fn timed_out(carrier: &Carrier, limit: Duration) -> Error {
    carrier.evict();
    Error::new(ErrorKind::Timeout, format!("no complete answer within {limit:?}"))
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client")
            .field("server", &self.server())
            .field("default_namespace", &self.default_namespace())
            .finish_non_exhaustive()
    }
}

//! The client: it gives each request its address, its credentials and a connection.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{
    Extensions, HeaderMap, HeaderValue, Request, Response, StatusCode, header, request::Parts,
};
use parking_lot::Mutex;

use super::{
    body::{RequestBody, ResponseBody},
    config::{KubeconfigExport, Loader},
    credentials::{CredentialStore, Credentials},
    endpoint::Endpoint,
    gzip::{self, Compressible, Gzip},
    pool::{ConnectionHandle, Pool},
};
use crate::{Error, ErrorKind, Result};

/// A connection to one cluster. Clones share connections and credentials.
#[derive(Clone, derive_more::Debug)]
#[debug("Client({:?}, namespace: {:?})", self.server(), self.default_namespace())]
pub struct Client(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub(super) server: Endpoint,
    pub(super) default_namespace: String,
    /// How the configuration was found, unless it was given.
    pub(super) loader: Option<Loader>,
    /// The User-Agent and impersonation.
    pub(super) headers: HeaderMap,
    pub(super) field_manager: String,
    pub(super) request_timeout: Duration,
    pub(super) gzip: Gzip,
    pub(super) json_only: bool,
    pub(super) credential_store: Arc<CredentialStore>,
    pub(super) pool: Arc<Pool>,
    pub(super) extensions: Mutex<Extensions>,
    #[cfg(feature = "testing")]
    pub(super) responder: std::sync::OnceLock<Responder>,
}

/// Answers requests in place of a server.
#[cfg(feature = "testing")]
pub(crate) type Responder =
    Box<dyn Fn(Request<RequestBody>) -> Result<Response<ResponseBody>> + Send + Sync>;

impl Client {
    /// The server's address, without credentials.
    pub fn server(&self) -> &str {
        self.0.server.as_str()
    }

    /// The namespace that kubectl would use: the context's, the pod's own, or `default`.
    pub fn default_namespace(&self) -> &str {
        &self.0.default_namespace
    }

    /// What leads another program to this client's cluster, user and namespace.
    pub fn export_kubeconfig(&self) -> KubeconfigExport {
        KubeconfigExport::new(self.0.loader.clone(), self.server(), self.default_namespace())
    }

    /// Closes each connection as soon as it carries no request. Later requests make new ones.
    /// Dropping the last clone does the same, but a closed cache still holds one.
    pub fn release_connections(&self) {
        self.0.pool.retire_all();
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn field_manager(&self) -> &str {
        &self.0.field_manager
    }

    /// The deadline for a request that is not a stream.
    pub(crate) fn request_timeout(&self) -> Duration {
        self.0.request_timeout
    }

    pub(crate) fn is_json_only(&self) -> bool {
        self.0.json_only
    }

    /// Lists ask for gzip from now on, if they may.
    pub(crate) fn note_slow_link(&self) {
        self.0.gzip.note_slow_link();
    }

    #[cfg(feature = "testing")]
    pub(crate) fn is_in_memory(&self) -> bool {
        self.0.responder.get().is_some()
    }

    /// Names the configured certificate authorities. Empty if there are none.
    pub(crate) async fn authority_fingerprints(&self) -> Vec<String> {
        self.0.credential_store.current().await.tls.settings.trust.fingerprints()
    }

    /// The one value of this type that the client's clones share.
    pub(crate) fn extension<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        self.0.extensions.lock().get_or_insert_default::<Arc<T>>().clone()
    }

    /// The renewal of credentials that is running, if any. Holding it keeps it from being cancelled.
    pub(crate) fn renewal_under_way(&self) -> Option<BoxFuture<'static, ()>> {
        self.0.credential_store.refresh_under_way()
    }

    /// Completes when a link that was down or flapping works again. It dials meanwhile.
    pub(crate) async fn until_link_restored(self) {
        let tls = Arc::clone(&self.0.credential_store.current().await.tls);
        Arc::clone(&self.0.pool).until_restored(tls).await;
    }

    /// Sends one request, whose URI is a path and a query. Any status is `Ok`.
    ///
    /// Only the dial has a deadline. A request is repeated only if the server did not act on it.
    pub(crate) async fn send(&self, mut request: Request<Bytes>) -> Result<Response<ResponseBody>> {
        let allows_gzip =
            self.0.gzip.is_allowed() && request.extensions().get::<Compressible>().is_some();
        if allows_gzip && self.0.gzip.pays() {
            request.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        }
        let response = self.send_body(request.map(RequestBody::Whole)).await?;
        Ok(if allows_gzip { gzip::inflate(response) } else { response })
    }

    /// Like [`send`](Self::send), with `time_left` of `limit` for the head of the answer.
    pub(crate) async fn send_within(
        &self,
        mut request: Request<Bytes>,
        time_left: Duration,
        limit: Duration,
    ) -> Result<(Response<ResponseBody>, ConnectionHandle)> {
        let handle = ConnectionHandle::default();
        request.extensions_mut().insert(handle.clone());
        let answer = tokio::time::timeout(time_left, self.send(request)).await;
        Ok((answer.map_err(|_| handle.timed_out(limit))??, handle))
    }

    /// Like [`send`](Self::send), with a body that may be a stream. A stream is sent once at most.
    pub(crate) async fn send_body(
        &self,
        request: Request<RequestBody>,
    ) -> Result<Response<ResponseBody>> {
        #[cfg(feature = "testing")]
        if let Some(respond) = self.0.responder.get() {
            // As with a real server, a loop of requests lets other tasks run.
            tokio::task::yield_now().await;
            return respond(request);
        }
        let credential_store = &self.0.credential_store;
        let (head, body) = request.into_parts();
        let spare = body.try_clone();

        let used = credential_store.current().await;
        let outcome = self.send_as(&used, &head, body).await;
        let renewed = match &outcome {
            Ok(response) if response.status() == StatusCode::UNAUTHORIZED => {
                credential_store.after_refusal(&used).await?
            }
            Err(error) if error.kind() == ErrorKind::Certificate => {
                credential_store.after_failed_handshake(&used).await
            }
            _ => None,
        };
        let (Some(renewed), Some(body)) = (renewed, spare) else { return outcome };
        drop(outcome);
        self.send_as(&renewed, &head, body).await
    }

    async fn send_as(
        &self,
        credentials: &Credentials,
        head: &Parts,
        body: RequestBody,
    ) -> Result<Response<ResponseBody>> {
        let head = self.address(head, credentials)?;
        #[cfg(feature = "metrics")]
        let (uri, method) = (head.uri.clone(), head.method.clone());
        let outcome = self.0.pool.send(head, body, &credentials.tls).await;
        #[cfg(feature = "metrics")]
        super::tally::count(&uri, &method, outcome.as_ref().ok().map(Response::status));
        outcome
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

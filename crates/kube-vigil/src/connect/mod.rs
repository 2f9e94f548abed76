//! Configuration, credentials, TLS and the connection pool.

use bytes::Bytes;

use crate::Result;

/// A connection to one cluster. Clones share connections and credentials.
#[derive(Clone)]
pub struct Client {}

pub(crate) type ResponseBody = http_body_util::combinators::UnsyncBoxBody<Bytes, crate::Error>;

/// Put one in a request's extensions to keep a hold on the connection that carries it.
#[derive(Clone, Default)]
pub(crate) struct Carrier {}

impl Carrier {
    /// Gives that connection no further request. Its other streams go on.
    pub(crate) fn evict(&self) {}
}

/// Put this in a request's extensions to send it over HTTP/1.1.
#[derive(Clone, Copy)]
pub(crate) struct Http1Only;

impl Client {
    /// Sends one request, whose URI is a path and a query. Any status is `Ok`.
    pub(crate) async fn send(
        &self,
        _request: http::Request<Bytes>,
    ) -> Result<http::Response<ResponseBody>> {
        unimplemented!()
    }

    /// Set once streaming lists are known not to work on this server.
    pub(crate) fn no_streaming_lists(&self) -> &std::sync::atomic::AtomicBool {
        unimplemented!()
    }

    /// The server's address, without credentials.
    pub fn server(&self) -> &str {
        unimplemented!()
    }
}

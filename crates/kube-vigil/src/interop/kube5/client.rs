//! The kinds, the client and the configuration of `kube` 5.

use std::any::TypeId;

use bytes::Bytes;
use http::{Request, Response, header};
use http_body_util::{BodyExt, Either, Full};
use kube::{Resource, client::Body, core::ClusterResourceScope};

use crate::{
    ApiKind, Client, ClientBuilder, Error, ErrorKind, Kind, Result,
    call::log_warnings,
    connect::{Http1Only, ResponseBody},
    writes::PendingWrite,
};

/// Covers every k8s-openapi kind and every `#[derive(CustomResource)]`.
impl<K: Resource<DynamicType = (), Scope: 'static>> Kind for K {
    fn api_kind() -> ApiKind {
        let (api_version, kind, plural) = (K::api_version(&()), K::kind(&()), K::plural(&()));
        if TypeId::of::<K::Scope>() == TypeId::of::<ClusterResourceScope>() {
            ApiKind::cluster_scoped(&api_version, &kind, &plural)
        } else {
            ApiKind::namespaced(&api_version, &kind, &plural)
        }
    }

    fn holds_only_metadata() -> bool {
        K::metadata_api()
    }
}

impl Client {
    /// A `kube::Client` on this client's connections and credentials, for `kube::Api` code.
    ///
    /// Its requests are not retried, and the deadline covers the wait for the head of an answer.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime, as `kube::Client::new` does.
    pub fn to_kube(&self) -> kube::Client {
        let client = self.clone();
        let service = tower::service_fn(move |request| forward(client.clone(), request));
        kube::Client::new(service, self.default_namespace())
    }
}

impl ClientBuilder {
    /// Builds from a configuration of `kube`'s. Settings that override a kubeconfig do not apply.
    pub async fn build_with_kube_config(self, config: kube::Config) -> Result<Client> {
        self.build_from_kube(config).await
    }
}

async fn forward(
    client: Client,
    request: Request<Body>,
) -> Result<Response<Either<ResponseBody, Full<Bytes>>>> {
    let (mut head, body) = request.into_parts();
    let body = body.collect_bytes().await.map_err(|error| {
        Error::caused_by(ErrorKind::InvalidInput, "cannot read the request's body", &error)
    })?;
    // exec, attach and port-forward turn their connection into a WebSocket.
    if head.headers.contains_key(header::UPGRADE) {
        head.extensions.insert(Http1Only);
    }
    let limit = client.request_timeout();
    let write = PendingWrite::begin(
        &client,
        &head.method,
        head.uri.path_and_query().map_or("", |it| it.as_str()),
    );
    let (response, _) = client.send_within(Request::from_parts(head, body), limit, limit).await?;
    log_warnings(response.headers());
    match write {
        // A cache waits to hear what was written, so the answer is read here.
        Some(write) if write.is_awaited() && response.status().is_success() => {
            let (head, body) = response.into_parts();
            let body = body.collect().await?.to_bytes();
            write.answered(&body).await;
            return Ok(Response::from_parts(head, Either::Right(body.into())));
        }
        Some(write) => write.failed(response.status()),
        None => {}
    }
    Ok(response.map(Either::Left))
}

//! `proxy`, with kubectl and with raw requests.

#[cfg(target_os = "linux")]
mod account;
mod audit;
mod guard;
mod load;
mod logs;
mod passing;
#[cfg(unix)]
mod running;
mod status;
mod watching;

use std::{path::PathBuf, process::Command, sync::Arc};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::{Request, Response, request::Builder};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde_json::Value;
use testkit::soon;
use tokio::net::TcpStream;

use crate::harness::{Run, Stage, summarize};

/// A proxy with no command, and what its kubeconfig says.
struct Sidecar {
    run: Run,
    kubeconfig: PathBuf,
    address: String,
    token: String,
    tls: tokio_rustls::TlsConnector,
}

impl Sidecar {
    async fn start(stage: &Stage<'_>, flags: &str) -> Self {
        Self::start_at(stage, flags, stage.file("proxied")).await
    }

    async fn start_at(stage: &Stage<'_>, flags: &str, kubeconfig: PathBuf) -> Self {
        Self::start_as(stage.command(&format!("proxy {flags}")), kubeconfig).await
    }

    async fn start_as(mut command: Command, kubeconfig: PathBuf) -> Self {
        let mut run = Run::start(command.arg("--write-kubeconfig").arg(&kubeconfig));
        run.until_stderr("serving").await;
        let config: Value = serde_json::from_slice(&std::fs::read(&kubeconfig).unwrap()).unwrap();
        let text = |pointer| config.pointer(pointer).unwrap().as_str().unwrap().to_owned();
        let authority =
            BASE64_STANDARD.decode(text("/clusters/0/cluster/certificate-authority-data")).unwrap();
        let mut roots = rustls::RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(&authority).unwrap()).unwrap();
        let tls = rustls::ClientConfig::builder_with_provider(
            rustls::crypto::aws_lc_rs::default_provider().into(),
        );
        let tls = tls
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        let address = text("/clusters/0/cluster/server").replace("https://", "");
        Self {
            run,
            kubeconfig,
            address,
            token: text("/users/0/user/token"),
            tls: Arc::new(tls).into(),
        }
    }

    fn kubectl(&self, stage: &Stage<'_>, line: &str) -> Run {
        Run::start(
            stage
                .plane
                .command(stage.plane.kubectl(), &self.kubeconfig)
                .args(line.split_whitespace()),
        )
    }

    fn request(&self, target: &str) -> Builder {
        Request::get(target).header("authorization", format!("Bearer {}", self.token))
    }

    /// Over HTTP/1.1, on a connection of its own. kubectl covers HTTP/2.
    async fn send<B>(&self, request: Builder, body: B) -> Response<Incoming>
    where
        B: http_body::Body<Data = Bytes, Error = std::convert::Infallible> + Send + 'static,
    {
        self.try_send(request, body).await.unwrap()
    }

    async fn try_send<B>(&self, request: Builder, body: B) -> anyhow::Result<Response<Incoming>>
    where
        B: http_body::Body<Data = Bytes, Error = std::convert::Infallible> + Send + 'static,
    {
        let socket = TcpStream::connect(&self.address).await.unwrap();
        let stream = self.tls.connect("127.0.0.1".try_into().unwrap(), socket).await?;
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.unwrap();
        tokio::spawn(connection.with_upgrades());
        let request = request.header("host", &self.address).body(body).unwrap();
        Ok(soon("an answer", sender.send_request(request)).await?)
    }

    /// The connection is lost before any answer.
    async fn breaks(&self, request: Builder) {
        let answer = self.try_send(request, Full::default()).await;
        assert!(answer.is_err(), "{answer:?}");
    }

    /// For a sidecar with `--admin-addr 0`.
    async fn status(&self) -> Value {
        serde_json::from_str(&self.run.probe("/status").await.1).unwrap()
    }

    async fn until_status(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        let mut status = Value::Null;
        testkit::eventually(what, async || {
            status = self.status().await;
            holds(&status)
        })
        .await;
        status
    }

    async fn open(&self, request: Builder) -> Lines {
        let (head, body) = self.send(request, Full::default()).await.into_parts();
        Lines { head, body, unread: Vec::new() }
    }

    async fn get(&self, target: &str) -> Lines {
        self.open(self.request(target)).await
    }
}

struct Lines {
    head: http::response::Parts,
    body: Incoming,
    unread: Vec<u8>,
}

impl Lines {
    /// None at a clean end.
    async fn next(&mut self) -> Option<Value> {
        while !self.unread.contains(&b'\n') {
            let Some(frame) = soon("a line", self.body.frame()).await else { break };
            self.unread.extend(frame.unwrap().into_data().unwrap());
        }
        let length = self
            .unread
            .iter()
            .position(|byte| *byte == b'\n')
            .map_or(self.unread.len(), |at| at + 1);
        (length > 0)
            .then(|| serde_json::from_slice(self.unread.drain(..length).as_slice()).unwrap())
    }

    async fn expect(&mut self, summary: &str) -> Value {
        let event = self.next().await.expect(summary);
        assert_eq!(summarize(&event), summary, "{event}");
        event
    }

    async fn ends_with_error(mut self, code: u16) -> String {
        let event = self.expect("ERROR").await;
        assert_eq!(
            (self.head.status.as_u16(), &event["object"]["code"]),
            (200, &code.into()),
            "{event}"
        );
        assert_eq!(self.next().await, None);
        event["object"]["message"].to_string()
    }

    /// The connection is lost with no further byte.
    async fn breaks(mut self) {
        let frame = soon("the break", self.body.frame()).await;
        assert!(matches!(frame, Some(Err(_))) && self.unread.is_empty(), "{frame:?}");
    }

    async fn refused_with(mut self, code: u16) -> String {
        let status = self.next().await.unwrap();
        assert_eq!((self.head.status.as_u16(), &status["code"]), (code, &code.into()), "{status}");
        status["message"].to_string()
    }
}

fn watch(stage: &Stage<'_>, parameters: &str) -> String {
    format!("{}?watch=true&{parameters}", stage.configmaps)
}

async fn from_now(stage: &Stage<'_>) -> String {
    watch(stage, &format!("resourceVersion={}", stage.admin.version(&stage.configmaps).await))
}

/// Puts a scripted server between the proxy and the real one.
fn script_upstream(stage: &Stage<'_>) -> testkit::Proxy {
    let upstream = testkit::Proxy::start(stage.plane);
    stage.relay.switch_to(upstream.addr());
    upstream
}

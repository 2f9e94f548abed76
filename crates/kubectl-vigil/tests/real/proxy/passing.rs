//! Requests that are not watches.

use std::convert::Infallible;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, Empty, Full, StreamBody};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use testkit::soon;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};

use super::{Sidecar, Stage};

#[tokio::test]
async fn kubectl_reads_and_writes() {
    let stage = Stage::shared().await;
    let sidecar = Sidecar::start(&stage, "").await;
    // Large enough that the server compresses it.
    let file = stage.plane.scratch().write("value", "x".repeat(900_000));
    let create = format!("create configmap big --from-file=value={}", file.display());
    for line in [&*create, "label configmap big a=b", "explain pods.spec"] {
        let mut run = sidecar.kubectl(&stage, line);
        assert_eq!(run.exit_code().await, Some(0), "{}", run.stderr());
    }
    let mut run = sidecar.kubectl(&stage, "get configmaps -l a=b -o yaml --show-managed-fields");
    assert_eq!(run.exit_code().await, Some(0));
    assert!(run.stdout().len() > 900_000 && run.stdout().contains("manager: kubectl-label"));

    assert_eq!(sidecar.kubectl(&stage, "delete configmap big").exit_code().await, Some(0));
    sidecar.kubectl(&stage, "get configmap big").fails(1, &["NotFound"]).await;
    stage.relay.refuse();
    sidecar.breaks(sidecar.request("/version")).await;
}

#[tokio::test]
async fn a_request_that_stalls_has_a_deadline_and_a_read_gets_a_second_try() {
    let stage = Stage::shared().await;
    let upstream = super::script_upstream(&stage);
    let mut sidecar = Sidecar::start(&stage, "--request-timeout 3s").await;
    upstream.script(async |call| {
        if call.earlier_lists == 0 { std::future::pending().await } else { call.forward().await }
    });
    assert_eq!(sidecar.get(&stage.configmaps).await.head.status, 200);
    assert_eq!((upstream.lists().len(), stage.relay.total_connections()), (2, 2));

    upstream.script(async |_| testkit::Reply::new(200, "{").then_stall());
    let half = sidecar.get(&stage.configmaps).await;
    assert!(soon("the cut", half.body.collect()).await.is_err());
    upstream.script(|_| std::future::pending());
    sidecar.breaks(sidecar.request(&stage.configmaps).method("POST")).await;
    sidecar.run.until_stderr("within 3s").await;
}

#[tokio::test]
async fn a_client_that_gives_up_on_a_stalled_request_gets_another_connection_for_its_next() {
    let stage = Stage::shared().await;
    let upstream = super::script_upstream(&stage);
    let sidecar = Sidecar::start(&stage, "").await;
    upstream.script(async |call| {
        if call.connection == 0 { std::future::pending().await } else { call.forward().await }
    });
    let get = format!("get --raw {} --request-timeout 3s", stage.configmaps);
    assert_eq!(sidecar.kubectl(&stage, &get).exit_code().await, Some(1));
    assert_eq!(sidecar.kubectl(&stage, &get).exit_code().await, Some(0));
}

/// Stands in for a server with a kubelet: it echoes bodies, and upgraded streams.
async fn start_echo(stage: &Stage<'_>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    stage.relay.switch_to(listener.local_addr().unwrap());
    let tls = tokio_rustls::TlsAcceptor::from(
        stage.plane.authority().loopback().server_config(&["h2", "http/1.1"]),
    );
    let authorization = format!("Bearer {}", stage.plane.token());
    let service = service_fn(move |mut request: Request<Incoming>| {
        assert_eq!(request.headers()["authorization"], authorization);
        let mut response = Response::builder()
            .header("x-target", request.uri().path_and_query().unwrap().as_str());
        if let Some(protocol) =
            request.headers().get("upgrade").filter(|protocol| *protocol != "unknown")
        {
            assert_eq!(request.headers()["connection"], "Upgrade");
            response =
                response.status(101).header("connection", "Upgrade").header("upgrade", protocol);
            let upgraded = hyper::upgrade::on(&mut request);
            tokio::spawn(async move {
                let (mut from, mut to) = tokio::io::split(TokioIo::new(upgraded.await.unwrap()));
                to.write_all(b"hello ").await.unwrap();
                tokio::io::copy(&mut from, &mut to).await.unwrap();
                to.shutdown().await.unwrap();
            });
        }
        std::future::ready(response.body(request.into_body()))
    });
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let (stream, service) =
                (TokioIo::new(tls.accept(socket).await.unwrap()), service.clone());
            tokio::spawn(async move {
                auto::Builder::new(TokioExecutor::new())
                    .serve_connection_with_upgrades(stream, service)
                    .await
            });
        }
    });
}

#[tokio::test]
async fn bodies_stream_both_ways() {
    let stage = Stage::shared().await;
    start_echo(&stage).await;
    for flags in ["", "--http1"] {
        let sidecar = Sidecar::start(&stage, flags).await;
        let (pieces, mut queue) = tokio::sync::mpsc::unbounded_channel::<Bytes>();
        let body = stream::poll_fn(move |cx| queue.poll_recv(cx))
            .map(|piece| Ok::<_, Infallible>(Frame::data(piece)));
        let target = "/api/v1/namespaces/a/pods/b/proxy/c%2Fd?e=%20&e";
        let mut response =
            sidecar.send(sidecar.request(target).method("POST"), StreamBody::new(body)).await;
        assert_eq!(response.headers()["x-target"], target);
        for piece in ["one", "two"] {
            pieces.send(piece.into()).unwrap();
            assert_eq!(
                soon("the echo", response.frame()).await.unwrap().unwrap().into_data().unwrap(),
                piece
            );
        }

        let large = Bytes::from(vec![7; 5 << 20]);
        let response =
            sidecar.send(sidecar.request(target).method("PUT"), Full::new(large.clone())).await;
        assert!(soon("the echo", response.collect()).await.unwrap().to_bytes() == large);
    }
}

#[tokio::test]
async fn upgrades_carry_bytes_both_ways() {
    let stage = Stage::shared().await;
    start_echo(&stage).await;
    let sidecar = Sidecar::start(&stage, "").await;
    let upgrade = async |method, protocol| {
        let request = sidecar.request("/api/v1/namespaces/a/pods/b/exec?command=sh").method(method);
        sidecar
            .send(
                request.header("connection", "keep-alive, Upgrade").header("upgrade", protocol),
                Empty::new(),
            )
            .await
    };
    for (method, protocol) in [("POST", "SPDY/3.1"), ("GET", "websocket")] {
        let response = upgrade(method, protocol).await;
        assert_eq!(
            (response.status().as_u16(), response.headers()["upgrade"].to_str().unwrap()),
            (101, protocol)
        );
        let mut stream = TokioIo::new(hyper::upgrade::on(response).await.unwrap());
        stream.write_all(b"world").await.unwrap();
        stream.shutdown().await.unwrap();
        let mut echo = String::new();
        soon("the echo", stream.read_to_string(&mut echo)).await.unwrap();
        assert_eq!(echo, "hello world");
    }
    assert_eq!(upgrade("GET", "unknown").await.status(), 200);
}

#[tokio::test]
async fn the_real_server_upgrades_to_a_websocket() {
    let stage = Stage::shared().await;
    stage.create("one").await;
    let sidecar = Sidecar::start(&stage, "").await;
    let request = (sidecar.request(&format!("{}?watch=1", stage.configmaps)))
        .header("connection", "Upgrade")
        .header("upgrade", "websocket")
        .header("origin", "https://localhost")
        .header("sec-websocket-version", "13")
        .header("sec-websocket-key", "AAAAAAAAAAAAAAAAAAAAAA==");
    let response = sidecar.send(request, Empty::new()).await;
    let mut stream = TokioIo::new(hyper::upgrade::on(response).await.unwrap());
    let mut frame = [0; 40];
    soon("an event", stream.read_exact(&mut frame)).await.unwrap();
    assert!(String::from_utf8_lossy(&frame).contains("ADDED"));
}

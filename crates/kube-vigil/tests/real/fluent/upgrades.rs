//! kube's exec and port-forward on our client. The real API server passes them to a stand-in for
//! the kubelet, on loopback.

use futures_util::{SinkExt, StreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, api::AttachParams};
use serde_json::json;
use testkit::{ControlPlane, path, pod, soon};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpListener,
};
use tokio_tungstenite::tungstenite::{
    Message,
    handshake::server::{Request, Response},
};

use super::connect;

/// The first byte of each message names its channel.
const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const EXIT_STATUS: u8 = 3;

#[tokio::test]
async fn exec_and_port_forward_carry_bytes_both_ways() {
    // From 1.30 the server speaks SPDY to the kubelet, unless told to pass WebSockets through.
    let translates = ControlPlane::shared().await.admin().minor_version().await >= 30;
    let flags = ["--feature-gates=TranslateStreamCloseWebsocketRequests=false"];
    let plane = ControlPlane::private(if translates { &flags } else { &[] }).await;
    start_kubelet(&plane).await;
    let client = connect(&plane.kubeconfig()).await;
    let pods = Api::<Pod>::namespaced(client.to_kube(), "default");
    // An HTTP/2 connection is open by now, and cannot be upgraded.
    pods.get("web").await.unwrap();

    let attach = AttachParams::default().stdin(true).stderr(false);
    let mut process = soon("exec", pods.exec("web", ["cat"], &attach)).await.unwrap();
    let mut stdin = process.stdin().unwrap();
    stdin.write_all(b"hello").await.unwrap();
    let mut output = String::new();
    soon("the output", process.stdout().unwrap().read_to_string(&mut output)).await.unwrap();
    assert_eq!(output, "HELLO");
    let status = soon("the exit", process.take_status().unwrap()).await.unwrap();
    assert_eq!(status.status.as_deref(), Some("Success"));

    let mut forwarder = soon("port-forward", pods.portforward("web", &[80])).await.unwrap();
    let (mut port, mut answer) = (forwarder.take_stream(80).unwrap(), [0; 4]);
    port.write_all(b"ping").await.unwrap();
    soon("the answer", port.read_exact(&mut answer)).await.unwrap();
    assert_eq!(&answer, b"PING");

    let refusal = pods.exec("none", ["cat"], &attach).await.err().unwrap();
    assert!(refusal.to_string().contains("not found"), "{refusal}");
}

/// A node with the pod `web`.
async fn start_kubelet(plane: &ControlPlane) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let status = json!({
        "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": listener.local_addr().unwrap().port()}},
    });
    let node = json!({"metadata": {"name": "node"}, "status": status});
    plane.admin().create("/api/v1/nodes", &node).await;
    let mut web = pod("web");
    web["spec"]["nodeName"] = "node".into();
    plane.admin().create(&path("pods", "default"), &web).await;

    let config = plane.authority().loopback().server_config(&["http/1.1"]);
    let tls = tokio_rustls::TlsAcceptor::from(config);
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            tokio::spawn(shout_back(tls.accept(socket).await.unwrap()));
        }
    });
}

/// Answers the first input in upper case.
async fn shout_back(socket: impl AsyncRead + AsyncWrite + Unpin) {
    let mut target = String::new();
    #[allow(clippy::result_large_err, reason = "tungstenite sets the signature")]
    let accept = |request: &Request, mut response: Response| {
        target = request.uri().to_string();
        let protocol = "v4.channel.k8s.io".parse().unwrap();
        response.headers_mut().insert("sec-websocket-protocol", protocol);
        Ok(response)
    };
    let mut socket = tokio_tungstenite::accept_hdr_async(socket, accept).await.unwrap();
    let message = |channel: u8, bytes: &[u8]| Message::binary([&[channel], bytes].concat());
    let is_exec = target.starts_with("/exec/default/web/") && target.contains("command=cat");
    if !is_exec {
        assert_eq!(target, "/portForward/default/web?port=80");
        // A port has a channel for data and one for errors, and each opens with its number.
        for channel in [0, 1] {
            socket.send(message(channel, &80u16.to_le_bytes())).await.unwrap();
        }
    }
    let input = socket.next().await.unwrap().unwrap().into_data();
    assert_eq!(input[0], STDIN);
    let output = message(if is_exec { STDOUT } else { 0 }, &input[1..].to_ascii_uppercase());
    socket.send(output).await.unwrap();
    if is_exec {
        socket.send(message(EXIT_STATUS, br#"{"status": "Success"}"#)).await.unwrap();
        socket.close(None).await.unwrap();
    }
    while let Some(Ok(_)) = socket.next().await {}
}

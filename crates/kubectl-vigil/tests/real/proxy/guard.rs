//! The proxy holds the user's credentials, and lends them only to its own client.

use http::Request;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Sidecar, Stage, script_upstream};

#[tokio::test]
async fn without_the_token_nothing_goes_upstream() {
    let stage = Stage::shared().await;
    let sidecar = Sidecar::start(&stage, "").await;
    let token = &sidecar.token;
    assert!(sidecar.address.starts_with("127.0.0.1:"));
    for target in ["/version".to_owned(), format!("{}?watch=1", stage.configmaps)] {
        sidecar.open(Request::get(&target)).await.refused_with(401).await;
        for wrong in [
            "Bearer ".into(),
            format!("Bearer {}", &token[1..]),
            format!("Bearer {token}x"),
            format!("Basic {token}"),
            format!("Bearer {}", stage.plane.token()),
        ] {
            sidecar
                .open(Request::get(&target).header("authorization", wrong))
                .await
                .refused_with(401)
                .await;
        }
    }
    let mut plain = tokio::net::TcpStream::connect(&sidecar.address).await.unwrap();
    plain
        .write_all(
            format!("GET /version HTTP/1.1\r\nauthorization: Bearer {token}\r\n\r\n").as_bytes(),
        )
        .await
        .unwrap();
    let mut answer = Vec::new();
    let _ = plain.read_to_end(&mut answer).await;
    assert!(!answer.starts_with(b"HTTP"));
    assert_eq!(stage.relay.total_connections(), 0);
    assert_eq!(sidecar.get("/version").await.head.status, 200);
}

#[tokio::test]
async fn each_side_keeps_its_credentials() {
    let mut stage = Stage::shared().await;
    let upstream = script_upstream(&stage);
    // With a certificate, no header of ours would replace the client's.
    let identity = stage.plane.authority().client("me", "none");
    let pem = stage.plane.scratch().write("me.pem", identity.certificate + &identity.key);
    let mut config = stage.plane.kubeconfig_json(stage.relay.addr(), "");
    config["users"][0]["user"] = json!({"client-certificate": pem, "client-key": pem});
    stage.kubeconfig = stage.plane.write_kubeconfig(&config);

    let sidecar = Sidecar::start(&stage, "-v 2").await;
    let protocols = "v5.channel.k8s.io, base64url.bearer.authorization.k8s.io.c2VjcmV0";
    for target in ["/api".to_owned(), format!("{}?watch=1", stage.configmaps)] {
        sidecar.open(sidecar.request(&target).header("sec-websocket-protocol", protocols)).await;
    }
    assert!(upstream.requests().len() >= 2);
    for request in upstream.requests() {
        assert_eq!(
            (request.header("authorization"), request.header("sec-websocket-protocol")),
            (None, Some("v5.channel.k8s.io"))
        );
    }
    assert!(!sidecar.run.stderr().contains(&sidecar.token));
    assert!(!std::fs::read_to_string(&sidecar.kubeconfig).unwrap().contains("client-"));
}

#[tokio::test]
async fn a_client_may_impersonate_unless_the_proxy_does() {
    let stage = Stage::shared().await;
    let plain = Sidecar::start(&stage, "").await;
    for line in ["get configmaps --as nobody", "get configmaps --as nobody --watch-only"] {
        plain.kubectl(&stage, line).fails(1, &["User \"nobody\""]).await;
    }
    let limited = Sidecar::start(&stage, "--as nobody").await;
    for target in [stage.configmaps.clone(), format!("{}?watch=1", stage.configmaps)] {
        assert!(limited.get(&target).await.refused_with(403).await.contains("nobody"));
        let request = limited.request(&target).header("impersonate-group", "system:masters");
        assert!(
            limited.open(request).await.refused_with(400).await.contains("already impersonates")
        );
    }
}

#[tokio::test]
async fn an_absolute_url_does_not_choose_the_server() {
    let stage = Stage::shared().await;
    let (sidecar, other) =
        (Sidecar::start(&stage, "").await, testkit::Relay::start(stage.plane.addr()));
    assert_eq!(sidecar.get(&format!("https://{}/version", other.addr())).await.head.status, 200);
    sidecar
        .open(sidecar.request(&other.addr().to_string()).method("CONNECT"))
        .await
        .refused_with(405)
        .await;
    assert_eq!(other.total_connections(), 0);
}

//! The pool against real servers.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, future::join_all, stream};
use http::Request;
use http_body_util::{BodyExt, StreamBody};
use kube_vigil::{Client, ErrorKind};
use serde_json::json;
use testkit::{ControlPlane, Proxy, Relay, configmap, eventually, path, soon};

use super::{Setup, get};

async fn through(plane: &ControlPlane, relay: &Relay, http1: bool) -> Client {
    let builder = Client::builder().kubeconfig(plane.kubeconfig_for(relay.addr()));
    if http1 { builder.http1_only() } else { builder }.build().await.unwrap()
}

async fn open_watch(client: &Client, collection: &str) -> kube_vigil::relay::ResponseBody {
    let request =
        Request::get(format!("{collection}?watch=1&resourceVersion=0")).body(Bytes::new()).unwrap();
    let response = soon("the watch to open", client.transport().send(request)).await.unwrap();
    assert_eq!(response.status(), 200);
    response.into_body()
}

#[tokio::test]
async fn callers_share_a_connection_and_leave_nothing_behind() {
    let plane = ControlPlane::shared().await;
    let collection = path("configmaps", &plane.admin().namespace().await);
    let relay = Relay::start(plane.addr());
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    for http1 in [false, true] {
        let (tasks_before, dials_before) = (tasks(), relay.total_connections());
        let client = through(plane, &relay, http1).await;
        join_all(
            (0..if http1 { 1 } else { 30 })
                .map(|_| async { get(&client, "/version").await.unwrap() }),
        )
        .await;
        for _ in 0..5 {
            get(&client, "/version").await.unwrap();
        }
        let mut body = open_watch(&client, &collection).await;
        assert_eq!(relay.total_connections() - dials_before, 1);

        drop(client);
        plane.admin().create(&collection, &configmap(&format!("late-{http1}"), "1")).await;
        assert!(soon("an event", body.frame()).await.unwrap().is_ok());
        drop(body);
        eventually("no socket and no task", async || {
            relay.open_connections() == 0 && tasks() <= tasks_before
        })
        .await;
    }
}

#[tokio::test]
async fn a_server_without_http2_gets_a_connection_for_each_stream() {
    let plane = ControlPlane::shared().await;
    let proxy = Proxy::http1(plane);
    let relay = Relay::start(proxy.addr());
    let client = through(plane, &relay, false).await;
    let collection = path("configmaps", "default");
    let _watches = join_all((0..5).map(|_| open_watch(&client, &collection))).await;
    assert_eq!(relay.total_connections(), 5);
}

#[tokio::test]
async fn a_dropped_request_takes_its_dial_along() {
    let plane = ControlPlane::shared().await;
    let relay = Relay::start(plane.addr());
    let client = through(plane, &relay, false).await;
    relay.block();
    tokio::select! {
        outcome = get(&client, "/version") => panic!("{outcome:?}"),
        () = eventually("a dial", async || relay.open_connections() == 1) => {}
    }
    eventually("the dial to end", async || relay.open_connections() == 0).await;
    relay.heal();
    assert_eq!(get(&client, "/version").await.unwrap().0, 200);
}

#[tokio::test]
async fn callers_share_a_failed_dial_too() {
    let plane = ControlPlane::shared().await;
    let relay = Relay::start(plane.addr());
    let client = through(plane, &relay, false).await;
    relay.block();
    let reset_the_dial = async {
        eventually("a dial", async || relay.open_connections() == 1).await;
        relay.refuse();
    };
    let (outcomes, ()) =
        tokio::join!(join_all((0..20).map(|_| get(&client, "/version"))), reset_the_dial);
    assert!(
        outcomes
            .iter()
            .all(|outcome| outcome.as_ref().is_err_and(|it| it.kind() == ErrorKind::Network))
    );
    assert_eq!(relay.total_connections(), 1);
}

#[tokio::test]
async fn a_silent_drop_fails_the_stream_and_the_next_request_dials_afresh() {
    let plane = ControlPlane::shared().await;
    let relay = Relay::start(plane.addr());
    let client = through(plane, &relay, false).await;
    let body = open_watch(&client, &path("configmaps", "default")).await;
    relay.freeze();
    let error = soon("the stream to fail", body.collect()).await.unwrap_err();
    assert!(error.to_string().contains("PING"), "{error}");
    assert_eq!((get(&client, "/version").await.unwrap().0, relay.total_connections()), (200, 2));
}

#[tokio::test]
async fn the_wrong_kind_of_port_is_explained() {
    let setup = Setup::new().await;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    setup.configure(
        json!({"server": format!("https://{}", listener.local_addr().unwrap())}),
        json!({}),
    );
    let plain_server = async {
        let (mut socket, _) = listener.accept().await.unwrap();
        tokio::io::AsyncWriteExt::write_all(&mut socket, b"HTTP/1.1 400 Bad Request\r\n\r\n")
            .await
            .unwrap();
        socket
    };
    let (outcome, _socket) = tokio::join!(setup.ours(), plain_server);
    assert!(outcome.unwrap_err().to_string().contains("does not speak TLS"));

    setup.configure(json!({"server": format!("https://{}", testkit::free_addr())}), json!({}));
    assert_eq!(setup.both_refuse("a closed port", &["refused"]).await.kind(), ErrorKind::Network);
}

#[tokio::test]
async fn a_large_body_streams_up() {
    let plane = ControlPlane::shared().await;
    let (relay, collection) =
        (Relay::start(plane.addr()), path("configmaps", &plane.admin().namespace().await));
    for http1 in [false, true] {
        let (name, value) = (format!("big-{http1}"), "x".repeat(900_000));
        let text = configmap(&name, &value).to_string();
        let pieces: Vec<_> = text.as_bytes().chunks(100_000).map(Bytes::copy_from_slice).collect();
        let body = stream::iter(pieces).then(async |piece| {
            tokio::time::sleep(Duration::from_millis(1)).await;
            Ok::<_, std::io::Error>(http_body::Frame::data(piece))
        });
        let request = Request::post(&collection)
            .header("content-type", "application/json")
            .body(StreamBody::new(body));
        let client = through(plane, &relay, http1).await;
        assert_eq!(
            client.transport().send_streaming(request.unwrap()).await.unwrap().status(),
            201
        );
        assert!(plane.admin().get(&format!("{collection}/{name}")).await["data"]["value"] == value);
    }
}

#[tokio::test]
async fn stream_limits_and_goaways_cost_no_request() {
    let plane =
        ControlPlane::private(&["--http2-max-streams-per-connection=5", "--goaway-chance=0.02"])
            .await;
    let (relay, collection) = (Relay::start(plane.addr()), path("configmaps", "default"));
    let client = through(&plane, &relay, false).await;
    let mut watches = join_all((0..23).map(|_| open_watch(&client, &collection))).await;
    let for_watches = relay.total_connections();
    assert!((5..=12).contains(&for_watches), "{for_watches} connections");

    // A create that was sent twice would be a conflict. No GOAWAY in 1,000 has odds of 2e-9.
    let create = async |number| {
        let request =
            Request::post(path("secrets", "default")).header("content-type", "application/json");
        let body = json!({"metadata": {"name": format!("s{number}")}}).to_string();
        let response = client.transport().send(request.body(body.into()).unwrap()).await.unwrap();
        assert_eq!(response.status(), 201);
        response.into_body().collect().await.unwrap();
    };
    soon("the creates", stream::iter(0..1000).for_each_concurrent(8, create)).await;
    assert!(relay.total_connections() > for_watches + 2);

    plane.admin().create(&collection, &configmap("last", "1")).await;
    for watch in &mut watches {
        assert!(soon("an event", watch.frame()).await.unwrap().is_ok());
    }
}

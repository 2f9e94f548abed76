use serde_json::json;
use std::time::Duration;
use testkit::{Admin, ControlPlane, Proxy, Relay, Reply, configmap, eventually, path};
use tokio::time::timeout;

/// Long enough that a request that works would have been answered, on most runs.
const MOMENT: Duration = Duration::from_millis(500);

#[tokio::test]
async fn the_relay_freezes_refuses_flaps_and_heals() {
    let plane = ControlPlane::shared().await;
    let relay = Relay::start(plane.addr());
    let client = Admin::new(relay.addr(), plane.authority(), plane.token());
    client.get("/version").await;
    relay.freeze();
    assert!(timeout(MOMENT, client.send("GET", "/version", None)).await.is_err());
    client.get("/version").await;
    assert_eq!(relay.total_connections(), 2);

    relay.refuse();
    eventually("the connections to close", async || relay.open_connections() == 0).await;
    assert!(client.send("GET", "/version", None).await.is_err());
    relay.flap(Duration::from_millis(100));
    assert!(client.send("GET", "/api/v1/pods?watch=true", None).await.is_err());
    relay.block();
    assert!(timeout(MOMENT, client.send("GET", "/version", None)).await.is_err());
    relay.heal();
    client.get("/version").await;
}

#[tokio::test]
async fn the_proxy_answers_rewrites_and_spoils() {
    let plane = ControlPlane::shared().await;
    let maps = path("configmaps", &plane.admin().namespace().await);
    for name in ["a", "b"] {
        plane.admin().create(&maps, &configmap(name, "値")).await;
    }
    let proxy = Proxy::http1(plane);
    let client = Admin::new(proxy.addr(), plane.authority(), plane.token());
    let watch = format!("{maps}?watch=true&resourceVersion=0");

    proxy.script(|_| async { Reply::status(429, "TooManyRequests") });
    assert_eq!(client.send("GET", &maps, None).await.unwrap().code, 429);
    proxy.script(|mut call| {
        call.set_param("limit", "1");
        call.forward()
    });
    assert_eq!(client.list(&maps).await.len(), 1);
    proxy.script(|call| async {
        call.forward()
            .await
            .map_json(|event| Some(json!([event["object"]["data"]["value"]])))
            .take_lines(1)
            .rechunk(1)
    });
    assert_eq!(client.get(&watch).await, json!(["値"]));
    proxy.script(|call| async { call.forward().await.cut_mid_line(1) });
    assert!(client.send("GET", &watch, None).await.is_err());
    assert_eq!((proxy.lists().len(), proxy.watches().len()), (2, 2));
    assert_eq!(proxy.lists()[1].param("limit"), None);

    proxy.script(|call| async { call.forward().await.stall() });
    assert!(timeout(MOMENT, client.send("GET", &maps, None)).await.is_err());
}

#[tokio::test]
async fn kubectl_speaks_http2_to_the_proxy_only_where_it_is_offered() {
    let plane = ControlPlane::shared().await;
    for (proxy, version) in [
        (Proxy::start(plane), http::Version::HTTP_2),
        (Proxy::http1(plane), http::Version::HTTP_11),
    ] {
        let mut kubectl = plane.command(plane.kubectl(), &plane.kubeconfig_for(proxy.addr()));
        let output = kubectl.args(["get", "namespaces"]).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains("default"), "{output:?}");
        assert_eq!(proxy.lists()[0].version, version);
    }
}

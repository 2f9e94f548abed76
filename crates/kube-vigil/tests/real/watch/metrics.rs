//! Which watches the metrics speak for.
#![cfg(feature = "metrics")]

use k8s_openapi::api::core::v1::ConfigMap;
use kube_vigil::{State, metrics::Metrics};
use testkit::{ControlPlane, Relay, soon};
use tokio_util::sync::CancellationToken;

use crate::fluent::connect;

#[tokio::test]
async fn a_watch_that_gave_up_stays_and_one_that_was_stopped_goes() {
    let plane = ControlPlane::shared().await;
    let (relay, namespace) = (Relay::start(plane.addr()), plane.admin().namespace().await);
    let client = connect(&plane.kubeconfig_for(relay.addr())).await;
    let maps = client.kind::<ConfigMap>().in_namespace(&namespace);
    let (metrics, stop) = (Metrics::new(), CancellationToken::new());
    let stale = || -> Vec<_> {
        let text = metrics.render();
        let samples = text.lines().filter(|line| line.starts_with("kube_vigil_stale{"));
        samples.map(|line| line.ends_with(" 1")).collect()
    };

    let cache = maps.clone().cancel_on(stop.clone().cancelled_owned()).cache().await.unwrap();
    metrics.add(&cache.monitors()[0]);
    assert_eq!(stale(), [false]);
    stop.cancel();
    let ended = cache.monitors()[0].until(|health| health.state == State::Ended);
    soon("the end", ended).await.unwrap();
    assert_eq!(stale(), [false; 0]);

    relay.refuse();
    let mut watch = maps.retry_limit(0).watch();
    metrics.add(&watch.monitor());
    soon("giving up", watch.next()).await.unwrap().unwrap_err();
    drop(watch);
    assert_eq!(stale(), [true]);
}

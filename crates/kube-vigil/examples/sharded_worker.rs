//! Reconciles ConfigMaps with calls that sleep, and prints when each begins and ends. The checks
//! of Leases and the benchmark run several replicas of it.
//!
//! `sharded_worker SHARDS LEASE_SECONDS SLEEP_MILLISECONDS`. With 0 shards it elects one leader.
//! Each call copies `data.value` to `data.seen`, and a line on stdin sets every object off.

use std::time::UNIX_EPOCH;

use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::ConfigMap;
use kube_vigil::{
    Client, DurationExt, Object, Patch,
    lease::LeaseSettings,
    reconcile::{self, Next},
};
use serde_json::json;

/// Prints the end of a call, however it ends.
struct Call(String);

impl Drop for Call {
    fn drop(&mut self) {
        say("end", &self.0);
    }
}

fn say(word: &str, name: &str) {
    println!("{word} {name} {}", UNIX_EPOCH.elapsed().unwrap_or_default().as_micros());
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let numbers: Vec<u64> =
        std::env::args().skip(1).map(|it| it.parse()).collect::<Result<_, _>>()?;
    let [shards, lease, sleep] = numbers[..] else {
        anyhow::bail!("usage: sharded_worker SHARDS LEASE_SECONDS SLEEP_MILLISECONDS");
    };
    let k8s = Client::infer().await?;
    let objects = k8s.kind::<ConfigMap>().in_namespace(k8s.default_namespace()).cache().await?;
    say("synced", "-");

    let (sender, mut lines) = tokio::sync::mpsc::unbounded_channel();
    std::thread::spawn(move || std::io::stdin().lines().try_for_each(|_| sender.send(())));
    let all = objects.clone();
    let every_key =
        move |()| stream::iter(all.list().unwrap_or_default()).map(|object| object.key());
    let triggers = stream::poll_fn(move |cx| lines.poll_recv(cx)).flat_map(every_key);

    let worker = objects.reconcile(move |object: Object<ConfigMap>, cx| async move {
        say("begin", object.name());
        let _call = Call(object.name().into());
        tokio::time::sleep(sleep.milliseconds()).await;
        let data = object.decode()?.data.unwrap_or_default();
        if data.get("seen") != data.get("value") {
            let objects =
                cx.client().kind::<ConfigMap>().in_namespace(cx.client().default_namespace());
            let seen = Patch::merge(json!({"data": {"seen": data.get("value")}}));
            objects.named(object.name()).patch(seen).await?;
        }
        Ok(Next::done())
    });
    let lease = LeaseSettings::named("worker").duration(lease.seconds());
    let worker = match shards {
        0 => worker.leader_elect(lease),
        _ => worker.sharded(lease, shards.try_into()?),
    };
    Ok(worker.triggers(triggers).run_until(reconcile::stop_signal()).await?)
}

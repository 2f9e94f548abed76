//! Working with kube-rs. Each of its major versions has a module and features of its own.

#[cfg(feature = "kube-5")]
pub mod kube5;

/// `Kind` can have only one blanket impl, and kube 5 has it. This shows that a later kube's types
/// do without.
#[cfg(all(test, feature = "testing"))]
mod later_kube {
    use serde::{Deserialize, Serialize};
    use serde_json::{Value, json};

    use crate::{ApiKind, Client, Query, Result, reconcile::Next, testing::Cluster};

    /// Stands for `kube::Resource` of another major version, which is another trait.
    trait Resource {
        fn api_kind() -> ApiKind;
    }

    /// The entry point that such a version gets, in a module of its own.
    fn kind<K: Resource>(client: &Client) -> Query<K> {
        client.query(K::api_kind(), false)
    }

    #[derive(Deserialize, Serialize)]
    struct Node {
        metadata: Value,
    }

    impl Resource for Node {
        fn api_kind() -> ApiKind {
            ApiKind::cluster_scoped("v1", "Node", "nodes")
        }
    }

    #[tokio::test(start_paused = true)]
    async fn its_types_are_written_cached_and_reconciled() -> Result<()> {
        let cluster = Cluster::start().await?;
        let nodes = kind::<Node>(&cluster.client());
        nodes.create(&Node { metadata: json!({"name": "one"}) }).await?;
        let reconciler = nodes.cache().await?.reconcile(|node, cx| async move {
            let name = node.decode()?.metadata["name"].as_str().unwrap().to_owned();
            kind::<Node>(cx.client()).named(name).delete().await?;
            Ok(Next::done())
        });
        reconciler.run_until(cluster.settle()).await?;
        assert!(nodes.list().await?.is_empty());
        Ok(())
    }
}

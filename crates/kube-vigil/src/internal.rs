//! For `kubectl-vigil` and the Node.js addon, which are released together with this crate.
//! It promises no stability.

pub use kube_vigil_proto::{Page, Pager, Turn};

use crate::{HandlerBuilder, Logs, Monitor, Query, wait::Wait};
pub use crate::{
    connect::{
        ResponseBody,
        internal::{
            Exporter, SERVICE_ACCOUNT, has_heartbeat, ping_bound, pings_reach_server, send,
            send_alone, send_in_time, send_streaming, with_environment, with_kubeconfig_text,
        },
    },
    engine::{Looked, Lookup, Patience, Verb, Wanted},
    failure::{is_link_fault, may_pass},
    handler::ChangeFilter,
    kind::group_of,
    logs::{LOG_TARGET as LOGS_TARGET, LogOptions, LogRelay, LogRequest},
    relay::{Relay, RelayRequest, Relayed, relay},
    wait::jsonpath::{JsonPath, unescape},
    wire::{line::write_event, status::from_response as refusal, table::TABLE_MEMBER},
};

/// Has the wait judge these queries in place of its own.
pub fn widen_wait<K>(mut wait: Wait<K>, queries: &[Query<K>]) -> Wait<K> {
    wait.subjects = queries.iter().map(|query| query.watch_spec().into()).collect();
    wait
}

/// Has the wait count its timeout from an earlier time.
pub fn started_at<K, Source>(
    mut wait: Wait<K, Source>,
    time: tokio::time::Instant,
) -> Wait<K, Source> {
    wait.started = Some(time);
    wait
}

/// Once `token` is cancelled, each followed log is read to its present end and no further.
pub fn wrap_up_on(mut logs: Logs, token: tokio_util::sync::CancellationToken) -> Logs {
    logs.wrap_up = token;
    logs
}

/// Has the API server accept any certificate from the kubelet, as kubectl's flag of that name does.
pub fn insecure_skip_tls_verify_backend(mut logs: Logs) -> Logs {
    logs.options.log.insecure_skip_tls_verify_backend = true;
    logs
}

/// Every kind that the server has, at each of its versions.
pub async fn served_kinds(client: &crate::Client) -> crate::Result<Vec<crate::ApiKind>> {
    client.served_kinds().await
}

/// A watch's objects then have the member [`TABLE_MEMBER`], if the server has Tables.
pub fn with_table_rows<K>(query: Query<K>) -> Query<K> {
    query.with_table_rows()
}

/// The escaped path of a query's collection.
pub fn collection_path<K>(query: &Query<K>) -> crate::Result<String> {
    Ok(query.collection()?.path)
}

/// The first document of a text, if that is YAML or JSON.
pub fn parse_yaml(text: &str) -> Option<serde_json::Value> {
    crate::yaml::parse(text).ok()
}

/// Like [`Manifest::read`](crate::Manifest::read), with the files of all subdirectories.
#[cfg(feature = "manifests")]
pub fn read_manifests_recursively(path: &std::path::Path) -> crate::Result<Vec<crate::Manifest>> {
    crate::Manifest::read_files(path, true)
}

/// Starts a cache's watch, so that its notices can be heard while it syncs.
#[cfg(not(kube_vigil_without = "cache"))]
pub fn launch_cache<K: 'static>(builder: crate::CacheBuilder<K>) -> crate::Result<crate::Cache<K>> {
    builder.launch()
}

/// What awaiting a cache's builder does after [`launch_cache`], with `patience` as its sync timeout.
#[cfg(not(kube_vigil_without = "cache"))]
pub async fn until_synced<K>(
    cache: &crate::Cache<K>,
    patience: std::time::Duration,
) -> crate::Result<()> {
    crate::cache::until_synced(cache, patience).await
}

/// Fails for a namespace that the cache leaves out.
#[cfg(not(kube_vigil_without = "cache"))]
pub fn check_namespace<K>(cache: &crate::Cache<K>, namespace: &str) -> crate::Result<()> {
    cache.check_namespace(namespace)
}

/// A handler that falls behind then holds the watch up, and misses no event. It must not fail.
pub fn without_merging<K>(mut handler: HandlerBuilder<K>) -> HandlerBuilder<K> {
    handler.plan.is_lossless = true;
    handler
}

/// The watch has this long to catch up before it fails a probe. A proxy starts such watches all day.
#[cfg(feature = "admin")]
pub fn track_with_grace(
    admin: &crate::admin::Admin,
    monitor: Monitor,
    grace: std::time::Duration,
) -> crate::admin::Tracked {
    admin.track_with_grace(monitor, grace)
}

/// Serves this JSON at `/status`.
#[cfg(feature = "admin")]
pub fn serve_status(
    admin: &crate::admin::Admin,
    page: impl Fn() -> String + Send + Sync + 'static,
) {
    admin.serve_status(std::sync::Arc::new(page));
}

/// Serves this JSON at this path, and nothing else, for as long as it is polled.
#[cfg(feature = "admin")]
pub async fn serve_page(
    listener: tokio::net::TcpListener,
    path: String,
    page: impl Fn() -> String + Send + Sync + 'static,
) {
    crate::admin::serve_page(listener, path, std::sync::Arc::new(page)).await;
}

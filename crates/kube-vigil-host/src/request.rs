//! Answers another client's request for a watch or a followed log, with the text that the server
//! would send if nothing ever broke. That client's own code then reads it.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt, stream};
use kube_vigil::relay::{LogRelay, LogRequest};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::{Feed, Host, Mirror, Result, Session, error::invalid, json, options::parse};

/// How long a broken log is tried again before it ends with an error.
const LOG_PATIENCE: Duration = Duration::from_secs(300);

impl Session {
    /// For the path and the query of a GET. `options` are those of a `dropIn`, and must be spelled
    /// as in Rust.
    pub fn for_request(target: &str, options: &str, host: Host) -> Result<Self> {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let mut options: Value = parse(options)?;
        if path.ends_with("/log") {
            let log = target.parse().ok().and_then(|it| LogRequest::parse(&it, Default::default()));
            let log = log.ok_or_else(|| invalid(format!("kube-vigil cannot follow {target}")))?;
            let mut session = Self::new("dropIn", r#""pods""#, &options.to_string(), host)?;
            session.log = Some(log);
            return Ok(session);
        }
        let kind = read_path(path, &mut options)?;
        for (name, value) in form_urlencoded::parse(query.as_bytes()) {
            read_parameter(&name, &value, &mut options)?;
        }
        Self::new("dropIn", &kind.to_string(), &options.to_string(), host)
    }

    /// Starts the answer. An empty item is no part of it, and says that the request has worked.
    pub async fn answer(&self) -> Result<Arc<Feed>> {
        match &self.log {
            Some(log) => self.run(self.relay_log(log.clone())).await,
            // The mirror has the last state of an object whose deletion only a list shows.
            None => self.watch_as(Some(Mirror::default()), json::as_the_server_sends).await,
        }
    }

    async fn relay_log(&self, log: LogRequest) -> Result<Arc<Feed>> {
        let relay = LogRelay::open(&self.client(None).await?, log, LOG_PATIENCE).await?;
        let (outlet, mut chunks) = mpsc::channel(1);
        let sending =
            AbortOnDropHandle::new(tokio::spawn(async move { relay.send_to(&outlet).await }));
        let text = stream::poll_fn(move |cx| chunks.poll_recv(cx));
        let text = text.map(|chunk| Ok(String::from_utf8_lossy(&chunk).into_owned()));
        let end = async move { sending.await.ok()?.err().map(|error| Err(error.into())) };
        let end = end.into_stream().filter_map(std::future::ready);
        Ok(self.open_feed(stream::iter([Ok(String::new())]).chain(text).chain(end).boxed()))
    }
}

/// Gives the kind.
fn read_path(path: &str, options: &mut Value) -> Result<Value> {
    let not_a_collection = || invalid(format!("{path} is not the path of a collection"));
    let segments: Vec<_> = path.split('/').collect();
    let (api_version, rest) = match &segments[..] {
        ["", "api", version, rest @ ..] => (version.to_string(), rest),
        ["", "apis", group, version, rest @ ..] => (format!("{group}/{version}"), rest),
        _ => return Err(not_a_collection()),
    };
    match rest {
        [_] | ["namespaces", "", _] => options["all_namespaces"] = json!(true),
        ["namespaces", namespace, _] => options["namespace"] = json!(namespace),
        _ => return Err(not_a_collection()),
    }
    Ok(json!({"apiVersion": api_version, "plural": rest.last()}))
}

fn read_parameter(name: &str, value: &str, options: &mut Value) -> Result<()> {
    match (name, value) {
        ("labelSelector", _) => options["label_selector"] = json!(value),
        ("fieldSelector", _) => options["field_selector"] = json!(value),
        ("resourceVersion", "" | "0") | ("timeoutSeconds", "0") => {}
        ("resourceVersion", _) => options["from_version"] = json!(value),
        ("timeoutSeconds", _) => {
            let seconds = value.parse::<u32>().map_err(|_| {
                invalid(format!("timeoutSeconds must be a whole number of seconds, not {value}"))
            })?;
            options["timeout"] = json!(u64::from(seconds) * 1000);
        }
        // The watch takes care of these by itself, or they change nothing that it gives.
        ("watch" | "allowWatchBookmarks" | "pretty" | "limit", _) => {}
        _ => return Err(invalid(format!("kube-vigil does not take the parameter {name}"))),
    }
    Ok(())
}

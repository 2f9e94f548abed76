//! The lines of logs, as a feed.

use std::sync::Arc;

use futures_util::StreamExt;
use kube_vigil::{ErrorKind, LogLine, Logs};
use serde_json::json;

use crate::{Feed, Result, Session, options::Options};

impl Session {
    /// Gives each `LINE`, and a `GAP` where lines may be missing. Any other error ends it.
    pub async fn logs(&self) -> Result<Arc<Feed>> {
        self.run(async {
            let lines = configure(self.query(None).await?.logs(), &self.options).await?;
            Ok(self.open_feed(lines.map(to_json).boxed()))
        })
        .await
    }
}

fn configure(mut logs: Logs, options: &Options) -> Logs {
    if let Some(name) = &options.container {
        logs = logs.container(name);
    }
    if let Some(lines) = options.tail {
        logs = logs.tail(lines);
    }
    if let Some(age) = options.since {
        logs = logs.since(age.0);
    }
    if options.all_containers {
        logs = logs.all_containers();
    }
    if options.follow {
        logs = logs.follow();
    }
    if options.previous {
        logs = logs.previous();
    }
    if options.timestamps {
        logs = logs.timestamps();
    }
    logs
}

fn to_json(line: kube_vigil::Result<LogLine>) -> Result<String> {
    let item = match line {
        Ok(line) => json!({"type": "LINE", "line": {
            "namespace": line.namespace(), "pod": line.pod(), "container": line.container(),
            "text": line.text(), "isCut": line.is_cut(),
        }}),
        Err(error) if error.kind() == ErrorKind::LogGap => json!({"type": "GAP", "error": error}),
        Err(error) => return Err(error.into()),
    };
    Ok(item.to_string())
}

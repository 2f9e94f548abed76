//! A client, which all queries with the same settings share.

use kube_vigil::Client;
use napi_derive::napi;
use serde::Deserialize;
use tokio::time::Instant;

use crate::{duration, parse, query::Query, thrown};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Settings {
    kubeconfig: String,
    kubeconfig_text: Option<String>,
    context: String,
    /// A worker thread has variables of its own, which only JavaScript can see.
    variables: Vec<(String, String)>,
}

#[napi]
pub struct Connection {
    client: Client,
}

#[napi]
pub async fn connect(settings: String) -> napi::Result<Connection> {
    let Settings { kubeconfig, kubeconfig_text, context, variables } = parse(&settings)?;
    let mut builder =
        Client::builder().kubeconfig(kubeconfig).context(context).environment(variables);
    if let Some(text) = kubeconfig_text {
        builder = builder.kubeconfig_text(text);
    }
    Ok(Connection { client: builder.build().await.map_err(thrown)? })
}

#[napi]
impl Connection {
    /// `spent` is the time that connecting took, which counts towards each timeout.
    #[napi(catch_unwind)]
    pub fn query(&self, kind: String, options: String, spent: f64) -> napi::Result<Query> {
        let now = Instant::now();
        let started = now.checked_sub(duration("the time spent", spent)?).unwrap_or(now);
        Query::new(self.client.clone(), parse(&kind)?, parse(&options)?, started)
    }
}

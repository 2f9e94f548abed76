//! Serves a token from a Secret out of memory, and never an old one unknowingly.
//!
//!     cargo run --example token_cache -- NAMESPACE SECRET [MAX_STALENESS_SECONDS]
//!
//! It stands in for a server: it "handles a request" five times a second, and prints when the
//! answer changes. It prints the Secret's version, not the token.

use k8s_openapi::api::core::v1::Secret;
use kube_vigil::{Cache, Client, DurationExt};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [namespace, name, rest @ ..] = &args[..] else {
        anyhow::bail!("usage: token_cache NAMESPACE SECRET [MAX_STALENESS_SECONDS]");
    };
    let limit: u64 = rest.first().map_or(Ok(30), |seconds| seconds.parse())?;

    let secrets = Client::infer().await?.kind::<Secret>().in_namespace(namespace);
    let tokens = secrets.max_staleness(limit.seconds()).cache().drop_managed_fields().await?;

    let mut last = String::new();
    loop {
        let answer = handle_request(&tokens, namespace, name)
            .unwrap_or_else(|error| format!("refusing to serve: {:?}", error.kind()));
        if answer != last {
            println!("{answer}");
            last = answer;
        }
        tokio::time::sleep(200.milliseconds()).await;
    }
}

fn handle_request(
    tokens: &Cache<Secret>,
    namespace: &str,
    name: &str,
) -> kube_vigil::Result<String> {
    let Some(secret) = tokens.fresh()?.get(namespace, name) else {
        return Ok("there is no such Secret".into());
    };
    let token = secret.decode()?.data.and_then(|mut data| data.remove("token")).unwrap_or_default();
    Ok(format!(
        "serving a token of {} bytes from version {}",
        token.0.len(),
        secret.resource_version()
    ))
}

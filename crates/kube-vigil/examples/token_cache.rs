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
    let Some(secret) = tokens.get(namespace, name)? else {
        return Ok("there is no such Secret".into());
    };
    let token = secret.decode()?.data.and_then(|mut data| data.remove("token")).unwrap_or_default();
    Ok(format!(
        "serving a token of {} bytes from version {}",
        token.0.len(),
        secret.resource_version()
    ))
}

/// `cargo test --example token_cache --features testing`
#[cfg(all(test, feature = "testing"))]
mod tests {
    use kube_vigil::{ErrorKind, Result, testing::Cluster};
    use serde_json::{Value, json};

    use super::*;

    fn secret(token: &str) -> Value {
        json!({"metadata": {"namespace": "auth", "name": "api"}, "stringData": {"token": token}})
    }

    #[tokio::test(start_paused = true)]
    async fn the_answer_follows_the_secret() -> Result<()> {
        let secrets = Cluster::start().await?.feed::<Secret>();
        let tokens = secrets.query().cache().await?;
        let stored = secrets.put(secret("abc")).await?;
        let expected =
            format!("serving a token of 3 bytes from version {}", stored.resource_version());
        assert_eq!(handle_request(&tokens, "auth", "api")?, expected);

        secrets.delete(&stored.key()).await?;
        assert_eq!(handle_request(&tokens, "auth", "api")?, "there is no such Secret");
        Ok(())
    }

    #[tokio::test(start_paused = true)]
    async fn a_token_that_was_replaced_during_an_outage_is_never_served() -> Result<()> {
        let secrets = Cluster::start().await?.feed::<Secret>();
        secrets.put(secret("old")).await?;
        let tokens = secrets.query().max_staleness(30.seconds()).cache().await?;

        secrets.go_stale().await?;
        secrets.put(secret("newer")).await?;
        assert_eq!(handle_request(&tokens, "auth", "api").unwrap_err().kind(), ErrorKind::Stale);

        secrets.go_live().await?;
        assert!(handle_request(&tokens, "auth", "api")?.contains("5 bytes"));
        Ok(())
    }
}

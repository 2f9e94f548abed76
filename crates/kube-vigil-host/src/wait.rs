//! A wait for the objects of a kind, or for those of a manifest.

use std::sync::Arc;

use kube_vigil::{
    Manifest,
    wait::{Condition, Rules, Wait},
};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::Value;

use crate::{Error, Object, Result, Session, error::invalid, options::parse};

/// Where a manifest comes from.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Release {
    /// A file, or a directory of them.
    Files(String),
    /// YAML or JSON as text, an object, or a list of objects.
    Manifest(Value),
}

/// All that is checked before the server is needed, which may be down for long.
struct Terms {
    further: Vec<Condition>,
    failures: Vec<Condition>,
    rules: Option<Rules>,
}

impl Session {
    /// Gives the objects once they meet a condition, or each of a list. `conditions` is JSON.
    pub async fn wait(&self, conditions: &str) -> Result<Vec<Object>> {
        let options = &self.options;
        let met = self.run(async {
            let mut further = read_conditions(&parse(conditions)?)?;
            if further.is_empty() {
                return Err(invalid("no condition was given"));
            }
            let (first, limit) = (further.remove(0), options.timeout.map(|limit| limit.0));
            let failures = options.fail_on.as_ref().map_or(Ok(Vec::new()), read_conditions)?;
            let rules = options.rules.as_ref().map(Rules::read).transpose()?;
            let terms = Terms { further, failures, rules };
            let Some(release) = self.release() else {
                return self.await_on(terms, self.query(limit).await?.wait_until(first)).await;
            };
            let manifests = release.read()?;
            let mut wait = self.client(limit).await?.wait_for(&manifests).until(first);
            if let Some(namespace) = &options.namespace {
                wait = wait.in_namespace(namespace);
            }
            for objects in &options.skip {
                wait = wait.skip(objects);
            }
            if options.any_revision {
                wait = wait.any_revision();
            }
            if let Some(limit) = options.max_staleness {
                wait = wait.max_staleness(limit.0);
            }
            if let Some(patience) = options.give_up_after {
                wait = wait.give_up_after(patience.0);
            }
            self.await_on(terms, wait).await
        });
        met.await.inspect(|_| self.close())
    }

    async fn await_on<S>(&self, terms: Terms, wait: Wait<Value, S>) -> Result<Vec<Object>>
    where
        Wait<Value, S>: IntoFuture<Output = kube_vigil::Result<Vec<Object>>>,
    {
        let mut wait = wait.started_at(self.started());
        for condition in terms.further {
            wait = wait.and(condition);
        }
        for condition in terms.failures {
            wait = wait.fail_on(condition);
        }
        if let Some(rules) = terms.rules {
            wait = wait.rules(rules);
        }
        if let Some(objects) = self.options.at_least {
            wait = wait.at_least(objects);
        }
        if let Some(limit) = self.options.timeout {
            wait = wait.timeout(limit.0);
        }
        if let Some(limit) = self.options.stuck_after {
            wait = wait.stuck_after(limit.0);
        }
        let entries = Arc::new(Mutex::new(Vec::new()));
        let latest = entries.clone();
        let wait =
            wait.on_progress(move |progress| progress.entries.clone_into(&mut latest.lock()));
        wait.await.map_err(|error| Error::Wait(error, std::mem::take(&mut entries.lock())))
    }
}

impl Release {
    fn read(&self) -> kube_vigil::Result<Vec<Manifest>> {
        let text = match self {
            Self::Files(path) => return Manifest::read(path),
            Self::Manifest(Value::String(text)) => text.clone(),
            Self::Manifest(Value::Array(items)) => {
                serde_json::json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string()
            }
            Self::Manifest(object) => object.to_string(),
        };
        Manifest::parse("the manifest", text)
    }
}

fn read_conditions(one_or_many: &Value) -> Result<Vec<Condition>> {
    let all = one_or_many.as_array().map_or(std::slice::from_ref(one_or_many), Vec::as_slice);
    let read = |it: &Value| match it.as_str() {
        Some(text) => Ok(text.parse()?),
        None => Err(invalid(format!("a condition is a text, such as \"ready\", and not {it}"))),
    };
    all.iter().map(read).collect()
}

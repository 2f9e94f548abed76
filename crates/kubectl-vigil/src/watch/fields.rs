//! `--when-changed`: the fields whose changes count.

use std::sync::atomic::{AtomicBool, Ordering};

use kube_vigil::{JsonPath, Object};

use crate::{args::Untyped, exit::Failure};

pub struct Fields(Vec<Field>);

struct Field {
    text: String,
    path: JsonPath,
    was_found: AtomicBool,
}

impl Fields {
    pub fn parse(paths: &[String]) -> Result<Self, Failure> {
        let field = |text: &String| {
            Ok(Field { text: text.clone(), path: JsonPath::parse(text)?, was_found: false.into() })
        };
        paths.iter().map(field).collect::<Result<_, _>>().map(Self)
    }

    /// Each path's values, as JSON. An object that cannot be decoded changes with each version.
    pub fn values(&self, object: &Object<Untyped>) -> Vec<String> {
        let Ok(whole) = object.view() else { return vec![object.resource_version().into()] };
        let values = self.0.iter().map(|field| {
            let found = field.path.find(&whole);
            field.was_found.fetch_or(!found.is_empty(), Ordering::Relaxed);
            serde_json::json!(found).to_string()
        });
        values.collect()
    }

    /// The paths that have found nothing in any object, as after a slip of the pen.
    pub fn never_found(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter(|it| !it.was_found.load(Ordering::Relaxed)).map(|it| &*it.text)
    }
}

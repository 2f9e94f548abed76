//! Rules that say when a kind is ready, in the form of Flux's `healthCheckExprs`.

mod expression;

use std::{
    path::Path,
    sync::{Arc, LazyLock},
};

use serde::Deserialize;
use serde_json::{Value, json};

use self::expression::Expression;
use super::{status::group_and_kind, verdict::Finding};
use crate::{
    Result,
    error::invalid,
    kind::group_of,
    yaml::{documents, files},
};

/// Only the entries for a kind that turns up are compiled.
static SHIPPED: LazyLock<Vec<Entry>> = LazyLock::new(|| {
    let entries = entries("the shipped rules", include_bytes!("rules/shipped.yaml"));
    entries.expect("a test reads them")
});

/// Your own rules for when a kind is ready, which come before all that are built in. Give them to
/// [`Wait::rules`](super::Wait::rules).
///
/// ```
/// let rules = kube_vigil::wait::Rules::parse("rules.yaml", r#"
/// - apiVersion: example.com/v1
///   kind: Database
///   inProgress: status.?step.hasValue()
///   failed: status.colour == 'red'
///   current: status.colour == 'teal'
/// "#)?;
/// # Ok::<(), kube_vigil::Error>(())
/// ```
///
/// The expressions are CEL over the object. The first that is true decides, in the order above,
/// and if none is the wait goes on. A rule is for all versions of its kind, and without a `kind`
/// for its whole group.
#[derive(Clone, Debug, Default)]
pub struct Rules(Vec<Arc<Entry>>);

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Entry {
    api_version: String,
    #[serde(default)]
    kind: String,
    in_progress: Option<Expression>,
    failed: Option<Expression>,
    current: Expression,
    /// Such as `rules.yaml, entry 2`.
    #[serde(skip)]
    place: String,
}

impl Rules {
    /// Reads a file. See [`parse`](Self::parse).
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        Self::parse(&path.as_ref().display().to_string(), files::contents(path.as_ref())?)
    }

    /// Reads YAML or JSON: a list of rules, or what has one as `healthCheckExprs`, such as a
    /// Kustomization of Flux. An error names `source` and the entry.
    pub fn parse(source: &str, text: impl AsRef<[u8]>) -> Result<Self> {
        let mut rules = Self::default();
        for entry in entries(source, text.as_ref())? {
            entry.check()?;
            let is_rival = |other: &&Arc<Entry>| other.subject() == entry.subject();
            if let Some(first) =
                rules.0.iter().filter(is_rival).find(|it| it.tests() != entry.tests())
            {
                return Err(invalid(format!(
                    "{}: its kind has another rule in {}",
                    entry.place, first.place
                )));
            }
            rules.0.push(entry.into());
        }
        Ok(rules)
    }

    /// Where both have a rule for a kind, that of `later` counts.
    pub(super) fn extend(&mut self, later: Self) {
        self.0.extend(later.0);
    }

    /// `without_rule` gives the finding where no rule applies, and the words where one does.
    pub(super) fn judge(&self, object: &Value, without_rule: impl Fn() -> Finding) -> Finding {
        if let Some(rule) = best(self.0.iter().map(Arc::as_ref), object) {
            return rule.judge(object, without_rule, Finding::Failed);
        }
        let Some(rule) = best(SHIPPED.iter(), object) else { return without_rule() };
        // In CEL it is an error to ask whether there is a status.
        let mut object = object.clone();
        for section in ["spec", "status"] {
            if object[section].is_null() {
                object[section] = json!({});
            }
        }
        // A bad word need not be final, and only the user or `Stalled` can say that it is.
        match without_rule() {
            stalled @ Finding::Failed(_) => stalled,
            finding => rule.judge(&object, || finding.clone(), Finding::Troubled),
        }
    }
}

/// A rule for the kind comes before one for its group.
fn best<'a>(entries: impl Iterator<Item = &'a Entry>, object: &Value) -> Option<&'a Entry> {
    let (group, kind) = group_and_kind(object);
    let applies = |entry: &&Entry| {
        let (its_group, its_kind) = entry.subject();
        (its_group == group || its_group == "*") && (its_kind == kind || its_kind.is_empty())
    };
    entries.filter(applies).max_by_key(|entry| !entry.kind.is_empty())
}

fn entries(source: &str, text: &[u8]) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for document in documents::parse(source, text, |_, document| document)? {
        let lists =
            [&document, &document["healthCheckExprs"], &document["spec"]["healthCheckExprs"]];
        let list = match lists.into_iter().find_map(Value::as_array) {
            Some(list) => list,
            // Another object of the same file.
            None if document["metadata"].is_object() => continue,
            None => std::slice::from_ref(&document),
        };
        for entry in list {
            let place = format!("{source}, entry {}", entries.len() + 1);
            let entry: Entry = serde_path_to_error::deserialize(entry)
                .map_err(|error| invalid(format!("{place}: {error}")))?;
            entries.push(Entry { place, ..entry });
        }
    }
    if entries.is_empty() {
        return Err(invalid(format!("{source} holds no rule")));
    }
    Ok(entries)
}

impl Entry {
    fn subject(&self) -> (&str, &str) {
        (group_of(&self.api_version), &self.kind)
    }

    /// In the order in which they are tried. As in Flux, an empty one is none.
    fn tests(&self) -> Vec<(&'static str, &Expression)> {
        let optional = [("inProgress", &self.in_progress), ("failed", &self.failed)].into_iter();
        let optional = optional
            .filter_map(|(name, test)| Some((name, test.as_ref().filter(|it| !it.is_empty())?)));
        optional.chain([("current", &self.current)]).collect()
    }

    fn check(&self) -> Result<()> {
        let Self { api_version, kind, place, .. } = self;
        // Such a rule would never apply, and nothing would say so.
        if !api_version.contains('/') && api_version != "v1" {
            return Err(invalid(format!("{place}: apiVersion must be GROUP/VERSION")));
        }
        if kind.starts_with(char::is_lowercase) {
            return Err(invalid(format!(
                "{place}: write the kind as its objects do, with a capital"
            )));
        }
        self.tests().into_iter().try_for_each(|(name, test)| {
            test.check().map_err(|why| invalid(format!("{place} ({kind}): {name}: {why}")))
        })
    }

    fn judge(
        &self,
        object: &Value,
        without_rule: impl Fn() -> Finding,
        failure: fn(String) -> Finding,
    ) -> Finding {
        let outcome = expression::first_true(&self.tests(), object);
        if outcome == Ok(Some("current")) {
            return Finding::Holds;
        }
        let finding = without_rule();
        let because = |what: &str| match &finding {
            Finding::Holds => format!("{what}, by {}", self.place),
            Finding::UnknownStatus(outline) => format!("{what}, by {}: {outline}", self.place),
            finding => format!("{} ({what}, by {})", finding.reason(), self.place),
        };
        match outcome {
            Ok(Some("failed")) => failure(because("failed is true")),
            Ok(Some(_)) => Finding::Unmet(because("inProgress is true")),
            Ok(None) => finding.still_waiting(because("current is false")),
            Err(why) => finding.still_waiting(because(&why)),
        }
    }
}

#[cfg(test)]
mod tests;

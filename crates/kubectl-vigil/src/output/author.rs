//! Who made a change, from the object's managed fields.

use super::node::{Node, UNFOLD_DEPTH};

/// Such as `kubectl-edit`, or `kubelet (status)`. There is none where the fields do not tell.
pub fn of(old: Node, new: Node) -> Option<String> {
    let [before, after] =
        [old, new].map(|object| object.get("metadata").get("managedFields").items());
    // A writer's entry is new or has a new time. One that has only lost fields is not the writer's.
    let is_fresh = |entry: &&Node| {
        let is_same = |other: &Node| {
            ["manager", "operation", "subresource", "time"]
                .iter()
                .all(|key| other.get(key) == entry.get(key))
        };
        !before.iter().any(is_same)
    };
    let mut writers: Vec<_> = after.iter().filter(is_fresh).collect();
    if writers.is_empty() {
        // Times have whole seconds, so a second write within one leaves no such trace.
        writers = after
            .iter()
            .filter(|entry| owns_a_change(entry.get("fieldsV1"), old, new, 0))
            .collect();
        if writers.len() > 1 {
            return None;
        }
    }
    let name = |entry: &&Node| {
        let manager = entry.get("manager").string().filter(|it| !it.is_empty());
        let manager = manager.unwrap_or("an unnamed client".into());
        let part = entry.get("subresource").string();
        part.map_or(manager.to_string(), |part| format!("{manager} ({part})"))
    };
    Some(Vec::from_iter(writers.iter().map(name)).join(", ")).filter(|names| !names.is_empty())
}

/// Whether one of these fields has a new value. Removing a field makes nobody its owner.
fn owns_a_change(fields: Node, old: Node, new: Node, depth: usize) -> bool {
    fields.fields().0.into_iter().any(|(step, below)| {
        let step = step.string().unwrap_or_default();
        let (old, new) = match step.split_at_checked(2) {
            Some(("f:", name)) => (old.get(name), new.get(name)),
            Some(("k:", key)) => (item_with(old, Node(key)), item_with(new, Node(key))),
            _ => return false,
        };
        let is_leaf = below.fields().0.is_empty() && !new.is_object() || depth == UNFOLD_DEPTH;
        old != new && !new.is_null() && (is_leaf || owns_a_change(below, old, new, depth + 1))
    })
}

fn item_with<'a>(list: Node<'a>, key: Node) -> Node<'a> {
    let key = key.fields().0;
    let has_key = |item: &Node| {
        key.iter().all(|(name, value)| item.get(&name.string().unwrap_or_default()).0 == value.0)
    };
    list.items().into_iter().find(has_key).unwrap_or(Node::NULL)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn object(data: Value, entries: &[(&str, u8, &[&str])]) -> String {
        let entry = |(manager, time, keys): &(&str, u8, &[&str])| {
            let fields = Value::from_iter(keys.iter().map(|key| (format!("f:{key}"), json!({}))));
            json!({"manager": manager, "time": time.to_string(), "fieldsV1": {"f:data": fields}})
        };
        json!({"metadata": {"managedFields": Vec::from_iter(entries.iter().map(entry))}, "data": data}).to_string()
    }

    #[test]
    fn the_writer_is_named_and_never_guessed() {
        let old = object(
            json!({"a": 1, "b": 1, "c": 1}),
            &[("helm", 1, &["a", "c"]), ("bot", 1, &["b"])],
        );
        for (data, entries, expected) in [
            (
                json!({"a": 2, "b": 1, "c": 1}),
                &[("helm", 1, &["c"][..]), ("bot", 1, &["b"]), ("edit", 2, &["a"])][..],
                Some("edit"),
            ),
            (
                json!({"a": 1, "b": 2, "c": 1}),
                &[("helm", 1, &["a", "c"]), ("bot", 1, &["b"])],
                Some("bot"),
            ),
            (json!({"b": 1, "c": 1}), &[("helm", 1, &["c"]), ("bot", 1, &["b"])], None),
        ] {
            assert_eq!(of(Node(&old), Node(&object(data, entries))).as_deref(), expected);
        }
    }
}

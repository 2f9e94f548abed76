//! Makes an edit of a typed object on the stored one, which may have fields that the type lacks.
//!
//! Throughout, `stored` is the server's JSON, `before` is what the type kept of it, and `after` is
//! that with the user's edit.

use std::collections::{HashMap, VecDeque};

use serde_json::Value;

use crate::{Error, Result, error::invalid};

/// Fails where a field that the type lacks could be lost, or could land on the wrong list item.
pub(super) fn carry_over(stored: &Value, before: &Value, after: Value) -> Result<Value> {
    carry(stored, before, after, "")
}

fn carry(stored: &Value, before: &Value, after: Value, place: &str) -> Result<Value> {
    if *before == after {
        return Ok(stored.clone());
    }
    match (stored, before, after) {
        (Value::Object(stored), Value::Object(before), Value::Object(after)) => {
            let mut merged = stored.clone();
            merged.retain(|key, _| !before.contains_key(key));
            for (key, after) in after {
                let value = match (stored.get(&key), before.get(&key)) {
                    (Some(stored), Some(before)) => {
                        carry(stored, before, after, &format!("{place}.{key}"))?
                    }
                    _ => after,
                };
                merged.insert(key, value);
            }
            Ok(Value::Object(merged))
        }
        (Value::Array(stored), Value::Array(before), Value::Array(after)) => {
            carry_list(stored, before, after, place)
        }
        (_, _, after) => Ok(after),
    }
}

fn carry_list(stored: &[Value], before: &[Value], after: Vec<Value>, place: &str) -> Result<Value> {
    if !is_in_step(stored, before) {
        let is_whole = stored.iter().all(|item| before.contains(item));
        return if is_whole { Ok(Value::Array(after)) } else { Err(untraceable(place)) };
    }
    let origins = origins(stored, before, &after).ok_or_else(|| untraceable(place))?;
    let items = after.into_iter().zip(origins).map(|(item, origin)| match origin {
        Some(at) => carry(&stored[at], &before[at], item, &format!("{place}[{at}]")),
        None => Ok(item),
    });
    items.collect()
}

/// Which old item each new one was: an equal one, or else the only one left of its name. Position
/// is no evidence, and would hand a removed item's fields to its successor. `None` if a field that
/// the type lacks depends on a guess.
fn origins(stored: &[Value], before: &[Value], after: &[Value]) -> Option<Vec<Option<usize>>> {
    let mut unclaimed: HashMap<&Value, VecDeque<usize>> = HashMap::new();
    for (at, item) in before.iter().enumerate() {
        unclaimed.entry(item).or_default().push_back(at);
    }
    let mut origins: Vec<_> =
        after.iter().map(|item| unclaimed.get_mut(item)?.pop_front()).collect();
    let mut gone: Vec<_> = unclaimed.into_values().flatten().collect();

    // Of two items that look alike to the type, either could be the one that stayed.
    let has_twin_that_stayed = |&at: &usize| {
        origins
            .iter()
            .flatten()
            .any(|&kept| before[kept] == before[at] && stored[kept] != stored[at])
    };
    if gone.iter().any(has_twin_that_stayed) {
        return None;
    }

    let new: Vec<_> = (0..after.len()).filter(|&at| origins[at].is_none()).collect();
    for &at in &new {
        let Some(name) = after[at].get("name") else { continue };
        let namesakes = |among: &[usize], list: &[Value]| -> Vec<usize> {
            among.iter().copied().filter(|&other| list[other].get("name") == Some(name)).collect()
        };
        if let ([origin], [_]) = (&namesakes(&gone, before)[..], &namesakes(&new, after)[..]) {
            origins[at] = Some(*origin);
            gone.retain(|other| other != origin);
        }
    }

    // One item went and another came, which is also what an edit looks like.
    let may_lose_fields =
        origins.contains(&None) && gone.iter().any(|&at| has_more(&stored[at], &before[at]));
    (!may_lose_fields).then_some(origins)
}

/// Whether the type kept every item in its place. A set, for one, sorts them and drops repeats.
fn is_in_step(stored: &[Value], before: &[Value]) -> bool {
    let has_moved = |(original, seen): (&Value, &Value)| {
        !agrees(original, seen) && stored.iter().any(|other| agrees(other, seen))
    };
    stored.len() == before.len() && !stored.iter().zip(before).any(has_moved)
}

/// Whether the fields that both have are equal.
fn agrees(stored: &Value, seen: &Value) -> bool {
    match (stored, seen) {
        (Value::Object(stored), Value::Object(seen)) => {
            seen.iter().all(|(key, seen)| stored.get(key).is_none_or(|stored| agrees(stored, seen)))
        }
        (Value::Array(stored), Value::Array(seen)) => {
            stored.len() == seen.len() && stored.iter().zip(seen).all(|(a, b)| agrees(a, b))
        }
        _ => stored == seen,
    }
}

/// Whether `stored` holds anything that `seen` lacks.
fn has_more(stored: &Value, seen: &Value) -> bool {
    match (stored, seen) {
        (Value::Object(stored), Value::Object(seen)) => stored
            .iter()
            .any(|(key, stored)| has_more(stored, seen.get(key).unwrap_or(&Value::Null))),
        (Value::Array(stored), Value::Array(seen)) => {
            stored.len() > seen.len() || stored.iter().zip(seen).any(|(a, b)| has_more(a, b))
        }
        _ => seen.is_null() && !stored.is_null(),
    }
}

fn untraceable(place: &str) -> Error {
    invalid(format!(
        "nothing was written: {place} holds fields that the type lacks, and it is unclear which \
         items they belong to after this edit; add the fields to the type, or use a JSON patch"
    ))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn edit(stored: Value, before: Value, after: Value) -> Result<Value> {
        let [stored, before, after] = [stored, before, after].map(|list| json!({"list": list}));
        carry_over(&stored, &before, after).map(|object| object["list"].clone())
    }

    #[test]
    fn an_edit_keeps_what_the_type_does_not_know() {
        let stored = json!({"new": 1, "a": 1, "b": 1, "list": [
            {"name": "x"}, {"name": "y", "v": 1, "new": 3}, {"v": 5, "new": 4}]});
        let before =
            json!({"a": 1, "b": 1, "list": [{"name": "x"}, {"name": "y", "v": 1}, {"v": 5}]});
        let after =
            json!({"a": 2, "c": 1, "list": [{"name": "z"}, {"v": 5}, {"name": "y", "v": 2}]});
        let expected = json!({"new": 1, "a": 2, "c": 1, "list": [
            {"name": "z"}, {"v": 5, "new": 4}, {"name": "y", "v": 2, "new": 3}]});
        assert_eq!(carry_over(&stored, &before, after).unwrap(), expected);
    }

    #[test]
    fn items_are_followed_where_that_takes_no_guess() {
        for (case, stored, before, after, expected) in [
            (
                "one of two namesakes is edited",
                json!([{"name": "v", "at": 1, "new": 1}, {"name": "v", "at": 2, "new": 2}]),
                json!([{"name": "v", "at": 1}, {"name": "v", "at": 2}]),
                json!([{"name": "v", "at": 1}, {"name": "v", "at": 3}]),
                json!([{"name": "v", "at": 1, "new": 1}, {"name": "v", "at": 3, "new": 2}]),
            ),
            (
                "an item is put before two that look alike",
                json!([{"v": 1, "new": 1}, {"v": 1, "new": 2}]),
                json!([{"v": 1}, {"v": 1}]),
                json!([{"v": 0}, {"v": 1}, {"v": 1}]),
                json!([{"v": 0}, {"v": 1, "new": 1}, {"v": 1, "new": 2}]),
            ),
            (
                "an item is removed",
                json!([{"v": 1, "new": 1}, {"v": 2, "new": 2}]),
                json!([{"v": 1}, {"v": 2}]),
                json!([{"v": 2}]),
                json!([{"v": 2, "new": 2}]),
            ),
            ("the type is a set", json!(["b", "a"]), json!(["a", "b"]), json!(["a"]), json!(["a"])),
        ] {
            assert_eq!(edit(stored, before, after).unwrap(), expected, "{case}");
        }
    }

    #[test]
    fn a_guess_is_refused() {
        for (case, stored, before, after) in [
            (
                "a rename",
                json!([{"name": "a", "new": 1}]),
                json!([{"name": "a"}]),
                json!([{"name": "b"}]),
            ),
            ("no name", json!([{"v": 1, "new": 1}]), json!([{"v": 1}]), json!([{"v": 2}])),
            (
                "one of two that look alike is removed",
                json!([{"v": 1, "new": 1}, {"v": 1, "new": 2}]),
                json!([{"v": 1}, {"v": 1}]),
                json!([{"v": 1}]),
            ),
            ("the type drops items", json!([1, "a"]), json!([1]), json!([1, 2])),
            (
                "the type sorts items",
                json!([{"v": 2, "new": 2}, {"v": 1, "new": 1}]),
                json!([{"v": 1}, {"v": 2}]),
                json!([{"v": 1}]),
            ),
        ] {
            let error = edit(stored, before, after).expect_err(case).to_string();
            assert!(error.contains(".list holds fields that the type lacks"), "{case}: {error}");
        }
    }
}

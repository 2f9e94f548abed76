//! Makes an edit of a typed object on the stored one, which may have fields that the type lacks.
//!
//! Throughout, `stored` is the server's JSON, `before` is what the type kept of it, and `after` is
//! that with the user's edit.

use std::collections::{HashMap, HashSet, VecDeque};

use serde_json::{Map, Value};

use crate::{Error, Result, error::invalid};

/// Fails where a field that the type lacks could be lost, or could land on the wrong list item.
pub(super) fn carry_over(stored: &Value, before: &Value, after: Value) -> Result<Value> {
    let mut edit = Edit::default();
    let result = edit.carry(stored, before, after, "")?;
    // What is moved arrives with only the fields that the type has. It may have been edited on its
    // way, so anything new that is shaped like it may be it.
    let was_moved = |(_, removed): &&(String, Value)| {
        edit.added.iter().any(has_map)
            || edit.rewritten.iter().any(|(_, new)| is_alike(new, removed))
    };
    // Two parts may also have traded places.
    let was_swapped = |(place, old): &&(String, Value)| {
        edit.rewritten.iter().any(|(other, new)| other != place && new == old)
            || edit.added.iter().any(|added| holds(added, old))
    };
    // A part that went may have taken the place of one whose fields it would then get.
    let was_overwritten = |(place, _): &&(String, Value)| {
        let mut new = edit.rewritten.iter().filter(|(other, _)| other == place);
        new.any(|(_, new)| edit.gone.iter().any(|gone| is_alike(new, gone)))
    };
    let was_replaced = |part: &&(String, Value)| was_swapped(part) || was_overwritten(part);
    match edit.removed.iter().find(was_moved).or(edit.displaced.iter().find(was_replaced)) {
        Some((place, _)) => Err(untraceable(place)),
        None => Ok(result),
    }
}

/// Parts of the object as the type sees them, each with its place.
#[derive(Default)]
struct Edit {
    /// The maps that went from another map.
    gone: Vec<Value>,
    /// The parts that went, and had fields that the type lacks.
    removed: Vec<(String, Value)>,
    /// The old values of the parts that were changed in place, and have such fields.
    displaced: Vec<(String, Value)>,
    /// The new values of the maps in which a plain value was changed.
    rewritten: Vec<(String, Value)>,
    added: Vec<Value>,
}

impl Edit {
    fn carry(
        &mut self,
        stored: &Value,
        before: &Value,
        after: Value,
        place: &str,
    ) -> Result<Value> {
        if *before == after {
            return Ok(stored.clone());
        }
        match (stored, before, after) {
            (Value::Object(fields), Value::Object(old), Value::Object(new)) => {
                if has_more(stored, before) {
                    self.displaced.push((place.into(), before.clone()));
                }
                let is_new = |(key, value): (&String, &Value)| {
                    !has_parts(value) && old.get(key) != Some(value)
                };
                if new.iter().any(is_new) {
                    self.rewritten.push((place.into(), new.clone().into()));
                }
                self.carry_fields(fields, old, new, place)
            }
            (Value::Array(stored), Value::Array(before), Value::Array(after)) => {
                self.carry_list(stored, before, after, place)
            }
            // The type left out what looked empty to it.
            (Value::Object(stored), Value::Null, Value::Object(after)) => {
                self.carry_fields(stored, &Map::new(), after, place)
            }
            (Value::Array(stored), Value::Null, Value::Array(after)) => {
                self.carry_list(stored, &[], after, place)
            }
            (_, _, after) => {
                self.remove(stored, before, place);
                Ok(self.add(after))
            }
        }
    }

    fn carry_fields(
        &mut self,
        stored: &Map<String, Value>,
        before: &Map<String, Value>,
        after: Map<String, Value>,
        place: &str,
    ) -> Result<Value> {
        let mut merged = stored.clone();
        for (key, before) in before.iter().filter(|(key, _)| !after.contains_key(*key)) {
            if let Some(stored) = merged.remove(key) {
                if before.is_object() {
                    self.gone.push(before.clone());
                }
                self.remove(&stored, before, &format!("{place}.{key}"));
            }
        }
        for (key, after) in after {
            let before = before.get(&key).unwrap_or(&Value::Null);
            let value = match stored.get(&key) {
                Some(stored) => self.carry(stored, before, after, &format!("{place}.{key}"))?,
                // The type has filled in a default, and the edit has left it alone.
                None if *before == after => continue,
                None => self.add(after),
            };
            merged.insert(key, value);
        }
        Ok(Value::Object(merged))
    }

    fn carry_list(
        &mut self,
        stored: &[Value],
        before: &[Value],
        after: Vec<Value>,
        place: &str,
    ) -> Result<Value> {
        if !stored.iter().chain(before).any(has_parts) {
            return carry_plain_list(stored, before, after).ok_or_else(|| untraceable(place));
        }
        if !is_in_step(stored, before) {
            let is_whole = stored.iter().all(|item| before.contains(item));
            return if is_whole {
                Ok(self.add(Value::Array(after)))
            } else {
                Err(untraceable(place))
            };
        }
        let origins = origins(stored, before, &after).ok_or_else(|| untraceable(place))?;
        let kept: HashSet<_> = origins.iter().flatten().copied().collect();
        for at in (0..before.len()).filter(|at| !kept.contains(at)) {
            self.remove(&stored[at], &before[at], &format!("{place}[{at}]"));
        }
        let items = after.into_iter().zip(origins).map(|(item, origin)| match origin {
            Some(at) => self.carry(&stored[at], &before[at], item, &format!("{place}[{at}]")),
            None => Ok(self.add(item)),
        });
        items.collect()
    }

    fn remove(&mut self, stored: &Value, before: &Value, place: &str) {
        if has_parts(before) && has_more(stored, before) {
            self.removed.push((place.into(), before.clone()));
        }
    }

    fn add(&mut self, value: Value) -> Value {
        if has_parts(&value) {
            self.added.push(value.clone());
        }
        value
    }
}

fn has_parts(value: &Value) -> bool {
    value.is_object() || value.is_array()
}

fn has_map(value: &Value) -> bool {
    value.is_object() || value.as_array().is_some_and(|items| items.iter().any(has_map))
}

/// Whether two maps have a field in common, and no names that tell them apart.
fn is_alike(one: &Value, other: &Value) -> bool {
    let mut fields = one.as_object().into_iter().flat_map(Map::keys);
    one.get("name") == other.get("name") && fields.any(|key| other.get(key).is_some())
}

/// A type may round the numbers in a list, sort it, or spell its items in another way. Items that
/// the edit keeps stay as they were stored. `None` if it cannot be told which those are.
fn carry_plain_list(stored: &[Value], before: &[Value], after: Vec<Value>) -> Option<Value> {
    let is_in_step =
        stored.len() == before.len() && stored.iter().zip(before).all(|(a, b)| agrees(a, b));
    if is_in_step {
        let origins = origins(stored, before, &after)?;
        let items = after.into_iter().zip(origins);
        return Some(items.map(|(item, at)| at.map_or(item, |at| stored[at].clone())).collect());
    }
    if let Some(appended) = after.strip_prefix(before) {
        return Some(stored.iter().chain(appended).cloned().collect());
    }
    // What is left is a set, unless the type has dropped or rewritten items.
    let is_set = stored.iter().all(|item| before.contains(item));
    let kept = stored.iter().filter(|item| after.contains(item));
    let new = after.iter().filter(|item| !before.contains(item));
    is_set.then(|| kept.chain(new).cloned().collect())
}

/// Whether `part` is anywhere in `whole`.
fn holds(whole: &Value, part: &Value) -> bool {
    let fields = whole.as_object().into_iter().flat_map(Map::values);
    let mut children = fields.chain(whole.as_array().into_iter().flatten());
    whole == part || children.any(|child| holds(child, part))
}

/// Which old item each new one was: an equal one, or else the only one left of its name. Position
/// is no evidence, and would hand a removed item's fields to its successor. `None` if a field that
/// the type lacks depends on a guess.
fn origins(stored: &[Value], before: &[Value], after: &[Value]) -> Option<Vec<Option<usize>>> {
    let is_untouched = |at: usize| before.len() == after.len() && before[at] == after[at];
    let mut unclaimed: HashMap<&Value, VecDeque<usize>> = HashMap::new();
    for at in (0..before.len()).filter(|&at| !is_untouched(at)) {
        unclaimed.entry(&before[at]).or_default().push_back(at);
    }
    let claim = |(at, item): (usize, &Value)| {
        if is_untouched(at) { Some(at) } else { unclaimed.get_mut(item)?.pop_front() }
    };
    let mut origins: Vec<_> = after.iter().enumerate().map(claim).collect();
    let mut gone: Vec<_> = unclaimed.into_values().flatten().collect();

    // Items that look alike to the type can be told apart only while all stay, and in order.
    let are_twins = |a: usize, b: usize| before[a] == before[b] && stored[a] != stored[b];
    if gone.iter().any(|&at| origins.iter().flatten().any(|&kept| are_twins(at, kept))) {
        return None;
    }
    let mut last_alike = HashMap::new();
    for &at in origins.iter().flatten() {
        if last_alike.insert(&before[at], at).is_some_and(|last| last > at && are_twins(last, at)) {
            return None;
        }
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
    // The one that seems to have moved may also have been edited in place, and its neighbour too.
    let is_overwritten = |at: usize| !gone.is_empty() && origins.get(at) == Some(&None);
    let mut in_doubt =
        gone.iter().copied().chain((0..before.len()).filter(|&at| is_overwritten(at)));
    let may_lose_fields =
        origins.contains(&None) && in_doubt.any(|at| has_more(&stored[at], &before[at]));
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
        // A float type writes 1 as 1.0, and an `f32` rounds.
        (Value::Number(stored), Value::Number(seen)) if seen.is_f64() => {
            stored.as_f64().map(|it| it as f32) == seen.as_f64().map(|it| it as f32)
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
        // The server makes nothing of an empty list. An empty map can matter, as `emptyDir` does.
        (Value::Array(stored), Value::Null) => !stored.is_empty(),
        _ => seen.is_null() && !stored.is_null(),
    }
}

fn untraceable(place: &str) -> Error {
    invalid(format!(
        "nothing was written: {place} holds fields that the type lacks or skips, and it is \
         unclear where they belong after this edit; add the fields to the type, or use a JSON patch"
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
            (
                "an item is made equal to its neighbour",
                json!([{"v": 1}, {"v": 2, "new": 2}]),
                json!([{"v": 1}, {"v": 2}]),
                json!([{"v": 2}, {"v": 2}]),
                json!([{"v": 2}, {"v": 2, "new": 2}]),
            ),
            (
                "the type rewrites items, and one is appended",
                json!(["B", "A"]),
                json!(["a", "b"]),
                json!(["a", "b", "c"]),
                json!(["B", "A", "c"]),
            ),
            (
                "the type rounds",
                json!([0.123456789012, 1, 0.7]),
                json!([0.12345679, 1.0, 0.7]),
                json!([0.5, 0.12345679, 1.0]),
                json!([0.5, 0.123456789012, 1]),
            ),
            ("the type is a set", json!(["b", "a"]), json!(["a", "b"]), json!(["a"]), json!(["a"])),
        ] {
            assert_eq!(edit(stored, before, after).unwrap(), expected, "{case}");
        }
    }

    #[test]
    fn a_part_that_the_type_left_out_as_empty_keeps_its_fields() {
        let result = carry_over(&json!({"a": {"new": 1}}), &json!({}), json!({"a": {"v": 1}}));
        assert_eq!(result.unwrap(), json!({"a": {"new": 1, "v": 1}}));
    }

    #[test]
    fn a_move_that_would_leave_fields_behind_is_refused() {
        let (stored, seen) = (json!({"name": "x", "new": 1}), json!({"name": "x"}));
        for (stored, before, after) in [
            (json!({"a": [stored]}), json!({"a": [seen]}), json!({"a": [], "b": [seen]})),
            (json!({"a": stored}), json!({"a": seen}), json!({"b": seen})),
            (
                json!({"a": [{"v": 1, "new": 1}]}),
                json!({"a": [{"v": 1}]}),
                json!({"b": [{"v": 2}]}),
            ),
            (
                json!({"a": {"v": 1, "new": 1}, "b": {"v": 2}}),
                json!({"a": {"v": 1}, "b": {"v": 2}}),
                json!({"b": {"v": 3}}),
            ),
            (
                json!({"a": {"v": 1, "new": 1}, "b": {"v": 2}}),
                json!({"a": {"v": 1}, "b": {"v": 2}}),
                json!({"a": {"v": 2}, "b": {"v": 1}}),
            ),
        ] {
            let error = carry_over(&stored, &before, after).unwrap_err().to_string();
            assert!(error.contains("nothing was written: .a"), "{error}");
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
            (
                "each item takes the next one's value",
                json!([{"v": 1}, {"v": 2, "new": 2}]),
                json!([{"v": 1}, {"v": 2}]),
                json!([{"v": 2}, {"v": 3}]),
            ),
            (
                "the type sorts items and has floats",
                json!([{"v": 2, "new": 2}, {"v": 1, "new": 1}]),
                json!([{"v": 1.0}, {"v": 2.0}]),
                json!([{"v": 2.0}]),
            ),
            ("the type drops items", json!([1, "a"]), json!([1]), json!([2, 1])),
            ("the type sorts and rewrites", json!(["B", "A"]), json!(["a", "b"]), json!(["b"])),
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

//! kubectl's JSONPath templates, such as `{.metadata.name}{"\t"}{range .spec.ports[*]}{.port} {end}`.

use kube_vigil::JsonPath;
use serde_json::Value;

const MOST_RANGES: usize = 16;

#[derive(Clone, Debug)]
pub struct Template(Vec<Part>);

#[derive(Clone, Debug)]
enum Part {
    Text(String),
    Values(Path),
    Range(Path, Template),
}

/// A path from the item of a range, or from the whole object. With no steps, it is that itself.
#[derive(Clone, Debug)]
pub struct Path(Option<JsonPath>);

impl Template {
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.is_empty() {
            return Err("give a template, as in jsonpath='{.metadata.name}'".into());
        }
        // The template so far, and those of the ranges around it.
        let (mut parts, mut outer, mut rest) = (Vec::new(), Vec::new(), text);
        while let Some((before, after)) = rest.split_once('{') {
            let (action, after) =
                split_outside_quotes(after, '}').ok_or("a \"{\" is not closed")?;
            parts.push(Part::Text(before.into()));
            rest = after;
            match action.trim() {
                "end" => {
                    let (path, around) = outer.pop().ok_or("an {end} has no {range}")?;
                    let body = Self(std::mem::replace(&mut parts, around));
                    parts.push(Part::Range(path, body));
                }
                action if action.starts_with(['"', '\'']) => {
                    parts.push(Part::Text(unquote(action)?))
                }
                action => match action
                    .strip_prefix("range")
                    .filter(|path| path.starts_with([' ', '.', '[', '$', '@']))
                {
                    Some(_) if outer.len() == MOST_RANGES => {
                        return Err("too many ranges within ranges".into());
                    }
                    Some(path) => outer.push((Path::parse(path)?, std::mem::take(&mut parts))),
                    None => parts.push(Part::Values(Path::parse(action)?)),
                },
            }
        }
        parts.push(Part::Text(rest.into()));
        // As in kubectl, a range may go on to the end of the template.
        while let Some((path, around)) = outer.pop() {
            let body = Self(std::mem::replace(&mut parts, around));
            parts.push(Part::Range(path, body));
        }
        Ok(Self(parts))
    }

    /// What is missing prints nothing, as in kubectl.
    pub fn render(&self, root: &Value) -> String {
        let mut out = String::new();
        self.write(&mut out, root);
        out
    }

    fn write(&self, out: &mut String, item: &Value) {
        for part in &self.0 {
            match part {
                Part::Text(text) => out.push_str(text),
                Part::Values(path) => out.push_str(&joined(&path.find(item), " ")),
                Part::Range(path, body) => {
                    path.find(item).into_iter().for_each(|item| body.write(out, item));
                }
            }
        }
    }
}

impl Path {
    pub fn parse(text: &str) -> Result<Self, String> {
        let steps = match text.trim() {
            "" | "." | "@" | "$" => None,
            path => Some(JsonPath::parse(path).map_err(|error| error.to_string())?),
        };
        Ok(Self(steps))
    }

    /// As in kubectl, `$` inside a range is its item.
    pub fn find<'a>(&self, item: &'a Value) -> Vec<&'a Value> {
        self.0.as_ref().map_or_else(|| vec![item], |steps| steps.find_with_nulls(item))
    }
}

/// Texts as they are, and all else as JSON.
pub fn joined(values: &[&Value], separator: &str) -> String {
    let text = |value: &&Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    Vec::from_iter(values.iter().map(text)).join(separator)
}

/// At the first `end` that is neither in quotes nor in brackets.
pub fn split_outside_quotes(text: &str, end: char) -> Option<(&str, &str)> {
    let (mut quote, mut escaped, mut depth) = (None, false, 0usize);
    text.split_once(|c| {
        match c {
            _ if escaped => escaped = false,
            '\\' => escaped = true,
            _ if quote.is_some() => quote = quote.filter(|quote| *quote != c),
            '"' | '\'' => quote = Some(c),
            '[' => depth += 1,
            ']' => depth = depth.saturating_sub(1),
            c => return c == end && depth == 0,
        }
        false
    })
}

fn unquote(text: &str) -> Result<String, String> {
    JsonPath::unquote(text).ok_or_else(|| format!("{text} is no valid quoted text"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn ranges_texts_and_values() {
        let object = json!({"name": "a", "nil": null, "ports": [{"n": 1, "to": ["x", "y"]}, {"n": 2}], "map": {"k": true}});
        for (template, expected) in [
            (r#"{.name}{"\t}"}{.ports[*].n}{'\n'}"#, "a\t}1 2\n"),
            ("is {.map} {.none}.", r#"is {"k":true} ."#),
            ("{range .ports[*]}{$.name}{$.n}({range.to[*]}{@}{end}){end}", "1(xy)2()"),
            ("{.nil}:{range .ports[*]}{.n},", "null:1,2,"),
            (r#"{"\033[1m\x41\u00e9\xc3\xa9\a"}{'\''}"#, "\x1b[1mAéé\x07'"),
            ("{.ports[?(@.n==2)]}", r#"{"n":2}"#),
        ] {
            assert_eq!(Template::parse(template).unwrap().render(&object), expected);
        }
        for wrong in ["", "{.a", "{end}", "{.a[}", r#"{"\q"}"#, &"{range .a}".repeat(99)] {
            assert!(Template::parse(wrong).is_err(), "{wrong}");
        }
    }
}

//! kubectl's JSONPath templates, such as `{.metadata.name}{"\t"}{range .spec.ports[*]}{.port} {end}`.

use kube_vigil::internal::JsonPath;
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

/// A path from the item of a range, or from the whole object.
#[derive(Clone, Debug)]
pub struct Path {
    /// With none, it is the item itself.
    steps: Option<JsonPath>,
    is_from_root: bool,
}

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
                action => match action.strip_prefix("range ") {
                    Some(_) if outer.len() == MOST_RANGES => {
                        return Err("too many ranges within ranges".into());
                    }
                    Some(path) => outer.push((Path::parse(path)?, std::mem::take(&mut parts))),
                    None => parts.push(Part::Values(Path::parse(action)?)),
                },
            }
        }
        parts.push(Part::Text(rest.into()));
        if outer.is_empty() { Ok(Self(parts)) } else { Err("a {range} has no {end}".into()) }
    }

    /// What is missing prints nothing, as in kubectl.
    pub fn render(&self, root: &Value) -> String {
        let mut out = String::new();
        self.write(&mut out, root, root);
        out
    }

    fn write(&self, out: &mut String, root: &Value, item: &Value) {
        for part in &self.0 {
            match part {
                Part::Text(text) => out.push_str(text),
                Part::Values(path) => out.push_str(&joined(&path.find(root, item), " ")),
                Part::Range(path, body) => {
                    path.find(root, item).into_iter().for_each(|item| body.write(out, root, item));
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
        Ok(Self { steps, is_from_root: text.trim_start().starts_with('$') })
    }

    pub fn find<'a>(&self, root: &'a Value, item: &'a Value) -> Vec<&'a Value> {
        let start = if self.is_from_root { root } else { item };
        self.steps.as_ref().map_or_else(|| vec![start], |steps| steps.find(start))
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

/// Go's escapes for a newline, a tab, a quote and a backslash are those of JSON.
fn unquote(text: &str) -> Result<String, String> {
    let inner = text.strip_prefix('\'').and_then(|it| it.strip_suffix('\''));
    let json = inner.map_or(text.into(), |inner| format!("\"{}\"", inner.replace('"', "\\\"")));
    let json = json.replace('\n', "\\n").replace('\t', "\\t");
    serde_json::from_str(&json).map_err(|_| format!("{text} is no valid quoted text"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn ranges_texts_and_values() {
        let object = json!({"name": "a", "ports": [{"n": 1, "to": ["x", "y"]}, {"n": 2}], "map": {"k": true}});
        for (template, expected) in [
            (r#"{.name}{"\t}"}{.ports[*].n}{'\n'}"#, "a\t}1 2\n"),
            ("is {.map} {.none}.", r#"is {"k":true} ."#),
            ("{range .ports[*]}{$.name}{.n}({range .to[*]}{@}{end}){end}", "a1(xy)a2()"),
            ("{.ports[?(@.n==2)]}", r#"{"n":2}"#),
        ] {
            assert_eq!(Template::parse(template).unwrap().render(&object), expected);
        }
        for wrong in
            ["", "{.a", "{end}", "{range .a}", "{.a[}", r#"{"\q"}"#, &"{range .a}".repeat(99)]
        {
            assert!(Template::parse(wrong).is_err(), "{wrong}");
        }
    }
}

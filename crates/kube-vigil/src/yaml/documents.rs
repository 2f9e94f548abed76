//! Turns a text into its YAML or JSON documents. Errors name the place and never quote a value.

use serde_json::Value;

use crate::{
    Error, Result,
    error::invalid,
    yaml::{Documents, Fault, Losses, Problem, json_number},
};

pub(crate) const SIZE_LIMIT: usize = 64 << 20;

/// Gives `convert` each document that is not empty, with the words for its place. So only one at a
/// time is held as a tree.
pub(crate) fn parse<T>(
    source: &str,
    bytes: &[u8],
    convert: impl Fn(String, Value) -> T,
) -> Result<Vec<T>> {
    if bytes.len() > SIZE_LIMIT {
        return Err(invalid(format!("{source} is larger than the limit of 64 MiB")));
    }
    // A byte order mark makes this read UTF-16 too.
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        let before = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default();
        let line = before.matches('\n').count() + 1;
        return Err(invalid(format!("{source}, line {line}: it is not UTF-8; save it as that")));
    }
    // Files that were joined with `cat` have their byte order marks in the middle.
    let text =
        if text.contains('\u{feff}') { text.replace("\n\u{feff}", "\n").into() } else { text };
    // JSON is YAML, but documents that follow each other with no `---` are only JSON.
    let is_json = text.trim_start().starts_with(['{', '[']) && !text.contains("\n---");
    if !is_json {
        return yaml(source, &text, &convert);
    }
    json(source, &text, &convert).or_else(|error| yaml(source, &text, &convert).map_err(|_| error))
}

fn json<T>(source: &str, text: &str, convert: impl Fn(String, Value) -> T) -> Result<Vec<T>> {
    let mut documents = Vec::new();
    for document in serde_json::Deserializer::from_str(text).into_iter() {
        let place = format!("{source}, document {}", documents.len() + 1);
        // For a `Value`, these errors are about syntax alone.
        let mut value =
            document.map_err(|error| invalid(format!("{place}: invalid JSON: {error}")))?;
        respell_floats(&mut value);
        documents.push(convert(place, value));
    }
    Ok(documents)
}

/// To kubectl, `2.0` is 2 in JSON as well.
fn respell_floats(value: &mut Value) {
    match value {
        Value::Number(number) if !number.is_i64() => {
            *value = number.as_f64().and_then(json_number).into();
        }
        Value::Array(items) => items.iter_mut().for_each(respell_floats),
        Value::Object(map) => map.values_mut().for_each(respell_floats),
        _ => {}
    }
}

fn yaml<T>(source: &str, text: &str, convert: impl Fn(String, Value) -> T) -> Result<Vec<T>> {
    let mut reader =
        Documents::new(text, Losses::Refuse).map_err(|fault| explain(source, &fault, text))?;
    let mut documents = Vec::new();
    loop {
        let place = format!("{source}, document {}", documents.len() + 1);
        match reader.read().map_err(|fault| explain(&place, &fault, text))? {
            Some((_, Value::Null)) => {}
            Some((line, value)) => documents.push(convert(format!("{place} (line {line})"), value)),
            None => return Ok(documents),
        }
    }
}

/// Names the likely mistake behind a fault, where the text shows one.
fn explain(place: &str, Fault { line, column, cause }: &Fault, text: &str) -> Error {
    let faulty_line = text.lines().nth(line - 1).unwrap_or_default();
    let cause = match cause {
        Problem::Syntax(_) | Problem::Key if faulty_line.contains("{{") => {
            "invalid YAML; if this is a template, render it first".into()
        }
        Problem::Syntax(_) if faulty_line.starts_with("```") => {
            "invalid YAML; remove the fences of Markdown".into()
        }
        Problem::Syntax(_) if text.lines().any(|line| line.trim_start().starts_with("//")) => {
            "invalid YAML; a comment starts with \"#\", not with \"//\"".into()
        }
        Problem::Syntax(_) if text.contains(":\u{a0}") => {
            "invalid YAML; a no-break space follows a key".into()
        }
        Problem::Syntax(_) => {
            format!("{cause}; look for wrong indentation, a tab or a missing quote")
        }
        _ => cause.to_string(),
    };
    invalid(format!("{place} (line {line}, column {column}): {cause}"))
}

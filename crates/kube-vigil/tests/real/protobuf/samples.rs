//! Makes up objects of any kind from the server's OpenAPI, with no regard to validation.

use fastrand::Rng;
use serde_json::{Map, Value, json};

#[derive(Clone, Copy, PartialEq)]
pub enum Filling {
    Full,
    /// Every field is there, with a zero or an empty text.
    Zero,
    /// Each field is full, zero or absent.
    Mixed,
    Absent,
}

pub struct Sampler<'a> {
    pub definitions: &'a Value,
    pub filling: Filling,
    pub rng: Rng,
}

impl Sampler<'_> {
    pub fn sample(&mut self, schema: &Value, depth: u8) -> Value {
        let is_zero =
            self.filling == Filling::Zero || self.filling == Filling::Mixed && self.rng.bool();
        let either = |zero: Value, full: Value| if is_zero { zero } else { full };
        if let Some(name) = schema["$ref"].as_str().and_then(|path| path.rsplit('/').next()) {
            return match name.rsplit('.').next().unwrap() {
                "Quantity" => either(json!("0"), json!("1500m")),
                "Time" => either(json!("1970-01-01T00:00:00Z"), json!("9999-12-31T23:59:59Z")),
                "MicroTime" => either(Value::Null, json!("1969-07-20T20:17:40.000120Z")),
                "IntOrString" => {
                    self.rng.choice([json!(0), json!(-3), json!(""), json!("25%")]).unwrap()
                }
                "RawExtension" | "FieldsV1" => {
                    either(json!({}), json!({"f:<a>": {"b": [1.5, null]}}))
                }
                _ => self.sample(&self.definitions[name], depth),
            };
        }
        match (schema["type"].as_str().unwrap(), schema["format"].as_str()) {
            ("string", Some("byte")) => either(json!(""), json!("AP/+YQ==")),
            ("string", _) => either(json!(""), json!("<é & \"\\\n\u{1}\u{2028}\u{1f440}>")),
            ("integer", Some("int64")) => either(json!(0), json!(i64::MIN)),
            ("integer", _) => either(json!(0), json!(-7)),
            ("boolean", _) => json!(!is_zero),
            ("array", _) => (0..if depth < 3 { 2 } else { 1 })
                .map(|_| self.sample(&schema["items"], depth + 1))
                .collect(),
            _ if schema["additionalProperties"].is_object() => {
                let values = &schema["additionalProperties"];
                json!({"b": self.sample(values, depth + 1), "a/é": self.sample(values, depth + 1)})
            }
            _ => self.members(schema, depth).into(),
        }
    }

    fn members(&mut self, schema: &Value, depth: u8) -> Map<String, Value> {
        let mut members = Map::new();
        for (name, member) in schema["properties"].as_object().into_iter().flatten() {
            let is_absent = match self.filling {
                Filling::Absent => member["$ref"].is_null() || depth > 1,
                Filling::Mixed => self.rng.u8(..3) == 0,
                Filling::Full | Filling::Zero => depth > 20,
            };
            // Validation refuses an empty address, and one would turn the watch to JSON.
            if name == "ip" {
                members.insert(name.clone(), json!("192.0.2.1"));
            } else if !is_absent {
                members.insert(name.clone(), self.sample(member, depth + 1));
            }
        }
        members
    }
}

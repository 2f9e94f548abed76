//! YAML in kubectl's layout, with the keys in the order of the JSON.

use serde_json::Deserializer;
use serde_transcode::Transcoder;

use super::json;

/// What is too deep for the YAML writer, or has characters that it would leave for a terminal to
/// obey, is written as JSON, which is YAML too.
pub fn document(out: &mut String, json: &str) {
    out.push_str("---\n");
    // In a block, a tab cannot be escaped.
    let layout = serde_saphyr::ser_options! {
        compact_list_indent: true, folded_wrap_chars: usize::MAX, prefer_block_scalars: !json.contains("\\t"),
    };
    let mut reader = Deserializer::from_str(json);
    match serde_saphyr::to_string_with_options(&Transcoder::new(&mut reader), layout) {
        Ok(yaml) if !yaml.contains(|c| c != '\n' && json::is_unprintable(c)) => out.push_str(&yaml),
        _ => {
            json::printable(out, json);
            out.push('\n');
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn yaml(json: &str) -> String {
        let mut out = String::new();
        document(&mut out, json);
        out
    }

    #[test]
    fn looks_like_kubectl() {
        let json = r#"{"b":{"list":[{"x":1,"z":[]},["p","q"]],"on":"1"},"a":"one\ntwo\n"}"#;
        let expected = "---\nb:\n  list:\n  - x: 1\n    z: []\n  - - p\n    - q\n  \"on\": \"1\"\n\
                        a: |\n  one\n  two\n";
        assert_eq!(yaml(json), expected);
        assert_eq!(yaml(r#"{"make":"a:\n\tb\n","x":1}"#), "---\nmake: \"a:\\n\\tb\\n\"\nx: 1\n");
    }

    fn random(rng: &mut fastrand::Rng, depth: u32) -> Value {
        const PIECES: [&str; 24] = [
            "a", "no", "null", "~", "1", "0x1f", "1e3", " ", "\n", "\n", "\t", ":", "#", "-",
            "---", "\"", "'", "\\", "\x1b", "\u{85}", "\u{2028}", "\u{feff}", "語😀", "<<",
        ];
        let text = |rng: &mut fastrand::Rng| -> String {
            (0..rng.usize(..5)).map(|_| PIECES[rng.usize(..PIECES.len())]).collect()
        };
        match rng.u32(..if depth == 0 { 4 } else { 7 }) {
            0 => [json!(null), json!(true), json!(-3), json!(1.5)][rng.usize(..4)].clone(),
            1..4 => text(rng).into(),
            4 => (0..rng.usize(..4)).map(|_| random(rng, depth - 1)).collect(),
            _ => (0..rng.usize(..4)).map(|_| (text(rng), random(rng, depth - 1))).collect(),
        }
    }

    #[test]
    fn a_yaml_parser_reads_back_the_same_value() {
        for seed in 0..2000 {
            let mut value = json!({ "v": random(&mut fastrand::Rng::with_seed(seed), 4) });
            if seed == 0 {
                value["k".repeat(2000)] = json!([{ "a": 1 }]);
            }
            let text = yaml(&value.to_string());
            assert!(!text.contains(|c: char| c.is_control() && c != '\n'), "seed {seed}");
            let read = serde_saphyr::from_str::<Value>(&text);
            assert_eq!(read.as_ref().ok(), Some(&value), "seed {seed}: {read:?}\n{text}");
        }
    }

    #[test]
    fn kubectl_reads_back_the_texts_that_look_like_other_types() {
        let texts = "y n No ON off ~ null 1_000 0o17 017 0b1 0x1F +1 .5 1. 1e3 .inf .NaN 1:30 2026-01-02 = << _1";
        let data: Value = texts.split(' ').map(|text| (text, text)).collect();
        let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}, "data": data});
        let read = kube_vigil::Manifest::parse("ours", yaml(&object.to_string())).unwrap();
        assert_eq!(*read[0].object(), object);
    }

    #[test]
    fn deep_values_stay_json() {
        let json = format!("{}1{}", "{\"a\":[".repeat(10_000), "]}".repeat(10_000));
        let text = yaml(&json);
        assert_eq!(text.matches('a').count(), 10_000);
        assert!(text.len() < 2 * json.len());
    }
}

use serde_json::json;

use super::{fault::Problem, *};

fn strictly(text: &str) -> Result<Value, Fault> {
    Ok(Documents::new(text, Losses::Refuse)?.read()?.map_or(Value::Null, |(_, value)| value))
}

#[test]
fn a_scalar_has_the_type_that_kubectl_gives_it() {
    for (text, expected) in [
        ("0X1F", json!(31)),
        ("-0o17", json!(-15)),
        ("0644", json!(420)),
        ("089", json!(89)),
        ("1_0.5", json!(10.5)),
        ("1e3", json!(1000)),
        ("2.0", json!(2)),
        ("tRue", json!("tRue")),
        ("Off", json!(false)),
        ("nULL", json!("nULL")),
        ("12e4567", json!("12e4567")),
        ("-inf", json!("-inf")),
        ("!!str 1", json!("1")),
        ("!!int '1'", json!(1)),
        ("!!binary aGk=", json!("hi")),
        ("! '*'", json!("*")),
        ("!<tag:yaml.org,2002:str> 1", json!("1")),
    ] {
        assert_eq!(strictly(text).unwrap(), expected, "{text}");
    }
}

#[test]
fn a_key_is_spelled_as_kubectl_stores_it() {
    let read = strictly("{on: a, n: b, 'y': c, 0x10: d, 1.10: e, 1e6: f, -.INF: g}").unwrap();
    assert_eq!(
        read,
        json!({"true": "a", "false": "b", "y": "c", "16": "d", "1.1": "e", "1e+06": "f", "-.inf": "g"})
    );
}

#[test]
fn the_syntax_is_kubectls() {
    for (text, expected) in [
        ("[kubectl, apply, -f, -]", json!(["kubectl", "apply", "-f", "-"])),
        ("[echo, result:, C:]", json!(["echo", "result:", "C:"])),
        (r#"{"a":, "b":}"#, json!({"a": null, "b": null})),
        (r#"["it\'s", "\\'", 'a\', b\'c]"#, json!(["it's", r"\'", r"a\", r"b\'c"])),
        ("['a!',b!,\"!,:]\"]", json!(["a!", "b!", "!,:]"])),
        ("---# a comment\na: 'b'# another", json!({"a": "b"})),
        ("a: |\n  no line end", json!({"a": "no line end\n"})),
        ("Ａ: 1", json!({"Ａ": 1})),
        ("{a: 1, b: 1, <<: [{a: 2}, {a: 3, c: 3}], c: 4}", json!({"a": 2, "b": 1, "c": 4})),
    ] {
        assert_eq!(strictly(text).unwrap(), expected, "{text}");
    }
}

#[test]
fn only_two_different_values_make_a_key_ambiguous() {
    assert_eq!(strictly("a: [x]\nb: 1\n'a': [\"x\"]").unwrap(), json!({"a": ["x"], "b": 1}));
    let fault = strictly("a: 1\nb: 1\na: '1'").unwrap_err();
    assert_eq!((fault.line, fault.cause), (3, Problem::TwoValues { key: "a".into() }));
    assert_eq!(parse("a: 1\na: 2").unwrap(), json!({"a": 2}));
}

#[test]
fn what_has_no_json_is_refused() {
    for (text, cause) in [
        ("a: .inf", Problem::NotFinite),
        ("~: 1", Problem::Key),
        ("[a]: 1", Problem::Key),
        ("<<: 1", Problem::Merge),
        ("a: &a 1\nb: &a [*a]", Problem::UnknownAnchor),
        ("a: !!int x", Problem::WrongTag),
        ("a: [!b, c]", Problem::UnknownTag),
        ("a: [!<b>, c]", Problem::UnknownTag),
        ("a: \"b\\", Problem::Syntax("a quote is not closed")),
        ("a: \x1b", Problem::Character),
    ] {
        assert_eq!(strictly(text).unwrap_err().cause, cause, "{text}");
    }
}

#[test]
fn aliases_cannot_nest_past_the_limit() {
    let nested = |inner: &str| format!("{}{inner}{}", "[".repeat(100), "]".repeat(100));
    let text = format!("a: &a {}\nb: {}", nested("x"), nested("*a"));
    assert_eq!(strictly(&text).unwrap_err().cause, Problem::TooDeep);
}

#[test]
fn no_text_panics_and_no_mask_gets_out() {
    const PIECES: [&str; 44] = [
        "a", "1", "é", " ", " ", "\t", "\n", "\n", "\n  ", "\r", "\u{85}", "\u{2028}", "\u{feff}",
        ":", ": ", "-", "- ", "?", "? ", ",", "[", "]", "{", "}", "#", "&a", "*a", "!", "!!str",
        "!<", ">", "|", "+", "'", "\"", "\\", "\\x", "%", "%41", "%TAG ", "%YAML ", "---", "...",
        "<<",
    ];
    let (mut rng, mut taken) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..50_000 {
        let text: String =
            (0..rng.usize(..12)).map(|_| PIECES[rng.usize(..PIECES.len())]).collect();
        let Ok(mut documents) = Documents::new(&text, Losses::Allow) else { continue };
        while let Ok(Some((_, value))) = documents.read() {
            assert!(!value.to_string().contains(masks::is_mask), "{text:?}");
            taken += 1;
        }
    }
    assert!(taken > 10_000, "{taken}");
}

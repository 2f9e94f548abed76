//! The protobuf reader, on messages that are made up from the table, whole and damaged.

use std::collections::{BTreeMap, HashMap};

use fastrand::Rng;
use kube_vigil_proto::{BadData, Encoding, MAX_DEPTH, Schema, scan_protobuf, status_to_json};
use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::{Value, json, value::RawValue};
use testkit::protobuf::{body, event, field, number_field};

use super::protobuf_reference::{check_events, check_list, check_object};

const MIB: usize = 1 << 20;

/// The words of each field of each message, and each kind's message.
struct Table {
    messages: HashMap<&'static str, Vec<Vec<&'static str>>>,
    kinds: Vec<Vec<&'static str>>,
}

impl Table {
    fn read() -> Self {
        let (mut table, mut message) = (Self { messages: HashMap::new(), kinds: Vec::new() }, "");
        for line in include_str!("../../../src/protobuf/schema.txt").lines() {
            let words: Vec<_> = line.split_whitespace().collect();
            match words[0] {
                "#" => {}
                "kind" => table.kinds.push(words),
                "message" => message = words[1],
                _ => table.messages.entry(message).or_default().push(words),
            }
        }
        table
            .messages
            .values_mut()
            .for_each(|it| it.sort_by_key(|it| it[0].parse::<u8>().unwrap()));
        table
    }

    fn message(&self, name: &str, depth: u8, rng: &mut Rng) -> Vec<u8> {
        let mut bytes = Vec::new();
        for words in self.messages.get(name).into_iter().flatten() {
            let (number, has) = (words[0].parse().unwrap(), |word| words[3..].contains(&word));
            let count = match rng.u8(..=depth + 1) {
                0 | 1 if has("list") || has("map") => rng.u8(..3),
                0 | 1 => u8::from(!has("unsure")),
                _ => 0,
            };
            for _ in 0..count {
                bytes.extend(match has("map") {
                    true => field(
                        number,
                        [field(1, text(rng)), self.value(2, words[2], depth, rng)].concat(),
                    ),
                    false => self.value(number, words[2], depth, rng),
                });
            }
        }
        bytes
    }

    fn value(&self, number: u64, values: &str, depth: u8, rng: &mut Rng) -> Vec<u8> {
        let integer = rng.choice([0, 1, 300, -7, i32::MIN.into(), i64::MAX]).unwrap() as u64;
        let payload = match values {
            "bool" | "int32" | "int64" => return number_field(number, integer),
            "string" | "bytes" => text(rng),
            "time" | "microtime" | "json" if rng.u8(..4) == 0 => Vec::new(),
            "time" | "microtime" => [
                number_field(1, rng.i64(-1 << 35..1 << 37) as u64),
                number_field(2, rng.u64(..1_000_000_000)),
            ]
            .concat(),
            "quantity" | "strings" => field(1, text(rng)),
            "intorstring" => {
                [number_field(1, rng.u64(..2)), number_field(2, integer), field(3, text(rng))]
                    .concat()
            }
            "json" => {
                field(1, rng.choice(["{}", "null", "{\n\"a\": [1, 2.5]\r\n}", "\"é\""]).unwrap())
            }
            message => self.message(message.trim_start_matches("kind:"), depth + 1, rng),
        };
        field(number, payload)
    }
}

fn text(rng: &mut Rng) -> Vec<u8> {
    let pieces: [&[u8]; 8] = [
        b"",
        b"name",
        b"\"\\",
        b"<\n\0",
        "é\u{2028}".as_bytes(),
        b"\xe2\x82",
        b"\xff",
        &[b'x'; 130],
    ];
    (0..rng.u8(..3)).flat_map(|_| rng.choice(pieces).unwrap()).copied().collect()
}

fn list(api_version: &str, kind: &str, items: &[Vec<u8>]) -> Vec<u8> {
    let metadata = field(
        1,
        [field(2, "7"), field(3, "token"), number_field(4, 9), field(5, "newer")].concat(),
    );
    let items = items.iter().flat_map(|item| field(2, item));
    body(api_version, &format!("{kind}List"), &Vec::from_iter(metadata.into_iter().chain(items)))
}

fn pod(metadata: &[u8], rest: &[u8]) -> Vec<u8> {
    body("v1", "Pod", &[&field(1, metadata), rest].concat())
}

#[test]
fn objects_of_every_kind_read_alike_in_any_chunks_and_never_from_a_cut_body() {
    let (table, rng) = (Table::read(), &mut Rng::with_seed(1));
    assert_eq!(table.kinds.len(), Schema::all().len());
    for words in &table.kinds {
        let [_, api_version, kind, message] = words[..] else { panic!("{words:?}") };
        let items: Vec<_> = (0..3).map(|_| table.message(message, 0, rng)).collect();
        let bodies = items.iter().map(|item| body(api_version, kind, item));
        let expected: Vec<_> = bodies.clone().map(|body| check_object(&body).unwrap()).collect();
        let watch: Vec<_> = bodies.flat_map(|body| event("MODIFIED", &body)).collect();
        let (list, sizes) = (list(api_version, kind, &items), [rng.usize(1..8), rng.usize(1..900)]);

        assert_eq!(check_events(&watch, &sizes), (expected.clone(), Ok(())));
        let (listed, page) = check_list(&list, &sizes);
        let page = page.unwrap();
        assert_eq!(listed, expected);
        assert_eq!(
            (&*page.version, page.next.as_deref(), page.remaining),
            ("7", Some("token"), Some(9))
        );

        // The last four bytes of a list are two empty fields.
        let (listed, outcome) = check_list(&list[..rng.usize(..list.len() - 4)], &sizes);
        assert!(expected.starts_with(&listed) && outcome == Err(BadData::CutOff), "{outcome:?}");
        let (events, outcome) = check_events(&watch[..watch.len() - rng.usize(1..20)], &sizes);
        assert_eq!((&events[..], outcome), (&expected[..2], Err(BadData::CutOff)));
    }
}

#[test]
fn damage_is_refused_or_read_consistently() {
    let (table, rng, mut accepted) = (Table::read(), &mut Rng::with_seed(1), 0);
    for _ in 0..1000 {
        let [_, api_version, kind, message] = rng.choice(&table.kinds).unwrap()[..] else {
            panic!()
        };
        let item = table.message(message, 1, rng);
        let object = body(api_version, kind, &item);
        let mut bodies = [
            event("ERROR", &object),
            event("ADDED", &object),
            list(api_version, kind, &[item]),
            object,
        ];
        for body in &mut bodies {
            let at = rng.usize(..body.len());
            body[at] = rng.choice([0, 0x7f, 0xff, body[at] ^ 1, body[at] ^ 8]).unwrap();
        }
        let _ = (
            check_events(&bodies[0], &[3]),
            check_events(&bodies[1], &[3]),
            check_list(&bodies[2], &[3]),
        );
        accepted += usize::from(check_object(&bodies[3]).is_ok());
    }
    assert!((100..900).contains(&accepted), "{accepted}");
}

#[test]
fn what_the_table_cannot_give_exactly_calls_for_json() {
    let container = field(2, field(2, [field(1, "app"), number_field(99, 0)].concat()));
    let unknown = BadData::UnknownField { message: "core/v1.Container", number: 99 };
    assert_eq!(check_object(&pod(b"", &container)), Err(unknown));
    let managed = |json: &[u8]| pod(&field(17, field(7, field(1, json))), b"");
    let year_10000 = [number_field(1, 253_402_300_800), number_field(2, 0)].concat();
    let nested = (0..100).fold(Vec::new(), |inner, _| field(recursive_number(), inner));
    for (what, object) in [
        ("twice", pod(&[field(1, "a"), field(1, "b")].concat(), b"")),
        ("a number for a text", pod(&number_field(1, 5), b"")),
        ("CBOR for JSON", managed(b"\xd9\xd9\xf7\xa0")),
        ("JSON that would add a member", managed(b"{},\"a\":{}")),
        ("an unusual time", pod(&field(8, year_10000), b"")),
        ("a new field in a time", pod(&field(8, number_field(3, 1)), b"")),
        ("an empty address", pod(b"", &field(3, field(12, field(1, ""))))),
        ("an unknown kind", body("example.com/v1", "Pod", b"")),
        ("another encoding", [pod(b"", b""), field(3, "gzip")].concat()),
        ("deep", body("scheduling.k8s.io/v1beta1", "Workload", &field(2, field(3, nested)))),
    ] {
        assert!(check_object(&object).is_err_and(BadData::calls_for_json), "{what}");
    }
}

/// The field by which this message contains itself.
fn recursive_number() -> u64 {
    let name = "scheduling/v1beta1.CompositePodGroupTemplate";
    Table::read().messages[name].iter().find(|words| words[2] == name).unwrap()[0].parse().unwrap()
}

#[test]
fn odd_values_read_as_go_writes_them() {
    let time = |seconds: i64| [number_field(1, seconds as u64), number_field(2, 0)].concat();
    let metadata = [
        field(1, b"<\xe2\x82>\x01\x7f"),
        field(3, ""),
        number_field(7, 0),
        field(8, time(253_402_300_799)),
        field(9, ""),
        number_field(10, 0),
    ];
    let expected = r#"{"kind":"Pod","apiVersion":"v1","metadata":{"name":"\u003c@@\u003e\u0001#","creationTimestamp":"9999-12-31T23:59:59Z","deletionTimestamp":null,"deletionGracePeriodSeconds":0},"spec":{"containers":null}}"#;
    let expected = expected.replace('@', "\u{fffd}").replace('#', "\x7f");
    assert_eq!(check_object(&pod(&metadata.concat(), &field(2, ""))).unwrap(), expected);
    assert!(
        check_object(&pod(&field(8, time(-62_167_219_200)), b""))
            .unwrap()
            .contains("0000-01-01T00:00:00Z")
    );
}

#[test]
fn embedded_json_that_is_not_utf_8_reads_as_go_reads_it() {
    let revision = |json: &[u8]| body("apps/v1", "ControllerRevision", &field(2, field(1, json)));
    let json = check_object(&revision(b"{\"a\":\"\xff\xe2\x82\"}")).unwrap();
    assert_eq!(json.parse::<Value>().unwrap()["data"], json!({"a": "\u{fffd}".repeat(3)}));
    assert!(check_object(&revision(b"{\"a\":\xff}")).is_err());
}

#[test]
fn an_error_is_understood_whatever_fields_it_has() {
    let status = [field(3, "too old"), number_field(6, 410), field(40, "new")].concat();
    let json: Value =
        serde_json::from_slice(&status_to_json(&body("v1", "Status", &status)).unwrap()).unwrap();
    assert_eq!(
        json,
        json!({"kind": "Status", "apiVersion": "v1", "message": "too old", "code": 410})
    );
    assert_eq!(status_to_json(&pod(b"", b"")), None);
}

#[test]
fn size_and_depth_have_the_limits_of_json() {
    let length = |len: usize| (len as u32).to_be_bytes();
    assert_eq!(check_events(&length(64 * MIB), &[1]).1, Err(BadData::CutOff));
    assert_eq!(check_events(&length(64 * MIB + 1), &[1]).1, Err(BadData::TooLarge));
    for (len, outcome) in [(64 * MIB, BadData::CutOff), (64 * MIB + 1, BadData::TooLarge)] {
        assert_eq!(check_list(&list("v1", "Pod", &[vec![0; len]])[..100], &[1]).1, Err(outcome));
    }
    for (depth, is_refused) in [(MAX_DEPTH, false), (MAX_DEPTH + 1, true)] {
        let json = format!("{}1{}", "[".repeat(depth), "]".repeat(depth));
        let outcome = check_object(&pod(&field(17, field(7, field(1, json))), b""));
        assert_eq!(outcome.err(), is_refused.then_some(BadData::TooDeep));
    }
}

#[test]
fn a_type_gets_what_serde_json_gives_it_or_is_left_to_serde_json() {
    #[derive(Debug, Deserialize)]
    #[allow(dead_code, reason = "they are compared by their Debug text")]
    struct Object<T> {
        metadata: T,
    }
    /// Tells whether the direct way gave a value.
    fn agrees<T: DeserializeOwned + std::fmt::Debug>() -> bool {
        let label = field(11, [field(1, "1"), field(2, "Web")].concat());
        let metadata =
            [field(1, "Web"), number_field(7, 300), label, field(14, "a"), field(14, "b")];
        let body = pod(&metadata.concat(), b"");
        let object = scan_protobuf(&body).unwrap();
        let Encoding::Protobuf(schema) = object.encoding else { panic!() };
        let direct = schema.decode::<Object<T>>(object.bytes);
        let by_json = serde_json::from_slice::<Object<T>>(&schema.to_json(object.bytes)).ok();
        assert!(direct.is_none() || format!("{direct:?}") == format!("{by_json:?}"), "{direct:?}");
        direct.is_some()
    }
    macro_rules! with {
        ($(#[$attribute:meta])* $name:ident: $type:ty) => {{
            #[derive(Debug, Deserialize)]
            #[allow(dead_code)]
            struct Metadata { $(#[$attribute])* $name: $type }
            agrees::<Metadata>()
        }};
    }
    #[derive(Debug, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
    enum Tier {
        Web,
    }
    fn forgiving<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
        from: D,
    ) -> Result<Option<T>, D::Error> {
        Ok(T::deserialize(from).ok())
    }

    assert!(with!(name: Tier) && with!(generation: f32) && with!(absent: Option<u8>));
    assert!(with!(finalizers: (String, char)) && with!(labels: BTreeMap<String, Tier>));
    assert!(with!(#[serde(flatten)] rest: Value) && with!(#[serde(alias = "name")] title: String));
    assert!(with!(#[serde(deserialize_with = "forgiving")] generation: Option<u8>));
    assert!(!with!(name: u8) && !with!(generation: u8) && !with!(finalizers: (String,)));
    assert!(!with!(labels: BTreeMap<u8, String>) && !with!(labels: Box<RawValue>));
    assert!(!with!(#[serde(deserialize_with = "forgiving")] labels: Option<BTreeMap<u8, String>>));
}

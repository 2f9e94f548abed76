//! After a write that gave `Ok`, the server's object differs from before by exactly the edit. After
//! one that failed, it does not differ.
//!
//! Each edit is a function on JSON. The code under test gets it through a type that lacks most of
//! the object's fields, and the oracle applies it to the whole object.

use std::collections::BTreeMap;

use fastrand::Rng;
use http_body_util::BodyExt;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube_vigil::{ApiKind, ErrorKind, Event, Kind, Query, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json, value::RawValue};

use super::Bench;

const GROUP: &str = "exactness.example.com";
const SEEDS: u64 = 400;

#[derive(Debug, Deserialize, Serialize)]
struct Widget {
    metadata: ObjectMeta,
    #[serde(skip_serializing_if = "Option::is_none")]
    spec: Option<Spec>,
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<Status>,
}

#[derive(Debug, Deserialize, Serialize)]
struct Spec {
    size: f32,
    #[serde(default)]
    count: i32,
    weights: Vec<f32>,
    items: Vec<Item>,
    spare: Vec<Item>,
    slots: BTreeMap<String, Item>,
}

#[derive(Debug, Deserialize, Serialize)]
struct Item {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    value: u32,
}

#[derive(Debug, Deserialize, Serialize)]
struct Status {
    phase: String,
}

impl Kind for Widget {
    fn api_kind() -> ApiKind {
        ApiKind::namespaced(&format!("{GROUP}/v1"), "Widget", "widgets")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Way {
    Update,
    Replace,
    Apply,
    ReplaceMetadata,
    ApplyMetadata,
    ReplaceTransformed,
    ApplyTransformed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Edit {
    Label,
    Size,
    AddWeight,
    DropWeight,
    ChangeItem,
    AddItem,
    DropItem,
    ReverseItems,
    MoveItem,
    MoveAndEditItem,
    RenameSlot,
    OverwriteSlot,
    SwapSlots,
    Status,
}

const EDITS: [Edit; 14] = {
    use Edit::*;
    [
        Label,
        Size,
        AddWeight,
        DropWeight,
        ChangeItem,
        AddItem,
        DropItem,
        ReverseItems,
        MoveItem,
        MoveAndEditItem,
        RenameSlot,
        OverwriteSlot,
        SwapSlots,
        Status,
    ]
};

impl Edit {
    fn make(self, object: &mut Value, at: usize) {
        if self == Self::Label {
            object["metadata"]["labels"]["edited"] = "yes".into();
            return;
        }
        if self == Self::Status {
            object["status"]["phase"] = "Edited".into();
            return;
        }
        let spec = &mut object["spec"];
        fn list<'a>(spec: &'a mut Value, name: &str) -> &'a mut Vec<Value> {
            spec[name].as_array_mut().unwrap()
        }
        let take_slot =
            |spec: &mut Value| spec["slots"].as_object_mut().unwrap().remove("a").unwrap();
        match self {
            Self::Size => spec["size"] = json!(0.1),
            Self::AddWeight => list(spec, "weights").insert(at, json!(0.3)),
            Self::DropWeight => drop(list(spec, "weights").remove(at)),
            Self::ChangeItem => spec["items"][at]["value"] = 1_000_000.into(),
            Self::AddItem => list(spec, "items").insert(at, json!({"value": 1_000_000})),
            Self::DropItem => drop(list(spec, "items").remove(at)),
            Self::ReverseItems => list(spec, "items").reverse(),
            Self::MoveItem | Self::MoveAndEditItem => {
                let mut item = list(spec, "items").remove(at);
                if self == Self::MoveAndEditItem {
                    item["value"] = 1_000_000.into();
                }
                list(spec, "spare").push(item);
            }
            Self::RenameSlot => spec["slots"]["c"] = take_slot(spec),
            Self::OverwriteSlot => spec["slots"]["b"] = take_slot(spec),
            Self::SwapSlots => {
                let a = take_slot(spec);
                spec["slots"]["a"] = std::mem::replace(&mut spec["slots"]["b"], a);
            }
            Self::Label | Self::Status => unreachable!(),
        }
    }

    fn make_typed(self, widget: &mut Widget, at: usize) {
        let mut json = serde_json::to_value(&*widget).unwrap();
        self.make(&mut json, at);
        *widget = serde_json::from_value(json).unwrap();
    }
}

/// An apply sets each field that it is given, so there the type must hold its own fields exactly.
fn generate(name: &str, rng: &mut Rng, fits_the_type: bool) -> Value {
    let mut number = 0;
    let mut item = |rng: &mut Rng| {
        number += 1;
        let mut item = json!({"value": number});
        if rng.bool() {
            item["name"] = format!("item-{number}").into();
        }
        if rng.bool() {
            item["hidden"] = json!({"of": number, "list": [number]});
        }
        item
    };
    let fraction =
        |rng: &mut Rng| if fits_the_type { f64::from(rng.u8(..)) + 0.5 } else { rng.f64() };
    let mut spec = json!({
        "size": fraction(rng),
        "weights": [fraction(rng), fraction(rng), fraction(rng)],
        "items": [item(rng), item(rng), item(rng)],
        "spare": [item(rng)],
        "slots": {"a": item(rng), "b": item(rng)},
    });
    if fits_the_type || rng.bool() {
        spec["count"] = 7.into();
    }
    if rng.u8(..4) > 0 {
        let large = json!(i64::MAX - rng.i64(0..1000));
        let fractions = (0..40).map(|_| json!(rng.f64() * 10f64.powi(rng.i32(-8..12))));
        spec["numbers"] = fractions.chain([large]).collect();
    }
    json!({"metadata": {"name": name, "labels": {"old": "yes"}}, "spec": spec})
}

/// The object, and its numbers as the server spells them, so that no parser of ours is trusted.
async fn read(bench: &Bench, path: &str) -> (Value, Option<String>) {
    #[derive(Deserialize)]
    struct Outer {
        spec: Option<Inner>,
    }
    #[derive(Deserialize)]
    struct Inner {
        numbers: Option<Box<RawValue>>,
    }
    let body = bench.admin.download(path, "application/json").await.unwrap();
    let body = body.collect().await.unwrap().to_bytes();
    let mut object: Value = serde_json::from_slice(&body).unwrap();
    for field in ["resourceVersion", "generation", "managedFields"] {
        object["metadata"].as_object_mut().unwrap().remove(field);
    }
    let numbers = serde_json::from_slice::<Outer>(&body).unwrap().spec.and_then(|it| it.numbers);
    (object, numbers.map(|it| it.get().into()))
}

async fn write(widget: &Query<Widget>, way: Way, edit: Edit, at: usize) -> Result<Widget> {
    let mut object = match way {
        Way::Update => return widget.update(|it| edit.make_typed(it, at)).await,
        Way::Replace | Way::Apply => widget.get().await?,
        Way::ReplaceMetadata => widget.clone().metadata_only().get().await?,
        Way::ApplyMetadata => widget.clone().metadata_only().list().await?[0].decode()?,
        Way::ReplaceTransformed | Way::ApplyTransformed => {
            let cache = widget.cache().transform(|it| it.spec.as_mut().unwrap().size = 0.0).await?;
            let Some(Ok(Event::Added { object, .. })) = cache.subscribe().next().await else {
                panic!()
            };
            object.decode()?
        }
    };
    edit.make_typed(&mut object, at);
    match way {
        Way::Apply | Way::ApplyMetadata | Way::ApplyTransformed => widget.apply(&object).await,
        _ => widget.replace(&object).await,
    }
}

#[tokio::test]
async fn a_write_changes_exactly_what_was_asked_or_nothing() {
    let bench = Bench::new().await;
    bench.admin.install_kind(GROUP, "Widget").await;
    let client = super::connect(&bench.plane.kubeconfig()).await;
    let collection = format!("/apis/{GROUP}/v1/namespaces/{}/widgets", bench.namespace);
    let (mut wrong, mut stored) = (Vec::new(), BTreeMap::new());
    for seed in 0..SEEDS {
        let mut rng = Rng::with_seed(seed);
        let (way, edit) = match rng.u8(..20) {
            0 => (Way::ReplaceMetadata, Edit::Label),
            1 => (Way::ApplyMetadata, Edit::Label),
            2 => (Way::ReplaceTransformed, Edit::Label),
            3 => (Way::ApplyTransformed, Edit::Label),
            4..7 => (Way::Apply, rng.choice([Edit::Label, Edit::Size, Edit::Status]).unwrap()),
            7..12 => (Way::Replace, rng.choice(EDITS).unwrap()),
            _ => (Way::Update, rng.choice(EDITS).unwrap()),
        };
        let (name, at) = (format!("seed-{seed}"), rng.usize(..3));
        let mut object = generate(&name, &mut rng, way == Way::Apply);
        if way == Way::Apply && rng.bool() {
            object["spec"] =
                serde_json::to_value(Spec::deserialize(&object["spec"]).unwrap()).unwrap();
        }
        // This program owns the fields, so its next apply could remove them.
        let untyped = client.dynamic(Widget::api_kind()).in_namespace(&bench.namespace);
        untyped.apply(&object).await.unwrap();
        bench.admin.set_status(&collection, &name, &json!({"phase": "New", "hidden": 1})).await;
        let path = format!("{collection}/{name}");
        let (before, numbers) = read(&bench, &path).await;
        if before["spec"] != object["spec"] {
            wrong.push(format!("seed {seed}: apply has changed what it was given"));
        }

        let widget = client.kind::<Widget>().in_namespace(&bench.namespace).named(&name);
        let outcome = write(&widget, way, edit, at).await;
        let mut expected = before;
        match &outcome {
            Ok(_) => edit.make(&mut expected, at),
            Err(error) => assert_eq!(error.kind(), ErrorKind::InvalidInput, "seed {seed}: {error}"),
        }
        *stored.entry((way, edit)).or_insert(0) += usize::from(outcome.is_ok());
        if read(&bench, &path).await != (expected, numbers) {
            wrong.push(format!("seed {seed}: {way:?} of {edit:?} gave {:?}", outcome.map(drop)));
        }
    }
    assert!(wrong.is_empty(), "{} of {SEEDS} were wrong:\n{}", wrong.len(), wrong.join("\n"));
    // Refusing everything would be exact too.
    for edit in EDITS.into_iter().filter(|edit| *edit != Edit::Status) {
        assert!(stored[&(Way::Update, edit)] + stored[&(Way::Replace, edit)] > 0, "{edit:?}");
    }
    assert!(stored[&(Way::Apply, Edit::Label)] > 0);
}

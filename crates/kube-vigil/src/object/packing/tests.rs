use fastrand::Rng;
use kube_vigil_proto::scan_object;

use super::*;
use crate::object::TypeFields;

fn word(rng: &mut Rng, len: usize) -> String {
    (0..len).map(|_| rng.alphanumeric()).collect()
}

/// About 2.5 KB: keys that all of one `era` share, values that a `workload` shares, and its own ids.
fn json(era: u64, workload: u64, rng: &mut Rng) -> String {
    let (keys, values) = (&mut Rng::with_seed(era), &mut Rng::with_seed(!workload));
    let spec: Vec<_> =
        (0..30).map(|_| format!(r#""{}":"{}""#, word(keys, 70), word(values, 4))).collect();
    format!(
        r#"{{"metadata":{{"name":"{}","generateName":"w{workload}-","uid":"{}"}},"spec":{{{}}}}}"#,
        word(rng, 8),
        word(rng, 36),
        spec.join(",")
    )
}

fn pack(packer: &mut Packer, json: &str) -> Object<()> {
    let scanned = scan_object(json.as_bytes()).unwrap();
    let (id, types) = (scanned.identity(), TypeFields::default());
    let object = packer.pack(Incoming { id: &id, scanned: &scanned, types: &types });
    assert_eq!(object.json(), json.as_bytes());
    object
}

fn base(object: &Object<()>) -> &Base {
    let Body::Packed(packed) = &object.stored.body else { panic!("not packed") };
    &packed.base
}

#[test]
fn replicas_are_kept_as_their_differences_in_any_order() {
    let (packer, rng) = (&mut Packer::new(false), &mut Rng::with_seed(1));
    let objects: Vec<_> = (0..1000).map(|n| pack(packer, &json(0, n % 200, rng))).collect();
    assert!(objects[200..].iter().all(|object| object.size() < 80));
}

#[test]
fn compression_recovers_each_time_that_the_objects_change() {
    let (packer, rng) = (&mut Packer::new(false), &mut Rng::with_seed(1));
    // These lengths put the changes at different points of a window and of a term.
    for (era, count) in [1300, 1100, 1210, 1500, 1025].into_iter().enumerate() {
        let sizes = (0..count).map(|_| pack(packer, &json(era as u64, rng.u64(..), rng)).size());
        let mean = sizes.collect::<Vec<_>>()[count - 200..].iter().sum::<usize>() / 200;
        assert!(mean < 400, "era {era}: {mean} bytes");
    }
}

#[test]
fn survivors_of_many_changes_keep_few_dictionaries_alive() {
    let (packer, rng) = (&mut Packer::new(false), &mut Rng::with_seed(1));
    let (mut survivors, mut retirements) = (Vec::new(), 0);
    for n in 0..6000 {
        let json = json(n / 600, n, rng);
        let object = pack(packer, &json);
        survivors.extend((n % 100 == 0).then_some((object, json)));
        let Some(retired) = packer.retire_dictionary(survivors.len()) else { continue };
        for (object, json) in &mut survivors {
            *object = packer.repack(object, &retired).unwrap_or(object.clone());
            assert_eq!(object.json(), json.as_bytes());
        }
        assert!(!survivors.iter().any(|(object, _)| base(object).compressed.uses(&retired)));
        retirements += 1;
    }
    let in_use = survivors.iter().filter_map(|(object, _)| base(object).compressed.dictionary());
    let in_use: std::collections::BTreeSet<_> = in_use.collect();
    assert!(retirements > 0 && in_use.len() <= 5, "{retirements}, {}", in_use.len());
    assert!(packer.families.len() < 400, "{}", packer.families.len());
}

#[test]
fn a_base_stays_expanded_only_while_its_family_is_large() {
    let (packer, rng) = (&mut Packer::new(false), &mut Rng::with_seed(1));
    let others = |packer: &mut Packer, rng: &mut Rng| {
        (0..600).for_each(|_| drop(pack(packer, &json(0, rng.u64(1..), rng))));
    };
    others(packer, rng);
    let mut family: Vec<_> = (0..20).map(|_| pack(packer, &json(0, 0, rng))).collect();
    others(packer, rng);
    let json = family[1].json().into_owned();
    assert!(base(&family[1]).expanded.read().is_some());
    family.truncate(2);
    others(packer, rng);
    assert!(base(&family[1]).expanded.read().is_none());
    assert_eq!(family[1].json(), json);
}

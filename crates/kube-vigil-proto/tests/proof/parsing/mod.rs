//! The scanner and the framers. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` choose the run.

mod bodies;
mod limits;
mod protobuf;
mod protobuf_reference;
mod reference;

use bodies::{damaged, list, object, watch};
use kube_vigil_proto::BadData;
use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};
use reference::{check_events, check_list, check_object};

fn config() -> ProptestConfig {
    let mut config = ProptestConfig { failure_persistence: None, ..ProptestConfig::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config
}

/// Small chunks split characters and escapes, and large ones hold several objects.
fn sizes() -> impl Strategy<Value = Vec<usize>> {
    vec(prop_oneof![1..8_usize, 1..2000_usize], 1..5)
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn objects_are_scanned_as_serde_json_reads_them(json in object()) {
        prop_assert!(check_object(json.as_bytes()));
    }

    #[test]
    fn watches_are_framed_in_any_chunks(body in watch(), sizes in sizes()) {
        let (events, outcome) = check_events(body.text.as_bytes(), &sizes);
        prop_assert_eq!((events.len(), outcome), (body.objects, Ok(())));
    }

    #[test]
    fn lists_are_framed_in_any_chunks(body in list(), sizes in sizes()) {
        let (items, outcome) = check_list(body.text.as_bytes(), &sizes);
        prop_assert_eq!((items.len(), outcome.is_ok()), (body.objects, true));
    }

    #[test]
    fn a_cut_off_watch_gives_no_part_of_an_event(body in watch(), at in any::<Index>(), sizes in sizes()) {
        let cut = &body.text.as_bytes()[..at.index(body.text.len() + 1)];
        let (_, outcome) = check_events(cut, &sizes);
        prop_assert!(matches!(outcome, Ok(()) | Err(BadData::CutOff)), "{:?}", outcome);
    }

    #[test]
    fn a_cut_off_list_is_never_whole(body in list(), at in any::<Index>(), sizes in sizes()) {
        let cut = &body.text.as_bytes()[..at.index(body.text.trim_end().len())];
        prop_assert_eq!(check_list(cut, &sizes).1, Err(BadData::CutOff));
    }

    #[test]
    fn damaged_objects_are_judged_as_serde_json_does(variants in damaged(object())) {
        for json in variants {
            check_object(&json);
        }
    }

    #[test]
    fn damaged_watches_are_judged_as_serde_json_does(
        variants in damaged(watch().prop_map(|body| body.text)),
        sizes in sizes(),
    ) {
        for body in variants {
            let _ = check_events(&body, &sizes);
        }
    }

    #[test]
    fn damaged_lists_are_judged_as_serde_json_does(
        variants in damaged(list().prop_map(|body| body.text)),
        sizes in sizes(),
    ) {
        for body in variants {
            let _ = check_list(&body, &sizes);
        }
    }
}

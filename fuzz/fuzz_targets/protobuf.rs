//! Reads any bytes as protobuf: an object, a watch and a list. The first two bytes are the chunk sizes.

#![no_main]

#[path = "../../crates/kube-vigil-proto/tests/proof/parsing/protobuf_reference.rs"]
mod reference;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((sizes, body)) = data.split_first_chunk::<2>() else { return };
    let sizes = sizes.map(usize::from);
    let _ = reference::check_object(body);
    let _ = reference::check_events(body, &sizes);
    let _ = reference::check_list(body, &sizes);
});

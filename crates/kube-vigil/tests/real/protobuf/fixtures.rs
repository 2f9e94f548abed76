//! The fixtures of k8s.io/api, which have every field of every kind filled in both formats.

use std::fs;

use k8s_openapi::api::core::v1::Pod;
use kube_vigil_proto::{Schema, scan_protobuf};
use serde_json::Value;
use testkit::{API_RELEASES, download_releases};

use super::difference;

#[test]
fn the_fixtures_of_each_release_give_its_json() {
    let cache = download_releases(&["k8s.io/api"]).unwrap();
    let mut untested: Vec<_> =
        Schema::all().iter().map(|it| format!("{} {}", it.api_version(), it.kind())).collect();
    for release in API_RELEASES {
        for entry in
            fs::read_dir(cache.join(format!("k8s.io/api@{release}/testdata/HEAD"))).unwrap()
        {
            let file = entry.unwrap().path();
            if file.extension().unwrap() != "json" {
                continue;
            }
            let mut text = fs::read_to_string(&file).unwrap();
            // The server adds these as it converts a StatefulSet, and fixtures are not converted.
            let claims = "\"volumeClaimTemplates\": [\n      {";
            text = text.replace(
                claims,
                &format!(r#"{claims}"kind":"PersistentVolumeClaim","apiVersion":"v1","#),
            );
            let theirs: Value = serde_json::from_str(&text).unwrap();
            let [api_version, kind] =
                ["apiVersion", "kind"].map(|key| theirs[key].as_str().unwrap_or_default());
            let Some(schema) = Schema::of(api_version, kind) else { continue };
            untested.retain(|name| *name != format!("{api_version} {kind}"));

            let body = fs::read(file.with_extension("pb")).unwrap();
            let object = scan_protobuf(&body).unwrap_or_else(|bad| panic!("{file:?}: {bad}")).bytes;
            assert_eq!(difference(&schema.decode(object).unwrap(), &theirs), None, "{file:?}");
            let json = String::from_utf8(schema.to_json(object)).unwrap();
            assert_eq!(difference(&json.parse().unwrap(), &theirs), None, "{file:?}");
            if release == API_RELEASES[0] {
                let unspaced = |text: &str| text.replace(char::is_whitespace, "");
                assert!(unspaced(&json) == unspaced(&text), "{file:?} has another order");
            }
            if (api_version, kind) == ("v1", "Pod") {
                assert!(schema.decode::<Pod>(object) == Some(serde_json::from_str(&text).unwrap()));
            }
        }
    }
    assert_eq!(untested, ["meta.k8s.io/v1 PartialObjectMetadata"]);
}

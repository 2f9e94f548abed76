//! What the server and admission make of a value on its way into etcd.

use jiff::SignedDuration;
use serde_json::Value;

use super::Field;
use crate::wait::status::{amount, is_among, items, text};

/// Fields of built-in kinds that the server fills in: all those of a pod's template, and the others
/// that charts leave empty.
const DEFAULTED: &str = "apiGroup apiVersion clusterIP clusterIPs concurrencyPolicy defaultMode \
    divisor dnsPolicy emptyDir expirationSeconds externalTrafficPolicy failureThreshold finalizers \
    healthCheckNodePort hostPort imagePullPolicy ipFamilies ipFamilyPolicy metrics nodePort path \
    periodSeconds podManagementPolicy policyTypes protocol pullPolicy restartPolicy schedulerName \
    scheme serviceAccount serviceAccountName sessionAffinity successThreshold targetPort \
    terminationGracePeriodSeconds terminationMessagePath terminationMessagePolicy timeoutSeconds \
    type volumeLifecycleModes volumeMode volumeName";
/// The server takes these out where they have no meaning.
const CONDITIONAL: &str = "internalTrafficPolicy sessionAffinityConfig";
/// Maps of quantities.
const AMOUNTS: &str = "capacity default defaultRequest hard limits max min overhead requests";
const QUANTITIES: &str = "averageValue cpu divisor memory sizeLimit storage";

pub(super) fn has_default(field: &Field) -> bool {
    let is_of_old_volume = ["azureDisk", "iscsi", "rbd", "scaleIO"].contains(&field.parent());
    field.is_built_in
        && !field.is_in_a_map()
        && (is_among(field.name(), DEFAULTED) || is_of_old_volume)
}

/// Whether the live value is the file's in another spelling, or the default that takes its place.
pub(super) fn is_same(field: &Field) -> bool {
    let (name, wanted, found) = (field.name(), field.wanted, field.found);
    let is_zero = *wanted == "" || *wanted == false || wanted.as_f64() == Some(0.0);
    let is_unset = is_zero
        && has_default(field)
        && field.place.is_none_or(|it| it.drops_zero() || wanted == "" || name == "targetPort");
    let is_claims_type =
        field.parent().starts_with("volumeClaimTemplate") && matches!(name, "apiVersion" | "kind");
    let is_pointless = field.is_built_in
        && (is_claims_type || field.names.iter().any(|it| is_among(it, CONDITIONAL)));
    // In a list of texts, it stores a null as an empty one.
    let is_same_item =
        |(wanted, found): (&Value, &Value)| wanted == found || wanted.is_null() && found == "";
    is_unset
        || found.is_null() && (is_pointless || is_zero && may_be_dropped(field))
        || wanted.is_array()
            && items(wanted).count() == items(found).count()
            && items(wanted).zip(items(found)).all(is_same_item)
        || is_same_amount(field)
        || !field.is_built_in && name != "value" && is_same_duration(text(wanted), text(found))
}

/// Whether a zero or an empty value of the file's may have been stored as nothing. Where it is a
/// value of its own, as `automountServiceAccountToken: false` is, its absence is a difference.
pub(super) fn may_be_dropped(field: &Field) -> bool {
    if field.names.contains(&"sessionAffinityConfig")
        || field.is_metadata() && field.wanted.is_object()
    {
        return true;
    }
    match field.place {
        Some(place) => place.drops_zero(),
        None if field.is_built_in => true,
        // A webhook or an operator in Go leaves zeros out when it writes the object back.
        None => {
            field.owners.has_an_author_by_name()
                || !field.is_item
                    && (field.owners.may_be_rewritten || field.applied == field.wanted)
        }
    }
}

/// Admission may move an image to a mirror, under any prefix, or pin it to its digest.
pub(super) fn is_moved_image(wanted: &str, found: &str) -> bool {
    let ((from, wanted), (to, found)) = (split_registry(wanted), split_registry(found));
    let wanted = wanted.strip_prefix("library/").unwrap_or(wanted);
    let tagged = found.split('@').next().unwrap_or(found);
    [Some(found), Some(tagged), tagged.strip_suffix(":latest")].into_iter().flatten().any(|found| {
        match found.strip_suffix(wanted) {
            Some("" | "library/") => to.is_some() || from.is_none(),
            Some(prefix) => prefix.ends_with('/') && to.is_some() && to != from,
            None => false,
        }
    })
}

/// The registry is none for Docker Hub, however that is written.
fn split_registry(image: &str) -> (Option<&str>, &str) {
    match image.split_once('/') {
        Some(("docker.io" | "index.docker.io", path)) => (None, path),
        Some((host, path)) if host.contains(['.', ':']) || host == "localhost" => {
            (Some(host), path)
        }
        _ => (None, image),
    }
}

/// The server stores `0.5` as `500m`, and rounds up to that unit. Any other text must match as text: `1.1` is not version `1.10`.
fn is_same_amount(field: &Field) -> bool {
    let is_quantity = is_among(field.parent(), AMOUNTS)
        || is_among(field.name(), QUANTITIES)
        || (field.parent(), field.name()) == ("target", "value");
    match (amount(field.wanted), amount(field.found)) {
        (Some(a), Some(b)) if is_quantity => {
            (a - b).abs() <= a.abs() * 1e-12 || (a * 1e3).ceil() / 1e3 == b
        }
        (Some(a), Some(b)) => field.wanted.is_number() && a == b && a.abs() < 1e15,
        _ => false,
    }
}

/// An operator in Go writes `10m` back as `10m0s`.
fn is_same_duration(wanted: &str, found: &str) -> bool {
    let parse = |text: &str| text.parse::<SignedDuration>().ok();
    found.ends_with('s')
        && found.contains('m')
        && parse(found).is_some_and(|it| Some(it) == parse(wanted))
}

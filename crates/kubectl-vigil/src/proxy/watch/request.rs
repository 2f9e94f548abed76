//! Reads a watch request as the API server would.

use std::time::Duration;

use http::{HeaderValue, Method, Request, header};
use kube_vigil::relay::RelayRequest;

use crate::proxy::forward::strip_for_relay;

/// The engine sets these itself, or they mean nothing to a watch.
const NOT_PASSED_ON: [&str; 11] = [
    "allowWatchBookmarks",
    "fieldSelector",
    "labelSelector",
    "limit",
    "pretty",
    "resourceVersion",
    "resourceVersionMatch",
    "sendInitialEvents",
    "timeout",
    "timeoutSeconds",
    "watch",
];

#[derive(Clone)]
pub struct WatchRequest {
    pub relay: RelayRequest,
    /// Such as `/apis/apps/v1`.
    pub group_path: String,
    pub plural: String,
    pub shape: Shape,
    pub initial_events: InitialEvents,
    pub bookmarks: bool,
    pub timeout: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    Object,
    Metadata,
    Table,
}

/// For a watch with no version.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InitialEvents {
    Omitted,
    Plain,
    /// A streaming list: a bookmark marks their end.
    Marked,
}

impl WatchRequest {
    /// None for any other request. That includes a malformed watch: the server words the refusal.
    pub fn parse<B>(request: &Request<B>) -> Option<Self> {
        if request.method() != Method::GET {
            return None;
        }
        let query = form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes());
        let mut query: Vec<(String, String)> = query.into_owned().collect();
        let text =
            |name: &str| query.iter().find(|pair| pair.0 == name).map(|pair| pair.1.as_str());
        let flag = |name| text(name).map(|it| it != "0" && !it.eq_ignore_ascii_case("false"));
        let place = Place::parse(request.uri().path(), flag("watch") == Some(true))?;
        let (shape, accept) = negotiate(request.headers().get(header::ACCEPT))?;
        // Such rows do not say which object they are about.
        if shape == Shape::Table && text("includeObject") == Some("None") {
            return None;
        }

        let bookmarks = flag("allowWatchBookmarks") == Some(true);
        let version = text("resourceVersion").filter(|version| !["", "0"].contains(version));
        let (initial_events, version) =
            match (flag("sendInitialEvents"), text("resourceVersionMatch").unwrap_or_default()) {
                _ if text("continue").is_some_and(|token| !token.is_empty()) => return None,
                (None, "") => (InitialEvents::Plain, version),
                (Some(false), "NotOlderThan") => (InitialEvents::Omitted, version),
                // A consistent read is as new as any version that still counts.
                (Some(true), "NotOlderThan") if bookmarks => (InitialEvents::Marked, None),
                (Some(true), "NotOlderThan") => (InitialEvents::Plain, None),
                _ => return None,
            };
        let seconds: u32 = match text("timeoutSeconds") {
            None | Some("") => 0,
            Some(seconds) => seconds.parse::<u64>().ok()?.try_into().unwrap_or(u32::MAX),
        };
        let by_name = place.name.map(|name| format!("metadata.name={name}"));
        let fields = text("fieldSelector").filter(|terms| !terms.is_empty()).map(str::to_owned);

        let mut relay = RelayRequest::default();
        relay.path = place.path;
        relay.label_selector = text("labelSelector").unwrap_or_default().to_owned();
        relay.field_selector = Vec::from_iter(fields.into_iter().chain(by_name)).join(",");
        relay.headers = request.headers().clone();
        relay.version = version.map(str::to_owned);
        relay.resource = place.resource;
        relay.namespace = place.namespace.map(str::to_owned);
        query.retain(|(name, _)| !NOT_PASSED_ON.contains(&name.as_str()));
        relay.parameters = query;
        strip_for_relay(&mut relay.headers);
        relay.headers.insert(header::ACCEPT, accept);
        let timeout = (seconds > 0).then(|| Duration::from_secs(seconds.into()));
        let (group_path, plural) = (place.group_path, place.plural.to_owned());
        Some(Self { relay, group_path, plural, shape, initial_events, bookmarks, timeout })
    }
}

struct Place<'a> {
    path: String,
    group_path: String,
    resource: String,
    plural: &'a str,
    namespace: Option<&'a str>,
    name: Option<&'a str>,
}

impl<'a> Place<'a> {
    /// A collection with the watch parameter, or the older form with `/watch/` in its path.
    fn parse(path: &'a str, has_watch_parameter: bool) -> Option<Self> {
        let segments: Vec<_> = path.strip_prefix('/')?.trim_end_matches('/').split('/').collect();
        if segments.iter().any(|segment| matches!(*segment, "" | "." | "..")) {
            return None;
        }
        let (group, rest) = match segments.as_slice() {
            ["api", _, rest @ ..] => (None, rest),
            ["apis", group, _, rest @ ..] => (Some(group), rest),
            _ => return None,
        };
        let group_path = format!("/{}", segments[..segments.len() - rest.len()].join("/"));
        let (namespace, plural, name) = match *rest {
            ["watch", "namespaces", namespace, plural] => (Some(namespace), plural, None),
            ["watch", "namespaces", namespace, plural, name] => {
                (Some(namespace), plural, Some(name))
            }
            ["watch", plural] => (None, plural, None),
            ["watch", plural, name] => (None, plural, Some(name)),
            ["namespaces", _, "status" | "finalize"] => return None,
            ["namespaces", namespace, plural] if has_watch_parameter => {
                (Some(namespace), plural, None)
            }
            [plural] if has_watch_parameter => (None, plural, None),
            _ => return None,
        };
        // Such a name would need escaping in a selector.
        if name.is_some_and(|name| name.contains(['%', ',', '=', '\\'])) {
            return None;
        }
        let scope = namespace.map(|name| format!("/namespaces/{name}")).unwrap_or_default();
        let resource = group.map_or(plural.to_owned(), |group| format!("{plural}.{group}"));
        Some(Self {
            path: format!("{group_path}{scope}/{plural}"),
            group_path,
            resource,
            plural,
            namespace,
            name,
        })
    }
}

/// The client's first choice that a watch can have, but in JSON.
fn negotiate(accept: Option<&HeaderValue>) -> Option<(Shape, HeaderValue)> {
    const TYPES: [&str; 7] = [
        "",
        "*/*",
        "application/*",
        "application/json",
        "application/vnd.kubernetes.protobuf",
        "application/cbor",
        "application/cbor-seq",
    ];
    let accept = accept.map_or(Some(""), |value| value.to_str().ok())?;
    accept.split(',').find_map(|choice| {
        let mut parts = choice.split(';').map(str::trim);
        parts.next().filter(|media_type| TYPES.contains(media_type))?;
        let parameter = |name| parts.clone().find_map(|part| part.strip_prefix(name));
        let (shape, kind) = match parameter("as=") {
            None => return Some((Shape::Object, HeaderValue::from_static("application/json"))),
            Some(kind @ "PartialObjectMetadata") if parameter("v=") == Some("v1") => {
                (Shape::Metadata, kind)
            }
            Some(kind @ "Table") => (Shape::Table, kind),
            Some(_) => return None,
        };
        let (group, version) = (parameter("g=")?, parameter("v=")?);
        Some((
            shape,
            format!("application/json;as={kind};g={group};v={version},application/json")
                .parse()
                .ok()?,
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(target: &str) -> Option<WatchRequest> {
        WatchRequest::parse(&Request::get(target).body(()).unwrap())
    }

    #[test]
    fn watches_are_told_from_other_requests() {
        for (target, path, fields) in [
            ("/api/v1/pods?watch=True", "/api/v1/pods", ""),
            ("/api/v1/namespaces/?watch", "/api/v1/namespaces", ""),
            (
                "/apis/apps/v1/namespaces/a/deployments?watch=1&fieldSelector=a%3Db",
                "/apis/apps/v1/namespaces/a/deployments",
                "a=b",
            ),
            (
                "/api/v1/watch/namespaces/a/pods/b?fieldSelector=c%3Dd",
                "/api/v1/namespaces/a/pods",
                "c=d,metadata.name=b",
            ),
            ("/api/v1/watch/namespaces/a", "/api/v1/namespaces", "metadata.name=a"),
        ] {
            let relay = parse(target).expect(target).relay;
            assert_eq!((&*relay.path, &*relay.field_selector), (path, fields));
        }
        for target in [
            "/api/v1/pods",
            "/api/v1/pods?watch=FALSE",
            "/api/v1/namespaces/a?watch=1",
            "/api/v1/namespaces/a/status?watch=1",
            "/api/v1/namespaces/a/pods/b/proxy/c?watch=1",
            "/api/v1/namespaces/../pods?watch=1",
            "/api/v1/watch/namespaces/a/pods/b,c=d",
            "/api/v1/pods?watch=1&timeoutSeconds=-1",
            "/api/v1/pods?watch=1&sendInitialEvents=true",
            "/apis/apps?watch=1",
        ] {
            assert!(parse(target).is_none(), "{target}");
        }
    }

    #[test]
    fn the_first_possible_shape_wins() {
        let shape =
            |accept| negotiate(Some(&HeaderValue::from_static(accept))).map(|choice| choice.0);
        assert_eq!(shape("application/vnd.kubernetes.protobuf, */*"), Some(Shape::Object));
        assert_eq!(
            shape("application/yaml, application/json; as=Table; v=v1; g=meta.k8s.io"),
            Some(Shape::Table)
        );
        assert_eq!(
            shape(
                "application/vnd.kubernetes.protobuf;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
            ),
            Some(Shape::Metadata)
        );
        assert_eq!(shape("application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"), None);
    }
}

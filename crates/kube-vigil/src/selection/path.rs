//! Builds URL paths from text that must stay text, and takes them apart again.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::{ApiKind, Result, error::invalid};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b':');

/// What a request's path names. Parts that it lacks are empty, and none is unescaped.
#[derive(Debug, PartialEq)]
pub(crate) struct Address<'a> {
    pub(crate) group: &'a str,
    pub(crate) version: &'a str,
    pub(crate) namespace: &'a str,
    pub(crate) plural: &'a str,
    pub(crate) name: &'a str,
    pub(crate) subresource: &'a str,
}

impl<'a> Address<'a> {
    /// There is none for a path outside the resources, such as `/version`.
    pub(crate) fn parse(target: &'a str) -> Option<Self> {
        let parts: Vec<&str> = target.split('?').next()?.split('/').collect();
        let (group, version, rest) = match parts[..] {
            ["", "api", version, ref rest @ ..] => ("", version, rest),
            ["", "apis", group, version, ref rest @ ..] => (group, version, rest),
            _ => return None,
        };
        let (namespace, rest) = match rest {
            ["namespaces", _] | ["namespaces", _, "status" | "finalize"] => ("", rest),
            ["namespaces", namespace, rest @ ..] => (*namespace, rest),
            _ => ("", rest),
        };
        let part = |index: usize| rest.get(index).copied().unwrap_or_default();
        let plural = *rest.first()?;
        Some(Self { group, version, namespace, plural, name: part(1), subresource: part(2) })
    }
}

/// The path of a group and version, such as `/apis/apps/v1`.
pub(crate) fn api_version(api_version: &str) -> Result<String> {
    Ok(match api_version.split_once('/') {
        None => format!("/api/{}", segment("API version", api_version)?),
        Some((group, version)) => {
            format!("/apis/{}/{}", segment("API group", group)?, segment("API version", version)?)
        }
    })
}

pub(crate) fn collection(kind: &ApiKind, namespace: Option<&str>) -> Result<String> {
    let (root, plural) = (api_version(kind.api_version())?, segment("plural", kind.plural())?);
    Ok(match namespace {
        Some(namespace) => {
            format!("{root}/namespaces/{}/{plural}", segment("namespace", namespace)?)
        }
        None => format!("{root}/{plural}"),
    })
}

/// `collection` is a path that is escaped already.
pub(crate) fn object(collection: &str, name: &str) -> Result<String> {
    Ok(format!("{collection}/{}", segment("name", name)?))
}

pub(crate) fn segment(what: &str, text: &str) -> Result<String> {
    check_segment(what, text)?;
    Ok(utf8_percent_encode(text, ESCAPED).to_string())
}

/// The rule that names of all kinds share. Escaping is not enough: servers decode `%2F`
/// and resolve `..` before they route.
pub(super) fn check_segment(what: &str, text: &str) -> Result<()> {
    let fault = match text {
        "" => "it is empty",
        "." | ".." => "it may not be \".\" or \"..\"",
        _ if text.contains(['/', '%']) => "it may not contain \"/\" or \"%\"",
        _ => return Ok(()),
    };
    Err(invalid(format!("invalid {what} {text:?}: {fault}")))
}

pub(super) fn check_namespace(namespace: &str) -> Result<()> {
    if namespace.len() <= 63 && is_dns_label(namespace) {
        return Ok(());
    }
    Err(invalid(format!(
        "invalid namespace {namespace:?}: it must be 1 to 63 lower-case letters, digits or \"-\", \
         with no \"-\" at either end"
    )))
}

pub(crate) fn is_dns_label(text: &str) -> bool {
    !text.is_empty()
        && text.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-')
        && !text.starts_with('-')
        && !text.ends_with('-')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_names_its_resource() {
        for (path, expected) in [
            (
                "/api/v1/namespaces/ci/pods/web/eviction?dryRun=",
                ["", "ci", "pods", "web", "eviction"],
            ),
            ("/apis/apps/v1/namespaces/ci/deployments", ["apps", "ci", "deployments", "", ""]),
            ("/api/v1/namespaces", ["", "", "namespaces", "", ""]),
            ("/api/v1/namespaces/ci", ["", "", "namespaces", "ci", ""]),
            ("/api/v1/namespaces/ci/status", ["", "", "namespaces", "ci", "status"]),
            ("/api/v1/nodes/one/status", ["", "", "nodes", "one", "status"]),
        ] {
            let [group, namespace, plural, name, subresource] = expected;
            let expected = Address { group, version: "v1", namespace, plural, name, subresource };
            assert_eq!(Address::parse(path), Some(expected), "{path}");
        }
        for path in ["/version", "/api/v1", "/apis/apps/v1"] {
            assert_eq!(Address::parse(path), None, "{path}");
        }
    }

    #[test]
    fn a_name_cannot_leave_its_segment() {
        assert_eq!(segment("name", "system:a b?c#é").unwrap(), "system:a%20b%3Fc%23%C3%A9");
        for name in ["", ".", "..", "a/b", "%2e%2e"] {
            assert!(segment("name", name).is_err(), "{name:?}");
        }
    }

    #[test]
    fn a_run_time_kind_cannot_either() {
        let path =
            |version, plural| collection(&ApiKind::namespaced(version, "X", plural), Some("n"));
        assert_eq!(path("apps/v1", "xs").unwrap(), "/apis/apps/v1/namespaces/n/xs");
        assert_eq!(path("v1", "xs").unwrap(), "/api/v1/namespaces/n/xs");
        for (version, plural) in [("a/v1/..", "xs"), ("/v1", "xs"), ("v1", "pods/log"), ("v1", "")]
        {
            assert!(path(version, plural).is_err(), "{version} {plural}");
        }
    }
}

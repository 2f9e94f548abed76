//! Builds URL paths from text that must stay text.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::{ApiKind, Result, error::invalid};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b':');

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

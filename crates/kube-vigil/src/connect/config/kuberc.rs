//! Which credential plugins the user's kubectl preferences allow to run.

use std::{io::ErrorKind::NotFound, path::Path};

use super::{
    Environment, Exec,
    document::{Node, decode_text, first_document, parse_tree},
};
use crate::{Result, error::misconfigured};

const KEYS: [&str; 6] = [
    "apiVersion",
    "kind",
    "aliases",
    "defaults",
    "credentialPluginPolicy",
    "credentialPluginAllowlist",
];

/// The plugin as it may be run, or why it may not. A policy that cannot be read allows nothing.
pub(in crate::connect) fn permit(plugin: &Exec, environment: &Environment) -> Result<Exec> {
    let Some(file) = environment.kuberc() else { return Ok(plugin.clone()) };
    let place = format!("kuberc {}", file.display());
    let bytes = match std::fs::read(&file) {
        Ok(bytes) => bytes,
        Err(error) if error.kind() == NotFound && environment.text("KUBERC").is_none() => {
            return Ok(plugin.clone());
        }
        Err(error) => {
            return Err(misconfigured(format!("cannot read {place}: {error}")).with_source(&error));
        }
    };
    let value = parse_tree(&bytes).map_err(|error| error.context(&place))?;
    let root = Node { value: &value, file: &file, place };
    if root.get("kind")?.text()?.is_some_and(|kind| kind != "Preference") {
        return Err(root.error("its kind is not Preference"));
    }
    let text = decode_text(&bytes);
    if text[first_document(&text).len()..].contains("credentialPlugin") {
        return Err(root.error("only its first document is read, so put the plugin policy there"));
    }
    for (key, _) in root.fields()?.iter().filter(|(key, _)| !KEYS.contains(&key.as_str())) {
        tracing::warn!("{}: the key {key:?} is unknown, and has no effect", root.place);
    }
    let (policy, allowlist) =
        (root.get("credentialPluginPolicy")?, root.get("credentialPluginAllowlist")?);
    let (entries, command) = (allowlist.items()?, plugin.command.display());
    match policy.text()?.as_deref() {
        None | Some("AllowAll") if entries.is_empty() => Ok(plugin.clone()),
        None | Some("AllowAll") => {
            Err(allowlist.error("it needs credentialPluginPolicy: Allowlist"))
        }
        Some("DenyAll") => Err(policy.error(&format!("DenyAll forbids the plugin {command}"))),
        Some("Allowlist") => find_listed(plugin, &entries)?
            .ok_or_else(|| allowlist.error(&format!("the plugin {command} is not on it"))),
        Some(_) => Err(policy.error("expected AllowAll, DenyAll or Allowlist")),
    }
}

/// An entry fits if it is the same text, or if both lead to the same path. Links are not followed.
fn find_listed(plugin: &Exec, entries: &[Node<'_>]) -> Result<Option<Exec>> {
    let found = which::which(&plugin.command).ok();
    for entry in entries {
        // kubectl 1.35 calls it `name`.
        let listed = entry.get("command")?.text()?.or(entry.get("name")?.text()?);
        let listed = listed.ok_or_else(|| entry.error("it names no command"))?;
        if Path::new(&listed) == plugin.command
            || (found.is_some() && which::which(&listed).ok() == found)
        {
            // By its full path, or a PATH in the plugin's own `env` could choose another program.
            let command = found.ok_or_else(|| {
                misconfigured(format!(
                    "the credential plugin {listed} is not found; install it, or check PATH"
                ))
            })?;
            return Ok(Some(Exec { command, ..plugin.clone() }));
        }
    }
    Ok(None)
}

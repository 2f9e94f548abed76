//! A package that takes the place of kubernetes-fluent-client, for programs such as Pepr whose
//! imports cannot be changed. It has the original under another name, and replaces its watcher.

use crate::package::npm_pack;
use crate::shell::root;
use anyhow::{Context, Result};
use serde_json::{Value, json};
use std::fs;
use std::path::{Path, PathBuf};
use testkit::Scratch;

const ORIGINAL: &str = "kubernetes-fluent-client-original";
const REPLACE: &str = "kube-vigil/fluent/replace";

/// The dependencies of `node/` must be installed.
pub fn pack(scratch: &Scratch, dist: &Path) -> Result<PathBuf> {
    let original = root().join("node/node_modules/kubernetes-fluent-client");
    let theirs: Value = fs::read_to_string(original.join("package.json"))?.parse()?;
    let version = theirs["version"].as_str().context("the original has no version")?;
    let dir = scratch.fresh("alias");
    // The original has no map of exports, so programs import any of its modules.
    for folder in ["dist", "dist/fluent"] {
        fs::create_dir_all(dir.join(folder))?;
        for entry in fs::read_dir(original.join(folder))? {
            let name = entry?.file_name().display().to_string();
            let Some(stem) = name.strip_suffix(".js") else { continue };
            let module = format!("{folder}/{stem}");
            let all = format!("export * from \"{ORIGINAL}/{module}.js\";\n");
            fs::write(dir.join(format!("{module}.d.ts")), &all)?;
            fs::write(dir.join(format!("{module}.js")), all + &replacements(&module))?;
        }
    }
    let manifest = json!({
        "name": "@kube-vigil/kubernetes-fluent-client", "version": version, "license": env!("CARGO_PKG_LICENSE"),
        "description": "kubernetes-fluent-client with the watcher of kube-vigil",
        "type": "module", "main": "dist/index.js",
        "dependencies": {ORIGINAL: format!("npm:kubernetes-fluent-client@{version}")},
        "peerDependencies": {"kube-vigil": env!("CARGO_PKG_VERSION")},
        "peerDependenciesMeta": {"kube-vigil": {"optional": true}},
    });
    fs::write(dir.join("package.json"), format!("{manifest:#}\n"))?;
    npm_pack(&dir, dist)
}

fn replacements(module: &str) -> String {
    let name = match module {
        "dist/index" | "dist/fluent/index" => "K8s",
        "dist/fluent/watch" => "Watcher",
        _ => return String::new(),
    };
    format!(
        "import * as original from \"{ORIGINAL}\";\n\
         import {{ replaceWatcher }} from \"{REPLACE}\";\n\
         export const {{ {name} }} = replaceWatcher(original, import.meta.resolve(\"{ORIGINAL}\"));\n"
    )
}

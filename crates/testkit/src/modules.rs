//! Kubernetes' Go modules, where Go keeps them.

use crate::go;
use anyhow::{Context, Result, ensure};
use std::path::PathBuf;

/// The releases of k8s.io/api that the protobuf table covers, newest first.
pub const API_RELEASES: [&str; 14] = [
    "v0.38.0", "v0.37.4", "v0.36.8", "v0.35.12", "v0.34.3", "v0.33.13", "v0.32.13", "v0.31.14",
    "v0.30.14", "v0.29.4", "v0.28.6", "v0.27.4", "v0.26.9", "v0.25.3",
];

/// Downloads those releases of these modules, such as `k8s.io/api`, and gives Go's module cache.
pub fn download_releases(modules: &[&str]) -> Result<PathBuf> {
    let cache = go()?.args(["env", "GOMODCACHE"]).output().context("cannot run go")?.stdout;
    let cache = PathBuf::from(String::from_utf8(cache)?.trim());
    let wanted =
        modules.iter().flat_map(|it| API_RELEASES.map(|version| format!("{it}@{version}")));
    let wanted: Vec<_> = wanted.collect();
    // Go reports a release that it is too old to compile, but downloads it, and we only read it.
    let output =
        go()?.args(["mod", "download"]).args(&wanted).current_dir(std::env::temp_dir()).output()?;
    for release in wanted {
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(cache.join(&release).is_dir(), "cannot download {release}: {complaint}");
    }
    Ok(cache)
}

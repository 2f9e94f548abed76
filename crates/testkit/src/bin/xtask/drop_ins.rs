//! Our stand-ins for three of the peers. They are called as the peers are.

use crate::peers::Driver;
use crate::shell;
use anyhow::{Context, Result};
use testkit::{Node, Python};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DropIn {
    /// `kube-vigil/client-node`
    Informer,
    /// `kube-vigil/fluent`
    Watcher,
    /// `kube_vigil.kubernetes`
    Python,
}

impl DropIn {
    pub const ALL: [Self; 3] = [Self::Informer, Self::Watcher, Self::Python];

    pub fn name(self) -> &'static str {
        match self {
            Self::Informer => "node-informer",
            Self::Watcher => "node-watcher",
            Self::Python => "python-watch",
        }
    }

    pub fn build(self, release: bool) -> Result<Driver> {
        if self == Self::Python {
            return in_python("drop-in", release);
        }
        let node = Node::locate()?;
        let package = node.build_package(&shell::build_addon(release)?)?;
        let script = if self == Self::Informer { "informer.mts" } else { "watcher.mts" };
        Ok(Driver::of_script(node.program, package.join("drivers").join(script)))
    }
}

/// One mode of `python/drivers/driver.py`, on the installed wheel.
pub fn in_python(mode: &'static str, release: bool) -> Result<Driver> {
    let addon = shell::build_addon(release)?;
    let installed =
        Python::install_wheel(addon.parent().context("the addon lies in a directory")?)?;
    let script = shell::root().join("python/drivers/driver.py");
    let driver = Driver::of_script(Python::current()?.program, script);
    Ok(Driver { python: Some((mode, installed)), ..driver })
}

//! The npm package's stand-ins for two of the peers. They are called as the peers are.

use crate::peers::Driver;
use crate::shell;
use anyhow::Result;
use testkit::Node;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DropIn {
    /// `kube-vigil/client-node`
    Informer,
    /// `kube-vigil/fluent`
    Watcher,
}

impl DropIn {
    pub const ALL: [Self; 2] = [Self::Informer, Self::Watcher];

    pub fn name(self) -> &'static str {
        match self {
            Self::Informer => "node-informer",
            Self::Watcher => "node-watcher",
        }
    }

    pub fn build(self, release: bool) -> Result<Driver> {
        let node = Node::locate()?;
        let package = node.build_package(&shell::build_addon(release)?)?;
        let script = if self == Self::Informer { "informer.mts" } else { "watcher.mts" };
        Ok(Driver { program: node.program, script: Some(package.join("drivers").join(script)) })
    }
}

//! The objects as a drop-in's program has taken them, each as JSON.

use kube_vigil_host as host;
use napi_derive::napi;

#[napi]
#[derive(Default)]
pub struct Mirror(pub(crate) host::Mirror);

#[napi]
impl Mirror {
    #[napi(constructor, catch_unwind)]
    pub fn new() -> Self {
        Self::default()
    }

    #[napi(catch_unwind)]
    pub fn get(&self, namespace: String, name: String) -> Option<String> {
        self.0.get(&namespace, &name)
    }

    #[napi(catch_unwind)]
    pub fn list(&self) -> Vec<String> {
        self.0.list()
    }

    #[napi(catch_unwind)]
    pub fn version(&self) -> Option<String> {
        self.0.version()
    }
}

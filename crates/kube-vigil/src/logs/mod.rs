//! Reads containers' logs, and follows them through faults, restarts and new pods.

mod container;
mod entries;
mod line;
mod pod;
mod pods;
mod position;
mod relay;
mod request;

use std::{collections::BTreeMap, time::Duration};

use http::Method;

pub use self::{
    line::LogLine,
    relay::{LogRelay, LogRequest},
};
pub(crate) use self::{
    line::{End, LineReader, Origin, Read},
    pod::{Containers, Pod},
    pods::follow,
};
use crate::{
    Client, Result,
    call::Call,
    selection::{path, workload::pod_kind},
};

/// News for people. The command shows it, though its level is only INFO.
pub const LOG_TARGET: &str = "kube_vigil::logs";

/// Which part of which logs to read.
#[derive(Clone, Debug, Default)]
pub(crate) struct Options {
    pub(crate) containers: Containers,
    /// As the API names them.
    pub(crate) parameters: BTreeMap<&'static str, String>,
    pub(crate) start_timeout: Option<Duration>,
}

impl Origin {
    pub(crate) fn pod_path(&self) -> Result<String> {
        let pods = path::collection(&pod_kind(), Some(&self.namespace))?;
        path::object(&pods, &self.pod)
    }

    pub(crate) fn call(
        &self,
        client: &Client,
        parameters: &BTreeMap<&str, String>,
    ) -> Result<Call> {
        let call = Call::new(client, Method::GET, self.pod_path()? + "/log");
        let call = call.accept("application/json, */*").param("container", &self.container);
        Ok(parameters.iter().fold(call, |call, (name, value)| call.param(name, value)))
    }
}

//! Asks the API server for a container's log.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use http::{HeaderMap, Method};

use super::{
    line::Origin,
    reader::{Body, LogOptions},
};
use crate::{
    Client, Result,
    call::Call,
    selection::{path, workload::pod_kind},
};

impl Origin {
    pub(super) fn pod_path(&self) -> Result<String> {
        let pods = path::collection(&pod_kind(), Some(&self.namespace))?;
        path::object(&pods, &self.pod)
    }

    /// `held` is dropped with the body. Only the head has a deadline.
    pub(super) async fn open(
        &self,
        client: &Client,
        options: LogOptions,
        (headers, timeout): (&HeaderMap, Duration),
        held: impl Send + 'static,
    ) -> Result<Body> {
        let switch = |is_on: bool| is_on.then(|| "true".to_owned());
        let parameters = [
            ("container", Some(self.container.clone())),
            ("follow", switch(options.follow)),
            ("previous", switch(options.previous)),
            ("timestamps", switch(options.timestamps)),
            ("tailLines", options.tail_lines.map(|it| it.to_string())),
            ("sinceSeconds", options.since_seconds.map(|it| it.to_string())),
            ("sinceTime", options.since_time.map(|it| format!("{it:.0}"))),
            ("insecureSkipTLSVerifyBackend", switch(options.insecure_skip_tls_verify_backend)),
        ];
        let mut call = Call::new(client, Method::GET, self.pod_path()? + "/log")
            .accept("application/json, */*");
        for (name, value) in parameters {
            call = call.param(name, &value.unwrap_or_default());
        }
        call.headers.extend(headers.clone());
        (call.retries, call.timeout) = (false, timeout);
        let mut reply = call.open().await?;
        reply.lift_deadline();
        let next = |(mut reply, held): (crate::call::Reply, _)| async {
            Ok(reply.chunk().await?.map(|chunk| (chunk, (reply, held))))
        };
        Ok(stream::try_unfold((reply, held), next).boxed())
    }
}

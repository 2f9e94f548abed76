//! Configuration, credentials, TLS and the pool. kubectl is the oracle for what must work.

mod certificates;
mod kubeconfigs;
#[cfg(unix)]
mod plugins;
mod pool;
mod proxies;
mod rotation;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Stdio,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http_body_util::BodyExt;
use kube_vigil::{Client, ClientBuilder, Error};
use serde_json::{Value, json};
use testkit::{ControlPlane, User, soon};

/// No test user may read this, and the refusal says who asked.
const FORBIDDEN: &str = "/api/v1/nodes";

/// A directory with a kubeconfig, and the variables and flags to use it with.
struct Setup<'a> {
    plane: &'a ControlPlane,
    user: User,
    dir: PathBuf,
    variables: Vec<(String, String)>,
    flags: Vec<(&'static str, String)>,
}

impl Setup<'static> {
    async fn new() -> Self {
        Setup::on(ControlPlane::shared().await)
    }
}

impl<'a> Setup<'a> {
    fn on(plane: &'a ControlPlane) -> Self {
        let dir = plane.scratch().fresh("setup");
        let mut setup =
            Self { plane, user: plane.user(), dir, variables: Vec::new(), flags: Vec::new() };
        setup.variable("HOME", setup.path("home"));
        setup.variable("KUBECONFIG", setup.path("config"));
        setup.write("ca.crt", plane.authority().pem());
        setup.configure(json!({}), json!({}));
        setup
    }

    fn path(&self, name: &str) -> String {
        self.dir.join(name).to_str().unwrap().to_owned()
    }

    /// Replaces the file in one step.
    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        let (path, draft) = (self.dir.join(name), self.dir.join("draft"));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&draft, contents).unwrap();
        fs::rename(draft, path).unwrap();
    }

    fn variable(&mut self, name: &str, value: impl Into<String>) {
        self.variables.retain(|(other, _)| other != name);
        self.variables.push((name.into(), value.into()));
    }

    /// A working kubeconfig, with `cluster` merged in and with `user` instead unless that is `{}`.
    fn kubeconfig(&self, cluster: Value, user: Value) -> Value {
        let mut config = self.plane.kubeconfig_json(self.plane.addr(), &self.user.token);
        for (key, value) in cluster.as_object().unwrap() {
            config["clusters"][0]["cluster"][key] = value.clone();
        }
        if user != json!({}) {
            config["users"][0]["user"] = user;
        }
        config
    }

    fn configure(&self, cluster: Value, user: Value) {
        self.write("config", self.kubeconfig(cluster, user).to_string());
    }

    fn builder(&self) -> ClientBuilder {
        let builder =
            self.flags.iter().fold(Client::builder(), |builder, (flag, value)| match *flag {
                "kubeconfig" => builder.kubeconfig(value),
                "context" => builder.context(value),
                "cluster" => builder.cluster(value),
                "user" => builder.user(value),
                "server" => builder.server(value),
                "token" => builder.token(value),
                "certificate-authority" => builder.certificate_authority(value),
                "client-certificate" => builder.client_certificate(value),
                "client-key" => builder.client_key(value),
                "tls-server-name" => builder.tls_server_name(value),
                "insecure-skip-tls-verify" => builder.insecure_skip_tls_verify(value == "true"),
                "as" => builder.impersonate(value),
                other => panic!("no such flag: {other}"),
            });
        builder.environment(self.variables.clone()).service_account(self.dir.join("account"))
    }

    async fn client(&self) -> Client {
        self.builder().build().await.unwrap()
    }

    async fn ours(&self) -> Result<String, Error> {
        whoami(&self.builder().build().await?).await
    }

    /// What kubectl says about [`FORBIDDEN`].
    async fn kubectl(&self) -> String {
        let mut command = self.plane.command(self.plane.kubectl(), Path::new(""));
        command
            .envs(self.variables.iter().cloned())
            .args(["get", "--raw", FORBIDDEN])
            .stdin(Stdio::null());
        command.args(self.flags.iter().map(|(flag, value)| format!("--{flag}={value}")));
        let output = soon("kubectl", tokio::process::Command::from(command).output()).await;
        String::from_utf8_lossy(&output.unwrap().stderr).into_owned()
    }

    async fn both_reach_as(&self, case: &str, name: &str) {
        let (ours, theirs) = tokio::join!(self.ours(), self.kubectl());
        assert_eq!(named_user(&theirs), Some(name), "{case}: kubectl said {theirs}");
        assert_eq!(ours.unwrap_or_else(|error| panic!("{case}: {error}")), name, "{case}");
    }

    async fn both_reach(&self, case: &str) {
        self.both_reach_as(case, &self.user.name).await;
    }

    /// Our message must hold all of `words`, and no credential.
    async fn both_refuse(&self, case: &str, words: &[&str]) -> Error {
        let (ours, theirs) = tokio::join!(self.ours(), self.kubectl());
        assert_eq!(named_user(&theirs), None, "{case}: kubectl got through");
        let error = ours.expect_err(case);
        let message = format!("{error:?}");
        assert!(words.iter().all(|word| message.contains(word)), "{case}: {message}");
        assert!(!message.contains(self.plane.token()), "{case}: {message}");
        error
    }
}

async fn get(client: &Client, path: &str) -> Result<(u16, String), Error> {
    let request = http::Request::get(path).body(Bytes::new()).unwrap();
    let (head, body) = soon("an answer", client.transport().send(request)).await?.into_parts();
    Ok((
        head.status.as_u16(),
        String::from_utf8_lossy(&body.collect().await?.to_bytes()).into_owned(),
    ))
}

/// The user's name as the server sees it, or else the status code.
async fn whoami(client: &Client) -> Result<String, Error> {
    let (code, body) = get(client, FORBIDDEN).await?;
    Ok(named_user(&body.replace("\\\"", "\"")).map_or(code.to_string(), str::to_owned))
}

fn named_user(refusal: &str) -> Option<&str> {
    refusal.split_once("User \"")?.1.split('"').next()
}

fn base64(text: impl AsRef<[u8]>) -> String {
    BASE64_STANDARD.encode(text)
}

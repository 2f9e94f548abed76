//! Credential plugins and the OIDC provider.

use std::{fs, os::unix::fs::PermissionsExt, process::Command, time::Duration};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use futures_util::future::join_all;
use kube_vigil::ErrorKind;
use serde_json::{Value, json};
use testkit::{Proxy, Reply, eventually};

use super::{Setup, base64, whoami};

const V1: &str = "client.authentication.k8s.io/v1";

impl Setup<'_> {
    /// Installs a plugin that logs its run, runs `script`, and prints the file `answer`.
    pub(super) fn plugin(&self, script: &str) -> Value {
        let text = format!(
            "#!/bin/sh\ncd '{}'\necho \"$KUBERNETES_EXEC_INFO\" | tr -d '\\n' >>runs\necho >>runs\n{script}\ncat answer\n",
            self.path("")
        );
        // Written by another process: ours could leak the open file to a fork, and make it busy.
        self.write("plugin.txt", text);
        fs::create_dir_all(self.path("bin")).unwrap();
        assert!(
            Command::new("cp")
                .args([self.path("plugin.txt"), self.path("bin/plugin")])
                .status()
                .unwrap()
                .success()
        );
        fs::set_permissions(self.path("bin/plugin"), fs::Permissions::from_mode(0o755)).unwrap();
        self.write("runs", "");
        self.answer(json!({"token": self.user.token}));
        json!({"exec": {"apiVersion": V1, "command": "./bin/plugin", "interactiveMode": "Never"}})
    }

    pub(super) fn answer(&self, status: Value) {
        self.write(
            "answer",
            json!({"kind": "ExecCredential", "apiVersion": V1, "status": status}).to_string(),
        );
    }

    fn runs(&self) -> Vec<Value> {
        fs::read_to_string(self.path("runs"))
            .unwrap()
            .lines()
            .map(|it| serde_json::from_str(it).unwrap())
            .collect()
    }
}

#[tokio::test]
async fn a_plugin_is_told_what_kubectl_tells_it() {
    let mut setup = Setup::new().await;
    let mut user = setup.plugin(r#"[ "$1|$2|$REGION" = 'a b|$c|north' ] || exit 1"#);
    for (key, value) in [
        ("command", json!("../bin/plugin")),
        ("args", json!(["a b", "$c"])),
        ("env", json!([{"name": "REGION", "value": "north"}])),
        ("provideClusterInfo", json!(true)),
        ("interactiveMode", json!("IfAvailable")),
    ] {
        user["exec"][key] = value;
    }
    let extensions =
        json!([{"name": "client.authentication.k8s.io/exec", "extension": {"audience": "x"}}]);
    let config =
        setup.kubeconfig(json!({"extensions": extensions, "tls-server-name": "localhost"}), user);
    setup.write("nested/config", config.to_string());
    setup.variable("KUBECONFIG", setup.path("nested/config"));
    assert_eq!(setup.ours().await.unwrap(), setup.user.name);
    assert!(setup.kubectl().await.contains(&setup.user.name));
    let runs = setup.runs();
    assert_eq!((runs.len(), &runs[0]), (2, &runs[1]));
}

#[tokio::test]
async fn a_kuberc_decides_which_plugins_run() {
    let mut setup = Setup::new().await;
    setup.configure(json!({}), setup.plugin(""));
    setup.variable("HOME", setup.path("home"));
    let policy = |name: &str| format!("kind: Preference\ncredentialPluginPolicy: {name}\n");
    let allow =
        |entry: &str| format!("{}credentialPluginAllowlist: [{entry}]", policy("Allowlist"));
    for (kuberc, refusal) in [
        (String::new(), None),
        (policy("AllowAll"), None),
        (allow(&format!("{{name: '{}'}}", setup.path("bin/plugin"))), None),
        (allow(&format!("{{command: '{}'}}", setup.path("bin/plugin"))), None),
        (allow("{name: plugin}"), Some("is not on it")),
        (allow(""), Some("is not on it")),
        (policy("denyall"), Some("expected AllowAll")),
        (format!("---\n# note\n---\n{}", policy("DenyAll")), Some("first document")),
        ("a: [".into(), Some("not valid YAML")),
        (format!("\u{feff}{}", policy("DenyAll").replace('\n', "\r\n")), Some("DenyAll forbids")),
    ] {
        setup.write("home/.kube/kuberc", &kuberc);
        setup.write("runs", "");
        match (setup.builder().obey_kuberc().build().await, refusal) {
            (Ok(_), None) => assert_eq!(setup.runs().len(), 1),
            (Err(error), Some(words)) => {
                assert!(error.to_string().contains(words), "{kuberc}: {error}");
                assert_eq!(setup.runs().len(), 0);
            }
            (outcome, _) => panic!("{kuberc}: {outcome:?}"),
        }
    }
    setup.builder().build().await.expect("the library obeys only when asked");
    setup.variable("KUBERC", "off");
    setup.builder().obey_kuberc().build().await.unwrap();
    setup.variable("KUBERC", setup.path("missing"));
    let error = setup.builder().obey_kuberc().build().await.unwrap_err();
    assert!(error.to_string().contains("cannot read kuberc"), "{error}");
}

#[tokio::test]
async fn plugins_in_the_styles_of_the_clouds() {
    let mut setup = Setup::new().await;
    let beta = "client.authentication.k8s.io/v1beta1";
    let status =
        json!({"token": setup.user.token, "expirationTimestamp": "2999-01-01T00:00:00.5+01:00"});
    setup.write(
        "answer",
        format!(
            "{:#}",
            json!({"kind": "ExecCredential", "apiVersion": beta, "spec": {}, "status": status})
        ),
    );
    let exec =
        json!({"apiVersion": beta, "command": "cat", "args": [setup.path("answer")], "env": null});
    setup.configure(json!({}), json!({"exec": exec}));
    setup.both_reach("v1beta1, from PATH").await;

    setup.configure(json!({}), setup.plugin("sleep 3 2>/dev/null &"));
    let identity = setup.plane.authority().client("from-plugin", "none");
    setup.answer(
        json!({"clientCertificateData": identity.certificate, "clientKeyData": identity.key}),
    );
    setup.both_reach_as("a certificate, and a helper left behind", "from-plugin").await;

    setup.configure(json!({}), setup.plugin("exit 1"));
    setup.flags = vec![("token", setup.user.token.clone())];
    setup.both_reach("--token keeps the plugin from running").await;
}

#[tokio::test]
async fn failing_plugins_are_explained_and_not_quoted() {
    let setup = Setup::new().await;
    let token = &setup.user.token;
    for (script, words) in [
        ("cat answer; exit 3".into(), "exit status: 3"),
        (format!("echo {token}; exit"), "not an ExecCredential"),
        (r#"echo '{"status": {}}'; exit"#.into(), "neither a token"),
        ("sed s,/v1,/v1beta1, answer; exit".into(), "apiVersion"),
    ] {
        setup.configure(json!({}), setup.plugin(&script));
        let error = setup.both_refuse(&script, &[words, "bin/plugin", "user \"test\""]).await;
        assert_eq!(error.kind(), ErrorKind::Credentials);
    }
    let mut user = setup.plugin("yes");
    setup.configure(json!({}), user.clone());
    assert!(setup.ours().await.unwrap_err().to_string().contains("1 MiB"));
    user["exec"]["command"] = json!("kube-vigil-no-such-plugin");
    user["exec"]["installHint"] = json!("Ask your admin.");
    setup.configure(json!({}), user);
    setup.both_refuse("not installed", &["not found", "Ask your admin."]).await;
}

#[tokio::test]
async fn one_run_serves_all_callers_whatever_the_expiry() {
    let setup = Setup::new().await;
    for expiry in [
        json!(null),
        json!("2001-01-01T00:00:00Z"),
        json!("0001-01-01T00:00:00Z"),
        json!("9999-01-01T00:00:00Z"),
    ] {
        setup.configure(json!({}), setup.plugin(""));
        setup.answer(json!({"token": "revoked", "expirationTimestamp": expiry}));
        let client = setup.client().await;
        setup.answer(json!({"token": setup.user.token, "expirationTimestamp": expiry}));
        for _ in 0..2 {
            for name in join_all((0..10).map(|_| whoami(&client))).await {
                assert_eq!(name.unwrap(), setup.user.name);
            }
        }
        assert_eq!(setup.runs().len(), 2, "{expiry}");
    }
}

#[tokio::test]
async fn a_credential_is_renewed_as_it_expires_and_kept_if_that_fails() {
    let setup = Setup::new().await;
    setup.configure(json!({}), setup.plugin("[ -e broken ] && exit 1"));
    let expiry = jiff::Timestamp::now() + Duration::from_secs(4);
    setup.answer(json!({"token": setup.user.token, "expirationTimestamp": expiry.to_string()}));
    let client = setup.client().await;

    setup.write("broken", "");
    eventually("a failed renewal", async || {
        assert_eq!(whoami(&client).await.unwrap(), setup.user.name);
        setup.runs().len() > 1
    })
    .await;
    let next = setup.plane.user();
    setup.answer(json!({"token": next.token}));
    fs::remove_file(setup.path("broken")).unwrap();
    eventually("the new token", async || whoami(&client).await.unwrap() == next.name).await;
}

#[tokio::test]
async fn a_hung_plugin_ends_with_its_caller_or_its_deadline() {
    let setup = Setup::new().await;
    setup.configure(
        json!({}),
        setup.plugin("[ -e hang ] && echo $$ >draft-pid && mv draft-pid pid && exec sleep 600"),
    );
    setup.answer(json!({"token": "revoked"}));
    let client = setup.client().await;
    setup.write("hang", "");
    let started = async || {
        eventually("the plugin to start", async || fs::exists(setup.path("pid")).unwrap()).await;
        let pid = fs::read_to_string(setup.path("pid")).unwrap().trim().to_owned();
        fs::remove_file(setup.path("pid")).unwrap();
        pid
    };
    let pid = tokio::select! {
        outcome = whoami(&client) => panic!("{outcome:?}"),
        pid = started() => pid,
    };
    let is_alive = || {
        Command::new("sh").args(["-c", "kill -0 $0 2>/dev/null", &pid]).status().unwrap().success()
    };
    eventually("the plugin to end", async || !is_alive()).await;

    let skip_ahead = async {
        started().await;
        tokio::time::pause();
    };
    let (outcome, ()) = tokio::join!(setup.builder().build(), skip_ahead);
    assert!(outcome.unwrap_err().to_string().contains("no answer"));
}

fn id_token(subject: &str, expiry: i64) -> String {
    format!(
        "e30.{}.c2ln",
        BASE64_URL_SAFE_NO_PAD.encode(json!({"sub": subject, "exp": expiry}).to_string())
    )
}

#[tokio::test]
async fn oidc_tokens_are_renewed_and_saved_for_kubectl() {
    let setup = Setup::new().await;
    // One stand-in is the issuer, and a gateway that turns the current ID token into a real one.
    let proxy = Proxy::start(setup.plane);
    let url = format!("https://{}", proxy.addr());
    let accept = |refresh: &'static str, subject: &'static str| {
        let (url, real, id_token) =
            (url.clone(), setup.user.token.clone(), id_token(subject, 1 << 33));
        proxy.script(move |mut call| {
            let (url, real, id_token) = (url.clone(), real.clone(), id_token.clone());
            async move {
                let request = &mut call.request;
                let form = String::from_utf8_lossy(&request.body);
                let is_valid = form.contains(&format!("refresh_token={refresh}&"))
                    && form.contains("client_secret=s%26");
                match &*request.path {
                    "/.well-known/openid-configuration" => Reply::new(
                        200,
                        json!({"token_endpoint": format!("{url}/token")}).to_string(),
                    ),
                    "/token" if is_valid => Reply::new(
                        200,
                        json!({"id_token": id_token, "refresh_token": format!("after-{subject}")})
                            .to_string(),
                    ),
                    "/token" => Reply::new(
                        400,
                        json!({"error": "invalid_grant", "error_description": form}).to_string(),
                    ),
                    _ if request.header("authorization") != Some(&format!("Bearer {id_token}")) => {
                        Reply::status(401, "Unauthorized")
                    }
                    _ => {
                        request
                            .headers
                            .insert("authorization", format!("Bearer {real}").parse().unwrap());
                        call.forward().await
                    }
                }
            }
        });
    };
    let config = json!({
        "idp-issuer-url": url, "idp-certificate-authority-data": base64(setup.plane.authority().pem()),
        "client-id": "id", "client-secret": "s&", "id-token": id_token("old", 1), "refresh-token": "initial",
    });
    let config = setup.kubeconfig(
        json!({"server": url}),
        json!({"auth-provider": {"name": "oidc", "config": config}}),
    );
    setup.write("config", format!("# mine\n{config}"));

    accept("initial", "first");
    let client = setup.client().await;
    assert_eq!(whoami(&client).await.unwrap(), setup.user.name);
    accept("after-first", "second");
    assert_eq!(whoami(&client).await.unwrap(), setup.user.name);
    setup.both_reach("with the saved token").await;
    let saved = fs::read_to_string(setup.path("config")).unwrap();
    assert!(saved.starts_with("# mine\n") && saved.contains("\"after-second\""));

    accept("another", "third");
    let error = whoami(&client).await.unwrap_err().to_string();
    assert!(error.contains("invalid_grant") && !error.contains("after-second"), "{error}");

    // With no id-token in the file, only the refresh token is saved. That asks for no renewal.
    let mut config = config;
    config["users"][0]["user"]["auth-provider"]["config"]
        .as_object_mut()
        .unwrap()
        .remove("id-token");
    setup.write("config", config.to_string());
    accept("initial", "fourth");
    let client = setup.client().await;
    let renewals = || proxy.requests().iter().filter(|seen| seen.path == "/token").count();
    let before = renewals();
    tokio::time::sleep(Duration::from_secs(6)).await;
    assert_eq!((whoami(&client).await.unwrap(), renewals()), (setup.user.name.clone(), before));
}

#[tokio::test]
async fn a_slow_login_outlasts_the_attempts_of_a_watch_and_is_named_as_the_cause() {
    let setup = Setup::new().await;
    let user = setup.plugin("while [ -e logging-in ]; do sleep 0.1; done");
    setup.answer(json!({"token": "expired"}));
    setup.configure(json!({}), user);
    let namespaces = setup.client().await.kind::<k8s_openapi::api::core::v1::Namespace>();

    setup.write("logging-in", "");
    setup.answer(json!({"token": setup.plane.token()}));
    let watch = namespaces.named("default").max_staleness(Duration::from_secs(5)).watch();
    crate::stage::hear(&mut watch.notices(), "still waiting for the credentials").await;
    fs::remove_file(setup.path("logging-in")).unwrap();
    crate::stage::Consumer::synced(watch).await;
    assert_eq!(setup.runs().len(), 2);
}

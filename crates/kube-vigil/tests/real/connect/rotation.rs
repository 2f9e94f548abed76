//! A running watch outlives each kind of credential.

use std::net::SocketAddr;

use k8s_openapi::api::core::v1::ConfigMap;
use kube_vigil::{Client, Event, Watch};
use serde_json::json;
use testkit::{
    Admin, Authority, ControlPlane, Proxy, Relay, Replay, Reply, Writer, configmap, eventually,
    path, soon,
};

use super::{Setup, base64, whoami};

/// A watch, and writes for it to miss.
struct Running {
    watch: Watch<ConfigMap>,
    replay: Replay,
    writer: Writer,
    admin: Admin,
    collection: String,
}

impl Running {
    async fn start(plane: &ControlPlane, client: &Client) -> Self {
        let admin = plane.admin();
        let namespace = admin.namespace().await;
        let watch = client.kind::<ConfigMap>().in_namespace(&namespace).watch();
        let writer = Writer::configmaps(&admin, &namespace);
        let mut running = Self {
            watch,
            replay: Replay::new(),
            writer,
            admin,
            collection: path("configmaps", &namespace),
        };
        running.catch_up().await;
        running
    }

    async fn catch_up(&mut self) {
        self.writer.advance(3).await;
        let marker = format!("marker-{}", self.writer.writes());
        self.admin.create(&self.collection, &configmap(&marker, "")).await;
        follow(&mut self.watch, &mut self.replay, &marker).await;
    }

    async fn finish(mut self) {
        self.writer.stop().await;
        self.admin.create(&self.collection, &configmap("end", "")).await;
        follow(&mut self.watch, &mut self.replay, "end").await;
        assert_eq!(self.replay.state(), &self.admin.state(&self.collection).await);
    }
}

async fn follow(watch: &mut Watch<ConfigMap>, replay: &mut Replay, until: &str) {
    let mut synced = watch.monitor().health().synced;
    while !(synced && replay.state().contains_key(until)) {
        let (kind, id) = match soon(until, watch.next()).await.unwrap().unwrap() {
            Event::Added { object, .. } => ("ADDED", object.id().clone()),
            Event::Modified { object, .. } => ("MODIFIED", object.id().clone()),
            Event::Deleted { id, inferred, .. } => {
                assert!(!inferred, "the watch had to list again");
                ("DELETED", id)
            }
            _ => {
                synced = true;
                continue;
            }
        };
        replay.apply(kind, id.name(), id.uid(), id.resource_version());
    }
}

fn at(addr: SocketAddr) -> serde_json::Value {
    json!({"server": format!("https://{addr}")})
}

/// Has the proxy refuse every token but a new one, which it returns.
fn revoke_tokens(plane: &ControlPlane, proxy: &Proxy) -> String {
    let token = plane.superuser().token;
    let header = format!("Bearer {token}");
    proxy.script(move |call| {
        let is_valid = call.request.header("authorization") == Some(&header);
        async move { if is_valid { call.forward().await } else { Reply::status(401, "Unauthorized") } }
    });
    token
}

#[tokio::test]
async fn tokens_in_files_kubeconfigs_and_plugins() {
    let setup = Setup::new().await;
    let proxy = Proxy::start(setup.plane);
    let in_file = |token: &str| {
        setup.write("token", format!("{token}\n"));
        setup.configure(at(proxy.addr()), json!({"tokenFile": "token"}));
    };
    let inline = |token: &str| setup.configure(at(proxy.addr()), json!({"token": token}));
    let mut ways: Vec<&dyn Fn(&str)> = vec![&in_file, &inline];
    #[cfg(unix)]
    let by_plugin = |token: &str| {
        setup.configure(at(proxy.addr()), setup.plugin(""));
        setup.answer(json!({"token": token}));
    };
    #[cfg(unix)]
    ways.push(&by_plugin);

    for install in ways {
        install(&revoke_tokens(setup.plane, &proxy));
        let mut running = Running::start(setup.plane, &setup.client().await).await;
        install(&revoke_tokens(setup.plane, &proxy));
        proxy.disconnect();
        running.catch_up().await;
        running.finish().await;
    }
}

#[tokio::test]
async fn a_token_that_comes_with_another_server_or_an_impersonation_is_not_taken() {
    let setup = Setup::new().await;
    let proxy = Proxy::start(setup.plane);
    setup.configure(at(proxy.addr()), json!({"token": revoke_tokens(setup.plane, &proxy)}));
    let client = setup.client().await;
    let token = revoke_tokens(setup.plane, &proxy);
    for (server, user, answer) in [
        (setup.plane.addr(), json!({"token": token}), "401"),
        (proxy.addr(), json!({"token": token, "as": "reader"}), "401"),
        (proxy.addr(), json!({"token": token}), "200"),
    ] {
        setup.configure(at(server), user);
        assert_eq!(whoami(&client).await.unwrap(), answer);
    }
}

#[cfg(unix)]
#[tokio::test]
async fn a_service_account_token_swapped_as_the_kubelet_does() {
    let mut setup = Setup::new().await;
    let (admin, relay) = (setup.plane.admin(), Relay::start(setup.plane.addr()));
    let namespace = admin.namespace().await;
    let (accounts, secrets) = (path("serviceaccounts", &namespace), path("secrets", &namespace));
    admin.create(&accounts, &json!({"metadata": {"name": "app"}})).await;
    let binding = json!({
        "metadata": {"name": namespace},
        "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"},
        "subjects": [{"kind": "ServiceAccount", "name": "app", "namespace": namespace}],
    });
    admin.create("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", &binding).await;
    setup.variable("KUBECONFIG", "");
    setup.variable("KUBERNETES_SERVICE_HOST", "127.0.0.1");
    setup.variable("KUBERNETES_SERVICE_PORT", relay.addr().port().to_string());
    setup.write("account/ca.crt", setup.plane.authority().pem());
    let mount = async |name: &str| {
        admin.create(&secrets, &json!({"metadata": {"name": name}})).await;
        let request = json!({"spec": {"boundObjectRef": {"apiVersion": "v1", "kind": "Secret", "name": name}}});
        let issued = admin.create(&format!("{accounts}/app/token"), &request).await;
        let token = issued["status"]["token"].as_str().unwrap();
        setup.write(name, token);
        std::os::unix::fs::symlink(setup.path(name), setup.path("link")).unwrap();
        std::fs::rename(setup.path("link"), setup.path("account/token")).unwrap();
        Admin::new(setup.plane.addr(), setup.plane.authority(), token)
    };
    let answers =
        async |user: &Admin, code| user.send("GET", &secrets, None).await.unwrap().code == code;

    let first = mount("first").await;
    eventually("the binding", async || answers(&first, 200).await).await;
    let mut running = Running::start(setup.plane, &setup.client().await).await;
    mount("second").await;
    admin.delete(&secrets, "first").await;
    eventually("the old token to be refused", async || answers(&first, 401).await).await;
    relay.reset();
    running.catch_up().await;
    running.finish().await;
}

#[tokio::test]
async fn a_client_certificate_that_expires() {
    let setup = Setup::new().await;
    let relay = Relay::start(setup.plane.addr());
    let mut params = rcgen::CertificateParams::default();
    params.distinguished_name.push(rcgen::DnType::OrganizationName, "system:masters");
    let now = std::time::UNIX_EPOCH.elapsed().unwrap();
    params.not_after = rcgen::date_time_ymd(1970, 1, 1) + now + std::time::Duration::from_secs(15);
    let key = rcgen::KeyPair::generate().unwrap();
    let certificate = params.signed_by(&key, setup.plane.authority().issuer()).unwrap().pem();
    setup.write("me.pem", certificate + &key.serialize_pem());
    setup.configure(
        at(relay.addr()),
        json!({"client-certificate": "me.pem", "client-key": "me.pem"}),
    );
    let client = setup.client().await;
    let mut running = Running::start(setup.plane, &client).await;
    eventually("the certificate to expire", async || {
        super::get(&client, "/api").await.unwrap().0 == 401
    })
    .await;

    let next = setup.plane.authority().client("next", "system:masters");
    setup.write("me.pem", next.certificate + &next.key);
    assert_eq!(
        super::get(&client, "/api").await.unwrap().0,
        200,
        "the open connection has the old one"
    );
    relay.reset();
    running.catch_up().await;
    running.finish().await;
}

#[tokio::test]
async fn the_ca_in_a_file_or_inline() {
    let setup = Setup::new().await;
    let relay = Relay::start(setup.plane.addr());
    for inline in [false, true] {
        let rotate = || {
            let authority = Authority::generate();
            let proxy = Proxy::serving(setup.plane, &authority.loopback(), &["h2"]);
            setup.write("ca.crt", authority.pem());
            let mut cluster = at(relay.addr());
            cluster["certificate-authority-data"] = json!(inline.then(|| base64(authority.pem())));
            cluster["certificate-authority"] = json!((!inline).then_some("ca.crt"));
            setup.configure(cluster, json!({"token": setup.plane.token()}));
            relay.switch_to(proxy.addr());
            relay.reset();
            proxy
        };
        let _old = rotate();
        let mut running = Running::start(setup.plane, &setup.client().await).await;
        let new = rotate();
        running.catch_up().await;
        assert!(!new.watches().is_empty());
        running.finish().await;
    }
}

#[tokio::test]
async fn changes_are_noticed_without_a_refusal_and_bad_ones_are_ignored() {
    let setup = Setup::new().await;
    let (relay, elsewhere) = (Relay::start(setup.plane.addr()), setup.plane.user());
    let cluster = json!({"server": format!("https://{}", relay.addr()), "certificate-authority-data": null, "certificate-authority": "ca.crt"});
    let config = setup.kubeconfig(cluster, json!({"tokenFile": "token"}));
    setup.write("config", config.to_string());
    setup.write("token", &setup.user.token);
    let client = setup.client().await;

    let mut switched = config.clone();
    switched["current-context"] = json!("other");
    switched["contexts"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "other", "context": {"cluster": "test", "user": "other"}}));
    switched["users"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "other", "user": {"token": elsewhere.token}}));
    let moved = setup.kubeconfig(json!({}), json!({"token": elsewhere.token}));
    setup.write("ca.crt", "-----BEGIN CERTIFICATE-----\nMIIB");
    for config in ["{\"half".into(), switched.to_string(), moved.to_string()] {
        // The new token shows that the other files have been read too.
        let next = setup.plane.user();
        setup.write("config", config);
        setup.write("token", &next.token);
        eventually("the new token", async || whoami(&client).await.unwrap() == next.name).await;
    }
    relay.reset();
    eventually("a dial with the last good CA", async || whoami(&client).await.is_ok()).await;
}

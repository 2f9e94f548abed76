//! Kubeconfigs as people and their tools write, merge and break them.

use kube_vigil::ErrorKind;
use serde_json::json;
use testkit::{Proxy, Relay};

use super::{Setup, base64, get, whoami};

fn yaml(setup: &Setup<'_>) -> String {
    format!(
        "apiVersion: v1
kind: Config
current-context: main
clusters:
- name: one
  cluster:
    server: {}
    certificate-authority-data: {}
contexts:
- name: main
  context: {{cluster: one, user: me}}
users:
- name: me
  user:
    token: {}
",
        setup.plane.url(),
        base64(setup.plane.authority().pem()),
        setup.user.token
    )
}

#[tokio::test]
async fn files_as_they_are_saved() {
    let setup = Setup::new().await;
    let (plain, pem) = (yaml(&setup), setup.plane.authority().pem());
    let (authority, token) = (base64(&pem), &setup.user.token);
    let lines: Vec<_> = authority.as_bytes().chunks(64).map(String::from_utf8_lossy).collect();
    let with_user = |more: &str| format!("{plain}{more}\n");
    let in_cluster = |more: &str| plain.replace("    server:", &format!("    {more}\n    server:"));
    let by_file = |path: &str| plain.replace(&format!("-data: {authority}"), &format!(": {path}"));
    setup.write("dir with space/ca.crt", format!("subject=test\r\n{}", pem.replace('\n', "\r\n")));
    setup.write("token", format!("{token}\r\n"));

    for (case, text) in [
        ("plain", plain.clone()),
        ("CRLF", plain.replace('\n', "\r\n")),
        ("a byte order mark", format!("\u{feff}{plain}")),
        ("no final newline", plain.trim_end().to_owned()),
        ("markers and comments", format!("# mine\n---\n{plain}...\n")),
        ("a second document", format!("{plain}---\ncurrent-context: other\n")),
        ("no kind or version", plain.replace("apiVersion: v1\nkind: Config\n", "")),
        ("a repeated key", format!("current-context: gone\n{plain}")),
        ("unknown fields", format!("{plain}preferences: {{}}\nlens: [1, .5, {{2: x}}]\n")),
        (
            "wrapped base64",
            plain.replace(&authority, &format!("|\n      {}", lines.join("\n      "))),
        ),
        ("a relative CA path", by_file("./elsewhere/../ca.crt")),
        ("a CA file with CRLF and a preamble", by_file("dir with space/ca.crt")),
        ("empty CA data beside a path", by_file("ca.crt\n    certificate-authority-data: \"\"")),
        ("empty settings", in_cluster("proxy-url: ''\n    tls-server-name:\n    extensions: null")),
        ("YAML 1.1 booleans", in_cluster("insecure-skip-tls-verify: no")),
        (
            "null credentials",
            with_user("    exec: null\n    auth-provider: ~\n    as-user-extra: {}\n    as: ''"),
        ),
        (
            "a broken unused user",
            with_user(
                "- name: old\n  user: {auth-provider: {name: gcp, config: null}, client-key: /gone}",
            ),
        ),
        (
            "an incomplete unused context",
            plain.replace("contexts:\n", "contexts:\n- name: half\n  context: {}\n- name: bare\n"),
        ),
        (
            "anchors and merges",
            format!(
                "x: &base {{cluster: one}}\n{}",
                plain.replace("{cluster: one,", "{<<: *base,")
            ),
        ),
        ("names as EKS writes them", plain.replace(": main", ": arn:aws:eks:eu-1:123:cluster/a@b")),
        ("a date as a name", plain.replace(": main", ": 2026-01-02")),
        ("a final slash", plain.replace(&setup.plane.url(), &format!("{}/", setup.plane.url()))),
        ("a host name", plain.replace("127.0.0.1", "localhost")),
        (
            "a token file with a newline",
            plain.replace(&format!("token: {token}"), "tokenFile: token"),
        ),
        (
            "JSON with tabs",
            format!("{:#}", setup.kubeconfig(json!({}), json!({}))).replace("  ", "\t"),
        ),
    ] {
        setup.write("config", text);
        setup.both_reach(case).await;
    }
    let units =
        format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    setup.write("config", units);
    setup.both_reach("UTF-16").await;
}

#[tokio::test]
async fn broken_files_name_the_file_the_entry_and_the_cause() {
    let setup = Setup::new().await;
    let (plain, token) = (yaml(&setup), &setup.user.token);
    let authority = base64(setup.plane.authority().pem());
    let in_cluster = |more: &str| plain.replace("    server:", &format!("    {more}\n    server:"));
    let as_user = |entry: &str| plain.replace(&format!("token: {token}"), entry);
    let (cluster, user) = ("cluster \"one\"", "user \"me\"");

    let cases: [(String, &[&str]); 19] = [
        (as_user(&format!("token: \"{token}")), &["not valid YAML", "line"]),
        (as_user(&format!("token: {token}\n  \tas: x")), &["not valid YAML", "line"]),
        (token.clone(), &["key: value"]),
        (plain.replace("kind: Config", "kind: Pod"), &["not a kubeconfig"]),
        (
            plain.replace("current-context: main", "current-context: mian"),
            &["no context \"mian\"", "\"main\""],
        ),
        (plain.replace("cluster: one,", "cluster: two,"), &["no cluster \"two\"", "\"one\""]),
        (
            plain.replace(&authority, "DATA+OMITTED!"),
            &[cluster, "certificate-authority-data", "base64"],
        ),
        (plain.replace(&authority, "DATA+OMITTED"), &[cluster, "--raw"]),
        (plain.replace(&authority, &base64("text")), &[cluster, "PEM"]),
        (plain.replace(&format!("-data: {authority}"), ": gone.crt"), &[cluster, "gone.crt"]),
        (in_cluster("certificate-authority: ca.crt"), &[cluster, "both"]),
        (in_cluster("insecure-skip-tls-verify: true"), &[cluster, "both"]),
        (in_cluster("insecure-skip-tls-verify: 'true'"), &[cluster, "true or false"]),
        (in_cluster("proxy-url: ftp://127.0.0.1"), &[cluster, "proxy-url", "scheme"]),
        (as_user("tokenFile: gone"), &[user, "tokenFile", "gone"]),
        (as_user(&format!("token: [{token}]")), &[user, "token", "expected text"]),
        (as_user("client-certificate: ca.crt"), &[user, "client-key"]),
        (format!("{plain}    as-groups: [a]\n"), &[user, "needs a user"]),
        (
            format!("{plain}- name: me\n  user: {{token: other}}\n")
                .replace("user: me", "user: me, namespace: 7"),
            &["context \"main\"", "quotes"],
        ),
    ];
    for (text, words) in cases {
        setup.write("config", text);
        let error =
            setup.both_refuse(&words.join(", "), &[words, &[&setup.path("config")]].concat()).await;
        assert!(matches!(error.kind(), ErrorKind::Config | ErrorKind::Credentials), "{error:?}");
    }
}

#[tokio::test]
async fn content_in_place_of_a_path_is_not_quoted() {
    let mut setup = Setup::new().await;
    let (yaml, token) = (yaml(&setup), setup.user.token.clone());
    let json = json!({"users": [{"user": {"token": token}}]}).to_string();
    let encoded = base64(format!("{json:300}"));
    for content in [yaml.replace('\n', " "), yaml, json, encoded] {
        setup.variable("KUBECONFIG", &content);
        for builder in [setup.builder(), setup.builder().kubeconfig(&content)] {
            let error = builder.build().await.unwrap_err().to_string();
            assert!(error.ends_with("path, not its content") && !error.contains(&token), "{error}");
        }
    }
}

#[tokio::test]
async fn several_files_merge_and_the_first_wins() {
    let mut setup = Setup::new().await;
    let (other, url) = (setup.plane.user(), setup.plane.url());
    let first = json!({
        "contexts": [{"name": "a", "context": {"cluster": "c", "user": "u", "namespace": "ci"}}],
        "users": [{"name": "u", "user": {"tokenFile": "token"}}],
    });
    let second = json!({
        "current-context": "a",
        "contexts": [{"name": "a", "context": {"cluster": "c", "user": "v"}}, {"name": "b", "context": {"cluster": "c", "user": "v"}}],
        "clusters": [{"name": "c", "cluster": {"server": url, "certificate-authority": "../ca.crt"}}],
        "users": [{"name": "u", "user": {"token": other.token}}, {"name": "v", "user": {"token": other.token}}],
    });
    setup.write("one/config", first.to_string());
    setup.write("one/token", &setup.user.token);
    setup.write("two/config", second.to_string());
    setup.write("three", "current-context: b\n");
    setup.write("empty", "");
    let names = ["missing", "empty", "one/config", "two/config", "one/config", "three"];
    let list =
        std::env::join_paths([String::new()].into_iter().chain(names.map(|name| setup.path(name))));
    setup.variable("KUBECONFIG", list.unwrap().to_str().unwrap());
    setup.both_reach("merged").await;
    assert_eq!(setup.client().await.default_namespace(), "ci");

    for flag in
        [("context", "b".into()), ("user", "v".into()), ("kubeconfig", setup.path("two/config"))]
    {
        setup.flags = vec![flag];
        setup.both_reach_as(setup.flags[0].0, &other.name).await;
    }
    for flag in ["context", "user", "cluster"] {
        setup.flags = vec![(flag, "typo".into())];
        setup.both_refuse(flag, &["\"typo\""]).await;
    }
    setup.flags = vec![("kubeconfig", setup.path("missing"))];
    setup.both_refuse("a named file must exist", &["cannot read", "missing"]).await;

    setup.flags.clear();
    setup.variable("KUBECONFIG", "");
    setup.write("home/.kube/config", yaml(&setup));
    setup.both_reach("the home directory").await;
    assert_eq!(setup.client().await.default_namespace(), "default");
}

#[tokio::test]
async fn flags_override_the_file_or_replace_it() {
    let mut setup = Setup::new().await;
    let (other, url) = (setup.plane.user(), setup.plane.url());
    setup.flags = vec![("token", other.token.clone())];
    setup.both_reach_as("--token", &other.name).await;

    let stranger = base64(testkit::Authority::generate().pem());
    setup.configure(json!({"certificate-authority-data": stranger}), json!({}));
    for flag in [
        ("certificate-authority", setup.path("ca.crt")),
        ("insecure-skip-tls-verify", "true".into()),
    ] {
        setup.flags = vec![flag];
        setup.both_reach(setup.flags[0].0).await;
    }
    setup.configure(json!({"tls-server-name": "wrong.test"}), json!({}));
    for flag in [("server", url.clone()), ("tls-server-name", "localhost".into())] {
        setup.flags = vec![flag];
        setup.both_reach(setup.flags[0].0).await;
    }

    let identity = setup.plane.authority().client("by-flags", "none");
    setup.write("me.crt", identity.certificate);
    setup.write("me.key", identity.key);
    setup.variable("KUBECONFIG", setup.path("missing"));
    setup.flags = vec![
        ("server", url),
        ("certificate-authority", setup.path("ca.crt")),
        ("client-certificate", setup.path("me.crt")),
        ("client-key", setup.path("me.key")),
    ];
    setup.both_reach_as("flags alone", "by-flags").await;
}

#[tokio::test]
async fn impersonation_sends_what_kubectl_sends() {
    let mut setup = Setup::new().await;
    let proxy = Proxy::start(setup.plane);
    let user = json!({
        "token": setup.plane.token(), "as": "zoë", "as-uid": "7", "as-groups": ["a", "b c"],
        "as-user-extra": {"example.test/scope": ["x", "y"]},
    });
    setup.configure(json!({"server": format!("https://{}", proxy.addr())}), user);
    setup.both_reach_as("in the file", "zoë").await;
    let sent = proxy.requests().into_iter().filter(|request| request.path == super::FORBIDDEN).map(
        |request| {
            let headers = request
                .headers
                .iter()
                .filter(|(name, _)| name.as_str().starts_with("impersonate-"));
            let mut headers: Vec<_> =
                headers.map(|(name, value)| format!("{name}: {value:?}")).collect();
            headers.sort();
            headers
        },
    );
    let sent: Vec<_> = sent.collect();
    assert_eq!((sent.len(), sent[0].len(), &sent[0]), (2, 6, &sent[1]));

    setup.flags = vec![("as", "other".into())];
    setup.both_reach_as("--as", "other").await;
}

#[tokio::test]
async fn a_path_prefix_and_the_user_agent_are_sent() {
    let setup = Setup::new().await;
    let proxy = Proxy::start(setup.plane);
    setup.configure(json!({"server": format!("https://{}/k8s/c-1/", proxy.addr())}), json!({}));
    get(&setup.client().await, "/api").await.unwrap();
    get(&setup.builder().user_agent("mine/1").http1_only().build().await.unwrap(), "/api")
        .await
        .unwrap();
    let seen = proxy.requests();
    let seen: Vec<_> =
        seen.iter().map(|it| (&*it.path, it.header("user-agent").unwrap(), it.version)).collect();
    let default = concat!("kube-vigil/", env!("CARGO_PKG_VERSION"));
    assert_eq!(
        seen,
        [
            ("/k8s/c-1/api", default, http::Version::HTTP_2),
            ("/k8s/c-1/api", "mine/1", http::Version::HTTP_11)
        ]
    );
}

#[tokio::test]
async fn a_pod_uses_its_service_account_and_nothing_else_is_guessed() {
    let mut setup = Setup::new().await;
    setup.variable("KUBECONFIG", "");
    let error = setup.builder().build().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    for place in ["KUBECONFIG", &setup.path("home"), "KUBERNETES_SERVICE_HOST"] {
        assert!(error.to_string().contains(place), "{error}");
    }

    // A machine without IPv6 still runs the rest.
    let has_ipv6 = std::net::TcpListener::bind("[::1]:0").is_ok();
    let relay = Relay::start_on(
        if has_ipv6 { "[::1]:0" } else { "127.0.0.1:0" }.parse().unwrap(),
        setup.plane.addr(),
    );
    eprintln!("the service account's server is {}", relay.addr());
    setup.variable("KUBERNETES_SERVICE_HOST", relay.addr().ip().to_string());
    setup.variable("KUBERNETES_SERVICE_PORT", relay.addr().port().to_string());
    assert!(setup.ours().await.unwrap_err().to_string().contains("automountServiceAccountToken"));

    setup.write("account/token", &setup.user.token);
    setup.write("account/ca.crt", setup.plane.authority().pem());
    setup.write("account/namespace", "pods-own\n");
    let client = setup.client().await;
    assert_eq!(
        (client.default_namespace(), client.server()),
        ("pods-own", &*format!("https://{}", relay.addr()))
    );
    assert_eq!(whoami(&client).await.unwrap(), setup.user.name);
    assert!(!format!("{client:?} {:?}", setup.builder().token("hunter2")).contains("hunter2"));

    setup.write("home/.kube/config", yaml(&setup).replace("cluster: one,", "cluster: typo,"));
    assert!(setup.ours().await.unwrap_err().to_string().contains("typo"));
}

use testkit::{Admin, ControlPlane, Writer, configmap, path};

#[tokio::test]
async fn a_restore_rolls_back_and_expiry_gives_a_real_410() {
    let plane = ControlPlane::private(&[]).await;
    let admin = plane.admin();
    let namespace = admin.namespace().await;
    let maps = path("configmaps", &namespace);
    admin.create(&maps, &configmap("kept", "1")).await;
    let (before, backup) = (admin.state(&maps).await, plane.backup());
    let writer = Writer::configmaps(&admin, &namespace);
    writer.advance(50).await;
    writer.stop().await;
    let high: u64 = admin.version(&maps).await.parse().unwrap();

    plane.restore(&backup).await;
    assert_eq!(admin.state(&maps).await, before);
    let version = admin.version(&maps).await;
    assert!(version.parse::<u64>().unwrap() < high);

    plane.expire().await;
    let event =
        admin.get(&format!("{maps}?watch=true&timeoutSeconds=5&resourceVersion={version}")).await;
    assert_eq!(event["object"]["code"], 410, "{event}");

    let replica = plane.replica().await;
    assert_eq!(
        Admin::new(replica.addr(), plane.authority(), plane.token()).state(&maps).await,
        before
    );
    assert!(replica.etcd_link.open_connections() > 0);
}

#[tokio::test]
async fn users_have_only_what_was_granted_and_are_counted() {
    let plane = ControlPlane::shared().await;
    let (admin, user) = (plane.admin(), plane.user());
    let namespace = admin.namespace().await;
    let pods = path("pods", &namespace);
    let client = Admin::new(plane.addr(), plane.authority(), &user.token);
    for (verbs, code) in [(&["get"][..], 403), (&["list"], 200), (&[], 403)] {
        admin.grant(&user, &namespace, "pods", verbs).await;
        assert_eq!(client.send("GET", &pods, None).await.unwrap().code, code);
    }
    assert_eq!(plane.requests(&user), [pods.as_str(); 3]);
}

#[tokio::test]
async fn kubectl_sees_an_installed_kind_with_a_client_certificate() {
    let plane = ControlPlane::shared().await;
    plane.admin().install_kind("testkit.example.com", "Widget").await;
    let identity = plane.authority().client("someone", "system:masters");
    let mut config = plane.kubeconfig_json(plane.addr(), "");
    config["users"][0]["user"] = serde_json::json!({
        "client-certificate": plane.scratch().write("user.crt", identity.certificate),
        "client-key": plane.scratch().write("user.key", identity.key),
    });
    let output = plane
        .command(plane.kubectl(), &plane.write_kubeconfig(&config))
        .args(["get", "widgets"])
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
}

//! `--write-service-account`.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use testkit::{Admin, free_addr, in_cluster};

use super::{Run, Stage};

async fn start(stage: &Stage<'_>, account: &Path, flags: &str) -> Run {
    let mut run =
        stage.start(&format!("proxy --write-service-account {} {flags}", account.display()));
    run.until_stderr("serving").await;
    run
}

fn files(account: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    let paths = fs::read_dir(account).unwrap().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> = paths.map(|path| (path.clone(), fs::read(path).unwrap())).collect();
    files.sort();
    files
}

fn mode(path: PathBuf) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

#[tokio::test]
async fn an_in_cluster_loader_goes_through_the_proxy_and_never_has_the_real_token() {
    let stage = Stage::shared().await;
    let (account, address) = (stage.file("account"), free_addr());
    let mut proxy = start(&stage, &account, &format!("--port {}", address.port())).await;
    let written = files(&account);
    assert!(
        !written
            .iter()
            .any(|(_, bytes)| String::from_utf8_lossy(bytes).contains(stage.plane.token()))
    );
    assert_eq!(mode(account.join("token")), 0o600);

    // It takes its namespace from the account too.
    let mut kubectl = in_cluster(stage.plane, &account, address.port(), stage.plane.kubectl());
    let mut run = Run::start(kubectl.args(["get", "configmaps", "-w"]));
    for name in ["listed", "watched", "after-reset"] {
        stage.create(name).await;
        run.until_stdout(name).await;
        if name == "watched" {
            stage.relay.reset();
        }
    }

    let client = Admin::of_account(address, &account).unwrap();
    proxy.kill().await;
    // As a pod's fsGroup leaves it.
    fs::set_permissions(&account, fs::Permissions::from_mode(0o2770)).unwrap();
    let mut again = start(&stage, &account, "").await;
    assert!(files(&account) == written);
    assert_eq!(client.list(&stage.configmaps).await.len(), 3);
    assert_eq!(
        (mode(account.join("token")), mode(account.join("kube-vigil.state"))),
        (0o640, 0o600)
    );
    let wrapping = format!("proxy --write-service-account {} -- true", account.display());
    stage.start(&wrapping).fails(1, &["in use by another proxy"]).await;
    again.kill().await;
    stage.start(&wrapping).fails(1, &["belongs to a sidecar"]).await;
    fs::write(account.join("token"), "another's").unwrap();
    stage.start(&wrapping).fails(1, &["token that is not the proxy's"]).await;
}

#[tokio::test]
async fn a_command_gets_the_variables_and_its_files_go_with_it() {
    let stage = Stage::shared().await;
    let account = stage.file("account");
    let script = r#"curl -sSf --cacert "$0/ca.crt" -H "Authorization: Bearer $(cat "$0/token")" -w '\n' \
        "https://$KUBERNETES_SERVICE_HOST:$KUBERNETES_SERVICE_PORT/api/v1/namespaces/$(cat "$0/namespace")""#;
    let mut command = stage.command("proxy --write-service-account");
    let mut run = Run::start(command.arg(&account).args(["--", "sh", "-c", script]).arg(&account));
    assert_eq!(run.exit_code().await, Some(0), "{}", run.stderr());
    assert!(run.stdout().contains(&stage.namespace));
    assert_eq!(files(&account), []);
}

#[tokio::test]
async fn a_real_account_is_not_overwritten() {
    let stage = Stage::shared().await;
    let account = stage.file("account");
    let both = format!(
        "proxy --write-service-account {0} --write-kubeconfig {0}/token",
        account.display()
    );
    stage.start(&both).fails(2, &["names a file of"]).await;
    for (name, contents) in [("token", "real".into()), ("ca.crt", stage.plane.authority().pem())] {
        fs::write(account.join(name), contents).unwrap();
        let before = files(&account);
        for (target, words) in
            [(account.clone(), "not the proxy's"), (account.join(name), "not a directory")]
        {
            let line = format!("proxy --write-service-account {}", target.display());
            stage.start(&line).fails(1, &[words]).await;
        }
        assert!(files(&account) == before);
    }
}

//! The wrapped command, and the sidecar's files.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use rustix::process::Signal;

use super::{Run, Sidecar, Stage};

fn wrap(stage: &Stage<'_>, flags: &str, script: &str) -> Run {
    Run::start(stage.command(&format!("proxy {flags} -- sh -c")).arg(script))
}

fn mode(path: impl AsRef<Path>) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

#[tokio::test]
async fn signals_and_the_exit_code_pass_and_the_file_goes() {
    let stage = Stage::shared().await;
    let script = r#"trap 'echo usr1' USR1; trap 'echo hup' HUP; trap 'echo int' INT; trap 'exit 7' TERM
        echo "$KUBECONFIG"; while :; do sleep 0.05; done"#;
    for flags in [String::new(), format!("--write-kubeconfig {}", stage.file("chosen").display())] {
        let mut run = wrap(&stage, &flags, script);
        run.until_stdout("\n").await;
        let file = run.stdout().trim().to_owned();
        assert_eq!(mode(&file), 0o600);
        assert!(!fs::read_to_string(&file).unwrap().contains(stage.plane.token()));
        for (signal, word) in
            [(Signal::USR1, "usr1\n"), (Signal::HUP, "hup\n"), (Signal::INT, "int\n")]
        {
            run.signal(signal);
            run.until_stdout(word).await;
        }
        run.signal(Signal::TERM);
        assert_eq!((run.exit_code().await, run.stderr()), (Some(7), String::new()));
        assert!(!Path::new(&file).exists() && !Path::new(&format!("{file}.state")).exists());
    }
    assert_eq!(wrap(&stage, "", "kill -9 $$").exit_code().await, Some(137));
    stage
        .start("proxy -- kube-vigil-no-such-program")
        .fails(127, &["kube-vigil-no-such-program"])
        .await;
    stage.start("proxy").fails(2, &["--write-kubeconfig"]).await;
}

/// `script` gives it a terminal, and `setsid` takes the command out of that terminal's reach.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_typed_ctrl_c_reaches_the_command_once_in_any_process_group() {
    let stage = Stage::shared().await;
    for prefix in ["", "setsid"] {
        let started = stage.file("started").display().to_string();
        let counter = format!(
            "n=0; trap 'n=$((n+1))' INT; touch {started}; while [ $n = 0 ]; do sleep 0.05; done
            sleep 0.5; exit $((40+n))"
        );
        let counter = stage.plane.scratch().write("counter", counter);
        let proxy =
            format!("exec {} proxy -- {prefix} sh {}", crate::harness::BINARY, counter.display());
        let typist = format!("until [ -e {started} ]; do sleep 0.05; done; printf '\\003'");
        let mut shell = stage.plane.command("sh", &stage.kubeconfig);
        shell.arg("-c").arg(format!("({typist}) | script -qec '{proxy}' /dev/null"));
        assert_eq!(
            Run::start(shell.env("SHELL", "/bin/sh")).exit_code().await,
            Some(41),
            "{prefix}"
        );
    }
}

#[tokio::test]
async fn the_command_does_not_take_a_corporate_proxy_to_reach_ours() {
    let stage = Stage::shared().await;
    let mut command = stage.command("proxy -- sh -c");
    command
        .arg("echo $NO_PROXY $no_proxy")
        .env("https_proxy", stage.relay.addr().to_string())
        .env("NO_PROXY", "a.test");
    let mut run = Run::start(&mut command);
    assert_eq!(
        (run.exit_code().await, &*run.stdout()),
        (Some(0), "a.test,127.0.0.1 a.test,127.0.0.1\n")
    );
}

#[tokio::test]
async fn a_sidecar_restarts_as_it_was() {
    let stage = Stage::shared().await;
    let file = stage.file("new").join("kubeconfig");
    let port = format!("--port {}", testkit::free_addr().port());
    let mut first = Sidecar::start_at(&stage, &port, file.clone()).await;
    let written = fs::read(&file).unwrap();
    assert_eq!((mode(&file), mode(file.with_extension("state"))), (0o600, 0o600));
    let again = format!("proxy --write-kubeconfig {}", file.display());
    stage.start(&again).fails(1, &["cannot listen", &first.address]).await;
    stage
        .start(&format!("{again} --kubeconfig {}", file.display()))
        .fails(1, &["call itself"])
        .await;
    stage.start(&format!("{again} -- true")).fails(1, &["sidecar"]).await;

    // kubectl rewrites the file as YAML.
    assert_eq!(
        first.kubectl(&stage, "config set-context --current --namespace other").exit_code().await,
        Some(0)
    );
    first.run.kill().await;
    let mut second = Sidecar::start_at(&stage, "", file.clone()).await;
    assert!(fs::read(&file).unwrap() == written);
    assert_eq!(first.get(&stage.configmaps).await.head.status, 200);
    second.run.signal(Signal::TERM);
    assert_eq!((second.run.exit_code().await, file.exists()), (Some(143), true));
}

#[tokio::test]
async fn other_files_are_neither_overwritten_nor_trusted() {
    let stage = Stage::shared().await;
    let start = |file: &Path, rest| {
        stage.start(&format!("proxy --write-kubeconfig {} {rest}", file.display()))
    };
    for file in [stage.kubeconfig.clone(), stage.plane.scratch().write("notes", "mine")] {
        let before = fs::read(&file).unwrap();
        start(&file, "").fails(1, &["exists"]).await;
        start(&file, "-- true").fails(1, &["exists"]).await;
        assert!(fs::read(&file).unwrap() == before);
    }

    let mut sidecar = Sidecar::start(&stage, "").await;
    sidecar.run.kill().await;
    let state = sidecar.kubeconfig.with_extension("state");
    fs::set_permissions(&state, fs::Permissions::from_mode(0o644)).unwrap();
    start(&sidecar.kubeconfig, "").fails(1, &["open to all"]).await;
    fs::set_permissions(&state, fs::Permissions::from_mode(0o600)).unwrap();
    fs::write(&state, fs::read_to_string(&state).unwrap().replace(&sidecar.token, "")).unwrap();
    start(&sidecar.kubeconfig, "").fails(1, &["damaged", "remove it"]).await;
}

use std::io::{BufRead, BufReader};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Command, Stdio};
use testkit::{ControlPlane, PATIENCE, Process, eventually};

/// Runs itself again as the program to kill.
#[tokio::test]
async fn a_killed_program_leaves_no_server_and_no_directory() {
    if std::env::var_os("TESTKIT_VICTIM").is_some() {
        let plane = ControlPlane::shared().await;
        println!("\nserving {} {}", plane.addr(), plane.scratch().path().display());
        return tokio::time::sleep(PATIENCE).await;
    }
    let mut again = Command::new(std::env::current_exe().unwrap());
    again
        .args(["a_killed_program", "--nocapture"])
        .env("TESTKIT_VICTIM", "1")
        .stdout(Stdio::piped());
    let mut victim = Process::spawn(&mut again).unwrap();
    let mut lines = BufReader::new(victim.child.stdout.take().unwrap()).lines();
    let line =
        lines.find_map(|line| line.unwrap().strip_prefix("serving ").map(String::from)).unwrap();
    let (addr, dir) = line.split_once(' ').unwrap();
    assert!(TcpStream::connect(addr).is_ok() && Path::new(dir).exists());

    victim.child.kill().unwrap();
    eventually("the server to end", async || TcpStream::connect(addr).is_err()).await;
    eventually("the directory to go", async || !Path::new(dir).exists()).await;
}

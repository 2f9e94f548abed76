use sha2::{Digest, Sha512};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use testkit::{Assets, Scratch};

fn archive(programs: &[&str]) -> (Vec<u8>, String) {
    let mut tar =
        tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast()));
    for name in programs {
        let mut header = tar::Header::new_gnu();
        header.set_size(name.len() as u64);
        header.set_mode(0o755);
        tar.append_data(&mut header, format!("controller-tools/envtest/{name}"), name.as_bytes())
            .unwrap();
    }
    let bytes = tar.into_inner().unwrap().finish().unwrap();
    let sha512 = Sha512::digest(&bytes).iter().map(|byte| format!("{byte:02x}")).collect();
    (bytes, sha512)
}

/// Answers one request, and then closes its port.
fn serve_once(body: Vec<u8>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/envtest.tar.gz", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let (mut socket, _) = listener.accept().unwrap();
        BufReader::new(&socket).lines().find(|line| line.as_ref().unwrap().is_empty());
        write!(socket, "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", body.len()).unwrap();
        socket.write_all(&body).unwrap();
    });
    url
}

#[test]
fn an_archive_is_unpacked_once() {
    let scratch = Scratch::new().unwrap();
    let (bytes, sha512) = archive(&["etcd", "kube-apiserver", "kubectl"]);
    let (url, dir) = (serve_once(bytes), scratch.fresh("assets"));
    for _ in 0..2 {
        let etcd = Assets::from_archive(&url, &sha512, &dir).unwrap().program("etcd");
        assert_eq!(std::fs::read(&etcd).unwrap(), b"etcd");
        #[cfg(unix)]
        assert_ne!(std::os::unix::fs::MetadataExt::mode(&etcd.metadata().unwrap()) & 0o100, 0);
    }
}

#[test]
fn a_bad_archive_is_refused_and_not_remembered() {
    let scratch = Scratch::new().unwrap();
    let dir = scratch.fresh("assets");
    let (good, sha512) = archive(&["etcd", "kube-apiserver", "kubectl"]);
    let (short, short_sha512) = archive(&["etcd", "kubectl"]);

    let error = Assets::from_archive(&serve_once(short.clone()), &sha512, &dir).unwrap_err();
    assert!(error.to_string().contains("SHA-512"), "{error}");
    assert!(!dir.exists());
    let error = Assets::from_archive(&serve_once(short), &short_sha512, &dir).unwrap_err();
    assert!(error.to_string().contains("no kube-apiserver"), "{error}");
    Assets::from_archive(&serve_once(good), &sha512, &dir).unwrap();
}

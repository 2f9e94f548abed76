//! Certificates that Go accepts work, and those that it refuses do not.

use std::process::Command;

use kube_vigil::ErrorKind;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose,
    GeneralSubtree, IsCa, KeyPair, NameConstraints, date_time_ymd,
};
use serde_json::json;
use testkit::{Authority, Identity, Proxy};

use super::{Setup, base64};

type Signed = CertifiedIssuer<'static, KeyPair>;

/// For 127.0.0.1, and self-signed unless there is an issuer.
fn sign(name: &str, issuer: Option<&Signed>, edit: impl FnOnce(&mut CertificateParams)) -> Signed {
    let mut params = CertificateParams::new(["127.0.0.1".into(), "api.test".into()]).unwrap();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::ExplicitNoCa;
    edit(&mut params);
    let key = KeyPair::generate().unwrap();
    match issuer {
        Some(issuer) => CertifiedIssuer::signed_by(params, key, issuer).unwrap(),
        None => CertifiedIssuer::self_signed(params, key).unwrap(),
    }
}

fn plain(_: &mut CertificateParams) {}

fn ca(params: &mut CertificateParams) {
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
}

fn expired(params: &mut CertificateParams) {
    params.not_after = date_time_ymd(2001, 1, 1);
}

fn for_clients(params: &mut CertificateParams) {
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
}

fn for_another_name(params: &mut CertificateParams) {
    params.subject_alt_names.remove(0);
}

/// Serves `chain`, and writes a kubeconfig that trusts `roots`.
fn serve(setup: &Setup<'_>, chain: &[&Signed], roots: &[&Signed], name: &str) -> Proxy {
    let pem = |all: &[&Signed]| all.iter().map(|it| it.pem()).collect::<String>();
    let identity = Identity { certificate: pem(chain), key: chain[0].key().serialize_pem() };
    let proxy = Proxy::serving(setup.plane, &identity, &["h2", "http/1.1"]);
    let cluster = json!({
        "server": format!("https://{}", proxy.addr()),
        "certificate-authority-data": base64(pem(roots)),
        "tls-server-name": name,
    });
    setup.configure(cluster, json!({}));
    proxy
}

#[tokio::test]
async fn servers_that_go_trusts() {
    let setup = Setup::new().await;
    let (root, stranger) = (&sign("root", None, ca), &sign("stranger", None, ca));
    let middle = &sign("middle", Some(root), ca);
    let (leaf, deep) = (&sign("leaf", Some(root), plain), &sign("deep", Some(middle), plain));
    let (lone, lone_ca) = (&sign("lone", None, plain), &sign("lone", None, ca));
    let namesake = &sign("root", None, ca);
    let short = &sign("short", None, |it| it.is_ca = IsCa::Ca(BasicConstraints::Constrained(0)));
    let cases: [(&str, &[&Signed], &[&Signed], &str); 11] = [
        (
            "a root that allows no intermediate, sent along",
            &[&sign("near", Some(short), plain), short],
            &[short],
            "",
        ),
        ("the real CA last", &[leaf], &[stranger, namesake, root], ""),
        ("an intermediate", &[deep, middle], &[root], ""),
        ("a chain out of order", &[deep, stranger, root, middle], &[root], ""),
        ("an intermediate as the CA", &[deep], &[middle], ""),
        ("the leaf as the CA", &[leaf], &[leaf], ""),
        ("self-signed", &[lone], &[lone], ""),
        ("self-signed and marked as a CA", &[lone_ca], &[lone_ca], ""),
        ("a leaf marked as a CA", &[middle], &[namesake, root], ""),
        ("that, below an intermediate", &[&sign("low", Some(middle), ca), middle], &[root], ""),
        ("tls-server-name", &[&sign("named", Some(root), for_another_name)], &[root], "api.test"),
    ];
    for (case, chain, roots, name) in cases {
        let _proxy = serve(&setup, chain, roots, name);
        setup.both_reach(case).await;
    }
}

#[tokio::test]
async fn servers_that_go_distrusts_get_no_request() {
    let setup = Setup::new().await;
    let (root, namesake) = (&sign("root", None, ca), &sign("root", None, ca));
    let leaf = &sign("leaf", Some(root), plain);
    let old_root = &sign("old", None, |it| {
        ca(it);
        expired(it)
    });
    let short_root =
        &sign("short", None, |it| it.is_ca = IsCa::Ca(BasicConstraints::Constrained(0)));
    let too_deep = &sign("middle", Some(short_root), ca);
    let narrow_root = &sign("narrow", None, |it| {
        ca(it);
        it.subject_alt_names.clear();
        let permitted_subtrees = vec![GeneralSubtree::DnsName("other.test".into())];
        it.name_constraints =
            Some(NameConstraints { permitted_subtrees, excluded_subtrees: Vec::new() });
    });
    let (old, client, misnamed) = (
        &sign("a", None, expired),
        &sign("b", None, for_clients),
        &sign("c", None, for_another_name),
    );

    let untrusted = "not signed by a trusted authority";
    let mut cases = vec![
        ("pinned and expired", vec![old], old, "expired"),
        ("pinned and for clients", vec![client], client, "not acceptable"),
        ("pinned and for another name", vec![misnamed], misnamed, "tls-server-name"),
    ];
    // Each fault twice: a leaf that is marked as a CA takes another path through the verifier.
    let leaves = [plain as fn(&mut CertificateParams), ca].map(|mark| {
        let by = |issuer| sign("x", Some(issuer), mark);
        let with = |fault: fn(&mut CertificateParams)| {
            sign("x", Some(root), |it| {
                mark(it);
                fault(it)
            })
        };
        [
            ("a forged issuer", by(namesake), None, root, untrusted),
            ("the forged issuer sent along", by(namesake), Some(namesake), root, untrusted),
            ("a sibling of the pinned leaf", by(root), Some(root), leaf, untrusted),
            ("signed by the pinned leaf", by(leaf), None, leaf, untrusted),
            ("signed by a leaf", by(leaf), Some(leaf), root, "certificate"),
            ("an expired root", by(old_root), None, old_root, untrusted),
            ("a path too long", by(too_deep), Some(too_deep), short_root, untrusted),
            ("outside name constraints", by(narrow_root), None, narrow_root, "certificate"),
            ("expired", with(expired), None, root, "clock"),
            ("for clients", with(for_clients), None, root, "not acceptable"),
            ("for another name", with(for_another_name), None, root, "tls-server-name"),
        ]
    });
    for (case, leaf, above, root, words) in leaves.iter().flatten() {
        cases.push((case, [leaf].into_iter().chain(*above).collect(), root, words));
    }
    for (case, chain, root, words) in cases {
        let proxy = serve(&setup, &chain, &[root], "");
        assert_eq!(
            setup.both_refuse(case, &[words]).await.kind(),
            ErrorKind::Certificate,
            "{case}"
        );
        assert!(proxy.requests().is_empty(), "{case}");
    }

    setup.configure(json!({"certificate-authority-data": null}), json!({}));
    setup.both_refuse("the system's roots", &[untrusted]).await;
}

fn openssl(setup: &Setup<'_>, arguments: &str) {
    let output =
        Command::new("openssl").args(arguments.split(' ')).current_dir(&setup.dir).output();
    let output = output.expect("these tests need openssl");
    assert!(
        output.status.success(),
        "openssl {arguments}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
}

#[tokio::test]
async fn client_keys_and_certificates_as_openssl_makes_them() {
    let setup = Setup::new().await;
    setup.write("ca.key", setup.plane.authority().issuer().key().serialize_pem());
    setup.configure(json!({}), json!({"client-certificate": "me.crt", "client-key": "me.key"}));
    for generate in [
        "genpkey -algorithm ed25519 -out me.key",
        "ecparam -genkey -name prime256v1 -out me.key",
        "ecparam -genkey -name secp384r1 -noout -out me.key",
        "ecparam -genkey -name secp521r1 -out me.key",
        "genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-521 -out me.key",
        "genrsa -out me.key 2048",
    ] {
        openssl(&setup, generate);
        openssl(&setup, "req -new -key me.key -subj /CN=me -out me.csr");
        // With no extensions, OpenSSL before 3.2 makes an X.509 v1 certificate.
        openssl(
            &setup,
            "x509 -req -in me.csr -CA ca.crt -CAkey ca.key -set_serial 0 -days 1 -out me.crt",
        );
        setup.both_reach_as(generate, "me").await;
    }

    let read = |name| std::fs::read_to_string(setup.path(name)).unwrap();
    let (certificate, key) = (read("me.crt"), read("me.key"));
    setup.write(
        "me.key",
        key.replace("N PRIVATE", "N RSA PRIVATE").replace("D PRIVATE", "D RSA PRIVATE"),
    );
    setup.both_reach_as("a wrong label", "me").await;
    setup.write("both.pem", format!("{key}{certificate}"));
    setup.configure(json!({}), json!({"client-certificate": "both.pem", "client-key": "both.pem"}));
    setup.both_reach_as("one file for both", "me").await;

    openssl(&setup, "pkey -in both.pem -aes256 -passout pass:secret -out locked.key");
    for (key, words) in
        [("locked.key", "encrypted"), ("ca.key", "does not belong"), ("ca.crt", "PRIVATE KEY")]
    {
        setup.configure(json!({}), json!({"client-certificate": "me.crt", "client-key": key}));
        setup.both_refuse(key, &[words, "user \"test\""]).await;
    }
}

#[tokio::test]
async fn the_whole_client_chain_is_sent() {
    let setup = Setup::new().await;
    let authority: &Authority = setup.plane.authority();
    let middle = sign("middle", Some(authority.issuer()), ca);
    let me = sign("chained", Some(&middle), for_clients);
    let user = json!({
        "client-certificate-data": base64(me.pem() + &middle.pem()),
        "client-key-data": base64(me.key().serialize_pem()),
    });
    setup.configure(json!({}), user);
    setup.both_reach_as("an intermediate", "chained").await;
}

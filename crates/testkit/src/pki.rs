//! A certificate authority for one control plane.

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use std::sync::Arc;

/// A certificate and its private key, both in PEM.
#[derive(Clone)]
pub struct Identity {
    pub certificate: String,
    pub key: String,
}

/// A self-signed certificate authority.
pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
}

impl Authority {
    pub fn generate() -> Self {
        let mut params = named(&format!("test-ca-{}", fastrand::u32(..)), &[]);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
        Self { issuer: CertifiedIssuer::self_signed(params, new_key()).expect("sign a CA") }
    }

    pub fn pem(&self) -> String {
        self.issuer.pem()
    }

    /// For certificates that the other methods do not make, such as intermediates.
    pub fn issuer(&self) -> &CertifiedIssuer<'static, KeyPair> {
        &self.issuer
    }

    /// A serving certificate for `localhost`, `127.0.0.1` and `::1`.
    pub fn loopback(&self) -> Identity {
        self.server(&["localhost", "127.0.0.1", "::1"])
    }

    /// A serving certificate for these host names and addresses.
    pub fn server(&self, names: &[&str]) -> Identity {
        self.sign(named("server", names), ExtendedKeyUsagePurpose::ServerAuth)
    }

    /// A client certificate. The group `system:masters` may do everything.
    pub fn client(&self, user: &str, group: &str) -> Identity {
        let mut params = named(user, &[]);
        params.distinguished_name.push(DnType::OrganizationName, group);
        self.sign(params, ExtendedKeyUsagePurpose::ClientAuth)
    }

    /// TLS settings that trust this authority alone.
    pub fn client_config(&self) -> Arc<ClientConfig> {
        trusting(self.issuer.der().clone())
    }

    fn sign(&self, mut params: CertificateParams, usage: ExtendedKeyUsagePurpose) -> Identity {
        let key = new_key();
        params.extended_key_usages = vec![usage];
        params.use_authority_key_identifier_extension = true;
        let certificate = params.signed_by(&key, &self.issuer).expect("sign a certificate");
        Identity { certificate: certificate.pem(), key: key.serialize_pem() }
    }
}

impl Identity {
    /// TLS settings that serve this certificate and offer these ALPN protocols.
    pub fn server_config(&self, protocols: &[&str]) -> Arc<ServerConfig> {
        let chain = CertificateDer::pem_slice_iter(self.certificate.as_bytes())
            .map(|der| der.expect("a certificate"));
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes()).expect("a private key");
        let builder = ServerConfig::builder_with_provider(default_provider().into());
        let builder = builder.with_safe_default_protocol_versions().expect("default TLS versions");
        let mut config = builder
            .with_no_client_auth()
            .with_single_cert(chain.collect(), key)
            .expect("a matching key");
        config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
        Arc::new(config)
    }
}

pub(crate) fn trusting(authority: CertificateDer<'static>) -> Arc<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add(authority).expect("trust a CA");
    let builder = ClientConfig::builder_with_provider(default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().expect("default TLS versions");
    Arc::new(builder.with_root_certificates(roots).with_no_client_auth())
}

pub(crate) fn new_key() -> KeyPair {
    KeyPair::generate().expect("generate a key")
}

fn named(common_name: &str, hosts: &[&str]) -> CertificateParams {
    let hosts: Vec<_> = hosts.iter().map(|host| host.to_string()).collect();
    let mut params = CertificateParams::new(hosts).expect("valid host names");
    params.distinguished_name.push(DnType::CommonName, common_name);
    params
}

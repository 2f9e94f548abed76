//! What a client must know to use the proxy: its port, its certificate and a token.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use rustls::{
    ServerConfig,
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use serde::{Deserialize, Serialize};
use tokio_rustls::TlsAcceptor;

const AUTHORITY_NAME: &str = "kube-vigil proxy CA";
const SECRET_BYTES: usize = 32;

/// A sidecar saves this, so the names of the fields must stay. No `Debug`: it holds secrets.
#[derive(Serialize, Deserialize)]
pub struct Identity {
    pub port: u16,
    pub token: String,
    pub authority: String,
    pub certificate: String,
    pub key: String,
}

impl Identity {
    /// The authority's key is thrown away. Strict verifiers, such as Python's, want a real chain.
    pub fn generate() -> Result<Self> {
        let mut authority = CertificateParams::default();
        authority.distinguished_name.push(DnType::CommonName, AUTHORITY_NAME);
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;

        let mut leaf = CertificateParams::new(["127.0.0.1".into(), "localhost".into()])?;
        leaf.distinguished_name.push(DnType::CommonName, "kube-vigil proxy");
        leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        leaf.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;

        Ok(Self {
            port: 0,
            token: secret()?,
            authority: authority.pem(),
            certificate: leaf.signed_by(&key, &authority)?.pem(),
            key: key.serialize_pem(),
        })
    }

    /// None if it is damaged, or its token is too short to guard anything.
    pub fn parse(json: &[u8]) -> Option<Self> {
        serde_json::from_slice(json)
            .ok()
            .filter(|it: &Self| it.token.len() >= 32 && it.acceptor().is_ok())
    }

    pub fn url(&self) -> String {
        format!("https://127.0.0.1:{}", self.port)
    }

    pub fn acceptor(&self) -> Result<TlsAcceptor> {
        let chain = vec![CertificateDer::from_pem_slice(self.certificate.as_bytes())?];
        let mut config = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivateKeyDer::from_pem_slice(self.key.as_bytes())?)
            .context("cannot set up the proxy's TLS")?;
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(Arc::new(config).into())
    }
}

/// Whether a proxy made this certificate.
pub fn is_our_authority(pem: &[u8]) -> bool {
    CertificateDer::from_pem_slice(pem)
        .is_ok_and(|der| memchr::memmem::find(&der, AUTHORITY_NAME.as_bytes()).is_some())
}

/// 256 random bits, in characters that a URL can hold.
pub fn secret() -> Result<String> {
    let mut bits = [0; SECRET_BYTES];
    let random = default_provider().secure_random;
    random.fill(&mut bits).map_err(|_| anyhow!("the system gives no randomness"))?;
    Ok(BASE64_URL_SAFE_NO_PAD.encode(bits))
}

/// Whether it has the form that [`secret`] gives.
pub fn is_secret(text: &[u8]) -> bool {
    BASE64_URL_SAFE_NO_PAD.decode(text).is_ok_and(|bits| bits.len() == SECRET_BYTES)
}

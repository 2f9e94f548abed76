//! A client certificate and its key.

use std::sync::Arc;

use rustls::{
    pki_types::{PrivateKeyDer, PrivatePkcs1KeyDer, PrivatePkcs8KeyDer, PrivateSec1KeyDer},
    sign::{CertifiedKey, SigningKey},
};
use x509_parser::{parse_x509_certificate, prelude::FromDer, x509::SubjectPublicKeyInfo};

use super::{pem, provider::sign::any_supported_type};
use crate::{Error, ErrorKind, Result};

const KEY_TYPES: &str = if cfg!(not(feature = "aws-lc-rs")) {
    "RSA with 2048 to 4096 bits, P-256, P-384 and Ed25519"
} else {
    "RSA with 2048 to 8192 bits, P-256, P-384, P-521 and Ed25519"
};

#[derive(Clone)]
pub(in crate::connect) struct Identity(Arc<CertifiedKey>);

impl Identity {
    /// Pairs them here, because rustls's own check refuses X.509 v1 certificates.
    pub(in crate::connect) fn from_pem(chain: &[u8], key: &[u8]) -> Result<Self> {
        let chain = pem::certificates(chain);
        let leaf = chain
            .first()
            .ok_or_else(|| unusable("the client certificate holds no PEM CERTIFICATE block"))?;
        let (_, leaf) = parse_x509_certificate(leaf)
            .map_err(|_| unusable("the client certificate is damaged"))?;
        let key = signing_key(key)?;
        let matches = key.public_key().is_none_or(|ours| {
            SubjectPublicKeyInfo::from_der(&ours).is_ok_and(|(_, ours)| {
                ours.subject_public_key.data == leaf.public_key().subject_public_key.data
            })
        });
        if !matches {
            return Err(unusable("the client key does not belong to the first client certificate"));
        }
        if !leaf.validity().is_valid() {
            let validity = leaf.validity();
            tracing::warn!(
                "the client certificate is valid only from {} to {}",
                validity.not_before,
                validity.not_after
            );
        }
        Ok(Self(Arc::new(CertifiedKey::new(chain, key))))
    }

    pub(super) fn key(&self) -> Arc<CertifiedKey> {
        Arc::clone(&self.0)
    }
}

impl PartialEq for Identity {
    fn eq(&self, other: &Self) -> bool {
        self.0.cert == other.0.cert
    }
}

fn signing_key(pem: &[u8]) -> Result<Arc<dyn SigningKey>> {
    if memchr::memmem::find(pem, b"ENCRYPTED ")
        .or(memchr::memmem::find(pem, b",ENCRYPTED"))
        .is_some()
    {
        return Err(unusable("the client key is encrypted; decrypt it with `openssl pkey`"));
    }
    let (_, der) = pem::blocks(pem)
        .into_iter()
        .find(|(label, _)| label.ends_with("PRIVATE KEY"))
        .ok_or_else(|| unusable("the client key holds no PEM PRIVATE KEY block"))?;
    // Go pays no heed to the label, so files with the wrong one are in use.
    let readings: [PrivateKeyDer<'_>; 3] = [
        PrivatePkcs8KeyDer::from(&*der).into(),
        PrivatePkcs1KeyDer::from(&*der).into(),
        PrivateSec1KeyDer::from(&*der).into(),
    ];
    readings
        .iter()
        .find_map(|key| any_supported_type(key).ok())
        .ok_or_else(|| unusable(&format!("the client key is damaged, or is none of {KEY_TYPES}")))
}

fn unusable(message: &str) -> Error {
    Error::new(ErrorKind::Credentials, message)
}

//! Verifies the server's certificate with rustls, and accepts two more forms that Go accepts:
//! a certificate that is itself listed as trusted, and one that is marked as a CA.

use std::sync::{Arc, OnceLock};

use rustls::{
    CertificateError, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};
use x509_parser::{certificate::X509Certificate, x509::X509Version};

use super::{pem, provider};
use crate::{Result, error::misconfigured};

/// Bounds the signature checks that a server can ask of us.
const MOST_INTERMEDIATES: usize = 8;

type Verdict<T = ()> = std::result::Result<T, rustls::Error>;

#[derive(Clone, Debug, Default, PartialEq)]
pub(in crate::connect) enum Trust {
    #[default]
    System,
    Only(Arc<[CertificateDer<'static>]>),
    /// These, and the system's.
    Also(Arc<[CertificateDer<'static>]>),
    /// `insecure-skip-tls-verify`.
    Anyone,
}

impl Trust {
    pub(in crate::connect) fn from_pem(bundle: &[u8]) -> Result<Self> {
        let mut roots = pem::certificates(bundle);
        roots.retain(|root| parse(root).is_some());
        if roots.is_empty() {
            return Err(misconfigured("it holds no readable PEM CERTIFICATE block"));
        }
        Ok(Self::Only(roots.into()))
    }

    pub(in crate::connect) fn with_the_system(self) -> Self {
        match self {
            Self::Only(roots) => Self::Also(roots),
            trust => trust,
        }
    }

    /// The SHA-256 of each root's public key, which survives a renewal. Checkpoints store these.
    pub(in crate::connect) fn fingerprints(&self) -> Vec<String> {
        let suite = provider::cipher_suite::TLS13_AES_128_GCM_SHA256.tls13();
        let (Self::Only(roots), Some(suite)) = (self, suite) else { return Vec::new() };
        let hashes = roots.iter().filter_map(|root| {
            Some(suite.common.hash_provider.hash(parse(root)?.public_key().raw))
        });
        hashes
            .map(|hash| hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
            .collect()
    }
}

#[derive(Debug)]
pub(super) struct Verifier {
    trust: Trust,
    /// Loaded by the first handshake that needs them, because that takes milliseconds.
    system_roots: OnceLock<Vec<CertificateDer<'static>>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    pub(super) fn new(trust: Trust, provider: &CryptoProvider) -> Self {
        let algorithms = provider.signature_verification_algorithms;
        Self { trust, system_roots: OnceLock::new(), algorithms }
    }

    fn verify_chain(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        roots: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Verdict {
        let parsed = parse(leaf).ok_or(CertificateError::BadEncoding)?;
        if roots.iter().any(|root| root == leaf) {
            return check_for_serving(&parsed, now);
        }
        // rustls takes any root at its word. Go wants it current, and allowed to sign.
        let roots = roots.iter().filter_map(|der| Some((der, parse(der)?)));
        let roots =
            roots.filter(|(_, root)| check_for_serving(root, now).is_ok() && may_sign(root));
        let (ders, roots): (Vec<_>, Vec<_>) = roots.unzip();
        if parsed.is_ca() {
            check_for_serving(&parsed, now)?;
            return self.climb(parsed, intermediates, &roots, now);
        }
        let leaf = ParsedCertificate::try_from(leaf)?;
        let verify = |store: &RootCertStore, above| {
            verify_server_cert_signed_by_trust_anchor(&leaf, store, above, now, self.algorithms.all)
        };
        let mut store = RootCertStore::empty();
        for (der, root) in ders.into_iter().zip(&roots) {
            // Nor does rustls heed a root's path length, so such a root gets a shortened chain.
            if let Some(limit) = path_length(root).filter(|limit| *limit < intermediates.len()) {
                let mut alone = RootCertStore::empty();
                if alone.add(der.clone()).is_ok() && verify(&alone, &intermediates[..limit]).is_ok()
                {
                    return Ok(());
                }
                continue;
            }
            store.add_parsable_certificates([der.clone()]);
        }
        verify(&store, intermediates)
    }

    /// Follows the chain in the order sent. An issuer with name constraints is not accepted here.
    fn climb<'a>(
        &self,
        mut child: X509Certificate<'a>,
        intermediates: &'a [CertificateDer<'_>],
        roots: &[X509Certificate<'_>],
        now: UnixTime,
    ) -> Verdict {
        let mut above = intermediates.iter().take(MOST_INTERMEDIATES);
        for depth in 0.. {
            let issued = |issuer: &X509Certificate<'_>| {
                let (key, signed) =
                    (&issuer.public_key().subject_public_key.data, child.tbs_certificate.as_ref());
                issuer.subject().as_raw() == child.issuer().as_raw()
                    && path_length(issuer).is_none_or(|limit| depth <= limit)
                    && matches!(issuer.name_constraints(), Ok(None))
                    && check_for_serving(issuer, now).is_ok()
                    && (self.algorithms.all.iter()).any(|it| {
                        it.verify_signature(key, signed, &child.signature_value.data).is_ok()
                    })
            };
            if roots.iter().any(issued) {
                return Ok(());
            }
            match above.next().and_then(parse) {
                Some(next) if next.is_ca() && may_sign(&next) && issued(&next) => child = next,
                _ => break,
            }
        }
        Err(CertificateError::UnknownIssuer.into())
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Verdict<ServerCertVerified> {
        let by = |roots: &[CertificateDer<'_>]| self.verify_chain(leaf, intermediates, roots, now);
        let by_system =
            || by(self.system_roots.get_or_init(|| rustls_native_certs::load_native_certs().certs));
        match &self.trust {
            Trust::Anyone => return Ok(ServerCertVerified::assertion()),
            Trust::Only(roots) => by(roots)?,
            Trust::Also(roots) => by(roots).or_else(|_| by_system())?,
            Trust::System => by_system()?,
        }
        verify_server_name(&ParsedCertificate::try_from(leaf)?, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        match self.trust {
            // Anyone may present any key, and rustls cannot read that of a v1 certificate.
            Trust::Anyone => Ok(HandshakeSignatureValid::assertion()),
            _ => crypto::verify_tls12_signature(message, leaf, signature, &self.algorithms),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        match self.trust {
            Trust::Anyone => Ok(HandshakeSignatureValid::assertion()),
            _ => crypto::verify_tls13_signature(message, leaf, signature, &self.algorithms),
        }
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn parse<'a>(der: &'a CertificateDer<'_>) -> Option<X509Certificate<'a>> {
    x509_parser::parse_x509_certificate(der).ok().map(|(_, certificate)| certificate)
}

fn may_sign(certificate: &X509Certificate<'_>) -> bool {
    (certificate.is_ca() || certificate.version() == X509Version::V1)
        && certificate
            .key_usage()
            .is_ok_and(|usage| usage.is_none_or(|it| it.value.key_cert_sign()))
}

fn path_length(certificate: &X509Certificate<'_>) -> Option<usize> {
    certificate.basic_constraints().ok()??.value.path_len_constraint?.try_into().ok()
}

fn check_for_serving(certificate: &X509Certificate<'_>, now: UnixTime) -> Verdict {
    let (now, validity) =
        (i64::try_from(now.as_secs()).unwrap_or(i64::MAX), certificate.validity());
    if now < validity.not_before.timestamp() {
        return Err(CertificateError::NotValidYet.into());
    }
    if now > validity.not_after.timestamp() {
        return Err(CertificateError::Expired.into());
    }

    match certificate.extended_key_usage() {
        Ok(None) => Ok(()),
        Ok(Some(usage)) if usage.value.server_auth || usage.value.any => Ok(()),
        _ => Err(CertificateError::InvalidPurpose.into()),
    }
}

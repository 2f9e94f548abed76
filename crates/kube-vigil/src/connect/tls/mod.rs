//! TLS settings, the handshake, and what its failures mean.

mod identity;
mod pem;
mod verify;

use std::{
    error::Error as StdError,
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

#[cfg(feature = "aws-lc-rs")]
use rustls::crypto::aws_lc_rs as provider;
#[cfg(not(feature = "aws-lc-rs"))]
use rustls::crypto::ring as provider;
use rustls::{
    AlertDescription as Alert, CertificateError, ClientConfig, client::Resumption,
    pki_types::ServerName, sign::SingleCertAndKey,
};
use tokio_rustls::TlsConnector;

pub(super) use self::{identity::Identity, pem::decode_base64, verify::Trust};
use super::io::Io;
use crate::{Error, ErrorKind, Result, error::misconfigured};

#[derive(Clone, Default, PartialEq)]
pub(super) struct Settings {
    pub(super) trust: Trust,
    pub(super) identity: Option<Identity>,
}

pub(super) struct Tls {
    pub(super) settings: Settings,
    /// Higher for newer settings.
    pub(super) serial: u64,
    config: ClientConfig,
}

impl Tls {
    pub(super) fn new(settings: Settings) -> Result<Self> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        #[cfg_attr(
            not(feature = "aws-lc-rs"),
            allow(deprecated, reason = "the application chose it")
        )]
        let provider = Arc::new(provider::default_provider());
        let verifier = verify::Verifier::new(settings.trust.clone(), &provider);
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|cause| Error::caused_by(ErrorKind::Config, "cannot set up TLS", &cause))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let mut config = match &settings.identity {
            Some(identity) => {
                builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity.key())))
            }
            None => builder.with_no_client_auth(),
        };
        // Dials are rare, and each should see the server's present certificate.
        config.resumption = Resumption::disabled();
        Ok(Self { settings, serial: SERIAL.fetch_add(1, Relaxed), config })
    }

    /// kubectl meets an HTTPS proxy with the cluster's settings. A public proxy should work too.
    pub(super) fn for_proxy(&self) -> Result<Self> {
        let trust = self.settings.trust.clone().with_the_system();
        Self::new(Settings { trust, identity: self.settings.identity.clone() })
    }

    /// Also tells whether the server chose HTTP/2.
    pub(super) async fn handshake(
        &self,
        io: Box<dyn Io>,
        name: ServerName<'static>,
        offer_http2: bool,
    ) -> Result<(Box<dyn Io>, bool)> {
        let mut config = self.config.clone();
        if offer_http2 {
            config.alpn_protocols.push(b"h2".to_vec());
        }
        config.alpn_protocols.push(b"http/1.1".to_vec());
        let stream = TlsConnector::from(Arc::new(config)).connect(name, io).await.map_err(|cause| {
            explain(&cause).unwrap_or_else(|| match rustls_error(&cause) {
                Some(rustls::Error::InvalidMessage(rustls::InvalidMessage::InvalidContentType)) => {
                    misconfigured("the server does not speak TLS; check the port, and whether the address should start with http://")
                }
                _ => Error::caused_by(ErrorKind::Network, "the TLS handshake failed", &cause),
            })
        })?;
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        Ok((Box::new(stream), is_http2))
    }
}

pub(super) fn server_name(name: &str) -> Result<ServerName<'static>> {
    ServerName::try_from(name.trim_matches(['[', ']']).to_owned()).map_err(|_| {
        misconfigured(format!(
            "{name:?} cannot be verified as a host name; set a valid tls-server-name"
        ))
    })
}

/// The cause and the remedy, if a certificate is at fault.
pub(super) fn explain(cause: &(dyn StdError + 'static)) -> Option<Error> {
    use CertificateError::*;
    let message = match rustls_error(cause)? {
        rustls::Error::InvalidCertificate(problem) => match problem {
            UnknownIssuer | BadSignature => "the server's certificate is not signed by a trusted authority; set certificate-authority to the cluster's CA, or fetch a fresh kubeconfig".into(),
            NotValidForName | NotValidForNameContext { .. } => format!(
                "the server's certificate is for another name ({problem}); use one of its names as the server or as tls-server-name"
            ),
            Expired | ExpiredContext { .. } | NotValidYet | NotValidYetContext { .. } => {
                "the server's certificate has expired or is not valid yet; check this machine's clock, or renew the certificate".into()
            }
            Other(problem) => format!("the server's certificate is not acceptable: {problem}"),
            problem => format!("the server's certificate is not acceptable: {problem}"),
        },
        rustls::Error::AlertReceived(
            alert @ (Alert::BadCertificate
            | Alert::UnsupportedCertificate
            | Alert::CertificateRevoked
            | Alert::CertificateExpired
            | Alert::CertificateUnknown
            | Alert::CertificateRequired
            | Alert::UnknownCA),
        ) => format!("the server wants a valid client certificate ({alert:?}); set or renew client-certificate"),
        _ => return None,
    };
    Some(Error::new(ErrorKind::Certificate, message))
}

fn rustls_error<'a>(cause: &'a (dyn StdError + 'static)) -> Option<&'a rustls::Error> {
    std::iter::successors(Some(cause), |&error| error.source())
        .find_map(|error| error.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref())
}

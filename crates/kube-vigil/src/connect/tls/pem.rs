//! PEM and base64, read at least as leniently as Go reads them.

use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use rustls::pki_types::CertificateDer;

/// Ignores line breaks, spaces and missing padding.
pub(in crate::connect) fn decode_base64(text: &str) -> Option<Vec<u8>> {
    let config = GeneralPurposeConfig::new()
        .with_decode_allow_trailing_bits(true)
        .with_decode_padding_mode(DecodePaddingMode::Indifferent);
    let compact: String = text.split_whitespace().collect();
    GeneralPurpose::new(&alphabet::STANDARD, config).decode(compact).ok()
}

/// Each block's label and content. Text between blocks and damaged blocks are passed over.
pub(super) fn blocks(pem: &[u8]) -> Vec<(String, Vec<u8>)> {
    let block = |text: &str| {
        let (label, rest) = text.split_once("-----")?;
        let (content, _) = rest.split_once("-----END ")?;
        let content: String = content.lines().filter(|line| !line.contains(':')).collect();
        Some((label.to_owned(), decode_base64(&content)?))
    };
    String::from_utf8_lossy(pem).split("-----BEGIN ").skip(1).filter_map(block).collect()
}

pub(super) fn certificates(pem: &[u8]) -> Vec<CertificateDer<'static>> {
    blocks(pem)
        .into_iter()
        .filter(|(label, _)| label == "CERTIFICATE")
        .map(|(_, der)| der.into())
        .collect()
}

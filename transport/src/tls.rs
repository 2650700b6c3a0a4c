//! Certificates for TLS over TCP, QUIC and HTTPS.

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, ring, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::{ClientCertVerifierBuilder, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

const ALPN: &[u8] = b"tensortier";
const MAX_PEM_BYTES: u64 = 4 << 20;

/// A file of certificates or keys cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("{path:?}: {kind}")]
pub struct TlsError {
    path: PathBuf,
    kind: TlsErrorKind,
}

#[derive(Debug, thiserror::Error)]
enum TlsErrorKind {
    #[error(transparent)]
    Read(#[from] std::io::Error),
    #[error("a PEM file may have up to 4 MiB")]
    TooLarge,
    #[error(transparent)]
    Text(#[from] tensortier_common::text::TextError),
    #[error(transparent)]
    Pem(#[from] rustls::pki_types::pem::Error),
    #[error("it holds no PEM certificate")]
    NoCertificate,
    #[error("it holds no unencrypted PEM private key")]
    NoKey,
    #[error("it does not fit {certificate:?}: {source}")]
    KeyMismatch { certificate: PathBuf, source: rustls::Error },
    #[error(transparent)]
    Authority(#[from] rustls::Error),
}

fn in_file(path: &Path, kind: impl Into<TlsErrorKind>) -> TlsError {
    TlsError { path: path.into(), kind: kind.into() }
}

/// Reads a PEM file, and puts each marker at the start of a line. The parser would silently skip a
/// block whose marker is anywhere else.
pub fn read_pem(path: &Path) -> Result<Vec<u8>, TlsError> {
    let mut text = Vec::new();
    let read = std::fs::File::open(path)
        .and_then(|file| file.take(MAX_PEM_BYTES + 1).read_to_end(&mut text));
    if read.map_err(|error| in_file(path, error))? as u64 > MAX_PEM_BYTES {
        return Err(in_file(path, TlsErrorKind::TooLarge));
    }
    let text = tensortier_common::text::decode(&text).map_err(|error| in_file(path, error))?;
    // Files that were joined may have a byte-order mark, or no line end, between them.
    let text = text.replace('\u{feff}', "\n").replace("----------", "-----\n-----");
    Ok(Vec::from_iter(text.lines().map(str::trim)).join("\n").into())
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&read_pem(path)?).collect();
    let found = found.map_err(|error| in_file(path, error))?;
    if found.is_empty() { Err(in_file(path, TlsErrorKind::NoCertificate)) } else { Ok(found) }
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds in seconds")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

/// A certificate and its key.
#[derive(Debug, Clone)]
pub struct Identity(Arc<SingleCertAndKey>);

impl Identity {
    pub fn load(certificate: &Path, key: &Path) -> Result<Self, TlsError> {
        let chain = read_certificates(certificate)?;
        let secret = PrivateKeyDer::from_pem_slice(&read_pem(key)?)
            .map_err(|_| in_file(key, TlsErrorKind::NoKey))?;
        Self::new(chain, secret).map_err(|source| {
            in_file(key, TlsErrorKind::KeyMismatch { certificate: certificate.into(), source })
        })
    }

    /// A certificate that nobody can verify: it encrypts, and does not authenticate.
    pub(crate) fn generate() -> Self {
        let made =
            rcgen::generate_simple_self_signed(["tensortier".into()]).expect("a fixed, valid name");
        let secret = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
        Self::new(vec![made.cert.into()], secret).expect("the key was made for the certificate")
    }

    fn new(
        chain: Vec<CertificateDer<'static>>,
        key: PrivateKeyDer<'static>,
    ) -> Result<Self, rustls::Error> {
        Ok(Self(Arc::new(CertifiedKey::from_der(chain, key, &provider())?.into())))
    }

    /// With `clients`, it demands a client certificate from one of those authorities.
    pub(crate) fn for_streams(&self, clients: Option<&Roots>) -> ServerConfig {
        let mut config = self.server_config(ALPN, clients.map(Roots::verifier));
        // A client keeps no TLS session between connections, so it could not use a ticket.
        config.send_tls13_tickets = 0;
        config
    }

    /// With `clients`, it verifies a client certificate if there is one. Health checks need none,
    /// so it is up to the caller to demand one.
    pub fn for_https(&self, clients: Option<&Roots>) -> ServerConfig {
        self.server_config(b"http/1.1", clients.map(|it| it.verifier().allow_unauthenticated()))
    }

    fn server_config(
        &self,
        alpn: &[u8],
        clients: Option<ClientCertVerifierBuilder>,
    ) -> ServerConfig {
        let verifier = clients.map_or_else(WebPkiClientVerifier::no_client_auth, |builder| {
            builder.build().expect("a file of authorities is never empty")
        });
        let builder =
            ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
        let builder = builder.expect("ring supports TLS 1.3").with_client_cert_verifier(verifier);
        let mut config = builder.with_cert_resolver(self.0.clone());
        config.alpn_protocols = vec![alpn.into()];
        config
    }
}

/// Certificate authorities.
#[derive(Debug, Clone)]
pub struct Roots(Arc<RootCertStore>);

impl Roots {
    pub fn load(path: &Path) -> Result<Self, TlsError> {
        let mut store = RootCertStore::empty();
        for certificate in read_certificates(path)? {
            store.add(certificate).map_err(|error| in_file(path, error))?;
        }
        Ok(Self(Arc::new(store)))
    }

    fn verifier(&self) -> ClientCertVerifierBuilder {
        WebPkiClientVerifier::builder_with_provider(self.0.clone(), provider())
    }

    fn of_system() -> Self {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        Self(Arc::new(store))
    }
}

/// The authorities with which the connecting side verifies its peer, and its own certificate if it
/// has one.
#[derive(Debug, Clone)]
pub struct Trust {
    roots: Roots,
    identity: Option<Identity>,
}

impl Trust {
    /// Without `ca_file`, it trusts the system's authorities.
    pub fn new(ca_file: Option<&Path>, identity: Option<Identity>) -> Result<Self, TlsError> {
        Ok(Self { roots: ca_file.map_or_else(|| Ok(Roots::of_system()), Roots::load)?, identity })
    }

    pub(crate) fn of_system() -> Self {
        Self { roots: Roots::of_system(), identity: None }
    }
}

/// Without `trust`, any certificate is accepted.
pub fn client_config(trust: Option<&Trust>) -> ClientConfig {
    let builder =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let builder = builder.expect("ring supports TLS 1.3");
    let builder = match trust {
        Some(trust) => builder.with_root_certificates(trust.roots.0.clone()),
        None => builder
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(AnyCertificate(provider()))),
    };
    let mut config = match trust.and_then(|trust| trust.identity.as_ref()) {
        Some(identity) => builder.with_client_cert_resolver(identity.0.clone()),
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![ALPN.into()];
    config
}

#[derive(Debug)]
struct AnyCertificate(Arc<CryptoProvider>);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(
            message,
            certificate,
            signature,
            &self.0.signature_verification_algorithms,
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(
            message,
            certificate,
            signature,
            &self.0.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.signature_verification_algorithms.supported_schemes()
    }
}

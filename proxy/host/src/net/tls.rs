//! From PEM files to rustls settings.

use std::fmt::Display;
use std::io;
use std::path::Path;
use std::sync::Arc;

use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::pem::{self, PemObject};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_rustls::rustls::{CertificateError, ClientConfig, Error, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::config::{Identity, UpstreamTls};

/// Files that were named are checked even when no connector is `needed`.
pub fn connector(settings: &UpstreamTls, needed: bool) -> Result<Option<TlsConnector>, String> {
    let given_roots = settings.ca_file.as_deref().map(given_roots).transpose()?;
    let identity = load_identity("upstream_tls", &settings.identity)?;
    if !needed {
        return Ok(None);
    }
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?
        .with_root_certificates(given_roots.map_or_else(system_roots, Ok)?);
    let config = match identity {
        Some(identity) => builder.with_client_cert_resolver(identity),
        None => builder.with_no_client_auth(),
    };
    Ok(Some(Arc::new(config).into()))
}

pub fn acceptor(identity: &Identity) -> Result<Option<TlsAcceptor>, String> {
    let Some(identity) = load_identity("listen_tls", identity)? else { return Ok(None) };
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?
        .with_no_client_auth()
        .with_cert_resolver(identity);
    Ok(Some(Arc::new(config).into()))
}

/// Adds the likely fix to a failed handshake with the broker.
pub fn explain(error: io::Error) -> io::Error {
    let fix = match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(Error::InvalidCertificate(CertificateError::UnknownIssuer)) => {
            " (name the broker's CA in upstream_tls.ca_file)"
        }
        Some(Error::InvalidCertificate(CertificateError::Other(cause)))
            if cause.to_string().contains("CaUsedAsEndEntity") =>
        {
            " (the broker's own certificate is marked as a CA; make it again with `openssl req -x509 -addext \
             basicConstraints=critical,CA:FALSE -addext subjectAltName=DNS:HOST`, and name that in upstream_tls.ca_file)"
        }
        Some(Error::InvalidMessage(_)) | None => " (is this the broker's TLS port?)",
        Some(_) => "",
    };
    io::Error::new(error.kind(), format!("the TLS handshake failed: {error}{fix}"))
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but is small and builds statically anywhere")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

fn given_roots(path: &Path) -> Result<RootCertStore, String> {
    let file = PemFile { key: "upstream_tls.ca_file".to_owned(), path };
    let mut roots = RootCertStore::empty();
    for certificate in file.certificates()? {
        roots.add(certificate).map_err(|error| file.refuse(format!("a certificate cannot be used: {error}")))?;
    }
    Ok(roots)
}

fn system_roots() -> Result<RootCertStore, String> {
    let found = rustls_native_certs::load_native_certs();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(found.certs);
    if roots.is_empty() {
        let cause = found.errors.first().map(|error| format!(" ({error})")).unwrap_or_default();
        return Err(format!(
            "this system has no root certificates{cause}; name the broker's CA in upstream_tls.ca_file"
        ));
    }
    Ok(roots)
}

fn load_identity(section: &str, identity: &Identity) -> Result<Option<Arc<SingleCertAndKey>>, String> {
    let (Some(cert_path), Some(key_path)) = (&identity.cert_file, &identity.key_file) else { return Ok(None) };
    let cert_file = PemFile { key: format!("{section}.cert_file"), path: cert_path };
    let key_file = PemFile { key: format!("{section}.key_file"), path: key_path };
    let certified = CertifiedKey::from_der(cert_file.certificates()?, key_file.private_key()?, &provider());
    let certified = certified.map_err(|error| match error {
        Error::InconsistentKeys(_) => {
            key_file.refuse(format!("this is not the key of the first certificate in {}", cert_path.display()))
        }
        Error::InvalidCertificate(_) => cert_file.refuse(format!("this is not a valid X.509 v3 certificate: {error}")),
        _ => key_file.refuse(format!("the key cannot be used: {error}")),
    })?;
    Ok(Some(Arc::new(certified.into())))
}

struct PemFile<'a> {
    /// The setting that names the file.
    key: String,
    path: &'a Path,
}

impl PemFile<'_> {
    fn certificates(&self) -> Result<Vec<CertificateDer<'static>>, String> {
        self.sections("certificate")
    }

    fn private_key(&self) -> Result<PrivateKeyDer<'static>, String> {
        Ok(self.sections("unencrypted private key")?.swap_remove(0))
    }

    /// At least one.
    fn sections<T: PemObject>(&self, wanted: &str) -> Result<Vec<T>, String> {
        let bytes = std::fs::read(self.path).map_err(|error| self.refuse(format!("cannot read it: {error}")))?;
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        match T::pem_slice_iter(bytes).collect::<Result<Vec<T>, pem::Error>>() {
            Ok(sections) if !sections.is_empty() => Ok(sections),
            // The parser's own error can quote a line of a key.
            _ => Err(self.refuse(format!("it holds no complete {wanted} in PEM format"))),
        }
    }

    fn refuse(&self, problem: impl Display) -> String {
        format!("{} {}: {problem}", self.key, self.path.display())
    }
}

//! A throwaway certificate for the broker, and a client that trusts it.

use std::path::PathBuf;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto::ring};
use tokio_rustls::{TlsConnector, client::TlsStream};

const HOST: &str = "127.0.0.1";

pub struct Tls {
    folder: TempDir,
    connector: TlsConnector,
}

impl Tls {
    pub fn new() -> Self {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(DnType::CommonName, "damper benchmark");
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let leaf = CertificateParams::new([HOST.to_owned()]).unwrap().signed_by(&key, &authority).unwrap();

        let folder = TempDir::new().unwrap();
        for (name, pem) in [("ca.pem", authority.pem()), ("cert.pem", leaf.pem()), ("key.pem", key.serialize_pem())] {
            std::fs::write(folder.path().join(name), pem).unwrap();
        }
        let mut roots = RootCertStore::empty();
        roots.add(authority.der().clone()).unwrap();
        #[allow(deprecated, reason = "ring is the provider that damper itself uses")]
        let builder = ClientConfig::builder_with_provider(Arc::new(ring::default_provider()));
        let config =
            builder.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots).with_no_client_auth();
        Self { folder, connector: Arc::new(config).into() }
    }

    pub fn ca_file(&self) -> PathBuf {
        self.folder.path().join("ca.pem")
    }

    /// Lines for `rabbitmq.conf`. One cipher, since the two proxies would otherwise prefer different ones.
    pub fn broker_settings(&self, port: u16) -> String {
        let folder = self.folder.path().display();
        format!(
            "listeners.ssl.1 = {HOST}:{port}
ssl_options.cacertfile = {folder}/ca.pem
ssl_options.certfile = {folder}/cert.pem
ssl_options.keyfile = {folder}/key.pem
ssl_options.verify = verify_none
ssl_options.versions.1 = tlsv1.3
ssl_options.ciphers.1 = TLS_AES_256_GCM_SHA384"
        )
    }

    pub async fn connect(&self, tcp: TcpStream) -> TlsStream<TcpStream> {
        self.connector.connect(HOST.try_into().unwrap(), tcp).await.expect("the TLS handshake failed")
    }
}

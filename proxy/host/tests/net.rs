//! Dialling, failover and TLS, on loopback with generated certificates.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use damper_host::config::{Config, Identity, Upstream, UpstreamTls};
use damper_host::net::{Acceptor, Dialer, Stream};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tokio_rustls::rustls::{RootCertStore, ServerConfig, server::WebPkiClientVerifier};

struct Authority {
    folder: tempfile::TempDir,
    issuer: CertifiedIssuer<'static, KeyPair>,
}

impl Authority {
    fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        Self { folder: tempfile::tempdir().unwrap(), issuer }
    }

    /// With CRLF, and for the roots a BOM, as Windows tools save PEM.
    fn save(&self, name: &str, pem: &str) -> Option<PathBuf> {
        let path = self.folder.path().join(name);
        let bom = if name == "ca.pem" { "\u{feff}" } else { "" };
        std::fs::write(&path, format!("{bom}{}", pem.replace('\n', "\r\n"))).unwrap();
        Some(path)
    }

    fn issue(&self, host: &str) -> Identity {
        let key = KeyPair::generate().unwrap();
        let certificate = CertificateParams::new([host.to_owned()]).unwrap().signed_by(&key, &self.issuer).unwrap();
        Identity {
            cert_file: self.save(&format!("{host}.pem"), &certificate.pem()),
            key_file: self.save(&format!("{host}.key"), &key.serialize_pem()),
        }
    }

    fn trusted(&self, identity: Identity) -> Config {
        let upstream_tls =
            UpstreamTls { ca_file: self.save("ca.pem", &self.issuer.pem()), identity, ..UpstreamTls::default() };
        Config { upstream_tls, connect_timeout: Duration::from_secs(60), ..Config::default() }
    }
}

/// Holds a port and refuses connections until it is told to listen.
fn reserve(tls: bool) -> (TcpSocket, Upstream) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let upstream = Upstream { host: "127.0.0.1".to_owned(), port: socket.local_addr().unwrap().port(), tls };
    (socket, upstream)
}

fn listen(tls: bool) -> (TcpListener, Upstream) {
    let (socket, upstream) = reserve(tls);
    (socket.listen(16).unwrap(), upstream)
}

/// The client's end and the server's.
async fn connect(client: &Config, listen_tls: Identity) -> Result<(Stream, Stream), String> {
    let (listener, upstream) = listen(true);
    let acceptor = Acceptor::new(&Config { listen_tls, ..Config::default() }).unwrap();
    let dialer = Dialer::only(&upstream, client).unwrap();
    let (dialled, accepted) =
        tokio::join!(dialer.dial(None), async { acceptor.accept(listener.accept().await?.0).await });
    Ok((dialled?.0, accepted.unwrap()))
}

#[tokio::test]
async fn bytes_cross_tls_and_a_dropped_peer_is_a_plain_end() {
    let authority = Authority::new("ours");
    let (mut client, mut server) =
        connect(&authority.trusted(Identity::default()), authority.issue("127.0.0.1")).await.unwrap();
    for stream in [&client, &server] {
        let Stream::Tls(stream) = stream else { panic!("not TLS") };
        let (socket, _) = stream.get_ref();
        assert!(socket.nodelay().unwrap() && socket2::SockRef::from(socket).keepalive().unwrap());
    }
    let sent: Vec<u8> = (0..1_000_000u32).map(|index| index as u8).collect();
    let mut received = Vec::new();
    let send = async {
        server.write_all(&sent).await.unwrap();
        server.flush().await.unwrap();
        drop(server);
    };
    tokio::join!(send, client.read_to_end(&mut received)).1.unwrap();
    assert!(received == sent);
}

#[tokio::test]
async fn a_wrong_name_or_issuer_is_refused() {
    let ours = Authority::new("ours");
    let theirs = Authority::new("theirs");
    for (identity, cause) in [(ours.issue("other.test"), "not valid for name"), (theirs.issue("127.0.0.1"), "ca_file")]
    {
        let error = connect(&ours.trusted(Identity::default()), identity).await.unwrap_err();
        assert!(error.contains(cause) && error.contains("amqps://127.0.0.1:"), "{error}");
    }
}

#[tokio::test]
#[allow(deprecated, reason = "ring is the only provider built in")]
async fn the_client_certificate_is_presented() {
    let authority = Authority::new("ours");
    let own = authority.issue("127.0.0.1");
    let client = authority.issue("client");
    let certificate = |of: &Identity| CertificateDer::from_pem_file(of.cert_file.as_ref().unwrap()).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(authority.issuer.der().clone()).unwrap();
    let server = ServerConfig::builder()
        .with_client_cert_verifier(WebPkiClientVerifier::builder(roots.into()).build().unwrap())
        .with_single_cert(vec![certificate(&own)], PrivateKeyDer::from_pem_file(own.key_file.unwrap()).unwrap());
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(server.unwrap()));

    let (listener, upstream) = listen(true);
    let dialer = Dialer::only(&upstream, &authority.trusted(client.clone())).unwrap();
    let (_client, accepted) =
        tokio::join!(dialer.dial(None), async { acceptor.accept(listener.accept().await?.0).await });
    assert_eq!(accepted.unwrap().get_ref().1.peer_certificates().unwrap(), [certificate(&client)]);
}

#[test]
fn a_bad_certificate_or_key_is_named() {
    let authority = Authority::new("ours");
    let good = authority.issue("good");
    let other = authority.issue("other");
    let garbled = authority.save("garbled.pem", "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n");
    for (listen_tls, expected) in [
        (Identity { key_file: other.key_file.clone(), ..good.clone() }, "other.key: this is not the key"),
        (Identity { key_file: other.cert_file, ..good.clone() }, "other.pem: it holds no"),
        (Identity { cert_file: other.key_file, ..good.clone() }, "other.key: it holds no"),
        (Identity { cert_file: garbled.clone(), ..good }, "garbled.pem: "),
    ] {
        let error = Acceptor::new(&Config { listen_tls, ..Config::default() }).err().unwrap();
        assert!(error.contains(expected), "{error}");
    }
    let upstream_tls = UpstreamTls { ca_file: garbled, ..UpstreamTls::default() };
    assert!(Dialer::new(&Config { upstream_tls, ..Config::default() }).err().unwrap().contains("garbled.pem: "));
}

#[tokio::test]
async fn failover_stays_with_the_last_good_upstream_unless_another_is_preferred() {
    let (first, first_upstream) = reserve(false);
    let (_second, second_upstream) = listen(false);
    let dialer =
        Dialer::new(&Config { upstreams: vec![first_upstream, second_upstream], ..Config::default() }).unwrap();
    assert_eq!(dialer.dial(Some(0)).await.unwrap().1, 1);
    let _first = first.listen(16).unwrap();
    for (preferred, reached) in [(None, 1), (Some(0), 0), (None, 1), (Some(7), 1)] {
        assert_eq!(dialer.clone().dial(preferred).await.unwrap().1, reached);
    }
}

#[tokio::test]
async fn a_failure_names_each_address_and_the_timeout_covers_tls() {
    let authority = Authority::new("ours");
    let (_closed, refusing) = reserve(false);
    let (_listener, silent) = listen(true);
    let upstreams = vec![refusing.clone(), silent.clone()];
    let config =
        Config { upstreams, connect_timeout: Duration::from_millis(300), ..authority.trusted(Identity::default()) };
    let error = Dialer::new(&config).unwrap().dial(None).await.unwrap_err();
    assert!(error.contains(&format!("{refusing}: ")), "{error}");
    assert!(error.contains(&format!("{silent}: no answer within 300ms")), "{error}");
}

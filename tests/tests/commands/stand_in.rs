//! Stand-ins for RabbitMQ 4.3 and its management API, of which the tests can install no package.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Weak};
use std::thread;

use damper_codec::{Method, TableBuilder};
use damper_tests::{Args, Endpoint, Vhost};
use serde_json::Value;

const EMPTY_QUEUE: &str = "stand-in.empty";

/// Serves connections on a free port until it is dropped.
pub struct Server {
    pub port: u16,
    alive: Option<Arc<()>>,
}

impl Server {
    fn start(serve: impl Fn(TcpStream) -> io::Result<()> + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let alive = Arc::new(());
        let (port, watch): (_, Weak<()>) = (listener.local_addr().unwrap().port(), Arc::downgrade(&alive));
        thread::spawn(move || {
            listener.incoming().flatten().take_while(|_| watch.strong_count() > 0).for_each(|it| drop(serve(it)));
        });
        Self { port, alive: Some(alive) }
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.alive = None;
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}

/// A relay that announces 4.3.5, and hides the messages of one queue from its count and from `basic.get`, as a
/// `delayed-retry` policy does once they have been requeued.
pub fn broker_that_hides(vhost: &Vhost, queue: &'static str) -> (Endpoint, Server) {
    vhost.declare(EMPTY_QUEUE);
    rewriting(vhost, move |method| rewrite(method, queue))
}

/// A relay that replaces the methods for which `rewrite` returns another, in both directions.
pub fn rewriting(vhost: &Vhost, rewrite: impl Fn(&[u8]) -> Option<Args> + Copy + Send + 'static) -> (Endpoint, Server) {
    let broker = vhost.direct.address();
    let server = Server::start(move |mut client| {
        let mut broker = TcpStream::connect(&broker)?;
        io::copy(&mut (&mut client).take(8), &mut broker)?;
        for (from, to) in [(client.try_clone()?, broker.try_clone()?), (broker, client)] {
            thread::spawn(move || pump(&from, &to, rewrite).or_else(|_| to.shutdown(Shutdown::Write)));
        }
        Ok(())
    });
    (vhost.direct.via(server.port), server)
}

fn pump(from: &TcpStream, mut to: &TcpStream, rewrite: impl Fn(&[u8]) -> Option<Args>) -> io::Result<()> {
    to.set_nodelay(true)?;
    let mut from = BufReader::new(from);
    let mut head = [0; 7];
    loop {
        from.read_exact(&mut head)?;
        let mut rest = vec![0; u32::from_be_bytes(head[3..].try_into().unwrap()) as usize + 1];
        from.read_exact(&mut rest)?;
        match (head[0] == 1).then(|| rewrite(&rest[..rest.len() - 1])).flatten() {
            Some(method) => to.write_all(&method.frame(u16::from_be_bytes([head[1], head[2]])))?,
            None => to.write_all(&[&head[..], &rest].concat())?,
        }
    }
}

fn rewrite(payload: &[u8], queue: &str) -> Option<Args> {
    let declare_ok = Args::method(50, 11).short(queue);
    let get = Args::method(60, 70).u16(0);
    if let Ok(Method::Start { properties, .. }) = Method::parse(payload) {
        let mut properties = TableBuilder::keeping(properties, |key| key != b"version");
        let properties = properties.text("version", "4.3.5").table();
        Some(Args::method(10, 10).u8(0).u8(9).long(properties.bytes()).long("PLAIN").long("en_US"))
    } else if payload.starts_with(&declare_ok.0) {
        Some(declare_ok.u32(0).u32(0))
    } else {
        payload.starts_with(&get.clone().short(queue).0).then(|| get.short(EMPTY_QUEUE).u8(0))
    }
}

/// Answers each path under `/api/` with what `answer` gives for it, or with a 404.
pub fn management_api(answer: impl Fn(&str) -> Option<Value> + Send + 'static) -> Server {
    http_server(move |path| answer(path.strip_prefix("/api/")?))
}

pub fn http_server(answer: impl Fn(&str) -> Option<Value> + Send + 'static) -> Server {
    Server::start(move |mut client| {
        let request: Vec<_> =
            BufReader::new(&client).lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
        let path = request.first().and_then(|line| line.split(' ').nth(1));
        let (status, body) = path.and_then(&answer).map_or((404, String::new()), |body| (200, body.to_string()));
        write!(client, "HTTP/1.1 {status} -\r\ncontent-length: {}\r\nconnection: close\r\n\r\n{body}", body.len())
    })
}

//! HTTP for the admin port: one request for each connection, bounded in number, size and time.

use std::cell::Cell;
use std::collections::VecDeque;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use hyper::header::{self, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

const MAX_CONNECTIONS: usize = 64;
/// Browsers send every cookie of `localhost`, whatever the port.
const MAX_HEAD_BYTES: usize = 32 << 10;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPT_AGAIN_AFTER: Duration = Duration::from_millis(100);
const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

pub trait Pages: 'static {
    fn page(&self, path: &str, query: &str) -> impl Future<Output = Page>;
}

pub struct Page {
    status: StatusCode,
    content_type: &'static str,
    body: String,
}

impl Page {
    pub fn found(content_type: &'static str, body: impl Into<String>) -> Self {
        Self { status: StatusCode::OK, content_type, body: body.into() }
    }

    pub fn plain(status: StatusCode, line: &str) -> Self {
        Self { status, content_type: "text/plain; charset=utf-8", body: format!("{line}\n") }
    }

    fn into_response(self) -> Response<String> {
        let mut response = Response::new(self.body);
        *response.status_mut() = self.status;
        let headers = [
            (header::CONTENT_TYPE, self.content_type),
            (header::ALLOW, "GET, HEAD"),
            (header::CACHE_CONTROL, "no-store"),
            (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        ];
        response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}

struct Visitor {
    task: JoinHandle<()>,
    has_asked: Rc<Cell<bool>>,
}

pub async fn serve(listener: TcpListener, pages: Rc<impl Pages>) {
    let mut visitors = VecDeque::<Visitor>::new();
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_AGAIN_AFTER).await;
            continue;
        };
        visitors.retain(|visitor| !visitor.task.is_finished());
        // The newcomer may be a probe, so it is never the one refused. The longest silent goes, or else the oldest.
        if visitors.len() >= MAX_CONNECTIONS {
            let silent = visitors.iter().position(|visitor| !visitor.has_asked.get());
            visitors.remove(silent.unwrap_or(0)).inspect(|visitor| visitor.task.abort());
        }
        let has_asked = Rc::<Cell<bool>>::default();
        visitors.push_back(Visitor {
            task: tokio::task::spawn_local(answer(socket, pages.clone(), has_asked.clone())),
            has_asked,
        });
        // It gets to read its request before a crowd behind it is let in.
        tokio::task::yield_now().await;
    }
}

async fn answer(socket: TcpStream, pages: Rc<impl Pages>, has_asked: Rc<Cell<bool>>) {
    let service = service_fn(|request: Request<_>| {
        has_asked.set(true);
        let pages = &pages;
        async move {
            let page = match *request.method() {
                Method::GET | Method::HEAD => {
                    pages.page(request.uri().path(), request.uri().query().unwrap_or_default()).await
                }
                _ => Page::plain(StatusCode::METHOD_NOT_ALLOWED, "this port is read-only; use GET or HEAD"),
            };
            Ok::<_, Infallible>(page.into_response())
        }
    });
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(MAX_HEAD_BYTES)
        .serve_connection(TokioIo::new(socket), service);
    // A visitor that is slow, leaves or speaks no HTTP concerns nobody else.
    let _ = tokio::time::timeout(CONNECTION_TIMEOUT, connection).await;
}

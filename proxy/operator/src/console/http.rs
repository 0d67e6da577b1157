//! HTTP for the console, bounded in connections, size and time.

use std::convert::Infallible;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Either, Full, Limited};
use hyper::body::{Body, Frame, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::json;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::api::Api;
use super::assets;
use super::guard::{Guard, Refusal};

const MAX_CONNECTIONS: usize = 64;
const MAX_HEAD_BYTES: usize = 64 << 10;
/// An edit's body fits, however it is escaped.
const MAX_BODY_BYTES: usize = 4 << 20;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPT_AGAIN_AFTER: Duration = Duration::from_millis(100);
const CHUNK_BYTES: usize = 256 << 10;
const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

type Answer = Response<Either<Full<Bytes>, Download>>;

pub async fn serve(listener: TcpListener, guard: Guard, api: Arc<Api>) {
    let guard = Arc::new(guard);
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_AGAIN_AFTER).await;
            continue;
        };
        let Ok(place) = places.clone().try_acquire_owned() else { continue };
        let guard = guard.clone();
        let api = api.clone();
        tokio::spawn(async move {
            let service = service_fn(async |request| {
                let refused = |(status, why): Refusal| failure(status, why);
                Ok::<_, Infallible>(answer(request, &guard, api.clone()).await.unwrap_or_else(refused))
            });
            let mut server = http1::Builder::new();
            server.timer(TokioTimer::new()).header_read_timeout(REQUEST_TIMEOUT).max_buf_size(MAX_HEAD_BYTES);
            // A visitor that is slow, leaves or speaks no HTTP concerns nobody else.
            let _ = server.serve_connection(TokioIo::new(socket), service).await;
            drop(place);
        });
    }
}

async fn answer(request: Request<Incoming>, guard: &Guard, api: Arc<Api>) -> Result<Answer, Refusal> {
    const NOT_FOUND: Refusal = (StatusCode::NOT_FOUND, "there is nothing here");
    guard.check_site(request.headers())?;
    let (head, body) = request.into_parts();
    if head.method == Method::GET
        && let Some((content_type, text)) = assets::find(head.uri.path())
    {
        return Ok(respond(StatusCode::OK, content_type, Either::Left(text.into())));
    }
    // A download cannot carry the token, so its path is a secret of its own.
    if head.method == Method::GET
        && let Some(ticket) = head.uri.path().strip_prefix("/exports/")
    {
        let file = api.export(ticket).ok_or(NOT_FOUND)?;
        let mut answer = respond(StatusCode::OK, "application/jsonl", Either::Right(Download { file, offset: 0 }));
        answer.headers_mut().insert(header::CONTENT_DISPOSITION, HeaderValue::from_static("attachment"));
        return Ok(answer);
    }
    guard.check_token(&head.headers)?;
    if head.method != Method::POST {
        return Err(NOT_FOUND);
    }
    let call = head.uri.path().strip_prefix("/api/").ok_or(NOT_FOUND)?.to_owned();
    let body = timeout(REQUEST_TIMEOUT, Limited::new(body, MAX_BODY_BYTES).collect()).await.ok().and_then(Result::ok);
    let body = body.ok_or((StatusCode::PAYLOAD_TOO_LARGE, "a request has at most 4 MiB and 10 s"))?.to_bytes();
    let outcome = tokio::task::spawn_blocking(move || api.call(&call, &body)).await;
    Ok(match outcome.map_err(|_| (StatusCode::INTERNAL_SERVER_ERROR, "the console failed; see its terminal"))? {
        Ok(value) => respond(StatusCode::OK, "application/json", Either::Left(value.to_string().into())),
        Err(problem) => failure(problem.status, &problem.text),
    })
}

fn failure(status: StatusCode, why: &str) -> Answer {
    respond(status, "application/json", Either::Left(json!({ "error": why }).to_string().into()))
}

fn respond(status: StatusCode, content_type: &'static str, body: Either<Full<Bytes>, Download>) -> Answer {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CACHE_CONTROL, "no-store"),
        (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY),
        (header::REFERRER_POLICY, "same-origin"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

struct Download {
    file: Arc<File>,
    offset: u64,
}

impl Body for Download {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let mut chunk = vec![0; CHUNK_BYTES];
        Poll::Ready(match self.file.read_at(&mut chunk, self.offset) {
            Ok(0) => None,
            Ok(count) => {
                self.offset += count as u64;
                chunk.truncate(count);
                Some(Ok(Frame::data(chunk.into())))
            }
            Err(error) => Some(Err(error)),
        })
    }
}

//! The admin port: metrics and probes.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};
use tokio::net::TcpListener;

use crate::server::Server;

pub fn start(listener: TcpListener, server: Arc<Server>) -> Result<(), String> {
    let metrics = PrometheusBuilder::new()
        .set_buckets(&[0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0])
        .and_then(|builder| {
            builder.set_buckets_for_metric(
                Matcher::Full("damper_attempts".to_owned()),
                &[1.0, 2.0, 3.0, 4.0, 5.0, 7.0, 10.0, 20.0],
            )
        })
        .and_then(PrometheusBuilder::install_recorder)
        .map_err(|error| format!("cannot start the metrics: {error}"))?;
    tokio::spawn(async move {
        loop {
            let Ok((socket, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let (server, metrics) = (server.clone(), metrics.clone());
            let service = service_fn(move |request: hyper::Request<_>| {
                let (server, metrics) = (server.clone(), metrics.clone());
                async move { Ok::<_, Infallible>(respond(request.uri().path(), &server, &metrics).await) }
            });
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
        }
    });
    Ok(())
}

async fn respond(path: &str, server: &Server, metrics: &PrometheusHandle) -> Response<String> {
    let (status, body) = match path {
        "/metrics" => {
            metrics::gauge!("damper_connections").set(server.shared.connections.load(Relaxed) as f64);
            (StatusCode::OK, metrics.render())
        }
        "/healthz" => (StatusCode::OK, "ok\n".to_owned()),
        "/readyz" if server.is_draining.load(Relaxed) => (StatusCode::SERVICE_UNAVAILABLE, "draining\n".to_owned()),
        "/readyz" => match server.dialer().dial(None).await {
            Ok(_) => (StatusCode::OK, "ready\n".to_owned()),
            Err(cause) => (StatusCode::SERVICE_UNAVAILABLE, cause + "\n"),
        },
        _ => (StatusCode::NOT_FOUND, "not found\n".to_owned()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response
}

//! Serves Prometheus metrics: over HTTP on loopback, and otherwise over HTTPS to every role except tenants.

use std::time::Duration;

use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use outboard_common::accept::accept_with_limit;
use outboard_identity::{Peer, Role};
use prometheus_client::encoding::prometheus_text;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::metric_set::MetricSet;

const MAX_REQUEST_BYTES: usize = 8 << 10;
const MAX_CONNECTIONS: usize = 32;
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(10);

/// Calls `collect` for each request. Does not use `axum::serve`, which can neither limit nor time out connections.
pub async fn serve_metrics<F: Future<Output = MetricSet> + Send>(
    listener: TcpListener,
    tls: TlsAcceptor,
    collect: impl Fn() -> F + Clone + Send + Sync + 'static,
) {
    let tls = (!listener.local_addr().is_ok_and(|address| address.ip().is_loopback())).then_some(tls);
    let not_found = (StatusCode::NOT_FOUND, "The only resource is /metrics.\n");
    let get_metrics =
        move || async move { ([(header::CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], collect().await.encode_text()) };
    let router = Router::new().route("/metrics", get(get_metrics)).fallback(not_found);
    accept_with_limit(listener, MAX_CONNECTIONS, |socket, address| {
        let scrape = timeout(SCRAPE_TIMEOUT, handle_connection(socket, tls.clone(), router.clone()));
        async move {
            if let Ok(Err(error)) = scrape.await {
                log::debug!("the metrics request from {address} failed: {error:#}");
            }
        }
    })
    .await
}

async fn handle_connection(socket: TcpStream, tls: Option<TlsAcceptor>, router: Router) -> anyhow::Result<()> {
    let Some(tls) = tls else { return serve_one_request(socket, router).await };
    let stream = tls.accept(socket).await?;
    if Peer::from_connection(stream.get_ref().1)?.role == Role::Tenant {
        let forbidden = (StatusCode::FORBIDDEN, "A tenant may not read metrics; use a reader's identity.\n");
        return serve_one_request(stream, Router::new().fallback(forbidden)).await;
    }
    serve_one_request(stream, router).await
}

async fn serve_one_request(stream: impl AsyncRead + AsyncWrite + Unpin, router: Router) -> anyhow::Result<()> {
    let mut http = hyper::server::conn::http1::Builder::new();
    http.keep_alive(false).half_close(true).max_buf_size(MAX_REQUEST_BYTES);
    Ok(http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router)).await?)
}

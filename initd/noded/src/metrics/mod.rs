//! Serves the node's Prometheus metrics on `node_metrics_port`.

mod machine;
mod ports;
mod services;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use outboard_dbus::zbus::Connection;
use outboard_identity::Identity;
use outboard_metrics::{MetricSet, serve_metrics};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::event::EventSender;
use crate::status::Subsystem;

const BIND_RETRY_INTERVAL: Duration = Duration::from_secs(10);

/// Listens on the current value of `address`, if it has one.
pub async fn run_server(
    mut address: watch::Receiver<Option<SocketAddr>>,
    identity: Arc<Identity>,
    bus: Connection,
    events: EventSender,
) {
    loop {
        let current_address = *address.borrow_and_update();
        let serve = async {
            let result = serve_on(current_address, &identity, &bus, &events).await;
            events.send_result(Subsystem::Metrics, result);
            sleep(BIND_RETRY_INTERVAL).await;
        };
        tokio::select! {
            () = serve => {}
            result = address.changed() => if result.is_err() { return },
        }
    }
}

/// Returns only on failure.
async fn serve_on(
    address: Option<SocketAddr>,
    identity: &Identity,
    bus: &Connection,
    events: &EventSender,
) -> Result<()> {
    let Some(address) = address else {
        events.send_result(Subsystem::Metrics, Ok(()));
        return std::future::pending().await;
    };
    let listener = TcpListener::bind(address).await;
    let listener = listener.with_context(|| format!("cannot listen on {address}; change node_metrics_port"))?;
    let (tls, bus) = (identity.server_config()?, bus.clone());
    events.send_result(Subsystem::Metrics, Ok(()));
    serve_metrics(listener, tls.into(), move || collect_metrics(bus.clone())).await;
    Ok(())
}

/// A source that cannot be read has no samples.
async fn collect_metrics(bus: Connection) -> MetricSet {
    // Reading an adapter's counters is a firmware command.
    let read_kernel_metrics = || {
        let mut metrics = MetricSet::default();
        machine::add_machine_metrics(&mut metrics);
        ports::add_port_metrics(&mut metrics, "/".as_ref());
        metrics
    };
    let mut metrics = spawn_blocking(read_kernel_metrics).await.unwrap_or_default();
    let _ = services::add_service_metrics(&mut metrics, &bus).await;
    // Only a VM host has this interface.
    let _ = services::add_vm_metrics(&mut metrics, &bus).await;
    metrics
}

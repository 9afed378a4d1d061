//! The service that shuts the guests down when the node does.
//!
//! The agent cannot do this itself: it gets the same SIGTERM when it is merely restarted, and it may not be running.
//! `initd` stops this service after the agent, with a timeout that exceeds a guest's shutdown timeout.

use anyhow::Result;
use futures_util::future::join_all;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;

use crate::guest::Guest;
use crate::monitor::{DesiredPowerState, QemuMonitor};
use crate::store::unmount_data_disk;
use crate::util::run_blocking;

pub async fn run() -> Result<()> {
    signal(SignalKind::terminate())?.recv().await;
    let results = join_all(Guest::list_all().iter().map(shut_down_guest)).await;
    results.into_iter().collect::<Result<()>>().and(unmount_data_disk())
}

async fn shut_down_guest(guest: &Guest) -> Result<()> {
    let mut monitor = QemuMonitor::new(guest);
    while guest.is_alive() {
        sleep(monitor.poll(DesiredPowerState::ShutDown).await?.poll_interval()).await;
    }
    let guest = guest.clone();
    run_blocking(move || guest.release_gpus()).await
}

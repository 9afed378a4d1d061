//! The periodic task that records confirmed configs in the store and keeps the store's space in order.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use crate::agent::Agent;
use crate::host::Host;
use crate::store::Root;
use crate::store::space::{DiskSpace, ReserveFile};

const CONFIG_POLL_INTERVAL: Duration = Duration::from_millis(250);
const RETRY_DELAY: Duration = Duration::from_secs(5);
const SPACE_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Records each config once it is confirmed. Never returns.
pub async fn record_configs(host: Arc<Host>) {
    let mut logged_error = String::new();
    loop {
        if let Err(error) = host.record_config().await {
            let message = format!("{error:#}");
            if message != logged_error {
                log::warn!("cannot record the config in the VM store: {message}");
            }
            logged_error = message;
            sleep(RETRY_DELAY).await;
        }
        sleep(CONFIG_POLL_INTERVAL).await;
    }
}

/// Drops abandoned transfers, and maintains the reserve file of a state partition that holds VMs. Never returns.
pub fn manage_space(agent: &Agent) -> ! {
    let root = Root::on_state_partition();
    let mut reserve = ReserveFile::new(&root.path);
    loop {
        agent.uploads.drop_abandoned();
        agent.imports.drop_abandoned();
        if let Ok(space) = DiskSpace::measure(&root.vms_path())
            && let Err(error) = reserve.update(space.free_bytes)
        {
            outboard_common::warn_rate_limited!("{error:#}");
        }
        std::thread::sleep(SPACE_POLL_INTERVAL);
    }
}

//! Draining a GPU server before it reboots.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use outboard_dbus::Remote;
use outboard_dbus::gpu::{Drain, GpuProxy, state};
use outboard_protocol::lease::{DrainState, DrainStatus};

use super::health::NodeHealth;
use super::options::TrialOptions;
use super::retry::{RESTART_TIMEOUT, retry_with_timeout};
use crate::cluster::from_dbus_error;
use crate::drain::{DrainResult, wait_until_drained};

const WHOLE_SERVER: &str = "";
/// The start timeout that `initd` applies to `gpu-serverd`.
const START_TIMEOUT: Duration = Duration::from_secs(600);

/// Returns the drain of the whole server. It retries, because programs outlive `gpu-serverd`, so a server that is
/// restarting must not count as idle. Each attempt reconnects, because no connection survives a restart of `noded`.
async fn query_drain(remote: &Remote) -> Result<Option<DrainStatus>> {
    let query_drains = async || Ok(remote.connect_proxy::<GpuProxy<'_>>().await?.drains().await?);
    let drains = retry_with_timeout(RESTART_TIMEOUT, query_drains).await?;
    Ok(drains.into_iter().find(|drain| drain.gpu == WHOLE_SERVER).map(from_dbus_drain))
}

fn from_dbus_drain(drain: Drain) -> DrainStatus {
    let state = match drain.state.as_str() {
        state::DRAINED => DrainState::Drained,
        state::OVERDUE => DrainState::Overdue,
        _ => DrainState::Draining,
    };
    DrainStatus { gpu: drain.gpu, state, blockers: drain.waits_for }
}

pub fn format_undrain_hint(remote: &Remote) -> String {
    format!("the server stays drained until `outboard gpu undrain {}`", remote.node)
}

/// Returns once no program is running. The result is `true` if this call started the drain, and so should end it.
pub async fn drain_server(remote: &Remote, options: &TrialOptions) -> Result<bool> {
    let name = &remote.node;
    let started_drain = match query_drain(remote).await {
        Ok(earlier) => earlier.is_none(),
        Err(_) if options.force => return Ok(false),
        Err(error) => {
            return Err(error
                .context("cannot drain the server, because gpu-serverd does not respond; pass --force to continue"));
        }
    };
    if started_drain {
        println!("{name}: draining");
    } else {
        println!("{name}: already draining; the drain stays in effect until `outboard gpu undrain {name}`");
    }
    let server: GpuProxy<'_> = remote.connect_proxy().await?;
    server.drain(WHOLE_SERVER.into(), options.drain_seconds, options.force).await.map_err(from_dbus_error)?;
    let get_status = async || query_drain(remote).await.with_context(|| format_undrain_hint(remote));
    if let DrainResult::Overdue { blockers } = wait_until_drained(name.as_str(), get_status).await? {
        if started_drain {
            undrain_server(remote).await?;
        }
        let seconds = options.drain_seconds;
        bail!("the server is still in use after {seconds} s ({blockers}); raise --drain-seconds, or pass --force");
    }
    Ok(started_drain)
}

pub async fn undrain_server(remote: &Remote) -> Result<()> {
    let undrain = async || {
        // The new image may have another role.
        if NodeHealth::query(remote).await?.serves_gpus() {
            remote
                .connect_proxy::<GpuProxy<'_>>()
                .await?
                .undrain(WHOLE_SERVER.into())
                .await
                .map_err(from_dbus_error)?;
        }
        Ok(())
    };
    retry_with_timeout(START_TIMEOUT, undrain).await.with_context(|| format_undrain_hint(remote))
}

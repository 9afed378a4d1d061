//! Waits for a drain to finish, for every command that drains a GPU server.

use std::io::{Write, stdout};
use std::time::Duration;

use anyhow::{Context, Result};
use outboard_protocol::lease::{DrainState, DrainStatus};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub enum DrainResult {
    Drained,
    /// The deadline of an unforced drain has passed. `blockers` describes the remaining programs and leases.
    Overdue {
        blockers: String,
    },
}

/// Polls `get_status`, which returns `None` if the drain does not exist, and prints each change in what `target_name`
/// waits for.
pub async fn wait_until_drained(
    target_name: &str,
    mut get_status: impl AsyncFnMut() -> Result<Option<DrainStatus>>,
) -> Result<DrainResult> {
    let mut printed_blockers = String::new();
    loop {
        let status = get_status().await?.context("another client cancelled the drain")?;
        let blockers = status.blockers.replace(char::is_control, " ");
        match status.state {
            DrainState::Drained => return Ok(DrainResult::Drained),
            DrainState::Overdue => return Ok(DrainResult::Overdue { blockers }),
            DrainState::Draining if blockers != printed_blockers => print_blockers(target_name, &blockers)?,
            DrainState::Draining => {}
        }
        printed_blockers = blockers;
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

pub fn print_blockers(target_name: &str, blockers: &str) -> Result<()> {
    if !blockers.is_empty() {
        writeln!(stdout(), "{target_name}: waiting for {}", blockers.replace(char::is_control, " "))?;
    }
    Ok(())
}

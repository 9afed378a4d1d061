//! Background threads.

use std::thread;

use anyhow::{Context, Result};

/// Runs `job` on a new thread. If it fails, the error is logged and `initd` continues.
pub fn spawn_thread(name: &'static str, job: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
    let run_job = move || job().unwrap_or_else(|error| log::error!("{name}: {error:#}"));
    thread::Builder::new()
        .name(name.into())
        .spawn(run_job)
        .with_context(|| format!("cannot start the {name} thread"))?;
    Ok(())
}

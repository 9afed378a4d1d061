//! Keeps the processors out of deep idle states. Leaving one can take 290 µs, which is a hundred round trips on RDMA.

use std::{fs::File, io::Write};

use anyhow::{Context, Result};

const DEVICE: &str = "/dev/cpu_dma_latency";
/// Allows C1 and C1E. With 0, idle cores would poll and take the busy cores' turbo headroom.
const MAX_WAKE_LATENCY_MICROSECONDS: i32 = 10;

/// The limit applies for as long as the returned file is open.
pub fn limit_wake_latency() -> Result<File> {
    let mut device = File::options().write(true).open(DEVICE).with_context(|| format!("cannot open {DEVICE}"))?;
    device.write_all(&MAX_WAKE_LATENCY_MICROSECONDS.to_ne_bytes()).with_context(|| format!("cannot write {DEVICE}"))?;
    Ok(device)
}

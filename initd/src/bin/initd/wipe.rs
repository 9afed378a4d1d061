//! Erasing the boot disk.

use std::fs::File;

use anyhow::{Context, Result};
use outboard_appliance::{
    block,
    partitions::{ALIGNMENT, ESP_SIZE, SLOT_SIZE},
    paths::BOOT_DISK,
};

use crate::{power, storage, watchdog::Watchdog};

/// Even a slow disk writes this much well within the watchdog's timeout.
const CHUNK_BYTES: usize = 128 << 20;

/// Zeroes the state partition, and then the partition table and the EFI partition, so that a node whose wipe is
/// interrupted in the long first step still boots. The slots hold no secret, and one is the running root.
pub fn wipe_boot_disk(watchdog: &mut Watchdog) -> Result<()> {
    power::kill_all_processes();
    storage::unmount_storage();
    log::error!("erasing the boot disk");
    let disk = File::options().write(true).open(BOOT_DISK).context("cannot open the boot disk")?;
    let esp_end = ALIGNMENT + ESP_SIZE;
    for range in [esp_end + 2 * SLOT_SIZE..block::get_size(&disk)?, 0..esp_end] {
        for start in range.clone().step_by(CHUNK_BYTES) {
            watchdog.ping();
            block::zero_range(&disk, start..range.end.min(start + CHUNK_BYTES as u64))
                .with_context(|| format!("cannot erase the boot disk at offset {start}"))?;
        }
        disk.sync_all()?;
    }
    log::error!("the boot disk is erased");
    Ok(())
}

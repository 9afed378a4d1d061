//! The boot disk: finding it by its slot's label, and growing its state partition.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::fs::symlink},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use gpt::{GptConfig, disk::LogicalBlockSize, mbr::ProtectiveMBR, partition::Partition};
use outboard_appliance::{
    block::{self, PartitionOperation, SYS_BLOCK, get_device_path},
    partitions::{ALIGNMENT, BLOCK_SIZE, STATE},
    paths::{BOOT_DISK, SLOTS_DIR},
    slots::{Label, RUNNING_LINK, Slot},
};
use uuid::Uuid;

pub struct Disk {
    /// The disk's directory under `/sys/block`.
    sysfs_path: PathBuf,
    sector_size: LogicalBlockSize,
    table: BTreeMap<u32, Partition>,
    running: Slot,
}

impl Disk {
    /// Returns the disk that has `image` in a slot, and that slot's device file.
    pub fn find(image: Uuid) -> Option<(Self, PathBuf)> {
        fs::read_dir(SYS_BLOCK).ok()?.flatten().filter_map(|entry| Self::open(entry.path())).find_map(|disk| {
            let (running, device) =
                disk.slots().find(|(_, device)| Label::read(device).is_some_and(|label| label.image == image))?;
            Some((Self { running, ..disk }, device))
        })
    }

    fn slots(&self) -> impl Iterator<Item = (Slot, PathBuf)> {
        Slot::BOTH
            .into_iter()
            .filter_map(|slot| Some((slot, self.find_partition(|partition| partition.name == slot.partition_name())?)))
    }

    /// Creates [`BOOT_DISK`] and the links in [`SLOTS_DIR`], through which the other programs find the slots.
    pub fn publish_slots(&self) -> io::Result<()> {
        let dir = Path::new(SLOTS_DIR);
        fs::create_dir_all(dir)?;
        self.slots().try_for_each(|(slot, device)| symlink(device, dir.join(slot.name())))?;
        symlink(get_device_path(&self.sysfs_path), BOOT_DISK)?;
        symlink(self.running.name(), dir.join(RUNNING_LINK))
    }

    fn open(sysfs_path: PathBuf) -> Option<Self> {
        // Disks with no partitions are skipped, because reading a drive with no medium can block for seconds.
        block::list_partitions(&sysfs_path).next()?;
        let sector_size = LogicalBlockSize::try_from(block::read_sector_size(&sysfs_path)?).ok()?;
        let table =
            GptConfig::new().logical_block_size(sector_size).open(get_device_path(&sysfs_path)).ok()?.take_partitions();
        Some(Self { sysfs_path, sector_size, table, running: Slot::A })
    }

    fn find_partition(&self, predicate: impl Fn(&Partition) -> bool) -> Option<PathBuf> {
        let (&index, _) = self.table.iter().find(|(_, partition)| predicate(partition))?;
        let (_, device) = block::list_partitions(&self.sysfs_path).find(|(number, _)| *number == u64::from(index))?;
        device.exists().then_some(device)
    }

    pub fn find_partition_by_type(&self, kind: Uuid) -> Option<PathBuf> {
        self.find_partition(|partition| partition.part_type_guid.guid == kind)
    }

    /// Extends the state partition and its file system to the end of the disk. Each step is idempotent, so the next
    /// boot completes the work after a power failure.
    pub fn grow_state_partition(&self, mount_point: &Path) -> Result<()> {
        let path = get_device_path(&self.sysfs_path);
        let (index, start, length) = grow_table(&path, self.sector_size)
            .with_context(|| format!("cannot extend the GPT of {}", path.display()))?;

        let (disk, file_system) = (File::open(&path)?, File::open(mount_point)?);
        block::update_partition(&disk, PartitionOperation::Resize, index, start..start + length)
            .context("the kernel refused the state partition's new size")?;
        // SAFETY: the kernel reads one u64, which outlives the call.
        unsafe { ext4_resize(file_system.as_raw_fd(), &(length / BLOCK_SIZE)) }.context("cannot grow ext4")?;
        log::info!("state partition size is {} MiB", length >> 20);
        Ok(())
    }
}

/// Extends the state partition over the free space after it. Returns its number, first byte and length.
fn grow_table(path: &Path, sector_size: LogicalBlockSize) -> Result<(u32, u64, u64)> {
    let mut disk = GptConfig::new().writable(true).logical_block_size(sector_size).open(path)?;
    let mut table = disk.partitions().clone();
    // This recomputes the headers for the disk's real size; until then they describe the image that was flashed.
    disk.update_partitions(table.clone())?;

    let (&index, state) =
        table.iter().find(|(_, partition)| partition.part_type_guid.guid == STATE).context("no state partition")?;
    let (first, old_end) = (state.first_lba, state.last_lba + 1);
    let next_partition_start = table.values().map(|partition| partition.first_lba).filter(|&start| start > first).min();
    let limit = next_partition_start.unwrap_or(disk.header().last_usable + 1);
    let end = old_end.max(limit - limit % (ALIGNMENT / sector_size.as_u64()));

    if end > old_end {
        table.entry(index).and_modify(|state| state.last_lba = end - 1);
        disk.update_partitions(table)?;
        let mbr_sector_count = u32::try_from(disk.header().backup_lba).unwrap_or(u32::MAX);
        let mut file = disk.write()?;
        ProtectiveMBR::with_lb_size(mbr_sector_count).update_conservative(&mut file)?;
        file.sync_all()?;
    }
    Ok((index, first * sector_size.as_u64(), (end - first) * sector_size.as_u64()))
}

nix::ioctl_write_ptr!(ext4_resize, b'f', 16, u64);

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// An 8 MiB image with 1 MiB partitions of these types at these offsets, flashed to a 64 MiB disk.
    fn create_flashed_disk(sector_size: LogicalBlockSize, layout: &[(Uuid, u64)]) -> tempfile::NamedTempFile {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(8 * MIB).unwrap();
        let mut disk = GptConfig::new().writable(true).logical_block_size(sector_size).create(file.path()).unwrap();
        let sectors = MIB / sector_size.as_u64();
        for (id, &(kind, offset)) in (1..).zip(layout) {
            disk.add_partition_at("p", id, offset * sectors, sectors, kind.into(), 0).unwrap();
        }
        disk.write().unwrap().set_len(64 * MIB).unwrap();
        file
    }

    #[test]
    fn state_partition_grows_once() {
        for sector_size in [LogicalBlockSize::Lb512, LogicalBlockSize::Lb4096] {
            let file = create_flashed_disk(sector_size, &[(Uuid::max(), 1), (STATE, 2)]);
            assert_eq!(grow_table(file.path(), sector_size).unwrap(), (2, 2 * MIB, 61 * MIB));
            GptConfig::new().logical_block_size(sector_size).only_valid_headers(true).open(file.path()).unwrap();
            let before = fs::read(file.path()).unwrap();
            assert_eq!(grow_table(file.path(), sector_size).unwrap(), (2, 2 * MIB, 61 * MIB));
            assert!(before == fs::read(file.path()).unwrap());
        }
    }

    #[test]
    fn state_partition_stops_at_next_partition() {
        let file = create_flashed_disk(LogicalBlockSize::Lb512, &[(STATE, 1), (Uuid::max(), 5)]);
        assert_eq!(grow_table(file.path(), LogicalBlockSize::Lb512).unwrap(), (1, MIB, 4 * MIB));
    }
}

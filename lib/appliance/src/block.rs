//! Block devices: finding one by name, checking that it is blank, zeroing it, and editing the kernel's partition table.

use std::{
    fs::{self, File},
    io::{self, Seek, SeekFrom},
    ops::Range,
    os::{fd::AsRawFd, unix::fs::FileExt},
    path::{Path, PathBuf},
};

use nix::fcntl::{FallocateFlags, fallocate};

pub const SYS_BLOCK: &str = "/sys/block";
/// Partition tables, file systems, RAID, LVM, LUKS and ZFS all have a signature within this distance of one end.
pub const PROBE_BYTES: usize = 4 << 20;

/// Returns the serial numbers and WWIDs of `disk`, from the sysfs attributes that virtio, NVMe and SCSI use.
fn read_identifiers(disk: &Path) -> Vec<String> {
    let plain = ["serial", "device/serial", "wwid", "device/wwid"].map(|file| fs::read(disk.join(file)).ok());
    // The Unit Serial Number VPD page starts with a 4-byte header.
    let page = fs::read(disk.join("device/vpd_pg80")).ok().and_then(|page| Some(page.get(4..)?.to_vec()));
    let decode = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).trim_matches(|c: char| c <= ' ').to_owned();
    plain.into_iter().chain([page]).flatten().map(decode).filter(|id| !id.is_empty()).collect()
}

/// Returns the only disk whose serial number, WWID or device path is `name`, the value of the key `config_key`.
pub fn find_disk(sys_block: &Path, config_key: &str, name: &str) -> io::Result<PathBuf> {
    let entries = fs::read_dir(sys_block)?.flatten().filter(|entry| entry.path().join("device").exists());
    let mut disks: Vec<_> =
        entries.map(|entry| (get_device_path(&entry.path()), read_identifiers(&entry.path()))).collect();
    disks.sort();
    let matches_name =
        |(path, ids): &&(PathBuf, Vec<String>)| path == name || ids.iter().any(|id| id.eq_ignore_ascii_case(name));
    let quantifier = match disks.iter().filter(matches_name).collect::<Vec<_>>()[..] {
        [(path, _)] => return Ok(path.clone()),
        [] => "no disk is",
        _ => "several disks are",
    };
    let list: Vec<_> = disks.iter().map(|(path, ids)| format!("{} {ids:?}", path.display())).collect();
    Err(io::Error::other(format!("{quantifier} called {name:?}; set `{config_key}` to one of {}", list.join(", "))))
}

/// Returns the device file of the disk or partition whose sysfs directory is `sysfs_path`.
pub fn get_device_path(sysfs_path: &Path) -> PathBuf {
    // sysfs writes the slash of names such as cciss/c0d0 as `!`.
    Path::new("/dev").join(sysfs_path.file_name().unwrap_or_default().to_string_lossy().replace('!', "/"))
}

/// The inverse of [`get_device_path`], for a whole disk.
pub fn get_sysfs_path(device: &Path) -> PathBuf {
    Path::new(SYS_BLOCK).join(device.to_string_lossy().trim_start_matches("/dev/").replace('/', "!"))
}

fn read_number(path: &Path) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

pub fn read_sector_size(sysfs_path: &Path) -> Option<u64> {
    read_number(&sysfs_path.join("queue/logical_block_size"))
}

/// Returns the number and the device file of each partition that the kernel knows on a disk.
pub fn list_partitions(sysfs_path: &Path) -> impl Iterator<Item = (u64, PathBuf)> + use<> {
    let entries = fs::read_dir(sysfs_path).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((read_number(&entry.path().join("partition"))?, get_device_path(&entry.path()))))
}

pub fn get_size(mut disk: &File) -> io::Result<u64> {
    disk.seek(SeekFrom::End(0))
}

/// Returns the first [`PROBE_BYTES`] of `disk`, followed by the last. A disk is blank if they are all zero.
pub fn read_ends(disk: &File) -> io::Result<Vec<u8>> {
    let last_offset =
        get_size(disk)?.checked_sub(PROBE_BYTES as u64).ok_or(io::Error::other("the disk is too small"))?;
    let mut bytes = vec![0; 2 * PROBE_BYTES];
    let (first, last) = bytes.split_at_mut(PROBE_BYTES);
    disk.read_exact_at(first, 0)?;
    disk.read_exact_at(last, last_offset)?;
    Ok(bytes)
}

/// Makes `range`, which must be aligned to sectors, read as zeros. It deallocates the range if the device can.
pub fn zero_range(disk: &File, range: Range<u64>) -> io::Result<()> {
    let (offset, length) = (range.start.cast_signed(), (range.end - range.start).cast_signed());
    let zero_with = |mode| fallocate(disk, mode | FallocateFlags::FALLOC_FL_KEEP_SIZE, offset, length);
    Ok(zero_with(FallocateFlags::FALLOC_FL_PUNCH_HOLE).or_else(|_| zero_with(FallocateFlags::FALLOC_FL_ZERO_RANGE))?)
}

/// The `BLKPG_*` operations of <linux/blkpg.h>.
#[derive(Clone, Copy)]
pub enum PartitionOperation {
    Add = 1,
    Resize = 3,
}

#[repr(C)]
struct BlkpgPartition {
    start: i64,
    length: i64,
    number: i32,
    unused_names: [u8; 128],
}

#[repr(C)]
struct BlkpgRequest {
    operation: i32,
    flags: i32,
    length: i32,
    data: *mut BlkpgPartition,
}

nix::ioctl_write_ptr_bad!(blkpg, nix::request_code_none!(0x12, 105), BlkpgRequest);

/// Gives the partition `number` the byte range `extent`, in the kernel only.
pub fn update_partition(disk: &File, operation: PartitionOperation, number: u32, extent: Range<u64>) -> io::Result<()> {
    let mut partition = BlkpgPartition {
        start: extent.start.cast_signed(),
        length: (extent.end - extent.start).cast_signed(),
        number: number.cast_signed(),
        unused_names: [0; 128],
    };
    let length = size_of::<BlkpgPartition>().try_into().map_err(io::Error::other)?;
    let request = BlkpgRequest { operation: operation as i32, flags: 0, length, data: &raw mut partition };
    // SAFETY: both structures match <linux/blkpg.h> and outlive the call.
    unsafe { blkpg(disk.as_raw_fd(), &request) }?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn disk_is_found_by_unique_id() {
        let sys = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("nvme0n1/device/serial", "S1   \n"),
            ("nvme0n2/device/serial", "S1   \n"),
            ("nvme0n2/wwid", "eui.02\n"),
            ("sda/device/vpd_pg80", "\0\x7f\0\x41  Z9"),
        ] {
            let disk = sys.path().join(file.split('/').next().unwrap());
            fs::create_dir_all(disk.join("device")).unwrap();
            fs::write(sys.path().join(file), text).unwrap();
        }
        let find = |name| find_disk(sys.path(), "data_disk", name).map_err(|error| error.to_string());
        for (name, device) in [("z9", "/dev/sda"), ("eui.02", "/dev/nvme0n2"), ("/dev/nvme0n1", "/dev/nvme0n1")] {
            assert_eq!(find(name).unwrap(), Path::new(device));
        }
        assert!(find("S1").unwrap_err().contains("several disks"));
        assert!(find("/dev/mem").unwrap_err().contains("/dev/sda [\"Z9\"]"));
    }
}

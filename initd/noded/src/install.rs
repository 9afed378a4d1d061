//! Installing a netbooted node on its `install_disk`.
//!
//! The partition table is written last, so the disk boots only once it is complete and has the node's key.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use nix::mount::{MsFlags, mount, umount};
use outboard_appliance::block::{self, PROBE_BYTES, PartitionOperation, SYS_BLOCK};
use outboard_appliance::control::{self, Request};
use outboard_appliance::partitions::{ALIGNMENT, ESP_SIZE};
use outboard_common::fs::{MODE_PRIVATE, write_if_changed};
use outboard_config::{FILE_NAME, KeyDirectory};
use outboard_enroll::open_download;
use outboard_enroll::sparse_image::{ImageDecoder, format_file_name};
use outboard_identity::Identity;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::event::EventSender;
use crate::status::Subsystem;

/// The start of a disk whose installation has begun. Such a disk may be overwritten, like a blank one.
const INCOMPLETE_MARKER: &[u8] = b"Incomplete Outboard installation\n";
const ESP_MOUNT_POINT: &str = "/run/outboard/install";
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone, PartialEq)]
pub struct InstallTarget {
    /// The value of `install_disk`.
    pub disk_name: String,
    pub config_text: String,
}

/// Installs the node once it has a `target`, retrying until that succeeds, and reboots.
pub async fn run_installer(
    server_url: String,
    identity: Arc<Identity>,
    mut target: watch::Receiver<Option<InstallTarget>>,
    events: EventSender,
) {
    loop {
        let Some(current) = target.borrow_and_update().clone() else {
            events.send_result(Subsystem::Install, Ok(()));
            match target.changed().await {
                Ok(()) => continue,
                Err(_) => return,
            }
        };
        let (server_url, identity, progress) = (server_url.clone(), identity.clone(), events.clone());
        let install = move || {
            install_node(&server_url, &identity, &current, &progress)
                .with_context(|| format!("cannot install on the disk {:?}", current.disk_name))?;
            Ok(control::send_request(&Request::Reboot)?)
        };
        match spawn_blocking(install).await.unwrap_or_else(|panic| Err(panic.into())) {
            Ok(_) => return,
            Err(error) => events.send_result(Subsystem::Install, Err(error)),
        }
        sleep(RETRY_INTERVAL).await;
    }
}

fn install_node(server_url: &str, identity: &Identity, target: &InstallTarget, events: &EventSender) -> Result<()> {
    ensure!(Path::new("/sys/firmware/efi").exists(), "a disk image boots only under UEFI; change the firmware's mode");
    let device = block::find_disk(SYS_BLOCK.as_ref(), "install_disk", target.disk_name.trim())?;
    let sysfs_path = block::get_sysfs_path(&device);
    // The kernel refuses an exclusive open of a disk that is in use.
    let disk = File::options().read(true).write(true).custom_flags(libc::O_EXCL).open(&device)?;
    check_overwritable(&disk)?;
    let sector_size = block::read_sector_size(&sysfs_path).context("cannot read the sector size")?;
    let image =
        open_download(&format!("{server_url}/node/{}/{}", identity.peer().name, format_file_name(sector_size)))?;
    events.send_result(Subsystem::Install, Err(anyhow!("installing on {}; the node then reboots", device.display())));
    let partition_table = write_partitions(&disk, image)?;
    drop(disk);

    let disk = File::options().write(true).open(&device)?;
    if block::list_partitions(&sysfs_path).next().is_none() {
        block::update_partition(&disk, PartitionOperation::Add, 1, ALIGNMENT..ALIGNMENT + ESP_SIZE)?;
    }
    let (_, esp_device) = block::list_partitions(&sysfs_path).next().context("the kernel has no EFI partition")?;
    write_node_files(&esp_device, identity, &target.config_text)?;
    // The first sector has the marker and the protective MBR, without which the GPT is ignored.
    let (mbr, gpt) = partition_table.split_at(usize::try_from(sector_size)?);
    for (bytes, offset) in [(gpt, sector_size), (mbr, 0)] {
        disk.write_all_at(bytes, offset)?;
        disk.sync_all()?;
    }
    log::info!("installed on {}; rebooting", device.display());
    Ok(())
}

fn check_overwritable(disk: &File) -> Result<()> {
    let ends = block::read_ends(disk)?;
    ensure!(
        ends.starts_with(INCOMPLETE_MARKER) || ends.iter().all(|&byte| byte == 0),
        "the disk is not blank and was not changed; boot from it, name another, or zero its first and last {} MiB",
        PROBE_BYTES >> 20
    );
    Ok(())
}

/// Writes `image` to `disk` from the first partition on, and returns the bytes before that partition.
fn write_partitions(disk: &File, image: impl Read) -> Result<Vec<u8>> {
    let (mut decoder, disk_size) = (ImageDecoder::new(image)?, block::get_size(disk)?);
    let image_size = decoder.image_size;
    ensure!(
        (ALIGNMENT..=disk_size).contains(&image_size),
        "the image has {image_size} bytes, and the disk {disk_size}"
    );
    disk.write_all_at(INCOMPLETE_MARKER, 0)?;
    disk.sync_all()?;
    block::zero_range(disk, ALIGNMENT..image_size)?;
    let mut partition_table = vec![0; usize::try_from(ALIGNMENT)?];
    while let Some((offset, bytes)) = decoder.read_extent().context("cannot download the image")? {
        let destination = partition_table.get_mut(usize::try_from(offset)?..).unwrap_or_default();
        let (head, rest) = bytes.split_at(bytes.len().min(destination.len()));
        destination[..head.len()].copy_from_slice(head);
        disk.write_all_at(rest, offset + head.len() as u64)?;
    }
    disk.sync_all()?;
    Ok(partition_table)
}

fn write_node_files(esp_device: &Path, identity: &Identity, config_text: &str) -> Result<()> {
    let directory = Path::new(ESP_MOUNT_POINT);
    fs::create_dir_all(directory)?;
    mount(Some(esp_device), directory, Some("vfat"), MsFlags::MS_NOEXEC, Some("umask=0077"))
        .with_context(|| format!("cannot mount {}", esp_device.display()))?;
    let key_path = KeyDirectory::in_cluster_dir(directory).node_path(&identity.peer().name);
    let result = write_if_changed(key_path, identity.to_pem(), MODE_PRIVATE)
        .and_then(|()| write_if_changed(directory.join(FILE_NAME), config_text, MODE_PRIVATE));
    umount(directory)?;
    Ok(result?)
}

#[cfg(test)]
mod tests {
    use outboard_enroll::sparse_image::encode_image;

    use super::*;

    const SIZE: u64 = 16 << 20;

    fn create_disk(data_offset: u64, data: &[u8]) -> File {
        let disk = tempfile::tempfile().unwrap();
        disk.set_len(SIZE).and_then(|()| disk.write_all_at(data, data_offset)).unwrap();
        disk
    }

    fn read_bytes(disk: &File, offset: u64) -> [u8; 4] {
        let mut bytes = [0; 4];
        disk.read_exact_at(&mut bytes, offset).map(|()| bytes).unwrap()
    }

    #[test]
    fn used_disk_is_refused() {
        assert!([0, SIZE - 4].into_iter().all(|offset| check_overwritable(&create_disk(offset, b"data")).is_err()));
    }

    #[test]
    fn interrupted_installation_can_be_repeated() {
        let (disk, mut image) = (create_disk(SIZE / 2, b"junk"), Vec::new());
        encode_image(&create_disk(ALIGNMENT - 2, b"abcd"), &mut image).unwrap();
        assert!(write_partitions(&disk, &image[..image.len() - 1]).is_err());
        check_overwritable(&disk).unwrap();
        assert!(write_partitions(&disk, &image[..]).unwrap().ends_with(b"ab"));
        assert_eq!([ALIGNMENT - 2, SIZE / 2].map(|offset| read_bytes(&disk, offset)), [*b"\0\0cd", [0; 4]]);
    }
}

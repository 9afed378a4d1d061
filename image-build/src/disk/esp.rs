//! The EFI system partition. [`outboard_appliance::slots`] says how systemd-boot selects a slot from it.

use std::{fs, path::Path};

use anyhow::Result;
use outboard_appliance::slots::{self, BootState, Slot};
use outboard_config::FILE_NAME;
use uuid::Uuid;

use super::{layout::Extent, uki::EFI_DIR};
use crate::{
    contents::{Contents, Entry},
    debian::{Tree, join_under},
    secure_boot::Signer,
    system::Builder,
};

const LOADER_CONF: &str = "timeout 0\neditor no\nauto-entries no\nauto-firmware no\n";
/// systemd-boot enrolls these keys automatically only in a virtual machine, where they cannot lock out an adapter's
/// option ROM.
const KEY_ENROLLMENT_DIR: &str = "/loader/keys/auto";

pub fn list_contents(builder: &Builder, kernel: Vec<u8>) -> Result<Contents> {
    let loader = fs::read(builder.tree.host_path(EFI_DIR).join("systemd-bootx64.efi"))?;
    let entry = slots::Entry { slot: Slot::A, number: 1, state: BootState::Good };
    let mut esp = Contents::default();
    esp.write("/EFI/BOOT/BOOTX64.EFI", builder.sign_if_enabled(loader)?)?;
    esp.write(Slot::A.kernel_path(), kernel)?;
    esp.write("/loader/loader.conf", LOADER_CONF)?;
    esp.write(entry.path(), entry.text())?;
    for (name, source) in builder.signer.iter().flat_map(Signer::list_enrollment_files) {
        esp.copy(Path::new(KEY_ENROLLMENT_DIR).join(name), &source)?;
    }
    esp.write(FILE_NAME, builder.file.text.as_str())?;
    Ok(esp)
}

/// Formats `extent` of the disk image and fills it.
pub fn write_partition(
    tree: &Tree,
    contents: &Contents,
    image: &Path,
    extent: Extent,
    sector_size: u64,
    id: Uuid,
) -> Result<()> {
    tree.run("/usr/sbin/mkfs.fat", |command| {
        let first_sector = (extent.start / sector_size).to_string();
        // One-sector clusters give FAT32 the cluster count that it requires with either sector size.
        command.args(["--invariant", "--mbr=no", "-F32", "-s1", "-nOUTBOARD", &format!("-S{sector_size}")]);
        command.args(["-i", &format!("{:08x}", id.as_fields().0), "--offset", &first_sector, "-h", &first_sector]);
        command.arg(image).arg((extent.size / 1024).to_string())
    })?;

    let staging = tempfile::tempdir()?;
    let files = staging.path().join("files");
    contents.write_to_directory(&files)?;
    // mtools interprets `@@` in a file name, so it gets a link with a fixed name.
    std::os::unix::fs::symlink(image.canonicalize()?, staging.path().join("disk"))?;
    // One call for each entry, since a recursive copy would follow this machine's directory order.
    for (path, entry) in contents.iter() {
        let source = (*entry != Entry::Directory).then(|| join_under(&files, path));
        tree.run(if source.is_some() { "/usr/bin/mcopy" } else { "/usr/bin/mmd" }, |command| {
            command.current_dir(staging.path()).args(["-i", &format!("disk@@{}", extent.start)]);
            command.args(&source).arg(format!("::{}", path.display()))
        })?;
    }
    Ok(())
}

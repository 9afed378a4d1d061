//! The netboot directory: iPXE for BIOS and UEFI, and a kernel, an initrd, a manifest and any installable disk images
//! for each role. None of it is secret.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, BufWriter},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use outboard_appliance::{cmdline::Root, paths};
use outboard_config::{Node, NodeRole};
use outboard_enroll::sparse_image;
use serde::{Deserialize, Serialize};

use crate::{
    contents::Contents,
    disk::{self, KeySource, SECTOR_SIZES},
    system::{Builder, System, build_system},
};

/// Both use the network driver of the firmware that loaded them, so they work on any adapter that can netboot.
pub const BIOS_LOADER: &str = "undionly.kpxe";
pub const UEFI_LOADER: &str = "snponly.efi";
pub const KERNEL: &str = "vmlinuz";
pub const INITRD: &str = "initrd";
const MANIFEST: &str = "boot.json";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Manifest {
    version: u32,
    cmdline: String,
    /// The size of the root image, which a node keeps in memory.
    root_bytes: u64,
}

pub fn get_role_directory(dir: &Path, role: NodeRole) -> PathBuf {
    dir.join(role.as_str())
}

pub fn copy_loaders(source_directory: &Path, target_directory: &Path) -> Result<()> {
    let mut loaders = Contents::default();
    [BIOS_LOADER, UEFI_LOADER].iter().try_for_each(|name| loaders.copy(name, &source_directory.join(name)))?;
    loaders.write_to_directory(target_directory)
}

pub fn write_netboot_files(builder: &Builder, nodes: &[&Node], output_directory: &Path) -> Result<()> {
    copy_loaders(&builder.tree.host_path("/usr/lib/ipxe"), output_directory)?;
    let roles: BTreeMap<_, _> =
        nodes.iter().map(|node| (get_role_directory(output_directory, node.role), node.role)).collect();
    for (dir, role) in roles {
        let system = build_system(builder, role)?;
        fs::create_dir_all(&dir)?;
        fs::copy(&system.kernel, dir.join(KERNEL))?;
        let mut initrd = File::create(dir.join(INITRD))?;
        io::copy(&mut File::open(system.initrd())?, &mut initrd)?;
        let mut root = Contents::default();
        root.copy(paths::RAM_ROOT, &system.root_image())?;
        root.write_cpio(BufWriter::new(initrd))?;
        let root_bytes = system.root_image().metadata()?.len();
        let manifest = Manifest { version: VERSION, cmdline: system.cmdline(Root::Ram), root_bytes };
        fs::write(dir.join(MANIFEST), serde_json::to_vec_pretty(&manifest)?)?;
        if nodes.iter().any(|node| node.role == role && node.install_disk.is_some()) {
            write_installable_images(builder, &system, &dir)?;
        }
        system.write_components(&dir.join("components.txt"))?;
        log::info!("wrote {}", dir.display());
    }
    Ok(())
}

/// Writes the disk images that nodes with an `install_disk` download, one for each sector size.
fn write_installable_images(builder: &Builder, system: &System, dir: &Path) -> Result<()> {
    for sector_size in SECTOR_SIZES {
        let image = tempfile::NamedTempFile::new_in(dir)?;
        disk::write_image(builder, system, KeySource::Installer, sector_size, image.path())?;
        let path = dir.join(sparse_image::format_file_name(sector_size));
        File::create(&path)
            .and_then(|output| sparse_image::encode_image(image.as_file(), output))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

/// Returns the kernel command line from the manifest of `role`.
pub fn read_cmdline(dir: &Path, role: NodeRole) -> Result<String> {
    let path = get_role_directory(dir, role).join(MANIFEST);
    let read = || -> Result<String> {
        let manifest: Manifest = serde_json::from_slice(&fs::read(&path)?)?;
        ensure!(
            manifest.version == VERSION,
            "the file has version {}, but this release supports version {VERSION}",
            manifest.version
        );
        Ok(manifest.cmdline)
    };
    read().with_context(|| format!("cannot read {}; build the netboot files again", path.display()))
}

//! A GPT disk image: the EFI partition, two root slots, and the state partition. Each file system is written in
//! place by its own tool, so no loop device or privilege is needed.

mod esp;
mod layout;
pub mod uki;

use std::{
    fs::File,
    io::{self, Seek, SeekFrom},
    os::unix::fs::FileExt,
    path::Path,
};

use anyhow::{Result, ensure};
use gpt::{GptConfig, disk::LogicalBlockSize, mbr::ProtectiveMBR, partition::Partition};
use outboard_appliance::{
    partitions::{self, BLOCK_SIZE},
    paths,
    slots::{Label, Slot},
};
use outboard_config::{KeyDirectory, Name};
use outboard_upgrade::{MAX_KERNEL_SIZE, MAX_ROOT_SIZE};
use uuid::Uuid;

use self::layout::{DISK_SIZE, ESP, MIB, SLOT_A, SLOT_B, STATE};
use crate::{
    cache::CacheKey,
    debian::Tree,
    system::{Builder, System},
};

pub const SECTOR_SIZES: [u64; 2] = [512, 4096];

/// How the machine that boots an image gets its key.
#[derive(Clone, Copy)]
pub enum KeySource<'a> {
    /// The image has this node's key file.
    Embedded(&'a Name, &'a str),
    /// The machine enrolls at the server with this URL.
    Enrollment(&'a str),
    /// The netbooted node that installs the image adds its own key.
    Installer,
}

/// Writes a disk image to the empty file `path`.
pub fn write_image(
    builder: &Builder,
    system: &System,
    key_source: KeySource,
    sector_size: u64,
    path: &Path,
) -> Result<()> {
    let mut root = File::open(system.root_image())?;
    let size = root.metadata()?.len();
    ensure!(
        size <= MAX_ROOT_SIZE,
        "the root image has {} MiB, but a slot holds only {} MiB",
        size.div_ceil(MIB),
        MAX_ROOT_SIZE / MIB
    );
    let (image_id, kernel) = uki::build_uki(builder, system)?;
    ensure!(kernel.len() as u64 <= MAX_KERNEL_SIZE, "the kernel and its initrd exceed {} MiB", MAX_KERNEL_SIZE / MIB);

    let node_name = if let KeySource::Embedded(name, _) = key_source { name.as_str() } else { "" };
    let derive_uuid = |part: &str| CacheKey::new((&builder.file.config.cluster.name, node_name, part)).to_uuid();
    let table = [
        ("outboard-efi".into(), partitions::ESP, derive_uuid("efi"), ESP),
        (Slot::A.partition_name(), partitions::ROOT, derive_uuid("slot a"), SLOT_A),
        (Slot::B.partition_name(), partitions::ROOT, derive_uuid("slot b"), SLOT_B),
        ("outboard-state".into(), partitions::STATE, derive_uuid("state"), STATE),
    ];

    let mut image = File::options().read(true).write(true).open(path)?;
    image.set_len(DISK_SIZE)?;
    let mut files = esp::list_contents(builder, kernel)?;
    match key_source {
        KeySource::Embedded(name, key) => {
            files.write(KeyDirectory::in_cluster_dir("/".as_ref()).node_path(name), key)?
        }
        KeySource::Enrollment(url) => {
            files.write(Path::new(paths::ENROLLMENT_SERVER).strip_prefix(paths::BOOT_DIR)?, url)?
        }
        KeySource::Installer => {}
    }
    esp::write_partition(&builder.tree, &files, path, ESP, sector_size, derive_uuid("efi"))?;
    format_state(&builder.tree, path, derive_uuid("state file system"))?;
    image.seek(SeekFrom::Start(SLOT_A.start))?;
    io::copy(&mut root, &mut image)?;
    let label = Label { image: image_id, built: 0, version: env!("CARGO_PKG_VERSION").to_owned() };
    image.write_all_at(&label.encode(), SLOT_A.end() - Label::SIZE)?;

    ProtectiveMBR::with_lb_size((DISK_SIZE / sector_size - 1).try_into()?).overwrite_lba0(&mut image)?;
    let config = GptConfig::new().writable(true).logical_block_size(LogicalBlockSize::try_from(sector_size)?);
    let mut disk = config.create_from_device(image, Some(derive_uuid("disk")))?;
    let partitions = table.map(|(name, kind, part_guid, extent)| Partition {
        part_type_guid: kind.into(),
        part_guid,
        first_lba: extent.start / sector_size,
        last_lba: extent.end() / sector_size - 1,
        flags: 0,
        name,
    });
    disk.update_partitions((1..).zip(partitions).collect())?;
    disk.write()?;
    Ok(())
}

/// Formats the state partition, with a journal size and an inode density for the size that it will grow to.
fn format_state(tree: &Tree, image: &Path, id: Uuid) -> Result<()> {
    tree.run("/usr/sbin/mke2fs", |command| {
        command.args(["-q", "-F", "-text4", "-Tdefault", "-Lstate", "-m1", "-i262144", "-Jsize=32"]);
        command.args(["-Ometa_bg,^resize_inode", &format!("-b{BLOCK_SIZE}"), &format!("-U{id}")]);
        command.arg(format!("-Eoffset={},hash_seed={id},root_owner=0:0,nodiscard,lazy_itable_init=0", STATE.start));
        command.arg("--").arg(image).arg((STATE.size / BLOCK_SIZE).to_string())
    })
    .map(drop)
}

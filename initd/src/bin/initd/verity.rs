//! Creates a dm-verity mapping of the root image, so that the kernel verifies each block that it reads.

use std::{
    fs::File,
    io,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use nix::{
    fcntl::{PosixFadviseAdvice, posix_fadvise},
    sys::stat::{major, minor},
};
use outboard_appliance::{cmdline::Verity, partitions::BLOCK_SIZE};
use zerocopy::FromZeros;

/// The root is the first mapping that this kernel makes.
pub const DEVICE: &str = "/dev/dm-0";

const DM_DEV_CREATE: u8 = 3;
const DM_DEV_SUSPEND: u8 = 6;
const DM_TABLE_LOAD: u8 = 9;
const DM_READONLY_FLAG: u32 = 1;

/// `struct dm_ioctl` of <linux/dm-ioctl.h>.
#[repr(C)]
#[derive(FromZeros)]
struct Header {
    version: [u32; 3],
    data_size: u32,
    data_start: u32,
    target_count: u32,
    open_count: i32,
    flags: u32,
    event_number: u32,
    padding: u32,
    device: u64,
    name: [u8; 128],
    uuid: [u8; 129],
    data: [u8; 7],
}

/// A header, one `struct dm_target_spec`, and that target's arguments.
#[repr(C)]
#[derive(FromZeros)]
struct Request {
    header: Header,
    first_sector: u64,
    sectors: u64,
    status: i32,
    next: u32,
    target: [u8; 16],
    arguments: [u8; 512],
}

fn set_text(field: &mut [u8], text: &str) -> Result<()> {
    ensure!(text.len() < field.len(), "`{text}` is too long for the device mapper");
    field[..text.len()].copy_from_slice(text.as_bytes());
    Ok(())
}

fn send_ioctl(control: &File, number: u8, mut request: Request) -> Result<()> {
    request.header.version = [4, 0, 0];
    request.header.data_size = size_of::<Request>().try_into()?;
    request.header.data_start = size_of::<Header>().try_into()?;
    request.header.flags = DM_READONLY_FLAG;
    set_text(&mut request.header.name, "root")?;
    let code = nix::request_code_readwrite!(0xfd, number, size_of::<Header>());
    // SAFETY: the kernel touches at most `data_size` bytes of `request`, in which any bit pattern is valid.
    nix::errno::Errno::result(unsafe { libc::ioctl(control.as_raw_fd(), code, &raw mut request) })?;
    Ok(())
}

/// Creates [`DEVICE`] over the block device `backing_device`.
pub fn create_mapping(backing_device: &Path, verity: &Verity) -> Result<()> {
    let id = backing_device.metadata()?.rdev();
    let device = format!("{}:{}", major(id), minor(id));
    let Verity { root_hash, data_blocks } = verity;
    let mut table = Request::new_zeroed();
    table.header.target_count = 1;
    table.sectors = data_blocks * (BLOCK_SIZE / 512);
    set_text(&mut table.target, "verity")?;
    set_text(
        &mut table.arguments,
        &format!("1 {device} {device} {BLOCK_SIZE} {BLOCK_SIZE} {data_blocks} {data_blocks} sha256 {root_hash} -"),
    )?;

    let control = File::open("/dev/mapper/control").context("cannot open the device mapper")?;
    send_ioctl(&control, DM_DEV_CREATE, Request::new_zeroed()).context("cannot create the mapping")?;
    send_ioctl(&control, DM_TABLE_LOAD, table).context("cannot load the verity table")?;
    // Without the suspend flag this command resumes, which makes the table live.
    send_ioctl(&control, DM_DEV_SUSPEND, Request::new_zeroed()).context("cannot start the mapping")
}

/// Reads the whole root image, so that corruption is detected at boot and not when a rarely used file is first read.
pub fn verify_all_blocks() -> Result<()> {
    let mut device = File::open(DEVICE)?;
    io::copy(&mut device, &mut io::sink())?;
    // erofs caches what it needs by itself.
    Ok(posix_fadvise(&device, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?)
}

nix::ioctl_none_bad!(loop_get_free, 0x4c82);
nix::ioctl_write_int_bad!(loop_set_fd, 0x4c00);

/// dm-verity needs a block device, and a netbooted root is a file in memory.
pub fn attach_loop_device(image: &Path) -> Result<PathBuf> {
    let (image, control) = (File::open(image)?, File::open("/dev/loop-control")?);
    // SAFETY: the request takes no argument.
    let path = PathBuf::from(format!("/dev/loop{}", unsafe { loop_get_free(control.as_raw_fd()) }?));
    let device = File::open(&path)?;
    // SAFETY: the argument is an open descriptor, of which the kernel takes its own reference.
    unsafe { loop_set_fd(device.as_raw_fd(), image.as_raw_fd()) }?;
    Ok(path)
}

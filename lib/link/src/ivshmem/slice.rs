//! How the client acquires a slice in the guest, and how the server finds the same slice on the host.

use std::{
    fs::{self, File, OpenOptions},
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{
            fs::{FileExt, OpenOptionsExt},
            net::UnixStream,
        },
    },
    path::{Path, PathBuf},
    time::Duration,
};

use backon::{BlockingRetryable, ConstantBuilder};
use outboard_protocol::Secret;

use super::layout::{HELPER_SOCKET, RING_COUNT, SLICE_SIZE, TOKEN_PAGE_BYTES, get_ring_offset};
use crate::{
    os::{descriptor_passing::receive_descriptors, mapping::Mapping},
    ring,
};

const HELPER_TIMEOUT: Duration = Duration::from_secs(5);
const LOCK_RETRY: ConstantBuilder = ConstantBuilder::new().with_delay(Duration::from_millis(10)).with_max_times(300);

#[derive(Debug, thiserror::Error)]
pub enum IvshmemUnavailable {
    #[error("no helper answers at {HELPER_SOCKET} ({0}); in a guest on the GPU's node, run `outboard ivshmem-helper`")]
    NoHelper(io::Error),
    #[error("all of this guest's slices are in use by other processes")]
    AllSlicesInUse,
    #[error("the slice cannot be mapped: {0}")]
    MapFailed(io::Error),
    #[error("the guest does not run on the server's node")]
    SliceNotFound,
    #[error("the slice's previous worker has not exited; read gpu-serverd's log")]
    SliceLocked,
    #[error("the server cannot reset the slice: {0}")]
    ResetFailed(io::Error),
}

/// Gets a slice from the helper at `helper_socket`, and writes `token` to its start. The process owns the slice until
/// it has closed and unmapped it.
pub(crate) fn acquire_slice(helper_socket: &Path, token: &Secret) -> Result<OwnedFd, IvshmemUnavailable> {
    let socket = UnixStream::connect(helper_socket).map_err(IvshmemUnavailable::NoHelper)?;
    socket.set_read_timeout(Some(HELPER_TIMEOUT)).map_err(IvshmemUnavailable::NoHelper)?;
    let (_, mut descriptors) = receive_descriptors(socket.as_fd(), &mut [0])
        .map_err(|error| IvshmemUnavailable::NoHelper(io::Error::other(error)))?;
    let slice = descriptors.pop().ok_or(IvshmemUnavailable::AllSlicesInUse)?;
    let page = Mapping::new(TOKEN_PAGE_BYTES, Some((slice.as_fd(), 0))).map_err(IvshmemUnavailable::MapFailed)?;
    // SAFETY: the page is mapped, and is larger than a token.
    unsafe { page.start().cast().write_volatile(*token.as_bytes()) };
    Ok(slice)
}

/// Finds the slice under `host_directory` that starts with `token`, locks it and empties its rings. This can block for
/// a few seconds.
pub fn find_slice(host_directory: &Path, token: &Secret) -> Result<OwnedFd, IvshmemUnavailable> {
    let open = |path| OpenOptions::new().read(true).write(true).custom_flags(libc::O_NOFOLLOW).open(path).ok();
    let slice = list_directory(host_directory)
        .flat_map(|vm_directory| list_directory(&vm_directory))
        .filter_map(open)
        .find(|slice| has_token(slice, token))
        .ok_or(IvshmemUnavailable::SliceNotFound)?;
    // A worker's mappings hold this lock. The previous worker may not have noticed yet that its client has exited.
    (|| slice.try_lock()).retry(LOCK_RETRY).call().map_err(|_| IvshmemUnavailable::SliceLocked)?;
    let reset_ring = |index| slice.write_all_at(&[0; ring::HEADER_BYTES], get_ring_offset(index) as u64);
    (0..RING_COUNT).try_for_each(reset_ring).map_err(IvshmemUnavailable::ResetFailed)?;
    Ok(slice.into())
}

/// Yields nothing if `directory` cannot be read.
fn list_directory(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn has_token(slice: &File, token: &Secret) -> bool {
    let mut stored_token = [0; size_of::<Secret>()];
    slice.metadata().is_ok_and(|metadata| metadata.len() == SLICE_SIZE as u64)
        && slice.read_exact_at(&mut stored_token, 0).is_ok()
        && Secret::from(stored_token) == *token
}

//! Paths, and the layout of a slice.

use crate::ring;

/// On the host, this directory has a subdirectory for each VM, with one file for each slice.
pub const HOST_DIRECTORY: &str = "/run/outboard/ivshmem";
/// The helper's Unix socket in the guest.
pub const HELPER_SOCKET: &str = "/run/outboard/ivshmem.sock";
pub const SLICE_SIZE: usize = 16 << 20;
/// The number of functions in one PCI slot. Further processes in the guest use the next best link.
pub const SLICES_PER_VM: usize = 8;
pub(crate) const BULK_CHANNEL_COUNT: usize = 2;
pub(super) const TOKEN_PAGE_BYTES: usize = 4096;
pub(super) const RING_COUNT: usize = 2 * (1 + BULK_CHANNEL_COUNT);
const _: () = assert!(get_ring_offset(RING_COUNT) <= SLICE_SIZE);

pub(super) const fn get_ring_offset(ring_index: usize) -> usize {
    TOKEN_PAGE_BYTES + ring_index * ring::MAPPING_BYTES
}

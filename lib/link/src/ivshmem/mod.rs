//! The link between a guest and a worker on the guest's own host, with one ivshmem device for each process.
//!
//! A device's memory, called a slice, is a file on the host. It starts with the connection's token, which the server
//! uses to find it. Then it holds one pair of rings for messages and one for each bulk channel. Each pair has a TCP
//! socket that is used only for wake-ups, so the guest needs no driver and no interrupts.

pub(crate) mod helper;
pub(crate) mod layout;
pub(crate) mod link;
pub(crate) mod slice;

pub use helper::serve_slices;
pub use layout::{HELPER_SOCKET, HOST_DIRECTORY, SLICE_SIZE, SLICES_PER_VM};
pub use slice::{IvshmemUnavailable, find_slice};

//! Starts the worker's end of a link.

use outboard_protocol::AddressWindow;

use crate::{error::LinkError, handoff::Handoff, ivshmem, link::Link, os::mapping::map_arena, resume, shm};

impl Handoff {
    /// Maps the arena of `window`, and starts the worker's end of the link.
    ///
    /// # Safety
    /// The arena is reserved and unused.
    pub unsafe fn attach(self, window: AddressWindow) -> Result<Link, LinkError> {
        // SAFETY: guaranteed by the caller. The arena then stays mapped, and holds only the client's data.
        unsafe {
            if !matches!(self, Self::Shm(_)) {
                map_arena(window, None)?;
            }
            match self {
                Self::Shm(socket) => shm::start_worker_end(socket, window),
                Self::Ivshmem(slice, sockets) => ivshmem::link::start_worker_end(&slice, sockets, window.arena()),
                Self::Rdma(..) | Self::Tcp(_) => resume::worker::start_worker_end(self, window.arena()),
            }
        }
    }
}

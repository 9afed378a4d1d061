//! Passes a reconnecting client's sockets to the thread that monitors the worker's connection.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::Mutex;

use crate::handoff::Handoff;

struct Pending {
    /// A client makes one attempt at a time, so a new handoff replaces an older one.
    handoff: Mutex<Option<Handoff>>,
    event: EventFd,
}

/// The default value belongs to a link that cannot reconnect.
#[derive(Clone, Default)]
pub struct ReconnectQueue(Option<Arc<Pending>>);

impl ReconnectQueue {
    pub(crate) fn create() -> io::Result<Self> {
        let event = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        Ok(Self(Some(Arc::new(Pending { handoff: Mutex::new(None), event }))))
    }

    /// Queues `handoff` without blocking. If the link cannot reconnect, this closes the handoff's sockets.
    pub fn submit(&self, handoff: Handoff) {
        if let Some(pending) = &self.0 {
            *pending.handoff.lock() = Some(handoff);
            // This fails only when the counter is at its maximum, which leaves the event readable.
            let _ = pending.event.write(1);
        }
    }

    /// A descriptor that is readable from [`Self::submit`] until [`Self::take`].
    pub(crate) fn event(&self) -> Option<BorrowedFd<'_>> {
        self.0.as_ref().map(|pending| pending.event.as_fd())
    }

    pub(crate) fn take(&self) -> Option<Handoff> {
        let pending = self.0.as_ref()?;
        let _ = pending.event.read();
        pending.handoff.lock().take()
    }
}

//! Holds one component of the current transport. Its users block while there is no transport.

use std::sync::Arc;

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::{
    bulk::{channel::BulkChannel, range::TransferRange},
    error::LinkError,
    os::socket::Socket,
    transport::handle_transport_failure,
};

pub(super) enum SlotState<T> {
    /// The connection is waiting for a new transport.
    Reconnecting,
    /// The component, and the transport's control socket, which is shut down to report a failure.
    Connected(T, Socket),
    /// The connection has ended permanently.
    Closed,
}

impl<T> SlotState<T> {
    pub fn without_transport(is_closed: bool) -> Self {
        if is_closed { Self::Closed } else { Self::Reconnecting }
    }
}

pub(super) struct TransportSlot<T> {
    pub state: Mutex<SlotState<T>>,
    state_changed: Condvar,
}

impl<T> TransportSlot<T> {
    pub fn new() -> Self {
        Self { state: Mutex::new(SlotState::Reconnecting), state_changed: Condvar::new() }
    }

    /// Blocks until the component's current user returns, so the caller must first shut down the transport's sockets.
    pub fn set(&self, state: SlotState<T>) {
        *self.state.lock() = state;
        self.state_changed.notify_all();
    }

    /// Calls `operation` on the component. If the transport fails, waits for the next one and calls it again.
    pub fn run_with_retry(
        &self,
        mut state: MutexGuard<SlotState<T>>,
        mut operation: impl FnMut(&mut T) -> Result<(), LinkError>,
    ) -> Result<(), LinkError> {
        loop {
            match &mut *state {
                SlotState::Connected(component, control_socket) => match operation(component) {
                    Err(error) if handle_transport_failure(&error, control_socket) => *state = SlotState::Reconnecting,
                    result => return result,
                },
                SlotState::Reconnecting => self.state_changed.wait(&mut state),
                SlotState::Closed => return Err(LinkError::Closed),
            }
        }
    }
}

/// Transferring a chunk again is safe: its completion has not been reported, and the worker stops the old transport's
/// channels before it accepts a new transport.
impl BulkChannel for Arc<TransportSlot<Box<dyn BulkChannel>>> {
    unsafe fn transfer(&mut self, range: TransferRange) -> Result<(), LinkError> {
        // SAFETY: guaranteed by the caller.
        self.run_with_retry(self.state.lock(), |channel| unsafe { channel.transfer(range) })
    }
}

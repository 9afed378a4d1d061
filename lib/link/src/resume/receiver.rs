//! The receiving half of a network link: a private ring that each successive transport fills.

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

use parking_lot::Mutex;

use super::slot::SlotState;
use crate::{
    error::LinkError,
    message::{MessageBuffer, MessageReceiver},
    os::socket::Socket,
    ring::{Ring, RingReader, RingWriter},
    transport::{TransportReceiver, handle_transport_failure},
    waiter::{LinkWaiter, NetworkSource},
};

struct ReceiveState {
    reader: RingReader,
    writer: RingWriter,
    transport: SlotState<Box<dyn TransportReceiver>>,
    /// An error that occurred outside a receive call. The next such call returns it.
    deferred_error: Option<LinkError>,
}

impl ReceiveState {
    /// Calls `operation` on the current transport. Returns `None` if there is no transport or it has just failed.
    #[inline]
    fn with_transport<T>(
        &mut self,
        operation: impl FnOnce(&mut dyn TransportReceiver, &mut RingWriter) -> Result<T, LinkError>,
    ) -> Result<Option<T>, LinkError> {
        let SlotState::Connected(receiver, control_socket) = &mut self.transport else { return Ok(None) };
        match operation(&mut **receiver, &mut self.writer) {
            Err(error) if handle_transport_failure(&error, control_socket) => {
                self.transport = SlotState::Reconnecting;
                Ok(None)
            }
            result => result.map(Some),
        }
    }

    fn poll_transport(&mut self) -> Result<bool, LinkError> {
        Ok(self.with_transport(|receiver, ring| receiver.poll_receive(ring))? == Some(true))
    }

    fn acknowledge(&mut self) -> Result<(), LinkError> {
        let position = self.reader.position();
        self.with_transport(|receiver, ring| receiver.acknowledge(position, ring)).map(drop)
    }

    #[inline]
    fn has_message(&mut self) -> Result<bool, LinkError> {
        while self.reader.peek_len()?.is_none() {
            if let Some(error) = self.deferred_error.take() {
                return Err(error);
            }
            if !self.poll_transport()? {
                return if matches!(self.transport, SlotState::Closed) { Err(LinkError::Closed) } else { Ok(false) };
            }
        }
        Ok(true)
    }
}

pub(super) struct ReceiveQueue(Mutex<ReceiveState>);

impl ReceiveQueue {
    pub fn new(ring: &Ring) -> Self {
        let (reader, writer) = (ring.create_reader(), ring.create_writer());
        Self(Mutex::new(ReceiveState { reader, writer, transport: SlotState::Reconnecting, deferred_error: None }))
    }

    pub fn attach(&self, receiver: Box<dyn TransportReceiver>, control_socket: Socket) {
        let mut state = self.0.lock();
        state.transport = SlotState::Connected(receiver, control_socket);
        if let Err(error) = state.acknowledge() {
            state.deferred_error = Some(error);
        }
    }

    /// Drops the transport after draining it, since it may hold the peer's final messages.
    pub fn detach(&self, is_closed: bool) {
        let mut state = self.0.lock();
        while matches!(state.poll_transport(), Ok(true)) {}
        state.transport = SlotState::without_transport(is_closed);
    }
}

impl NetworkSource for ReceiveQueue {
    fn sleep_if_empty(&self, sleep: &dyn Fn(Option<BorrowedFd>)) {
        let mut state = self.0.lock();
        let data_event = state.with_transport(|receiver, _| receiver.arm_notification());
        match data_event.and_then(|data_event| Ok((state.has_message()?, data_event))) {
            Ok((true, _)) => {}
            Ok((false, data_event)) => {
                let data_event = data_event.filter(|_| matches!(state.transport, SlotState::Connected(..)));
                drop(state);
                sleep(data_event.as_ref().map(AsFd::as_fd));
            }
            Err(error) => state.deferred_error = Some(error),
        }
    }
}

/// Dropping it ends the connection.
pub(super) struct NetworkReceiver {
    pub queue: Arc<ReceiveQueue>,
    pub waiter: Arc<LinkWaiter>,
}

impl MessageReceiver for NetworkReceiver {
    fn has_message(&mut self) -> Result<bool, LinkError> {
        self.queue.0.lock().has_message()
    }

    fn receive(&mut self, message: &mut MessageBuffer) -> Result<bool, LinkError> {
        let mut state = self.queue.0.lock();
        if !state.has_message()? || !state.reader.read(message)? {
            return Ok(false);
        }
        state.acknowledge().map(|()| true)
    }
}

impl Drop for NetworkReceiver {
    fn drop(&mut self) {
        self.waiter.shutdown();
    }
}

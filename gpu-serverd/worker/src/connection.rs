//! The sending half of the link to the client.

use std::sync::Arc;

use outboard_calls::wire::WorkerMessage;
use outboard_link::{FlushMode, MessageSender};
use outboard_protocol::{AddressWindow, LinkKind};
use zerocopy::IntoBytes;

use crate::process::exit_on_link_error;

pub struct Connection {
    pub sender: Arc<dyn MessageSender>,
    pub kind: LinkKind,
    /// The address range that the client has reserved for this worker.
    pub window: AddressWindow,
}

impl Connection {
    /// Sends `header` followed by `payload`. Terminates the process if the link is lost.
    #[inline]
    pub fn send(&self, header: WorkerMessage, payload: &[u8], mode: FlushMode) {
        self.sender.send(header.as_bytes(), payload, mode).unwrap_or_else(|error| exit_on_link_error(&error));
    }
}

#[cfg(test)]
pub mod mock {
    use std::sync::mpsc::{Receiver, Sender, channel};

    use outboard_link::LinkError;
    use zerocopy::FromBytes;

    use super::*;

    pub type SentMessage = (WorkerMessage, Vec<u8>);

    struct ChannelSender(Sender<SentMessage>);

    impl MessageSender for ChannelSender {
        fn send(&self, head: &[u8], body: &[u8], _: FlushMode) -> Result<(), LinkError> {
            // A background thread may outlive the test that owns the receiver.
            let _ = self.0.send((WorkerMessage::read_from_bytes(head).unwrap(), body.to_vec()));
            Ok(())
        }
    }

    /// Returns a connection and the receiver of every message that is sent on it.
    pub fn new_connection() -> (Arc<Connection>, Receiver<SentMessage>) {
        let (sender, receiver) = channel();
        let sender = Arc::new(ChannelSender(sender));
        (Arc::new(Connection { sender, kind: LinkKind::Tcp, window: AddressWindow::default() }), receiver)
    }
}

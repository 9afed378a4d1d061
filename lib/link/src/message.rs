//! The interface for sending and receiving messages, which every kind of link implements.

use crate::error::LinkError;

/// Holds one message, aligned for any type that CUDA passes.
pub type MessageBuffer = aligned_vec::AVec<u8, aligned_vec::ConstAlign<64>>;

pub fn new_message_buffer() -> MessageBuffer {
    MessageBuffer::with_capacity(64, 4096)
}

/// When a message is transmitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlushMode {
    /// The calling thread transmits the message, with any system call that this takes.
    Immediate,
    /// The message is transmitted shortly afterwards. The caller makes no system call while the link is busy.
    Deferred,
}

/// The sending half of a link. Messages arrive in the order of the calls to `send`, across all threads.
pub trait MessageSender: Send + Sync {
    /// Sends `head` followed by `body` as one message.
    fn send(&self, head: &[u8], body: &[u8], flush_mode: FlushMode) -> Result<(), LinkError>;
}

/// The receiving half of a link. It never blocks; use the link's `LinkWaiter` to wait.
pub trait MessageReceiver: Send {
    /// Returns whether a complete message has arrived.
    fn has_message(&mut self) -> Result<bool, LinkError>;

    /// Moves the next message into `message`. Returns `false` if there is none.
    fn receive(&mut self, message: &mut MessageBuffer) -> Result<bool, LinkError>;
}

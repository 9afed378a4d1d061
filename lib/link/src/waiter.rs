//! Blocking until a link has a message, is interrupted or closes.

use std::{
    io,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::UnixStream,
    },
    sync::{Arc, OnceLock},
    time::Duration,
};

use nix::poll::{PollFd, PollFlags, ppoll};

use crate::{error::LinkError, os::socket::Socket, ring::Ring, side::Side};

const CLOSED_BY_PROGRAM: &str =
    "the program closed the client's file descriptors, which must stay open after the first CUDA or NVML call";

/// The receiving half of a network link, as the waiter uses it.
pub(crate) trait NetworkSource: Send + Sync {
    /// Calls `sleep` unless a message is available. The argument is a descriptor that becomes readable when data
    /// arrives, or `None` while the link has no transport.
    fn sleep_if_empty(&self, sleep: &dyn Fn(Option<BorrowedFd>));
}

/// Where a link's messages arrive.
pub(crate) enum MessageSource {
    /// The peer wakes this side by sending a byte on the waiter's socket.
    SharedRing(Ring),
    /// The waiter's socket is one end of a local pair, and is shut down when the connection ends permanently.
    Network(Arc<dyn NetworkSource>),
}

/// Lets one thread at a time wait for a message, and any thread wait for the connection to end.
pub struct LinkWaiter {
    socket: Socket,
    source: MessageSource,
    /// The ends of a socket pair. No thread polls the sender, and it keeps a low descriptor number. So if the program
    /// closes a range of descriptors, the receiver sees a hang-up, and the link ends before it uses any of them again.
    interrupt_sender: Socket,
    interrupt_receiver: Socket,
    close_reason: OnceLock<String>,
}

impl LinkWaiter {
    pub(crate) fn new(socket: Socket, source: MessageSource, side: Side) -> io::Result<Self> {
        let (sender, receiver) = UnixStream::pair()?;
        let (interrupt_sender, interrupt_receiver) =
            (Socket::in_place(sender.into(), side), Socket::new(receiver.into(), side));
        Ok(Self { socket, source, interrupt_sender, interrupt_receiver, close_reason: OnceLock::new() })
    }

    pub(crate) fn socket(&self) -> &Socket {
        &self.socket
    }

    /// Blocks until a message arrives, `timeout` expires, the connection ends or [`Self::interrupt`] is called. It can
    /// also return spuriously.
    pub fn wait_for_message(&self, timeout: Option<Duration>) {
        match &self.source {
            MessageSource::SharedRing(ring) => ring.sleep_if_empty(|| {
                self.sleep(Some(self.socket.as_fd()), timeout);
                // An error means only that the wake-up did not come from the peer.
                let _ = self.socket.discard_input();
            }),
            MessageSource::Network(source) => source.sleep_if_empty(&|data_event| self.sleep(data_event, timeout)),
        }
    }

    /// Like [`Self::wait_for_message`], but messages do not end the wait.
    pub fn wait_for_interrupt(&self, timeout: Option<Duration>) {
        self.sleep(None, timeout);
    }

    fn sleep(&self, data_event: Option<BorrowedFd>, timeout: Option<Duration>) {
        let [interrupt, data] =
            [self.interrupt_receiver.as_fd(), data_event.unwrap_or(self.interrupt_receiver.as_fd())]
                .map(|descriptor| PollFd::new(descriptor, PollFlags::POLLIN));
        let mut poll_fds = [interrupt, data, self.socket.to_close_poll_fd()];
        // Callers recheck their condition, so `EINTR` needs no retry.
        if ppoll(&mut poll_fds, timeout.map(Into::into), None).is_ok()
            && poll_fds[0].any() == Some(true)
            && matches!(
                self.interrupt_receiver.discard_input(),
                Ok(0) | Err(nix::Error::EBADF | nix::Error::ECONNRESET)
            )
        {
            self.handle_closed_descriptors();
        }
    }

    #[cold]
    fn handle_closed_descriptors(&self) {
        self.set_close_reason(CLOSED_BY_PROGRAM.into());
        self.shutdown();
    }

    /// Ends the current wait, or the next one if no thread is waiting.
    pub fn interrupt(&self) {
        if matches!(self.interrupt_sender.send_wakeup(), Err(nix::Error::EBADF | nix::Error::EPIPE)) {
            self.handle_closed_descriptors();
        }
    }

    /// Waits up to `timeout` for the connection to end, and returns an error if it has.
    pub fn check_connected(&self, timeout: Option<Duration>) -> Result<(), LinkError> {
        if self.close_reason.get().is_some() { Err(LinkError::Closed) } else { self.socket.check_connected(timeout) }
    }

    /// Ends the connection.
    pub fn shutdown(&self) {
        self.socket.shutdown();
    }

    /// Ends the connection, and logs `error` unless it is a normal close by the peer.
    pub(crate) fn shutdown_with_error(&self, error: &LinkError) {
        if !matches!(error, LinkError::Closed) {
            log::warn!("ending the connection: {error}");
        }
        self.shutdown();
    }

    /// Why the link has ended, if the cause is more specific than the error of the operation that failed.
    pub fn close_reason(&self) -> Option<&str> {
        if [&self.socket, &self.interrupt_sender].into_iter().any(|socket| socket.check_intact().is_err()) {
            self.set_close_reason(CLOSED_BY_PROGRAM.into());
        }
        self.close_reason.get().map(String::as_str)
    }

    pub(crate) fn set_close_reason(&self, reason: String) {
        self.close_reason.get_or_init(|| reason);
    }

    /// Wakes the reader of a shared ring.
    pub(crate) fn wake_peer(&self) -> Result<(), LinkError> {
        Ok(self.socket.send_wakeup()?)
    }
}

//! A link's socket, which is shared between threads.

use std::{
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd},
    sync::Arc,
    time::Duration,
};

use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    poll::{PollFd, PollFlags, ppoll},
    sys::{
        socket::{MsgFlags, Shutdown, recv, send, setsockopt, shutdown, sockopt},
        time::TimeVal,
    },
};

use super::guarded_fd::GuardedFd;
use crate::{error::LinkError, limits::RECONNECT_TIMEOUT, side::Side};

const KEEPALIVE_IDLE_TIME: Duration = Duration::from_secs(5);

enum Descriptor {
    /// In a client, where the program may close the descriptor.
    Guarded(GuardedFd),
    /// In a worker, which owns its process.
    Plain(OwnedFd),
}

#[derive(Clone)]
pub(crate) struct Socket(Arc<Descriptor>);

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &*self.0 {
            Descriptor::Guarded(descriptor) => descriptor.as_fd(),
            Descriptor::Plain(descriptor) => descriptor.as_fd(),
        }
    }
}

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl Socket {
    pub fn new(socket: OwnedFd, side: Side) -> Self {
        Self::with_guard(socket, side, GuardedFd::new)
    }

    /// Like [`Self::new`], but the socket keeps its low descriptor number.
    pub fn in_place(socket: OwnedFd, side: Side) -> Self {
        Self::with_guard(socket, side, GuardedFd::in_place)
    }

    fn with_guard(socket: OwnedFd, side: Side, guard: fn(OwnedFd) -> GuardedFd) -> Self {
        Self(Arc::new(match side {
            Side::Client => Descriptor::Guarded(guard(socket)),
            Side::Worker => Descriptor::Plain(socket),
        }))
    }

    /// Fails with `EBADF` if the program has closed or replaced the descriptor. Once a link is established,
    /// every operation checks this first, except polling and the transfer of records.
    pub fn check_intact(&self) -> nix::Result<()> {
        match &*self.0 {
            Descriptor::Guarded(descriptor) if !descriptor.is_intact() => Err(nix::Error::EBADF),
            _ => Ok(()),
        }
    }

    /// Sends one byte without blocking. A full socket buffer already holds a wake-up, so that is no error.
    pub fn send_wakeup(&self) -> nix::Result<()> {
        self.check_intact()?;
        match send(self.as_raw_fd(), &[0], MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL) {
            Ok(_) | Err(nix::Error::EAGAIN) => Ok(()),
            Err(errno) => Err(errno),
        }
    }

    /// Discards received bytes without blocking. Returns their number, which is 0 if the peer has closed the socket.
    pub fn discard_input(&self) -> nix::Result<usize> {
        self.check_intact()?;
        recv(self.as_raw_fd(), &mut [0; 512], MsgFlags::MSG_DONTWAIT)
    }

    /// Makes closing the socket send a TCP reset instead of a FIN.
    pub fn set_reset_on_close(&self) -> nix::Result<()> {
        self.check_intact()?;
        setsockopt(self, sockopt::Linger, &libc::linger { l_onoff: 1, l_linger: 0 })
    }

    /// Configures a connected TCP socket: blocking, no Nagle delay, no read timeout, and keepalive probes.
    pub fn from_tcp(socket: OwnedFd, side: Side) -> nix::Result<Self> {
        let socket = Self::new(socket, side);
        fcntl(&socket, FcntlArg::F_SETFL(OFlag::empty()))?;
        setsockopt(&socket, sockopt::TcpNoDelay, &true)?;
        socket.set_read_timeout(None)?;
        socket.set_keepalive(KEEPALIVE_IDLE_TIME, RECONNECT_TIMEOUT)?;
        Ok(socket)
    }

    /// Makes the kernel send probes after `idle_time` without traffic, and fail the socket after `timeout`. The peer's
    /// kernel answers the probes, so a program that is stopped in a debugger keeps its GPU.
    pub fn set_keepalive(&self, idle_time: Duration, timeout: Duration) -> nix::Result<()> {
        let to_seconds = |time: Duration| u32::try_from(time.as_secs()).map_err(|_| nix::Error::EINVAL);
        setsockopt(self, sockopt::KeepAlive, &true)?;
        setsockopt(self, sockopt::TcpKeepIdle, &to_seconds(idle_time)?)?;
        setsockopt(self, sockopt::TcpKeepInterval, &(to_seconds(idle_time)? / 2))?;
        setsockopt(self, sockopt::TcpUserTimeout, &(to_seconds(timeout)? * 1000))
    }

    /// `timeout` is rounded down to whole seconds.
    pub fn set_read_timeout(&self, timeout: Option<Duration>) -> nix::Result<()> {
        let seconds = timeout.unwrap_or_default().as_secs();
        setsockopt(self, sockopt::ReceiveTimeout, &TimeVal::new(seconds.cast_signed(), 0))
    }

    /// A poll entry that becomes ready when either side shuts the socket down, or the socket fails.
    pub fn to_close_poll_fd(&self) -> PollFd<'_> {
        PollFd::new(self.as_fd(), PollFlags::from_bits_retain(libc::POLLRDHUP))
    }

    /// Waits up to `timeout` for the socket to close, and returns an error if it has.
    pub fn check_connected(&self, timeout: Option<Duration>) -> Result<(), LinkError> {
        match ppoll(&mut [self.to_close_poll_fd()], timeout.map(Into::into), None) {
            Ok(1..) => Err(LinkError::Closed),
            _ => Ok(()),
        }
    }

    /// Waits until `descriptor` is readable or `timeout` expires. Returns an error if this socket closes.
    pub fn wait_for_readable(&self, descriptor: BorrowedFd, timeout: Duration) -> Result<(), LinkError> {
        let mut poll_fds = [self.to_close_poll_fd(), PollFd::new(descriptor, PollFlags::POLLIN)];
        let has_results = ppoll(&mut poll_fds, Some(timeout.into()), None).is_ok();
        if has_results && is_ready(&poll_fds[0]) { Err(LinkError::Closed) } else { Ok(()) }
    }

    /// Shuts down both directions, which wakes the threads that wait on the socket on both sides.
    pub fn shutdown(&self) {
        // This fails only if the socket is already disconnected or closed.
        let _ = self.check_intact().and_then(|()| shutdown(self.as_raw_fd(), Shutdown::Both));
    }
}

/// Whether `poll_fd` has any event. `nix` has no flag for `POLLRDHUP`, and reports it as `None`.
pub(crate) fn is_ready(poll_fd: &PollFd) -> bool {
    poll_fd.any() != Some(false)
}

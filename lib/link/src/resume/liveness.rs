//! Distinguishes a peer that has exited from a network failure.
//!
//! When a process exits, the kernel closes its sockets with a FIN. But it resets a socket that has unread data, as a
//! firewall might. So one socket never transfers data: a FIN on it, and nothing else, means that the peer has exited.

use std::time::{Duration, Instant};

use crate::os::socket::Socket;

/// The last packet from the peer arrived at most this long before the network failed.
const KEEPALIVE_IDLE_TIME: Duration = Duration::from_secs(2);
/// TCP recovers from a shorter outage by itself. After a longer one, its backoff would add many seconds.
const MIN_KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(20);
/// A transport that has lasted this long had a sufficient timeout.
const STABLE_TRANSPORT_AGE: Duration = Duration::from_secs(60);

/// Chooses the keepalive timeout of each transport of a connection.
///
/// On a slow network, probes wait behind the link's own data. A transfer restarts with each transport, so with a fixed
/// timeout it might never finish.
#[derive(Clone, Copy)]
pub(super) struct KeepaliveTimeout {
    duration: Duration,
    start: Instant,
}

impl KeepaliveTimeout {
    /// Returns the timeout for a transport that starts at `start`, and that follows one with `previous`.
    pub fn choose_next(previous: Option<Self>, start: Instant) -> Self {
        let unstable = previous.filter(|previous| start - previous.start < STABLE_TRANSPORT_AGE);
        let duration =
            unstable.map_or(MIN_KEEPALIVE_TIMEOUT, |previous| MAX_KEEPALIVE_TIMEOUT.min(2 * previous.duration));
        Self { duration, start }
    }
}

pub(super) enum DisconnectReason {
    PeerExited,
    /// The network has been down for at least `outage`.
    NetworkFailure {
        outage: Duration,
    },
}

pub(super) struct LivenessSocket {
    pub socket: Socket,
    pub timeout: KeepaliveTimeout,
    /// Set while the connection outlives this socket. A FIN would tell the peer that this process has exited.
    pub reset_on_drop: bool,
}

impl LivenessSocket {
    pub fn new(socket: Socket, timeout: KeepaliveTimeout, reset_on_drop: bool) -> nix::Result<Self> {
        let liveness = Self { socket, timeout, reset_on_drop };
        liveness.socket.set_keepalive(KEEPALIVE_IDLE_TIME, timeout.duration).map(|()| liveness)
    }

    /// Call this after the socket has closed.
    pub fn into_disconnect_reason(self) -> DisconnectReason {
        match self.socket.discard_input() {
            Ok(_) => DisconnectReason::PeerExited,
            Err(nix::Error::ETIMEDOUT | nix::Error::EHOSTUNREACH | nix::Error::ENETUNREACH) => {
                DisconnectReason::NetworkFailure { outage: self.timeout.duration - KEEPALIVE_IDLE_TIME }
            }
            Err(_) => DisconnectReason::NetworkFailure { outage: Duration::ZERO },
        }
    }
}

impl Drop for LivenessSocket {
    fn drop(&mut self) {
        if self.reset_on_drop {
            // This fails only if the socket is already closed.
            let _ = self.socket.set_reset_on_close();
        } else {
            self.socket.shutdown();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timeout_grows_until_transport_is_stable() {
        let (first_start, mut timeout) = (Instant::now(), None);
        let durations = [0, 9, 25, 50, 200].map(|seconds| {
            let next = KeepaliveTimeout::choose_next(timeout, first_start + Duration::from_secs(seconds));
            timeout.insert(next).duration.as_secs()
        });
        assert_eq!(durations, [5, 10, 20, 20, 5]);
    }
}

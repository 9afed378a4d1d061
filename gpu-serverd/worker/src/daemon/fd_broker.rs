//! The client of the daemon's descriptor broker, which passes file descriptors between one tenant's workers.

use std::{
    collections::BTreeMap,
    os::fd::{AsFd, AsRawFd, OwnedFd, RawFd},
    time::{Duration, Instant},
};

use outboard_calls::{Status, types::BrokerKey};
use outboard_link::{LinkError, receive_descriptors, send_descriptors};
use outboard_protocol::daemon::BrokerOp;
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::error::CudaResult;

/// How long an export or import waits for the daemon to restart.
const RESTART_TIMEOUT: Duration = Duration::from_secs(30);

struct BrokerState {
    /// The control socket. `None` once no further daemon can connect.
    socket: Option<OwnedFd>,
    /// Exported descriptors, retained so that they can be exported again to a restarted daemon.
    exports: BTreeMap<BrokerKey, OwnedFd>,
}

impl BrokerState {
    /// Returns the descriptors of the reply, or `None` if the daemon rejected the request.
    fn send_request(&self, op: BrokerOp, key: BrokerKey, fds: &[RawFd]) -> Result<Option<Vec<OwnedFd>>, LinkError> {
        let socket = self.socket.as_ref().ok_or(LinkError::Closed)?.as_fd();
        send_descriptors(socket, &[&[op as u8], &key[..]].concat(), fds)?;
        let mut reply = [0];
        let (_, reply_fds) = receive_descriptors(socket, &mut reply)?;
        Ok((reply == [1]).then_some(reply_fds))
    }
}

pub struct FdBrokerClient {
    state: Mutex<BrokerState>,
    socket_changed: Condvar,
}

impl FdBrokerClient {
    pub fn new(socket: OwnedFd) -> Self {
        let state = BrokerState { socket: Some(socket), exports: BTreeMap::new() };
        Self { state: state.into(), socket_changed: Condvar::new() }
    }

    /// Switches to a restarted daemon's `socket`, and repeats every export.
    pub fn reconnect(&self, socket: OwnedFd) {
        let mut state = self.state.lock();
        state.socket = Some(socket);
        for (&key, fd) in &state.exports {
            let _ = state.send_request(BrokerOp::ExportFd, key, &[fd.as_raw_fd()]);
        }
        self.socket_changed.notify_all();
    }

    /// Fails all pending and future requests.
    pub fn disconnect(&self) {
        self.state.lock().socket = None;
        self.socket_changed.notify_all();
    }

    /// Makes `fd` available under `key` to the tenant's workers, until it is revoked or this worker exits.
    pub fn export_fd(&self, key: BrokerKey, fd: OwnedFd) -> CudaResult {
        let mut state = self.state.lock();
        self.request_with_retry(&mut state, BrokerOp::ExportFd, key, &[fd.as_raw_fd()])?;
        state.exports.insert(key, fd);
        Ok(())
    }

    pub fn import_fd(&self, key: BrokerKey) -> CudaResult<OwnedFd> {
        let mut fds = self.request_with_retry(&mut self.state.lock(), BrokerOp::ImportFd, key, &[])?;
        fds.pop().ok_or(Status::OPERATING_SYSTEM)
    }

    pub fn revoke_fd(&self, key: BrokerKey) -> CudaResult {
        let mut state = self.state.lock();
        // If the request fails, the daemon has exited and the export is already gone.
        let _ = state.send_request(BrokerOp::RevokeFd, key, &[]);
        state.exports.remove(&key).map(drop).ok_or(Status::INVALID_VALUE)
    }

    /// Sends a request without waiting for a restart. Returns the reply's descriptor, if there is one.
    pub fn request_once(&self, op: BrokerOp, key: BrokerKey, fds: &[RawFd]) -> Option<OwnedFd> {
        self.state.lock().send_request(op, key, fds).ok()??.pop()
    }

    fn request_with_retry(
        &self,
        state: &mut MutexGuard<BrokerState>,
        op: BrokerOp,
        key: BrokerKey,
        fds: &[RawFd],
    ) -> CudaResult<Vec<OwnedFd>> {
        let deadline = Instant::now() + RESTART_TIMEOUT;
        loop {
            match state.send_request(op, key, fds) {
                Ok(reply) => return reply.ok_or(Status::INVALID_VALUE),
                Err(_) if state.socket.is_some() && !self.socket_changed.wait_until(state, deadline).timed_out() => {}
                Err(_) => return Err(Status::OPERATING_SYSTEM),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{fs::File, thread};

    use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};

    use super::*;

    /// Starts a mock daemon that accepts every request. Its thread returns the opcode and first key byte of each.
    fn start_daemon() -> (OwnedFd, thread::JoinHandle<Vec<[u8; 2]>>) {
        let (worker, daemon) = socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::empty()).unwrap();
        let serve = move || {
            let (mut requests, mut packet) = (Vec::new(), [0; 33]);
            while receive_descriptors(daemon.as_fd(), &mut packet).is_ok() {
                requests.push([packet[0], packet[1]]);
                send_descriptors(daemon.as_fd(), &[1], &[]).unwrap();
            }
            requests
        };
        (worker, thread::spawn(serve))
    }

    #[test]
    fn reconnect_repeats_unrevoked_exports() {
        let ((first_socket, first_daemon), (second_socket, second_daemon)) = (start_daemon(), start_daemon());
        let broker = FdBrokerClient::new(first_socket);
        for key in [[5; 32], [6; 32]] {
            broker.export_fd(key, File::open("/dev/null").unwrap().into()).unwrap();
        }
        broker.revoke_fd([5; 32]).unwrap();
        broker.reconnect(second_socket);
        broker.disconnect();
        assert_eq!(first_daemon.join().unwrap(), [[0, 5], [0, 6], [2, 5]]);
        assert_eq!(second_daemon.join().unwrap(), [[0, 6]]);
    }

    #[test]
    fn import_fails_after_disconnect() {
        let broker = FdBrokerClient::new(start_daemon().0);
        broker.disconnect();
        assert_eq!(broker.import_fd([1; 32]).err(), Some(Status::OPERATING_SYSTEM));
    }
}

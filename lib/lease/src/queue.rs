//! A request's entries in the servers' queues.
//!
//! An entry lasts as long as its connection, on which one thread repeats a long poll. Every server orders its entries by
//! the same tickets, so two requests cannot each hold back a part of what the other needs.

use std::collections::BTreeMap;
use std::net::{Shutdown, TcpStream};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use outboard_link::ConnectError;
use outboard_protocol::lease::{LeaseRequest, REMOVED_FROM_QUEUE_STATUS, Request, ServerStatus};
use rustls::ClientConfig;

use crate::client::LeaseClient;
use crate::error::Error;
use crate::servers::Servers;

const RECONNECT_DELAY: Duration = Duration::from_secs(1);

/// `CUDA_ERROR_NOT_PERMITTED`, the status of a refusal that waiting cannot change.
const NOT_PERMITTED_STATUS: i32 = 800;

/// An address index, and that server's response.
type Update = (usize, Result<ServerStatus, Error>);
/// The open sockets, keyed by address index. `None` once the request has left the queues.
type Sockets = Arc<Mutex<Option<BTreeMap<usize, TcpStream>>>>;

/// Dropping this leaves the queues.
pub(crate) struct QueueEntries {
    /// Keyed by address index. Each status has only the reservations of earlier requests.
    pub statuses: BTreeMap<usize, ServerStatus>,
    /// The last error of each server that has no status.
    failures: BTreeMap<usize, Error>,
    server_count: usize,
    updates: Receiver<Update>,
    sockets: Sockets,
}

fn get_refusal_status(error: &Error) -> Option<i32> {
    if let Error::Server { cause: ConnectError::Refused(refusal), .. } = error { Some(refusal.status) } else { None }
}

impl QueueEntries {
    /// `request` must have a ticket.
    pub fn join(servers: &Servers, request: &LeaseRequest) -> Self {
        let ((sender, updates), sockets) = (mpsc::channel(), Arc::new(Mutex::new(Some(BTreeMap::new()))));
        for (index, address) in servers.addresses.iter().enumerate() {
            let poller = Poller {
                index,
                address: address.clone(),
                tls: servers.tls.clone(),
                request: Request::Wait(request.clone()),
                sender: sender.clone(),
                sockets: sockets.clone(),
            };
            // Without its thread, the server is still tried by the caller's periodic attempts.
            let _ = outboard_link::spawn_thread("outboard-queue", move || poller.run());
        }
        Self {
            statuses: BTreeMap::new(),
            failures: BTreeMap::new(),
            server_count: servers.addresses.len(),
            updates,
            sockets,
        }
    }

    /// Waits up to `timeout` for an update, and then applies all that have arrived. Fails if a server has removed the
    /// request, or if none has queued it and one does not permit it.
    pub fn receive_updates(&mut self, timeout: Duration) -> Result<(), Error> {
        let first = self.updates.recv_timeout(timeout);
        if matches!(first, Err(mpsc::RecvTimeoutError::Disconnected)) {
            std::thread::sleep(timeout);
        }
        for (index, status) in first.into_iter().chain(self.updates.try_iter()) {
            self.statuses.remove(&index);
            self.failures.remove(&index);
            match status {
                Ok(status) => drop(self.statuses.insert(index, status)),
                Err(error) if get_refusal_status(&error) == Some(REMOVED_FROM_QUEUE_STATUS) => return Err(error),
                Err(error) => drop(self.failures.insert(index, error)),
            }
        }
        if self.failures.len() < self.server_count {
            return Ok(());
        }
        let is_denial = |_: &usize, error: &mut Error| get_refusal_status(error) == Some(NOT_PERMITTED_STATUS);
        self.failures.extract_if(.., is_denial).next().map_or(Ok(()), |(_, error)| Err(error))
    }

    /// Returns the statuses of the servers that rank the request by its ticket. Returns `None` if all do, or until all
    /// have responded.
    pub fn list_statuses_in_ticket_order(&self) -> Option<Vec<&ServerStatus>> {
        let statuses: Vec<_> = self.statuses.values().filter(|status| !status.is_ticket_stale).collect();
        let is_complete = self.statuses.len() + self.failures.len() == self.server_count;
        (is_complete && statuses.len() < self.statuses.len()).then_some(statuses)
    }

    /// The request's position, starting at 1.
    pub fn get_position(&self) -> Option<u32> {
        self.statuses.values().map(|status| status.queue_position).max()
    }
}

impl Drop for QueueEntries {
    fn drop(&mut self) {
        let sockets = self.sockets.lock().unwrap_or_else(PoisonError::into_inner).take();
        sockets.iter().flatten().for_each(|(_, socket)| drop(socket.shutdown(Shutdown::Both)));
    }
}

struct Poller {
    index: usize,
    address: String,
    tls: Arc<ClientConfig>,
    request: Request,
    sender: Sender<Update>,
    sockets: Sockets,
}

impl Poller {
    fn run(self) {
        while let Err(error) = self.poll_server() {
            let has_no_queue = matches!(error, Error::UnsupportedRequest { .. });
            if self.sender.send((self.index, Err(error))).is_err() || has_no_queue {
                return;
            }
            std::thread::sleep(RECONNECT_DELAY);
        }
    }

    /// Succeeds if the request has left the queues.
    fn poll_server(&self) -> Result<(), Error> {
        let mut client = LeaseClient::open(&self.address, &self.tls)?;
        match &mut *self.sockets.lock().unwrap_or_else(PoisonError::into_inner) {
            Some(sockets) => sockets.extend(client.clone_socket().map(|socket| (self.index, socket))),
            None => return Ok(()),
        }
        while self.sender.send((self.index, Ok(client.send_request(&self.request)?))).is_ok() {}
        Ok(())
    }
}

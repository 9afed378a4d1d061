//! Concurrent requests to several servers, with one thread for each.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use outboard_link::ConnectError;
use rustls::ClientConfig;

use crate::client::LeaseClient;
use crate::error::Error;

/// A server's index in the address list, and the result of the call.
type IndexedResult<T> = (usize, Result<T, Error>);

/// Dropping a `FanOut` detaches its threads, so an unresponsive server does not block the caller.
pub(crate) struct FanOut<'a, T> {
    addresses: &'a [String],
    tls: &'a Arc<ClientConfig>,
    response_timeout: Duration,
    sender: mpsc::Sender<IndexedResult<T>>,
    receiver: mpsc::Receiver<IndexedResult<T>>,
    /// The indices of the servers whose results have not been received.
    pub pending: Vec<usize>,
}

impl<'a, T: Send + 'static> FanOut<'a, T> {
    pub fn new(addresses: &'a [String], tls: &'a Arc<ClientConfig>, response_timeout: Duration) -> Self {
        let (sender, receiver) = mpsc::channel();
        Self { addresses, tls, response_timeout, sender, receiver, pending: Vec::new() }
    }

    /// Connects to server `index` in a new thread, and passes the connection to `call`.
    pub fn start_call(&mut self, index: usize, call: impl FnOnce(LeaseClient) -> Result<T, Error> + Send + 'static) {
        let (address, tls, sender) = (self.addresses[index].clone(), self.tls.clone(), self.sender.clone());
        let timeout = self.response_timeout;
        let run_call =
            move || drop(sender.send((index, LeaseClient::open_with_timeout(&address, &tls, timeout).and_then(call))));
        if let Err(error) = outboard_link::spawn_thread("outboard-lease", run_call) {
            let error = Error::Server { server: self.addresses[index].clone(), cause: ConnectError::from(error) };
            let _ = self.sender.send((index, Err(error)));
        }
        self.pending.push(index);
    }

    pub fn start_all(&mut self, call: impl Fn(LeaseClient) -> Result<T, Error> + Clone + Send + 'static) {
        (0..self.addresses.len()).for_each(|index| self.start_call(index, call.clone()));
    }

    /// Returns `None` if no call is pending, or once `deadline` has passed.
    pub fn receive_result(&mut self, deadline: Option<Instant>) -> Option<IndexedResult<T>> {
        let (index, result) = match deadline {
            _ if self.pending.is_empty() => return None,
            Some(deadline) => self.receiver.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok()?,
            None => self.receiver.recv().ok()?,
        };
        self.pending.retain(|&pending_index| pending_index != index);
        Some((index, result))
    }
}

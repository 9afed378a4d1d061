//! Requests to the cluster's other GPU servers, over pooled connections.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use outboard_common::warn_rate_limited;
use outboard_config::{Name, Node};
use outboard_lease::{Error, LeaseClient};
use outboard_link::ConnectError;
use outboard_protocol::lease::{QuotaTable, Request};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, timeout, timeout_at};
use tokio_rustls::rustls::ClientConfig;

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// The timeout of a server whose last request has failed, so that a dead one adds little to each grant.
const FAILED_SERVER_TIMEOUT: Duration = Duration::from_millis(500);
/// How long [`PeerClients::call_any`] waits for one server before it also calls the next.
const HEDGE_DELAY: Duration = Duration::from_millis(250);
/// Each call occupies a thread, even after its timeout.
const MAX_CALLS_PER_SERVER: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PeerFailure {
    /// The machine responds, but runs no daemon that takes part in quotas.
    Inactive,
    Unreachable,
}

#[derive(Default)]
struct PeerState {
    is_unreachable: bool,
    call_count: usize,
}

pub struct PeerClients {
    tls: Arc<ClientConfig>,
    idle_clients: Mutex<Vec<LeaseClient>>,
    states: Mutex<BTreeMap<Name, PeerState>>,
}

fn classify_error(error: &Error) -> PeerFailure {
    match error {
        Error::Server { cause: ConnectError::Unreachable(error), .. }
            if error.kind() == ErrorKind::ConnectionRefused =>
        {
            PeerFailure::Inactive
        }
        Error::UnsupportedRequest { .. } => PeerFailure::Inactive,
        _ => PeerFailure::Unreachable,
    }
}

impl PeerClients {
    pub fn new(tls: Arc<ClientConfig>) -> Arc<Self> {
        Arc::new(Self { tls, idle_clients: Mutex::default(), states: Mutex::default() })
    }

    pub fn close_idle_connections(&self) {
        self.idle_clients.lock().retain(|client| !client.is_expired());
    }

    fn with_state<T>(&self, name: &Name, action: impl FnOnce(&mut PeerState) -> T) -> T {
        action(self.states.lock().entry(name.clone()).or_default())
    }

    /// Sends `request`, which must be idempotent, at once.
    pub fn start_call<T: DeserializeOwned + Send + 'static>(
        self: &Arc<Self>,
        node: &Node,
        request: Request,
        timeout: Duration,
    ) -> impl Future<Output = Result<T, PeerFailure>> + use<T> {
        let (peers, name, address) = (self.clone(), node.name.clone(), node.gpu_endpoint().to_string());
        let call = move || {
            let result = peers.send_request(&address, &request).map_err(|error| {
                warn_rate_limited!("cannot count leases for a quota with {name}: {error}");
                classify_error(&error)
            });
            let is_unreachable = matches!(result, Err(PeerFailure::Unreachable));
            peers.with_state(&name, |state| *state = PeerState { is_unreachable, call_count: state.call_count - 1 });
            result
        };
        let (deadline, task) = self.with_state(&node.name, |state| {
            let is_admitted = state.call_count < MAX_CALLS_PER_SERVER;
            state.call_count += usize::from(is_admitted);
            let deadline = Instant::now() + if state.is_unreachable { FAILED_SERVER_TIMEOUT } else { timeout };
            (deadline, is_admitted.then(|| spawn_blocking(call)))
        });
        let (peers, name) = (self.clone(), node.name.clone());
        async move {
            let Ok(Ok(result)) = timeout_at(deadline, task.ok_or(PeerFailure::Unreachable)?).await else {
                peers.with_state(&name, |state| state.is_unreachable = true);
                return Err(PeerFailure::Unreachable);
            };
            result
        }
    }

    /// Calls `nodes` in order, but unreachable ones last, until one responds. If none does, the failure is
    /// [`PeerFailure::Inactive`] if any one's was.
    pub async fn call_any(self: &Arc<Self>, mut nodes: Vec<Node>, request: Request) -> Result<QuotaTable, PeerFailure> {
        nodes.sort_by_key(|node| self.with_state(&node.name, |state| state.is_unreachable));
        let (mut nodes, mut calls, mut failure) = (nodes.iter(), JoinSet::new(), PeerFailure::Unreachable);
        loop {
            if let Some(node) = nodes.next() {
                calls.spawn(self.start_call(node, request.clone(), REQUEST_TIMEOUT));
            }
            match timeout(HEDGE_DELAY, calls.join_next()).await {
                Ok(None) => return Err(failure),
                Ok(Some(Ok(Ok(table)))) => return Ok(table),
                Ok(Some(Ok(Err(PeerFailure::Inactive)))) => failure = PeerFailure::Inactive,
                _ => {}
            }
        }
    }

    fn send_request<T: DeserializeOwned>(&self, address: &str, request: &Request) -> Result<T, Error> {
        let send_with =
            |mut client: LeaseClient| client.send_request(request).inspect(|_| self.idle_clients.lock().push(client));
        let pooled = self.idle_clients.lock().extract_if(.., |client| client.server == address).next();
        // A pooled connection is broken if the server has restarted.
        pooled
            .and_then(|client| send_with(client).ok())
            .map_or_else(|| send_with(LeaseClient::open(address, &self.tls)?), Ok)
    }
}

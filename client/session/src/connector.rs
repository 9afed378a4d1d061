//! Chooses a server and opens sessions to it.

use std::{io, sync::OnceLock, time::Instant};

use outboard_calls::Status;
use outboard_link::{ConnectError, ConnectOptions, settings::ClientFile};
use outboard_protocol::{
    AddressWindow,
    handshake::{Library, OpenRequest},
};
use parking_lot::Mutex;

use crate::{
    assignment::WorkerAssignment,
    failure::ConnectFailure,
    logging::start_logging,
    server_timeouts::ServerTimeouts,
    session::{Session, SessionListener},
    settings::{collect_cuda_variables, load_settings, load_tls_config},
    statistics::CallStats,
};

/// A process has one connector, which its CUDA and NVML clients share.
pub struct Connector {
    assignments: OnceLock<Result<Vec<WorkerAssignment>, Status>>,
    timeouts: Mutex<ServerTimeouts>,
    stats: &'static CallStats,
}

impl Connector {
    /// The sessions that this connector opens record their waits in `stats`.
    pub const fn new(stats: &'static CallStats) -> Self {
        Self { assignments: OnceLock::new(), timeouts: Mutex::new(ServerTimeouts::new()), stats }
    }

    /// The process's workers, in the order of their first devices. The first result is cached, and a failure is logged.
    pub fn worker_assignments(&self) -> Result<&[WorkerAssignment], Status> {
        let assignments = self.assignments.get_or_init(|| find_assignments().map_err(ConnectFailure::report));
        assignments.as_deref().map_err(|&status| status)
    }

    /// Returns the newest CUDA version that all of the process's servers support, or `None` if one cannot be reached.
    pub fn query_server_version(&self) -> Option<i32> {
        let query = |assignment| {
            let window = AddressWindow::default();
            let result = self.try_servers(Library::Cuda, assignment, window, outboard_link::query_cuda_version);
            result.ok().map(|(version, _)| version)
        };
        self.worker_assignments().ok()?.iter().map(query).min()?
    }

    /// Connects to a worker for `assignment`. On failure, logs one line with the cause and the remedy. Each CUDA
    /// session needs a different `window`.
    pub fn open_session(
        &self,
        library: Library,
        assignment: &WorkerAssignment,
        window: AddressWindow,
        listener: Option<&'static dyn SessionListener>,
    ) -> Result<&'static Session, Status> {
        start_logging();
        if library == Library::Cuda {
            reserve_window(window).map_err(ConnectFailure::report)?;
        }
        // SAFETY: for CUDA, the window was reserved above, and only this connection uses it.
        let connect = |options: &ConnectOptions| unsafe { outboard_link::connect(options) };
        let ((link, bulk), server) =
            self.try_servers(library, assignment, window, connect).map_err(ConnectFailure::report)?;
        log::info!("using {server} over {}", link.kind);
        if let Some(counters) = bulk.rdma_counters() {
            self.stats.set_rdma_counters(counters);
        }
        Session::start(link, bulk, server, listener, self.stats)
    }

    /// Calls `attempt` for the server of the assignment's lease. Without a lease, tries each configured server until
    /// one is reachable and has a free GPU. Also returns the server's address.
    fn try_servers<T>(
        &self,
        library: Library,
        assignment: &WorkerAssignment,
        window: AddressWindow,
        attempt: impl Fn(&ConnectOptions) -> Result<T, ConnectError>,
    ) -> Result<(T, String), ConnectFailure> {
        let (settings, lease) = (load_settings()?, assignment.lease.as_ref());
        let request = OpenRequest {
            library,
            window,
            assignment_id: lease.map(|lease| lease.lease_ids.clone()),
            environment: collect_cuda_variables(lease.is_some()),
            ..OpenRequest::default()
        };
        let (tls, server_name) = (load_tls_config(&settings)?, outboard_identity::any_node_server_name());
        let servers = lease.map_or(&settings.servers[..], |lease| std::slice::from_ref(&lease.server));
        let ordered_servers = self.timeouts.lock().order_servers(servers, Instant::now());
        // If every server has just timed out, the result is a timeout for the last one.
        let server = servers.last().map_or("", String::as_str);
        let mut options = ConnectOptions { server, tls, server_name, request, link: settings.link };
        let mut result = Err(ConnectError::Timeout);
        for server in ordered_servers {
            options.server = server;
            result = attempt(&options);
            self.timeouts.lock().record_attempt(server, result.as_ref().is_err_and(is_timeout), Instant::now());
            if !result.as_ref().is_err_and(should_try_next_server) {
                break;
            }
        }
        let value = result.map_err(|error| ConnectFailure::from_connect_error(options.server, &error))?;
        Ok((value, options.server.to_owned()))
    }
}

fn is_timeout(error: &ConnectError) -> bool {
    match error {
        ConnectError::Unreachable(error) => error.kind() == io::ErrorKind::TimedOut,
        other => matches!(other, ConnectError::Timeout),
    }
}

fn should_try_next_server(error: &ConnectError) -> bool {
    match error {
        ConnectError::Timeout | ConnectError::Unreachable(_) => true,
        ConnectError::Refused(refusal) => refusal.status == Status::DEVICE_UNAVAILABLE.0,
        _ => false,
    }
}

/// Without a lease, returns one default assignment. Invalid settings are reported later, when the session is opened.
fn find_assignments() -> Result<Vec<WorkerAssignment>, ConnectFailure> {
    let Ok(settings @ ClientFile { lease: Some(holder), .. }) = &load_settings() else {
        return Ok(vec![WorkerAssignment::default()]);
    };
    outboard_lease::find_device_groups(&settings.servers, &load_tls_config(settings)?, holder)
        .map(WorkerAssignment::from_device_groups)
        .map_err(|error| ConnectFailure::from_error_chain(Status::NO_DEVICE, &error))
}

fn reserve_window(window: AddressWindow) -> Result<(), ConnectFailure> {
    let addresses = window.addresses();
    outboard_link::reserve_address_range(addresses.clone()).map_err(|error| {
        let message =
            format!("cannot reserve addresses {addresses:x?} ({error}); raise the address space limit (ulimit -v)");
        ConnectFailure::new(Status::OUT_OF_MEMORY, message)
    })
}

//! The life cycle of a worker: initialize the driver, wait for a tenant, and serve its client until it disconnects.

use std::{
    fs::File,
    io,
    os::fd::{AsFd, AsRawFd},
    sync::Arc,
};

use anyhow::{Context, anyhow};
use nix::sys::socket::{MsgFlags, send};
use outboard_calls::{
    Status,
    table::{cuDeviceGetCount, nvmlInit_v2},
};
use outboard_link::Link;
use outboard_protocol::{AddressWindow, Refusal, handshake::Library};

use crate::{
    connection::Connection,
    daemon::{DaemonSockets, FdBrokerClient, Tenant},
    dispatch::Dispatcher,
    driver,
    error::new_refusal,
    process::{exit_immediately, exit_with_error, spawn_thread},
    sandbox::{self, address_space, tenant_storage},
    scheduler::Executors,
    services::{Services, output, peer_grants, quota::sizes::BLOCK_BYTES, spare_context::SpareContext, swap::Swapper},
    trampolines::{self, TRAMPOLINES},
};

#[derive(clap::Args)]
pub struct Args {
    /// Index of the address window in which the driver must place its mappings.
    #[arg(long)]
    window: u8,
    /// Serve NVML instead of CUDA.
    #[arg(long)]
    nvml: bool,
    /// Initialize the first GPU's primary context before a client connects.
    #[arg(long)]
    warm: bool,
    /// Fail unless the sandbox prevents reading the node's key.
    #[arg(long)]
    public: bool,
    /// Use the tenant's storage as `/dev/shm`.
    #[arg(long)]
    storage: bool,
    /// The N of a `/dev/nvidiaN` that the worker may open. Repeatable; the default is all.
    #[arg(long)]
    minor: Vec<u32>,
}

impl Args {
    fn library(&self) -> Library {
        if self.nvml { Library::Nvml } else { Library::Cuda }
    }
}

/// Runs a worker. Standard input is the control socket to the daemon. Returns only on a start-up error.
pub fn run(args: &Args) -> anyhow::Result<()> {
    address_space::reexec_if_stack_is_unlimited()?;
    std::panic::set_hook(Box::new(|panic| exit_with_error(panic)));
    let _ = nix::sys::prctl::set_name(c"gpu-worker");
    let window = AddressWindow::try_from(args.window).map_err(anyhow::Error::msg)?;
    tenant_storage::reserve_descriptor()?;
    let machine_shm = File::open("/dev/shm");

    let initialized = initialize_driver(args, window);
    let control_socket = io::stdin().as_fd().try_clone_to_owned()?;
    let report = outboard_protocol::encode(&initialized.as_ref().map(|_| ()));
    let reported = send(control_socket.as_raw_fd(), &report, MsgFlags::MSG_NOSIGNAL);
    // The daemon closes the socket to stop a worker that failed or that it no longer needs.
    let Ok((daemon, tenant)) = DaemonSockets::wait_for_tenant(&control_socket) else { exit_immediately(0) };
    let (Ok(handoff), Ok(spare_context), Ok(_)) = (daemon.receive_link(), initialized, reported) else {
        exit_immediately(0)
    };

    sandbox::seal_sandbox(&tenant.digest, || attach_storage(machine_shm, &tenant))?;
    tenant_storage::reclaim_space();
    // SAFETY: `initialize_driver` reserved the arena.
    let link = unsafe { handoff.attach(window) }.context("cannot start the link")?;
    let connection = Arc::new(Connection { sender: link.sender.clone(), kind: link.kind, window });
    let broker = Arc::new(FdBrokerClient::new(control_socket));
    peer_grants::serve_grants(broker.clone()).context("cannot create the socket for IPC requests")?;
    let services = Arc::new(Services::new(connection, tenant.into(), broker, spare_context, TRAMPOLINES));
    if args.warm && services.quota.limiter.exceeds_limit_by(0, BLOCK_BYTES) == Ok(true) {
        // The spare context does not fit in the account.
        let _ = services.spare_context.release();
    }
    serve_client(services, args.library(), link, daemon)
}

/// Closes `machine_shm`, which the tenant must not have.
fn attach_storage(machine_shm: io::Result<File>, tenant: &Tenant) {
    let attach = |server_id| tenant_storage::attach_directory(&machine_shm?, server_id, &tenant.digest);
    if let Some(Err(error)) = tenant.server_id.map(attach) {
        log::warn!("the tenant's storage is unavailable, so CUDA IPC may fail and no JIT output is cached: {error:#}");
    }
}

fn serve_client(services: Arc<Services>, library: Library, link: Link, daemon: DaemonSockets) -> ! {
    let dispatcher = Arc::new(Dispatcher::new(services.clone(), library));
    let executors = Arc::new(Executors::new(dispatcher, link.receiver, link.waiter.clone(), link.traffic));
    trampolines::set_target(services.clone(), executors.clone());
    // SAFETY: no request has run, so no thread is printing.
    unsafe { output::redirect_stdio(&services.connection) };
    if let Some(swap) = services.swap.clone().filter(|_| library == Library::Cuda) {
        let services = services.clone();
        spawn_thread("swapper", move || Swapper::new(&swap, &services.quota, &services.throttle).run());
    }
    spawn_thread("daemon", move || {
        let on_link = |handoff| link.reconnect_queue.submit(handoff);
        daemon.serve(&services.tenant, &services.broker, on_link, || {
            services.quota.publish_counters();
            services.tenant.publish_client_process();
        });
    });
    executors.start();
    // Every executor may be blocked in the driver when the client dies. Only exiting frees the client's GPU memory.
    while link.waiter.check_connected(None).is_ok() {}
    exit_immediately(0)
}

fn new_worker_refusal(error: anyhow::Error) -> Refusal {
    new_refusal(Status::DEVICE_UNAVAILABLE, format!("the server's worker failed: {error:#}"))
}

/// Loads the library, enters the sandbox, and initializes CUDA. An NVML client sends `nvmlInit` itself.
fn initialize_driver(args: &Args, window: AddressWindow) -> Result<SpareContext, Refusal> {
    driver::object_sharing::restrict_sharing().map_err(new_worker_refusal)?;
    // The sandbox may deny access to the library's directory, so loading comes first.
    driver::load_library(args.library())?;
    // A CUDA worker needs NVML only for a memory limit, and the limiter reports its absence.
    let _ = driver::load_calls(Library::Nvml, &driver::MEMORY_QUERY_CALLS);
    address_space::reserve_arena_and_above(window).map_err(new_worker_refusal)?;
    sandbox::enter_sandbox(driver::get_library_directory(), &args.minor, args.public, args.storage)
        .map_err(new_worker_refusal)?;
    if args.nvml {
        return Ok(SpareContext::default());
    }
    // A new thread allocates from a new heap, which lies inside the window.
    let (is_spare, expected_device_count) = (args.warm, args.minor.len());
    let thread = spawn_thread("init", move || initialize_cuda(window, expected_device_count, is_spare));
    thread.join().expect("the panic hook exits the process")
}

fn initialize_cuda(
    window: AddressWindow,
    expected_device_count: usize,
    is_spare: bool,
) -> Result<SpareContext, Refusal> {
    driver::start_cuda()?;
    address_space::reserve_below_window(window).map_err(new_worker_refusal)?;
    // SAFETY: `count` is the only pointer.
    let device_count = unsafe { driver::query(|count| cuDeviceGetCount { count }) }.unwrap_or(0).unsigned_abs();
    // Accounts are indexed by ordinal, so a missing device would assign them to the wrong GPUs.
    if (device_count as usize) < expected_device_count {
        return Err(new_worker_refusal(anyhow!(
            "the driver reports {device_count} of {expected_device_count} devices; see the NVRM lines in its kernel log"
        )));
    }
    if !is_spare {
        return Ok(SpareContext::default());
    }
    let spare_context = SpareContext::retain();
    // A memory limit will need NVML. It starts in the background, so that a waiting client is not delayed.
    // SAFETY: the call takes no pointers.
    spawn_thread("nvml-init", || unsafe { driver::call(nvmlInit_v2 {}) });
    Ok(spare_context)
}

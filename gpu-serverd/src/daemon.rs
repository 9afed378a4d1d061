//! Starts the daemon: loads its state, builds the services, and runs the listeners and background tasks.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use outboard_config::{ClusterFileWatcher, Strictness, load_server_identity};
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpSocket};

use crate::api::{Admission, serve_dbus, serve_metrics};
use crate::gpus::{MigReconciler, list_nvml_uuids, list_uuids};
use crate::leases::LeaseStore;
use crate::pool::WorkerPolicy;
use crate::services::{PersistentState, Services};
use crate::state_directory::{StateDirectory, record_devices};

const LISTEN_BACKLOG: u32 = 4096;

pub struct Options {
    pub config_path: PathBuf,
    pub node_name: Option<String>,
    pub state_root: Option<PathBuf>,
    /// A private server belongs to one `outboard run`. It has no persistent state, D-Bus service or health monitor.
    pub is_private: bool,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run_daemon(options: &Options) -> anyhow::Result<()> {
    let watcher = ClusterFileWatcher::open(&options.config_path, Strictness::Lenient)?;
    let file = watcher.current();
    let node = file.select_gpu_server(options.node_name.as_deref())?;
    let max_descriptors = raise_descriptor_limit()?;
    let address = node.gpu_listen_address();
    let listener =
        bind_listener(address).with_context(|| format!("cannot listen on {address}; is another server running?"))?;
    let address = listener.local_addr()?;

    let state_root = options.state_root.clone().unwrap_or_else(|| file.dir().join("state"));
    let open_state_directory = || StateDirectory::open(&state_root, &node.name, &file.config, list_nvml_uuids);
    let state_directory = (!options.is_private).then(open_state_directory).transpose()?;
    let state_path = state_directory.as_ref().map(|directory| directory.path.clone());
    let identity = load_server_identity(&watcher, &node.name, state_path.as_deref())?;
    let tls = identity.server_config()?;

    let (mut state, mut mig_reconciler) = (None, None);
    if let Some(directory) = state_path.clone() {
        let (store, snapshot) = LeaseStore::open(&directory)?;
        // A layout can change only before this process initializes CUDA.
        let leased_uuids: Vec<_> = snapshot.leases.iter().map(|lease| lease.device.clone()).collect();
        mig_reconciler = Some(MigReconciler::start(watcher.clone(), node, &leased_uuids));
        state = Some(PersistentState { directory, store, snapshot });
    }
    let policy = WorkerPolicy {
        is_public: !address.ip().is_loopback(),
        replace_spare: !options.is_private,
        has_tenant_storage: !options.is_private && nix::unistd::geteuid().is_root(),
    };
    let services = Services::start(&node.name, &watcher, &identity, policy, state)?;
    if let Some(directory) = state_path {
        let manager = services.manager.clone();
        tokio::spawn(async move {
            if let Ok(uuids) = manager.discover_devices().await.map(list_uuids) {
                tokio::task::spawn_blocking(move || record_devices(&directory, &uuids));
            }
        });
    }
    if let Some(mig_reconciler) = mig_reconciler {
        tokio::spawn(serve_dbus(services.clone()));
        let status = services.status.clone();
        tokio::spawn(mig_reconciler.watch_layouts(services.inventory.clone(), move || status.list_busy_devices()));
    }
    if let Some(address) = node.metrics_listen_address() {
        let listener =
            bind_listener(address).with_context(|| format!("cannot listen on {address}; change metrics_port"))?;
        tokio::spawn(serve_metrics(listener, tls.clone().into(), services.status.clone()));
    }
    log::info!("listening on {address}");
    outboard_appliance::notify::report_ready()?;
    if options.is_private {
        println!("{address}");
        tokio::spawn(async {
            let _ = tokio::io::stdin().read_u8().await;
            std::process::exit(0);
        });
    }
    let manager = services.manager.clone();
    let tls = identity.server_config_with_lease_keys(move |tenant, key| manager.has_lease_key(tenant, key))?;
    Arc::new(Admission::new(tls, services)).accept_clients(listener, max_descriptors).await
}

/// Each worker, shared allocation and pending handshake needs a descriptor, and the usual soft limit is only 1,024.
/// Returns the new limit.
fn raise_descriptor_limit() -> nix::Result<u64> {
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit).map(|()| hard_limit)
}

fn bind_listener(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.set_nodelay(true)?;
    socket.bind(address)?;
    socket.listen(LISTEN_BACKLOG)
}

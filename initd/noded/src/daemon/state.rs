//! The state that the main loop owns.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use outboard_appliance::control::{self, ServiceStatus};
use outboard_appliance::paths;
use outboard_common::fs::remove_temp_files;
use outboard_config::{Config, Host, MachineIds, Name, Node, Strictness};
use outboard_dbus::fabric::Link;
use outboard_dbus::gateway::TenantVms;
use outboard_dbus::gpu::Device;
use outboard_identity::Identity;
use outboard_net::NetworkManager;
use outboard_replication::ConfigStore;
use outboard_sriov::NodeFabricConfig;
use tokio::sync::watch;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::Instant;

use crate::bus::Bus;
use crate::config_sync::{ConfigSync, PeerEndpoints};
use crate::discovery::{self, Discovery};
use crate::enrollment::EnrollmentServer;
use crate::event::EventSender;
use crate::fabric::{self, DesiredFabric};
use crate::install::{InstallTarget, run_installer};
use crate::logs::{LogStore, syslog};
use crate::status::{Problems, Subsystem};
use crate::upgrades::NodeCredentials;
use crate::{clock, console, devices, identity, network};

/// The addresses of `gpu-serverd`'s GPU and metrics ports, which it reads only at startup.
pub(super) type GpuServerAddresses = (SocketAddr, Option<SocketAddr>);

pub(super) fn get_gpu_server_addresses(entry: &Node) -> GpuServerAddresses {
    (entry.gpu_listen_address(), entry.metrics_listen_address())
}

/// The inputs of the background tasks.
pub(super) struct TaskInputs {
    pub console_text: watch::Sender<String>,
    pub ntp_servers: watch::Sender<Vec<Host>>,
    pub syslog_target: watch::Sender<Option<syslog::Target>>,
    pub peer_endpoints: watch::Sender<PeerEndpoints>,
    pub fabric: watch::Sender<DesiredFabric>,
    pub metrics_address: watch::Sender<Option<SocketAddr>>,
    pub upgrade_credentials: watch::Sender<NodeCredentials>,
    pub tenant_vms: watch::Sender<TenantVms>,
    pub install_target: watch::Sender<Option<InstallTarget>>,
}

pub(super) struct Daemon {
    pub bus: Bus,
    pub configs: ConfigStore,
    pub logs: LogStore,
    /// The name in the node's key, or the name that the netboot server has for its MAC.
    pub name: Option<Name>,
    pub identity: Option<Arc<Identity>>,
    /// Where the node gets its key, until the enrollment starts.
    pub enrollment_server: Option<EnrollmentServer>,
    /// The requested name and the code, while the node waits for approval.
    pub pending_enrollment: Option<(Name, String)>,
    /// `None` until the drivers are loaded.
    pub machine: Option<MachineIds>,
    pub network: NetworkManager,
    pub next_network_check: Instant,
    pub links: Vec<Link>,
    pub gpus: Vec<Device>,
    pub discovery: Discovery,
    pub gateway: Option<(SocketAddr, JoinHandle<()>)>,
    /// The addresses in the config that was last published to `gpu-serverd`.
    pub gpu_server_addresses: Option<GpuServerAddresses>,
    pub services: Vec<ServiceStatus>,
    /// Whether `initd` has been told to start the services that need a config.
    pub services_enabled: bool,
    /// Whether the active config has yet to be published to the tasks and services.
    pub needs_setup: bool,
    pub problems: Problems,
    pub events: EventSender,
    pub tasks: TaskInputs,
}

/// Sends a request to `initd` without blocking other tasks.
pub(super) async fn call_initd(request: control::Request) -> Result<Vec<ServiceStatus>> {
    Ok(spawn_blocking(move || control::send_request(&request)).await??)
}

impl Daemon {
    pub fn start(bus: Bus, events: EventSender, upgrade_credentials: watch::Sender<NodeCredentials>) -> Result<Self> {
        let device_events = events.clone();
        std::thread::spawn(move || devices::run_module_loader(&device_events));

        let identity = identity::load_identity();
        let enrollment_server = EnrollmentServer::find().filter(|_| identity.is_err());
        let name = match &identity {
            Ok(identity) => Some(identity.peer().name.clone()),
            Err(_) => enrollment_server.as_ref().and_then(|server| server.netboot_name.clone()),
        };
        let (state_directory, boot_directory) = (Path::new(paths::STATE_DIR), Path::new(paths::BOOT_DIR));
        let log_directory = state_directory.join("logs");
        for directory in [state_directory, &log_directory, boot_directory] {
            remove_temp_files(directory).unwrap_or_else(|error| log::warn!("{error}"));
        }
        let mut daemon = Self {
            configs: ConfigStore::open(Path::new(paths::BOOT_CONFIG), state_directory, name.clone()),
            logs: LogStore::open(&log_directory, &bus.status().boot_id),
            discovery: Discovery::new(bus.peers.clone(), events.clone()),
            gpu_server_addresses: name.as_ref().and_then(read_published_addresses),
            bus,
            name,
            identity: None,
            enrollment_server,
            pending_enrollment: None,
            machine: None,
            network: network::create_manager()?,
            next_network_check: Instant::now(),
            links: Vec::new(),
            gpus: Vec::new(),
            gateway: None,
            services: Vec::new(),
            services_enabled: false,
            needs_setup: true,
            problems: Problems::default(),
            events,
            tasks: TaskInputs {
                console_text: watch::Sender::default(),
                ntp_servers: watch::Sender::default(),
                syslog_target: watch::Sender::default(),
                peer_endpoints: watch::Sender::default(),
                fabric: watch::Sender::default(),
                metrics_address: watch::Sender::default(),
                upgrade_credentials,
                tenant_vms: watch::Sender::default(),
                install_target: watch::Sender::default(),
            },
        };
        daemon.problems.set(Subsystem::Storage, fs::read_to_string(paths::STATE_FAULT).into_iter().collect());
        daemon.spawn_tasks();
        if daemon.enrollment_server.is_none()
            && let Some(identity) = daemon.problems.record_result(Subsystem::Key, identity)
        {
            daemon.set_identity(identity);
        }
        Ok(daemon)
    }

    fn spawn_tasks(&self) {
        tokio::spawn(console::print_updates(self.tasks.console_text.subscribe()));
        tokio::spawn(clock::run_ntp_client(self.tasks.ntp_servers.subscribe(), self.events.clone()));
        tokio::spawn(syslog::forward_entries(self.logs.clone(), self.tasks.syslog_target.subscribe()));
        tokio::spawn(fabric::run_port_reconciler(self.tasks.fabric.subscribe(), self.events.clone()));
        tokio::spawn(discovery::watch_gpus(self.bus.connection.clone(), self.events.clone()));
        let (logs, events) = (self.logs.clone(), self.events.clone());
        std::thread::spawn(move || events.send_result(Subsystem::Logs, logs.record_kernel_log()));
    }

    pub fn set_identity(&mut self, identity: Identity) {
        if let Err(error) = clock::correct_implausible_clock(&identity) {
            log::warn!("{error:#}");
        }
        let identity = self.identity.insert(Arc::new(identity)).clone();
        if let Some(server) = EnrollmentServer::find().filter(|server| server.netboot_name.is_some()) {
            let target = self.tasks.install_target.subscribe();
            tokio::spawn(run_installer(server.url, identity.clone(), target, self.events.clone()));
        }
        let config_sync = ConfigSync {
            identity,
            endpoints: self.tasks.peer_endpoints.subscribe(),
            live_peers: self.bus.peers.subscribe(),
            node: self.bus.node.clone(),
            events: self.events.clone(),
        };
        let (address, bus) = (self.tasks.metrics_address.subscribe(), self.bus.connection.clone());
        tokio::spawn(crate::metrics::run_server(address, config_sync.identity.clone(), bus, self.events.clone()));
        tokio::spawn(config_sync.run());
        (self.pending_enrollment, self.needs_setup) = (None, true);
    }

    pub fn require_identity(&self) -> Result<Arc<Identity>> {
        self.identity.clone().context("this node has no key")
    }

    pub fn mark_config_changed(&mut self) {
        (self.needs_setup, self.next_network_check) = (true, Instant::now());
    }

    /// This node's entry. A node without a name is identified by its hardware.
    pub fn entry(&self) -> Option<&Node> {
        match &self.name {
            Some(_) => self.configs.entry(),
            None => self.configs.config()?.find_matching_nodes(self.machine.as_ref()?).first().copied(),
        }
    }

    /// Returns `None` until the drivers are loaded, because the best port may not exist before then.
    pub fn build_fabric_config(&self) -> Option<NodeFabricConfig> {
        self.machine.as_ref().and(Some(NodeFabricConfig::new(self.configs.config()?, self.entry()?)))
    }
}

/// An earlier `noded` process may have died with a config on trial, which `gpu-serverd` then still uses.
fn read_published_addresses(name: &Name) -> Option<GpuServerAddresses> {
    let config = Config::parse_with(&fs::read_to_string(paths::RUN_CONFIG).ok()?, Strictness::BestEffort).ok()?;
    config.find_node(name.as_str()).map(get_gpu_server_addresses)
}

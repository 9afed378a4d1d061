//! The idempotent steps that make the machine match the active config.

use std::net::Ipv6Addr;
use std::time::Duration;

use anyhow::{Context, Result};
use outboard_appliance::control::{Request, State};
use outboard_appliance::paths;
use outboard_common::fs::{MODE_PUBLIC, write_if_changed};
use outboard_config::schema::DEFAULT_CONTROL_PORT;
use outboard_config::{Name, Node};
use outboard_dbus::gateway;
use outboard_dbus::node::{Status, config_state};
use outboard_net::{FabricAttachment, NetworkConfig};
use outboard_sriov::PortInventory;
use tokio::net::TcpListener;
use tokio::time::Instant;

use super::state::{Daemon, call_initd, get_gpu_server_addresses};
use crate::event::send_if_changed;
use crate::install::InstallTarget;
use crate::logs::syslog;
use crate::status::{self, Subsystem};
use crate::{console, discovery, identity, network};

/// How often the network is reconciled when no link has changed.
const NETWORK_CHECK_INTERVAL: Duration = Duration::from_secs(10);

/// Fails only if the bus does. Any other failure becomes one of the node's problems, and is retried.
pub(super) async fn reconcile(daemon: &mut Daemon) -> Result<()> {
    if let Some(number) = daemon.configs.expire_trial(Instant::now().into_std()) {
        daemon.mark_config_changed();
        daemon.bus.emit_config_changed(number, "rolled-back").await?;
    }
    daemon.problems.set(Subsystem::Config, daemon.configs.list_problems());
    let result = reconcile_revocations(daemon);
    daemon.problems.record_result(Subsystem::Certificate, result);
    daemon.tasks.upgrade_credentials.send_replace(daemon.identity.clone().zip(daemon.entry().map(|entry| entry.role)));
    let tenants = daemon.configs.config().into_iter().flat_map(|config| &config.tenants);
    daemon.tasks.tenant_vms.send_replace(tenants.map(|tenant| (tenant.name.clone(), tenant.vms.clone())).collect());
    send_if_changed(&daemon.tasks.install_target, get_install_target(daemon));
    if daemon.next_network_check <= Instant::now() {
        reconcile_network(daemon).await;
    }
    let result = reconcile_gateway(daemon).await;
    daemon.problems.record_result(Subsystem::Gateway, result);
    let result = reconcile_discovery(daemon);
    daemon.problems.record_result(Subsystem::Peers, result);
    if daemon.needs_setup {
        let result = configure_services(daemon).await;
        daemon.needs_setup = daemon.problems.record_result(Subsystem::Setup, result).is_none();
    }
    poll_services(daemon).await;
    publish_status(daemon).await
}

/// Returns `None` until the drivers are loaded, and while the config may still be rolled back.
fn get_install_target(daemon: &Daemon) -> Option<InstallTarget> {
    let is_ready =
        daemon.machine.is_some() && daemon.configs.trial_deadline().is_none() && !daemon.configs.is_removed();
    let disk_name = daemon.entry()?.install_disk.clone().filter(|_| is_ready)?;
    Some(InstallTarget { disk_name, config_text: daemon.configs.text().to_owned() })
}

/// Enforces the revoked keys here and in the other services, and checks this node's own certificate.
fn reconcile_revocations(daemon: &Daemon) -> Result<()> {
    let Some(identity) = &daemon.identity else { return Ok(()) };
    identity.revocations().extend(daemon.configs.revoked_keys());
    identity::publish_revoked_keys(daemon.configs.revoked_keys())?;
    identity::check_certificate(identity)
}

async fn reconcile_network(daemon: &mut Daemon) {
    daemon.next_network_check = Instant::now() + NETWORK_CHECK_INTERVAL;
    let fabric = daemon.build_fabric_config().map(|config| (PortInventory::scan(&config), config));
    let desired = NetworkConfig {
        fabric: fabric.as_ref().map(|(ports, config)| FabricAttachment::new(config, ports)).unwrap_or_default(),
        hostname: daemon.entry().map(|entry| entry.name.clone()),
        links: daemon.entry().map(|entry| entry.links.clone()).unwrap_or_default(),
    };
    let cluster = daemon.configs.config().map(|config| &config.cluster);
    let report = match network::reconcile(&mut daemon.network, &desired, cluster).await {
        Ok(report) => report,
        Err(error) => return daemon.problems.set(Subsystem::Network, vec![format!("{error:#}")]),
    };
    // Missing ports are expected until the drivers are loaded.
    daemon.problems.set(Subsystem::Network, if daemon.machine.is_some() { report.problems } else { Vec::new() });
    daemon.links = report.links;
    send_if_changed(&daemon.tasks.ntp_servers, report.ntp_servers);
    send_if_changed(&daemon.discovery.links, report.discoverable_links);
    // The config refers to ports by their new names, so a scan from before a rename is not used.
    if report.is_converged {
        let list_names = |ports: PortInventory| ports.selected().iter().map(|port| port.name.clone()).collect();
        send_if_changed(&daemon.tasks.fabric, fabric.map(|(ports, config)| (config, list_names(ports))));
    }
}

async fn reconcile_gateway(daemon: &mut Daemon) -> Result<()> {
    let Some(identity) = &daemon.identity else { return Ok(()) };
    // A node with no config also listens, so that it can be given one.
    let default_address = (Ipv6Addr::UNSPECIFIED, DEFAULT_CONTROL_PORT).into();
    let address = daemon.entry().map_or(default_address, Node::control_listen_address);
    if let Some((_, task)) = daemon.gateway.take_if(|(bound_address, _)| *bound_address != address) {
        task.abort();
        // The port is free only once the task has ended.
        let _ = task.await;
    }
    if daemon.gateway.is_none() {
        let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
        let (tls, revocations) = (identity.server_config()?, identity.revocations().clone());
        let (tenant_vms, peer_streams) =
            (daemon.tasks.tenant_vms.subscribe(), daemon.discovery.inbound_streams.clone());
        let task = tokio::spawn(gateway::serve(listener, tls, revocations, tenant_vms, peer_streams));
        daemon.gateway = Some((address, task));
    }
    Ok(())
}

fn reconcile_discovery(daemon: &mut Daemon) -> Result<()> {
    let (Some(identity), Some(config), Some(entry)) =
        (&daemon.identity, daemon.configs.config(), daemon.entry().cloned())
    else {
        return Ok(());
    };
    let local_peer = discovery::describe_local_peer(config, &entry, &daemon.links, &daemon.gpus);
    daemon.discovery.apply_config(identity, config, &entry, local_peer)
}

/// Publishes the config and the key to the tasks and services that need them.
async fn configure_services(daemon: &mut Daemon) -> Result<()> {
    let (Some(config), Some(entry)) = (daemon.configs.config(), daemon.entry().cloned()) else { return Ok(()) };
    let to_target = |server| syslog::Target { server, hostname: entry.name.clone() };
    send_if_changed(&daemon.tasks.syslog_target, config.cluster.syslog.clone().map(to_target));
    send_if_changed(&daemon.tasks.metrics_address, entry.node_metrics_listen_address());
    send_if_changed(&daemon.tasks.peer_endpoints, discovery::list_peer_endpoints(config, &entry));
    nix::unistd::sethostname(entry.name.as_str()).context("cannot set the host name")?;

    let (Some(identity), Some(machine)) = (&daemon.identity, &daemon.machine) else { return Ok(()) };
    let other_entries = config.find_matching_nodes(machine).into_iter().filter(|node| node.name != entry.name);
    let describe_mismatch = |other: &Node| {
        let (name, other) = (&entry.name, &other.name);
        format!("this machine has {name}'s key but {other}'s hardware; correct the file, or give it {other}'s key")
    };
    daemon.problems.set(Subsystem::Hardware, other_entries.map(describe_mismatch).collect());

    identity::publish_identity(identity)?;
    write_if_changed(paths::RUN_CONFIG, daemon.configs.text(), MODE_PUBLIC)?;
    if daemon.configs.is_removed() {
        // A running vm-agent finds no entry in the published config, and shuts its guests down.
        return Ok(());
    }
    let services = call_initd(Request::Configured { node: entry.name.to_string() }).await?;
    daemon.services_enabled = true;
    let addresses = get_gpu_server_addresses(&entry);
    let needs_restart = daemon.gpu_server_addresses.is_some_and(|published| published != addresses);
    if let Some(server) = services.into_iter().find(|service| needs_restart && service.name == "gpu-serverd") {
        call_initd(Request::Restart { service: server.name }).await?;
    }
    daemon.gpu_server_addresses = Some(addresses);
    Ok(())
}

async fn poll_services(daemon: &mut Daemon) {
    let problems = match call_initd(Request::Status).await {
        Ok(services) => {
            daemon.services = services;
            daemon.services.iter().filter_map(status::describe_service_failure).collect()
        }
        Err(error) => vec![format!("{error:#}")],
    };
    daemon.problems.set(Subsystem::Services, problems);
}

async fn publish_status(daemon: &Daemon) -> Result<()> {
    let (config, entry, problems) = (daemon.configs.config(), daemon.entry(), daemon.problems.to_coded_list());
    let all_services_ready =
        daemon.services_enabled && daemon.services.iter().all(|service| service.state == State::Ready);
    let config_state = match (config, daemon.configs.trial_deadline()) {
        (None, _) => config_state::NONE,
        (_, None) => config_state::GOOD,
        (_, Some(_)) => config_state::TRIAL,
    };
    let status = Status {
        name: entry.map(|entry| &entry.name).or(daemon.name.as_ref()).map(Name::to_string).unwrap_or_default(),
        cluster: config.map(|config| config.cluster.name.to_string()).unwrap_or_default(),
        role: entry.map_or("", |entry| entry.role.as_str()).to_owned(),
        health: status::describe_health(!problems.is_empty(), all_services_ready).to_owned(),
        problems,
        services: daemon.services.iter().map(status::to_dbus_service).collect(),
        config_number: daemon.configs.number(),
        config_state: config_state.to_owned(),
        config_sync_digest: daemon.configs.sync_digest().to_owned(),
        ..daemon.bus.status()
    };
    let console_text = console::render_status(&status, &daemon.links, daemon.pending_enrollment.as_ref());
    send_if_changed(&daemon.tasks.console_text, console_text);
    daemon.bus.publish_status(status, &daemon.links).await
}

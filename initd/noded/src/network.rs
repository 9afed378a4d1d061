//! Reconciles the node's network, and derives its name servers, time servers and list of links.

use std::fs;
use std::net::IpAddr;

use anyhow::Result;
use outboard_common::fs::{MODE_PRIVATE, MODE_PUBLIC, write_if_changed};
use outboard_config::schema::Cluster;
use outboard_config::{Host, Mac};
use outboard_dbus::fabric::Link;
use outboard_net::dhcp::Lease;
use outboard_net::{Interface, InterfaceKind, NetworkConfig, NetworkManager, discovery};

/// /etc/resolv.conf is a link to this.
const RESOLV_CONF_PATH: &str = "/run/resolv.conf";
/// The DHCP leases. The file lasts for one boot of one image, so it needs no format number.
const LEASES_PATH: &str = "/run/noded/leases.json";

pub struct NetworkReport {
    pub links: Vec<Link>,
    pub discoverable_links: discovery::Links,
    /// The network matched the config already.
    pub is_converged: bool,
    pub ntp_servers: Vec<Host>,
    pub problems: Vec<String>,
}

pub fn create_manager() -> Result<NetworkManager> {
    // Duplicate address detection keeps an IPv6 address unusable for up to two seconds, each time a link comes up. This
    // directory has the default for new interfaces too, and is absent if IPv6 is off.
    for interface in fs::read_dir("/proc/sys/net/ipv6/conf").into_iter().flatten().flatten() {
        let _ = fs::write(interface.path().join("accept_dad"), "0");
    }
    let leases = fs::read(LEASES_PATH).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
    Ok(NetworkManager::new(leases.unwrap_or_default())?)
}

pub async fn reconcile(
    network: &mut NetworkManager,
    desired: &NetworkConfig,
    cluster: Option<&Cluster>,
) -> Result<NetworkReport> {
    let report = network.reconcile(desired).await?;
    let leases = network.leases();
    write_if_changed(LEASES_PATH, serde_json::to_vec(leases)?, MODE_PRIVATE)?;

    let (mut dns, mut ntp) = cluster.map(|cluster| (cluster.dns.clone(), cluster.ntp.clone())).unwrap_or_default();
    let list_offered = |list: fn(&Lease) -> &Vec<_>| leases.values().flat_map(list).copied().map(IpAddr::V4);
    if dns.is_empty() {
        dns.extend(list_offered(|lease| &lease.dns));
    }
    if ntp.is_empty() {
        ntp.extend(list_offered(|lease| &lease.ntp).map(Host::from));
    }
    let resolv_conf: String = dns.iter().map(|server| format!("nameserver {server}\n")).collect();
    write_if_changed(RESOLV_CONF_PATH, resolv_conf, MODE_PUBLIC)?;

    let interfaces = report.state.interfaces.iter().filter(|interface| interface.kind != InterfaceKind::Loopback);
    let mut discoverable = discovery::find_discoverable_links(&report.state);
    discoverable.retain(|index, _| !desired.fabric.unmanaged.contains(index));
    Ok(NetworkReport {
        links: interfaces.map(to_dbus_link).collect(),
        discoverable_links: discoverable,
        is_converged: report.change_count == 0,
        ntp_servers: ntp,
        problems: report.problems,
    })
}

fn to_dbus_link(interface: &Interface) -> Link {
    let mac = || interface.hardware_address().try_into().ok().map(|bytes| Mac(bytes).to_string());
    let state = match (interface.up, interface.carrier) {
        (true, true) => "up",
        (true, false) => "no-carrier",
        (false, _) => "down",
    };
    Link {
        name: interface.name.clone(),
        kind: interface.kind.to_string(),
        hardware_address: interface.guid().map(|guid| guid.to_string()).or_else(mac).unwrap_or_default(),
        state: state.to_owned(),
        mtu: interface.mtu,
        addresses: interface.addresses.iter().chain(&interface.automatic_addresses).map(ToString::to_string).collect(),
    }
}

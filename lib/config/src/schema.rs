//! The keys of the cluster file. The reference page and the JSON schema are generated from these doc comments.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use outboard_types::{Endpoint, Guid, Host, Mac, Name, Size};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::defaults::constant;
use crate::fabric::{Fabric, NodeFabric};
use crate::image::{Image, Service};
use crate::mig::Layout;
use crate::network::Link;
use crate::revoked::Revoked;
use crate::tenant::Tenant;
use crate::vm::{Vm, compute_generation_key};

/// The format that this release reads and writes.
pub const VERSION: u32 = 1;
pub const DEFAULT_GPU_PORT: u16 = 7470;
pub const DEFAULT_CONTROL_PORT: u16 = 7471;

/// One file describes the whole cluster.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table")]
#[schemars(title = "Outboard cluster file")]
pub struct Config {
    /// The format of this file. A release rejects a format that it does not support.
    #[serde(default = "default_version")]
    pub version: u32,
    /// Settings that every node shares.
    pub cluster: Cluster,
    /// One entry for each machine.
    #[serde(default, rename = "node")]
    pub nodes: Vec<Node>,
    /// One entry for each virtual machine. Removing one shuts the VM down, revokes its key and keeps its disk.
    #[serde(default, rename = "vm")]
    pub vms: Vec<Vm>,
    /// One entry for each tenant that has limits or controls VMs. Removing one revokes its keys. A tenant without an
    /// entry may use all free capacity.
    #[serde(default, rename = "tenant")]
    pub tenants: Vec<Tenant>,
    /// The network that carries CUDA calls.
    #[serde(default)]
    pub fabric: Fabric,
    /// What `image-build` puts into every image. Relative paths start at the cluster file.
    #[serde(default)]
    pub image: Image,
    /// The operator's own services, such as a subnet manager. `image-build` puts them into the image.
    #[serde(default, rename = "service")]
    pub services: Vec<Service>,
    /// Keys that no node accepts. `outboard key revoke` adds one. A revocation is permanent.
    #[serde(default)]
    pub revoked: Vec<Revoked>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a [cluster] table")]
pub struct Cluster {
    /// The cluster's name.
    pub name: Name,
    /// Name servers. With none, a node uses those that DHCP offers.
    #[serde(default)]
    pub dns: Vec<IpAddr>,
    /// NTP servers. With none, a node uses those that DHCP offers.
    #[serde(default)]
    pub ntp: Vec<Host>,
    /// A server that receives every node's log as RFC 5424 syslog over UDP, which is not encrypted.
    pub syslog: Option<Endpoint>,
    /// How long a node waits for `outboard config apply` to confirm a config before it rolls back to the previous one.
    #[serde(default = "constant::<u32, 60>")]
    #[schemars(range(min = 5, max = 3600))]
    pub rollback_seconds: u32,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a [[node]] table")]
pub struct Node {
    /// The node's host name, and the name in its certificate.
    pub name: Name,
    /// Whether the node serves GPUs, hosts VMs, or both.
    pub role: NodeRole,
    /// The MAC address of any of its Ethernet ports. Netboot needs it. `gpu-serverd` finds its entry by `mac`, `guid`
    /// or `serial`, and a flashed node uses them to check that it has the right image.
    pub mac: Option<Mac>,
    /// The node or port GUID of any of its InfiniBand adapters.
    pub guid: Option<Guid>,
    /// The system serial number in its firmware.
    pub serial: Option<String>,
    /// Where clients and `outboard` reach it. The default is its first static address, or else its name.
    pub address: Option<Host>,
    /// The address that its daemons listen on. The default is `address` if that is loopback, or else every address.
    pub listen: Option<IpAddr>,
    /// The TCP port of `gpu-serverd`. On loopback, 0 selects any free port.
    #[serde(default = "constant::<u16, DEFAULT_GPU_PORT>")]
    pub gpu_port: u16,
    /// The TCP port of the D-Bus gateway.
    #[serde(default = "constant::<u16, DEFAULT_CONTROL_PORT>")]
    #[schemars(range(min = 1))]
    pub control_port: u16,
    /// The TCP port where `gpu-serverd` serves Prometheus metrics, at `/metrics`: by plain HTTP on loopback, and
    /// elsewhere by HTTPS to a reader's or an admin's certificate. With none, it serves no metrics.
    #[schemars(range(min = 1))]
    pub metrics_port: Option<u16>,
    /// The TCP port where `noded` serves the metrics of the machine, its services, its ports and its VMs, in the same
    /// way as on `metrics_port`.
    #[schemars(range(min = 1))]
    pub node_metrics_port: Option<u16>,
    /// The host memory to which a GPU server may move swappable shares. Each such share reserves its full size here,
    /// and together they may exceed the memory of their GPU. With none, nothing is swapped.
    pub gpu_swap: Option<Size>,
    /// The GPU memory that each new swappable share is guaranteed for what cannot be swapped: contexts, code, small
    /// allocations and memory that its processes share.
    #[serde(default = "default_swap_reserve")]
    pub gpu_swap_reserve: Size,
    /// How its GPUs are partitioned with MIG. A GPU that no layout applies to is not changed.
    #[serde(default)]
    pub mig: Vec<Layout>,
    /// Its network interfaces. If none matches an Ethernet port, every Ethernet port uses DHCP; otherwise the other
    /// Ethernet ports stay down.
    #[serde(default, rename = "link")]
    pub links: Vec<Link>,
    /// Its fabric settings.
    #[serde(default)]
    pub fabric: NodeFabric,
    /// The disk that a VM host stores its VMs on: its serial number, its WWID, or a path such as `/dev/nvme1n1`. It is
    /// formatted only if it is blank. The default is the boot disk, which a netbooted host lacks.
    pub data_disk: Option<String>,
    /// The disk that a netbooted node installs itself on and then boots from, named as for `data_disk`. It is written
    /// only if it is blank. With none, a netbooted node runs from RAM.
    pub install_disk: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum NodeRole {
    GpuServer,
    VmHost,
    Both,
}

/// A file with no `version` stays format 1 whatever later releases write.
fn default_version() -> u32 {
    1
}

fn default_swap_reserve() -> Size {
    Size { mib: 1 << 10 }
}

impl NodeRole {
    pub fn serves_gpus(self) -> bool {
        self != Self::VmHost
    }

    pub fn hosts_vms(self) -> bool {
        self != Self::GpuServer
    }

    /// The value of `role` in the cluster file.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::GpuServer => "gpu-server",
            Self::VmHost => "vm-host",
            Self::Both => "both",
        }
    }
}

impl Config {
    pub fn find_node(&self, name: &str) -> Option<&Node> {
        self.nodes.iter().find(|node| node.name.as_str() == name)
    }

    pub fn find_vm(&self, name: &str) -> Option<&Vm> {
        self.vms.iter().find(|vm| vm.name.as_str() == name)
    }

    pub fn find_tenant(&self, name: &str) -> Option<&Tenant> {
        self.tenants.iter().find(|tenant| tenant.name.as_str() == name)
    }

    /// The fingerprints of the revoked keys, in lower case.
    pub fn revoked_keys(&self) -> impl Iterator<Item = String> {
        self.revoked.iter().map(|revoked| revoked.key.to_ascii_lowercase())
    }

    /// The revoked keys that a GPU client must reject. Those of VMs and tenants are omitted, because they accumulate.
    pub fn revoked_server_keys(&self) -> impl Iterator<Item = String> {
        let is_client = |holder: &String| holder.ends_with("VM)") || holder.ends_with("(tenant)");
        let servers = self.revoked.iter().filter(move |revoked| !revoked.holder.as_ref().is_some_and(is_client));
        servers.map(|revoked| revoked.key.to_ascii_lowercase())
    }

    pub fn is_revoked(&self, fingerprint: &str) -> bool {
        self.revoked.iter().any(|revoked| revoked.key.eq_ignore_ascii_case(fingerprint))
    }

    /// Sets each VM's [`Vm::generation`] from the revoked keys.
    pub(crate) fn derive_vm_generations(&mut self) {
        let revoked_keys: HashSet<_> = self.revoked_keys().collect();
        for vm in &mut self.vms {
            while revoked_keys.contains(&compute_generation_key(&vm.name, vm.generation)) {
                vm.generation += 1;
            }
        }
    }

    pub fn gpu_servers(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|node| node.role.serves_gpus())
    }
}

impl Node {
    /// The address or host name that clients connect to.
    pub fn host(&self) -> Host {
        let first_static = || self.links.iter().flat_map(|link| &link.addresses).next();
        let default_host = || first_static().map_or_else(|| Host::from(&self.name), |cidr| cidr.0.addr().into());
        self.address.clone().unwrap_or_else(default_host)
    }

    /// The endpoint of this node's `gpu-serverd`.
    pub fn gpu_endpoint(&self) -> Endpoint {
        Endpoint { host: self.host(), port: self.gpu_port }
    }

    /// The endpoint of this node's D-Bus gateway.
    pub fn control_endpoint(&self) -> Endpoint {
        Endpoint { host: self.host(), port: self.control_port }
    }

    /// The address that `gpu-serverd` binds.
    pub fn gpu_listen_address(&self) -> SocketAddr {
        SocketAddr::new(self.listen_ip(), self.gpu_port)
    }

    /// The address that the D-Bus gateway binds.
    pub fn control_listen_address(&self) -> SocketAddr {
        SocketAddr::new(self.listen_ip(), self.control_port)
    }

    /// The address that `gpu-serverd` binds for its metrics.
    pub fn metrics_listen_address(&self) -> Option<SocketAddr> {
        self.metrics_port.map(|port| SocketAddr::new(self.listen_ip(), port))
    }

    /// The address that `noded` binds for its metrics.
    pub fn node_metrics_listen_address(&self) -> Option<SocketAddr> {
        self.node_metrics_port.map(|port| SocketAddr::new(self.listen_ip(), port))
    }

    fn listen_ip(&self) -> IpAddr {
        self.listen.unwrap_or_else(|| match &self.address {
            Some(host) if host.is_loopback() => host.ip().unwrap_or(Ipv4Addr::LOCALHOST.into()),
            // Linux accepts IPv4 on this socket too.
            _ => Ipv6Addr::UNSPECIFIED.into(),
        })
    }
}

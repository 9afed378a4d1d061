//! The keys that describe the fabric, and the fabric addresses that are derived from names.

use std::fmt;
use std::net::Ipv6Addr;

use ipnet::Ipv6Net;
use outboard_types::{Cidr, Endpoint, Guid, LinkName, Mac, Name};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::defaults::default_true;

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a [fabric] table")]
pub struct Fabric {
    /// The InfiniBand partition of the nodes and VMs, such as `0x0010`, without the membership bit. The default is the
    /// subnet's default partition. `outboard fabric --partitions` prints what the subnet manager needs for it.
    #[schemars(range(min = 1, max = 32766))]
    pub pkey: Option<u16>,
    /// The VLAN of the nodes and VMs on an Ethernet fabric. Adapters tag their VMs' frames. The default is untagged.
    #[schemars(range(min = 1, max = 4094))]
    pub vlan: Option<u16>,
    /// The IP traffic class of RoCE packets: the DSCP of the switches' lossless queue times 4, plus 2 for ECN. DSCP 26
    /// gives 106.
    #[serde(default)]
    pub traffic_class: u8,
    /// The InfiniBand service level of RDMA packets, or on a RoCE VLAN their priority.
    #[serde(default)]
    #[schemars(range(max = 15))]
    pub service_level: u8,
    /// Enables the kernel's software RoCE on Ethernet fabric ports that have no RDMA. It is for labs: TCP is usually faster.
    #[serde(default)]
    pub soft_roce: bool,
    /// Lets a VM host turn SR-IOV on in a ConnectX adapter's firmware, which takes effect at its next power cycle. It
    /// puts Debian's mstflint into the image.
    #[serde(default)]
    pub configure_firmware: bool,
    /// Whether nodes announce themselves by multicast DNS. Without it they connect to each other only at their addresses
    /// in this file, and at the seeds.
    #[serde(default = "default_true")]
    pub multicast: bool,
    /// Additional addresses at which to discover nodes, such as `"198.51.100.5:7471"`, with each one's `control_port`.
    #[serde(default)]
    pub seeds: Vec<Endpoint>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a [node.fabric] table")]
pub struct NodeFabric {
    /// The ports on the fabric, by their interfaces' names. The default is the InfiniBand ports, or else the Ethernet
    /// ports with RDMA, or else those with SR-IOV.
    #[serde(default)]
    pub ports: Vec<LinkName>,
    /// How many virtual functions a VM host creates on each fabric port; 0 for none. The default is 16, or one for each of
    /// its VMs if that is more, within the adapter's limit. The number cannot change while one is in use.
    #[schemars(range(max = 256))]
    pub vfs: Option<u16>,
}

impl Default for Fabric {
    fn default() -> Self {
        Self {
            pkey: None,
            vlan: None,
            traffic_class: 0,
            service_level: 0,
            soft_roce: false,
            configure_firmware: false,
            multicast: true,
            seeds: Vec::new(),
        }
    }
}

/// The link layer of a fabric. The discriminant is its subnet ID within the cluster's prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    Infiniband = 0,
    Ethernet = 1,
}

/// The hardware address of a virtual function or a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum VfId {
    Mac(Mac),
    Guid(Guid),
}

/// The locally administered bit in the first byte of a MAC or GUID, with the multicast bit clear.
const LOCAL_UNICAST: u8 = 0x02;

/// Nodes and guests of different releases must agree on this hash, and the standard library's is not stable.
fn hash_fnv1a(text: &str) -> u64 {
    text.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

/// The high bits of FNV barely depend on the last character, where names tend to differ, so the low half of the hash is
/// XORed into the high half.
fn derive_id_bytes(cluster: &Name, kind: &str, name: impl fmt::Display) -> [u8; 8] {
    let hash = hash_fnv1a(&format!("{cluster} {kind} {name}"));
    let mut bytes = (hash ^ (hash << 32)).to_be_bytes();
    bytes[0] = bytes[0] & !0x03 | LOCAL_UNICAST;
    bytes
}

/// Returns an address in a unique local /64 (RFC 4193) derived from the cluster's name. It needs no server, and unlike a
/// link-local address it needs no scope.
fn derive_address(cluster: &Name, medium: Medium, interface: [u8; 8]) -> Cidr {
    let prefix = 0xfd << 56 | (hash_fnv1a(cluster.as_str()) >> 24) << 16 | medium as u64;
    let ip = Ipv6Addr::from(u128::from(prefix) << 64 | u128::from(u64::from_be_bytes(interface)));
    Cidr(Ipv6Net::new_assert(ip, 64).into())
}

/// Returns a node's fabric address, which does not depend on its adapter.
pub fn derive_node_address(cluster: &Name, node: &Name, medium: Medium) -> Cidr {
    derive_address(cluster, medium, derive_id_bytes(cluster, "node", node))
}

impl VfId {
    /// The address of a VM's virtual function, which is the same on every host and after every reboot.
    pub fn for_vm(cluster: &Name, vm: &Name, medium: Medium) -> Self {
        Self::from_bytes(derive_id_bytes(cluster, "vf", vm), medium)
    }

    /// The address of the virtual function at `pci` while no VM uses it. The last VM's may now be in use on another host.
    pub fn for_unassigned(cluster: &Name, node: &Name, pci: &str, medium: Medium) -> Self {
        Self::from_bytes(derive_id_bytes(cluster, "spare", format_args!("{node} {pci}")), medium)
    }

    fn from_bytes(bytes @ [mac @ .., _, _]: [u8; 8], medium: Medium) -> Self {
        match medium {
            Medium::Infiniband => Self::Guid(Guid(bytes)),
            Medium::Ethernet => Self::Mac(Mac(mac)),
        }
    }

    pub fn medium(self) -> Medium {
        match self {
            Self::Mac(_) => Medium::Ethernet,
            Self::Guid(_) => Medium::Infiniband,
        }
    }

    /// The fabric IP address, which ends in the GUID or in the MAC's modified EUI-64 (RFC 4291).
    pub fn address(self, cluster: &Name) -> Cidr {
        let interface = match self {
            Self::Guid(Guid(bytes)) => bytes,
            Self::Mac(Mac([a, b, c, d, e, f])) => [a ^ LOCAL_UNICAST, b, c, 0xff, 0xfe, d, e, f],
        };
        derive_address(cluster, self.medium(), interface)
    }
}

impl fmt::Display for Medium {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Infiniband => "infiniband",
            Self::Ethernet => "ethernet",
        })
    }
}

impl fmt::Display for VfId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mac(mac) => mac.fmt(f),
            Self::Guid(guid) => guid.fmt(f),
        }
    }
}

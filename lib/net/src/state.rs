//! The observed network state.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use outboard_config::Guid;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct State {
    pub interfaces: Vec<Interface>,
    /// Only the routes that this crate added.
    pub routes: Vec<Route>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Interface {
    pub index: u32,
    pub name: String,
    /// The kernel's name for a port that has been renamed.
    pub original_name: Option<String>,
    pub kind: InterfaceKind,
    /// The link-layer address: 6 bytes on Ethernet, 20 on IPoIB.
    pub address: Vec<u8>,
    /// The burned-in address, which a bond overrides.
    pub permanent_address: Option<Vec<u8>>,
    pub up: bool,
    pub carrier: bool,
    pub mtu: u32,
    /// The index of the bond or bridge that contains this interface.
    pub controller: Option<u32>,
    pub addresses: Vec<IpNet>,
    /// IPv6 link-local addresses and those from router advertisements, which the kernel manages.
    pub automatic_addresses: Vec<IpNet>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum InterfaceKind {
    Loopback,
    Ethernet,
    Infiniband,
    /// Loading the bonding driver creates a `bond0` without LACP, which must be replaced.
    Bond {
        lacp: bool,
    },
    Vlan {
        parent: u32,
        id: u16,
    },
    /// Unmanaged interfaces, such as bridges and taps.
    #[default]
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub to: IpNet,
    pub via: Option<IpAddr>,
    pub interface: u32,
    pub metric: u32,
}

impl Interface {
    pub fn is_port(&self) -> bool {
        matches!(self.kind, InterfaceKind::Ethernet | InterfaceKind::Infiniband)
    }

    pub fn kernel_name(&self) -> &str {
        self.original_name.as_deref().unwrap_or(&self.name)
    }

    pub fn hardware_address(&self) -> &[u8] {
        self.permanent_address.as_deref().unwrap_or(&self.address)
    }

    /// Returns an IPoIB port's GUID, which is the last 8 bytes of its address (RFC 4391).
    pub fn guid(&self) -> Option<Guid> {
        self.address.last_chunk().filter(|_| self.kind == InterfaceKind::Infiniband).copied().map(Guid)
    }
}

impl fmt::Display for InterfaceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Loopback => "loopback",
            Self::Ethernet => "ethernet",
            Self::Infiniband => "infiniband",
            Self::Bond { .. } => "bond",
            Self::Vlan { .. } => "vlan",
            Self::Other => "other",
        })
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the route to {}", self.to)?;
        self.via.map_or(Ok(()), |via| write!(f, " via {via}"))
    }
}

//! Descriptions of RDMA ports, exchanged during the handshake.

use std::{fmt, net::Ipv6Addr};

use serde::{Deserialize, Serialize};

/// An entry of a port's partition table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Partition {
    pub index: u16,
    pub key: u16,
}

impl Partition {
    /// The bit of `key` that marks full membership. Two limited members of a partition cannot communicate.
    pub const FULL_MEMBER_BIT: u16 = 0x8000;
    pub const DEFAULT: Self = Self { index: 0, key: 0xffff };
}

/// An active port, with the address that a connection would use.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    pub device: String,
    pub number: u8,
    /// The InfiniBand local identifier. `None` on RoCE.
    pub lid: Option<u16>,
    pub gid: Ipv6Addr,
    pub gid_index: u8,
    /// Whether packets need a global route header, as on RoCE and on InfiniBand virtual functions.
    #[serde(rename = "global")]
    pub needs_global_route: bool,
    /// An `ibv_mtu` value: from 1 for 256 bytes to 5 for 4096 bytes.
    pub mtu: u32,
    /// In order of preference.
    pub partitions: Vec<Partition>,
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} port {} (", self.device.escape_debug(), self.number)?;
        if self.lid.is_none() {
            return write!(f, "RoCE, {})", self.gid.to_canonical());
        }
        write!(f, "InfiniBand, {}, partitions", self.gid)?;
        self.partitions.iter().try_for_each(|partition| write!(f, " {:#06x}", partition.key))?;
        write!(f, ")")
    }
}

/// The two ports of a connection. Each lists only the partition that the connection uses.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    pub client: Port,
    pub worker: Port,
    #[serde(default)]
    pub quality_of_service: QualityOfService,
}

/// The marks that select the switches' queue for a connection's packets. The server chooses them for both directions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QualityOfService {
    /// The DSCP and ECN bits, on RoCE.
    pub traffic_class: u8,
    /// The InfiniBand service level, or on RoCE the VLAN priority.
    pub service_level: u8,
}

//! Serialization of the netlink requests that configure ports and virtual functions.

use outboard_config::fabric::VfId;
use rtnetlink::LinkUnspec;
use rtnetlink::packet_core::{DefaultNla, Emitable, NLM_F_ACK, NLM_F_REQUEST, NetlinkHeader, NetlinkMessage};
use rtnetlink::packet_route::RouteNetlinkMessage;
use rtnetlink::packet_route::link::{
    LinkAttribute, LinkMessage, LinkVfInfo, VfInfo, VfInfoGuid, VfInfoLinkState, VfInfoMac, VfInfoSpoofCheck,
    VfInfoTrust, VfInfoVlan, VfLinkState,
};

// From rdma/rdma_netlink.h.
const RDMA_NL_NLDEV: u16 = 5;
const RDMA_NLDEV_CMD_NEWLINK: u16 = 3;
const RDMA_NLDEV_ATTR_DEV_NAME: u16 = 2;
const RDMA_NLDEV_ATTR_NDEV_NAME: u16 = 51;
const RDMA_NLDEV_ATTR_LINK_TYPE: u16 = 65;

/// One property of a virtual function. Each needs a message of its own: the kernel returns as soon as it has set a node
/// GUID, and silently drops a port GUID that came with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum VfSetting {
    Mac([u8; 6]),
    NodeGuid([u8; 8]),
    PortGuid([u8; 8]),
    /// The VLAN ID, or 0 for none.
    Vlan(u16),
    SpoofCheck,
    /// A trusted VF can change its MAC address and enter promiscuous mode.
    Untrusted,
    /// Whether the VF's link follows the port's (`true`) or stays down (`false`).
    Link(bool),
}

impl VfSetting {
    pub fn for_identity(id: VfId) -> Vec<Self> {
        match id {
            VfId::Mac(mac) => vec![Self::Mac(mac.0)],
            VfId::Guid(guid) => vec![Self::NodeGuid(guid.0), Self::PortGuid(guid.0)],
        }
    }

    /// Returns whether a driver may reject this setting as unsupported. For example, igb has no VF link state.
    pub fn is_optional(self) -> bool {
        matches!(self, Self::Vlan(0) | Self::SpoofCheck | Self::Untrusted | Self::Link(_))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Mac(_) => "MAC",
            Self::NodeGuid(_) => "node GUID",
            Self::PortGuid(_) => "port GUID",
            Self::Vlan(_) => "VLAN",
            Self::SpoofCheck => "spoof check",
            Self::Untrusted => "trust",
            Self::Link(_) => "link state",
        }
    }
}

fn encode_set_link(link: LinkMessage) -> Vec<u8> {
    let mut message = NetlinkMessage::from(RouteNetlinkMessage::SetLink(link));
    message.header.flags = NLM_F_REQUEST | NLM_F_ACK;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    bytes
}

pub(crate) fn encode_link_up(port_index: u32) -> Vec<u8> {
    encode_set_link(LinkUnspec::new_with_index(port_index).up().build())
}

pub(crate) fn encode_set_vf(port_index: u32, vf_number: u32, setting: VfSetting) -> Vec<u8> {
    // The kernel takes a GUID as a number, in the machine's byte order.
    let guid = |bytes| VfInfoGuid::new(vf_number, u64::from_be_bytes(bytes));
    let info = match setting {
        VfSetting::Mac(mac) => VfInfo::Mac(VfInfoMac::new(vf_number, &mac)),
        VfSetting::NodeGuid(bytes) => VfInfo::IbNodeGuid(guid(bytes)),
        VfSetting::PortGuid(bytes) => VfInfo::IbPortGuid(guid(bytes)),
        VfSetting::Vlan(id) => VfInfo::Vlan(VfInfoVlan::new(vf_number, id.into(), 0)),
        VfSetting::SpoofCheck => VfInfo::SpoofCheck(VfInfoSpoofCheck::new(vf_number, true)),
        VfSetting::Untrusted => VfInfo::Trust(VfInfoTrust::new(vf_number, false)),
        VfSetting::Link(true) => VfInfo::LinkState(VfInfoLinkState::new(vf_number, VfLinkState::Auto)),
        VfSetting::Link(false) => VfInfo::LinkState(VfInfoLinkState::new(vf_number, VfLinkState::Disable)),
    };
    let mut link = LinkUnspec::new_with_index(port_index).build();
    link.attributes.push(LinkAttribute::VfInfoList(vec![LinkVfInfo(vec![info])]));
    encode_set_link(link)
}

/// Encodes the equivalent of `rdma link add DEVICE type rxe netdev INTERFACE`.
pub(crate) fn encode_add_rxe(device: &str, interface: &str) -> Vec<u8> {
    let values = [
        (RDMA_NLDEV_ATTR_DEV_NAME, device),
        (RDMA_NLDEV_ATTR_LINK_TYPE, "rxe"),
        (RDMA_NLDEV_ATTR_NDEV_NAME, interface),
    ];
    let attributes = values.map(|(kind, text)| DefaultNla::new(kind, [text.as_bytes(), b"\0"].concat()));
    let mut header = NetlinkHeader::default();
    let mut bytes = vec![0; header.buffer_len() + attributes.as_slice().buffer_len()];
    header.length = bytes.len().try_into().unwrap_or(u32::MAX);
    header.message_type = RDMA_NL_NLDEV << 10 | RDMA_NLDEV_CMD_NEWLINK;
    header.flags = NLM_F_REQUEST | NLM_F_ACK;
    header.emit(&mut bytes);
    attributes.as_slice().emit(&mut bytes[header.buffer_len()..]);
    bytes
}

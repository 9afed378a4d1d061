//! Chooses the pair of ports that a connection uses.

use outboard_protocol::rdma::{Partition, Port, QualityOfService, Route};
use outboard_verbs::Path;

use super::error::RdmaUnavailable;
use crate::side::Side;

/// About 1 s. InfiniBand delays packets under congestion instead of dropping them, and Soft-RoCE waits for the CPU.
const ACK_TIMEOUT_EXPONENT: u8 = 18;
/// 268 ms. Ethernet drops packets unless the switches are lossless, and the loss of a call's last one costs a timeout.
const ROCE_ACK_TIMEOUT_EXPONENT: u8 = 16;

/// Returns the first pair of ports that can communicate. Both lists are in order of preference.
pub fn choose_route(client_ports: &[Port], worker_ports: &[Port]) -> Result<Route, RdmaUnavailable> {
    let mut pairs = client_ports.iter().flat_map(|client| worker_ports.iter().map(move |worker| (client, worker)));
    pairs.find_map(|(client, worker)| match_ports(client, worker)).ok_or_else(|| {
        let describe = |ports: &[Port]| ports.iter().take(4).map(Port::to_string).collect::<Vec<_>>().join(", ");
        RdmaUnavailable::NoRoute { client: describe(client_ports), server: describe(worker_ports) }
    })
}

/// Returns a route if the ports are in the same subnet and have a partition in common.
fn match_ports(client: &Port, worker: &Port) -> Option<Route> {
    let get_subnet_prefix = |port: &Port| port.lid.map(|_| port.gid.to_bits() >> 64);
    if get_subnet_prefix(client) != get_subnet_prefix(worker) {
        return None;
    }
    let (client_partition, worker_partition) = (client.partitions.iter())
        .flat_map(|&first| worker.partitions.iter().map(move |&second| (first, second)))
        .find(|&(first, second)| can_communicate(first, second))?;
    let with_partition = |port: &Port, partition| Port { partitions: vec![partition], ..port.clone() };
    Some(Route {
        client: with_partition(client, client_partition),
        worker: with_partition(worker, worker_partition),
        quality_of_service: QualityOfService::default(),
    })
}

/// Both entries must name the same partition, and at least one must be a full member.
fn can_communicate(first: Partition, second: Partition) -> bool {
    (first.key ^ second.key) & !Partition::FULL_MEMBER_BIT == 0
        && (first.key | second.key) & Partition::FULL_MEMBER_BIT != 0
}

fn is_hardware_roce(port: &Port) -> bool {
    port.lid.is_none() && !port.device.starts_with("rxe")
}

/// Returns the name of the device on `side`, and its path to the peer.
pub(crate) fn get_device_and_path(route: &Route, side: Side) -> (&str, Path) {
    let (local, peer) = match side {
        Side::Client => (&route.client, &route.worker),
        Side::Worker => (&route.worker, &route.client),
    };
    let needs_global_route = local.needs_global_route || peer.needs_global_route;
    let path = Path {
        port: local.number,
        partition_index: local.partitions.first().unwrap_or(&Partition::DEFAULT).index,
        mtu: local.mtu.min(peer.mtu),
        peer_lid: peer.lid.unwrap_or(0),
        global_route: needs_global_route.then(|| (local.gid_index, peer.gid.octets())),
        traffic_class: route.quality_of_service.traffic_class,
        service_level: route.quality_of_service.service_level,
        ack_timeout_exponent: if is_hardware_roce(local) && is_hardware_roce(peer) {
            ROCE_ACK_TIMEOUT_EXPONENT
        } else {
            ACK_TIMEOUT_EXPONENT
        },
    };
    (&local.device, path)
}

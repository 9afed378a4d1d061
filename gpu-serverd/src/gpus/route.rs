//! Chooses the adapter through which a worker serves its client: the one nearest to its GPU that reaches the client.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use outboard_config::fabric::{Medium, derive_node_address};
use outboard_config::{Config, Name};
use outboard_link::rdma::{self, RdmaUnavailable};
use outboard_protocol::rdma::{Port, QualityOfService, Route};
use outboard_topology::neighbor::{has_neighbor, list_interface_addresses};
use outboard_topology::{PciDevice, RdmaPort, list_rdma_ports};
use parking_lot::Mutex;

use super::locality::read_pci_device;

/// A negative probe delays a connection by 300 ms, so results are reused for this long.
const PROBE_LIFETIME: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub struct RouteSelector {
    /// The index on the server and the UUID of the worker's first device.
    gpu: Option<(usize, String)>,
    fabric_address: IpAddr,
    quality_of_service: QualityOfService,
}

impl RouteSelector {
    pub fn new(config: &Config, node: &Name, gpu: Option<(usize, String)>) -> Self {
        let (traffic_class, service_level) = (config.fabric.traffic_class, config.fabric.service_level);
        Self {
            gpu,
            fabric_address: derive_node_address(&config.cluster.name, node, Medium::Infiniband).0.addr(),
            quality_of_service: QualityOfService { traffic_class, service_level },
        }
    }

    /// Blocks. `local_address` is the server's end of the client's TCP connection.
    pub fn choose_route(&self, client_ports: &[Port], local_address: SocketAddr) -> Result<Route, RdmaUnavailable> {
        let mut ports =
            rdma::list_usable_ports(local_address).map_err(|cause| RdmaUnavailable::Server(cause.to_string()))?;
        if ports.len() > 1 {
            let addresses = list_interface_addresses();
            // A guest without IPoIB connects through another network.
            let home_interfaces = [local_address.ip().to_canonical(), self.fabric_address]
                .map(|ip| addresses.iter().find(|(_, address)| *address == ip).map(|(name, _)| name.clone()));
            let gpu = self.gpu.as_ref().and_then(|(index, uuid)| Some((*index, read_pci_device(uuid)?)));
            let shares_network = |first: &str, second: &str| probe_shared_network(&addresses, first, second);
            order_ports(&mut ports, &list_rdma_ports("/".as_ref()), &home_interfaces, gpu.as_ref(), shares_network);
        }
        Ok(Route { quality_of_service: self.quality_of_service, ..rdma::choose_route(client_ports, &ports)? })
    }
}

/// Moves two of `ports` to the front. The second is the home port: the first that has one of `home_interfaces`, and
/// is thus known to reach the client. The first is the port nearest to `gpu` that shares its network. `gpu`
/// starts with its index on the server.
fn order_ports(
    ports: &mut [Port],
    attachments: &[RdmaPort],
    home_interfaces: &[Option<String>],
    gpu: Option<&(usize, PciDevice)>,
    shares_network: impl Fn(&str, &str) -> bool,
) {
    let is_same = |port: &Port, other: &RdmaPort| port.device == other.device && port.number == other.number;
    let mut usable: Vec<_> = attachments.iter().filter(|other| ports.iter().any(|port| is_same(port, other))).collect();
    let find_by_interface = |name: &String| usable.iter().copied().find(|port| port.interface.as_ref() == Some(name));
    let Some(home) = home_interfaces.iter().flatten().find_map(find_by_interface) else { return };
    let get_distance =
        |port: &RdmaPort| port.pci.as_ref().zip(gpu).map(|(adapter, (_, gpu))| adapter.get_distance(gpu));
    usable.retain(|port| get_distance(port).is_some());
    usable.sort_by_key(|port| get_distance(port));
    // Two GPUs below one switch are equally near to its two adapters, and should use different ones.
    let tied_count = usable.iter().take_while(|port| get_distance(port) == get_distance(usable[0])).count();
    usable[..tied_count].rotate_left(gpu.map_or(0, |&(index, _)| index) % tied_count.max(1));
    let reaches_client = |port: &&RdmaPort| {
        let interfaces = port.interface.as_deref().zip(home.interface.as_deref());
        *port == home || interfaces.is_some_and(|(first, second)| shares_network(first, second))
    };
    let nearest = usable.into_iter().find(reaches_client).unwrap_or(home);
    ports.sort_by_key(|port| (!is_same(port, nearest), !is_same(port, home)));
}

/// Returns whether an IPv6 address of `second_interface` answers on `first_interface`.
fn probe_shared_network(addresses: &[(String, IpAddr)], first_interface: &str, second_interface: &str) -> bool {
    static RESULTS: Mutex<BTreeMap<[String; 2], (Instant, bool)>> = Mutex::new(BTreeMap::new());
    let key = [first_interface, second_interface].map(str::to_owned);
    if let Some(&(_, result)) = RESULTS.lock().get(&key).filter(|(time, _)| time.elapsed() < PROBE_LIFETIME) {
        return result;
    }
    let get_target = |(name, ip): &(String, IpAddr)| match ip {
        IpAddr::V6(ip) if name == second_interface => Some(*ip),
        _ => None,
    };
    let targets: Vec<Ipv6Addr> = addresses.iter().filter_map(get_target).collect();
    let result = !targets.is_empty() && has_neighbor(first_interface, &targets).unwrap_or(false);
    RESULTS.lock().insert(key, (Instant::now(), result));
    result
}

#[cfg(test)]
mod tests {
    use outboard_test_support::SysfsModel;

    use super::*;

    /// Returns the preferred device for each GPU. The client connected through `ib2`.
    fn list_choices(shares_network: fn(&str, &str) -> bool) -> [String; 8] {
        let model = SysfsModel::with_eight_gpus();
        let attachments = list_rdma_ports(model.root());
        let to_port = |port: &RdmaPort| Port {
            device: port.device.clone(),
            number: 1,
            lid: Some(1),
            gid: Ipv6Addr::UNSPECIFIED,
            gid_index: 0,
            needs_global_route: false,
            mtu: 5,
            partitions: Vec::new(),
        };
        [0, 1, 2, 3, 4, 5, 6, 7].map(|index| {
            let mut ports: Vec<_> = attachments.iter().map(to_port).collect();
            let gpu =
                PciDevice::read(model.root(), &SysfsModel::format_gpu_address(index)).map(|gpu| (index.into(), gpu));
            order_ports(&mut ports, &attachments, &[None, Some("ib2".into())], gpu.as_ref(), shares_network);
            ports[0].device.replace("mlx5_", "")
        })
    }

    #[test]
    fn each_gpu_gets_its_own_adapter() {
        assert_eq!(list_choices(|_, _| true), ["0", "1", "2", "3", "4", "5", "6", "7"]);
    }

    #[test]
    fn adapter_on_other_fabric_is_skipped() {
        assert_eq!(list_choices(|interface, _| interface != "ib5")[4..6], ["4", "4"]);
        assert_eq!(list_choices(|_, _| false), ["2"; 8]);
    }
}

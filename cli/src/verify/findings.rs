//! Names what is slow on the path from a host to a GPU, and why.

use outboard_link::LinkKind;
use outboard_protocol::rdma::{Port, Route};
use outboard_topology::{Gpu, PciDevice, RdmaPort, Topology};
use serde::Serialize;

use super::probe::Measurement;

/// The `ibv_mtu` value of 4,096 bytes.
const FULL_MTU: u32 = 5;
/// Bandwidth below this fraction of the slower port's rate is reported.
const MIN_EFFICIENCY: f64 = 0.7;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    Failure,
    TcpFallback,
    Link,
    PcieLink,
    Mtu,
    Numa,
    Acs,
    Bandwidth,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub cause: Cause,
    /// A problem fails the command. Any other finding may be inherent in the hardware or in the node's role.
    pub is_problem: bool,
    pub message: String,
}

impl Finding {
    pub fn problem(cause: Cause, message: String) -> Self {
        Self { cause, is_problem: true, message }
    }

    fn warning(cause: Cause, message: String) -> Self {
        Self { cause, is_problem: false, message }
    }
}

/// Returns the findings about the server's GPUs that hold for every host.
pub fn check_server(server: &Topology) -> Vec<Finding> {
    let mut gpus: Vec<_> = server.gpus.iter().flat_map(|gpu| &gpu.pci).collect();
    // MIG instances share their GPU's address.
    gpus.dedup_by_key(|gpu| &gpu.address);
    let mut findings: Vec<_> = gpus.iter().filter_map(|gpu| check_pcie_link("GPU", gpu, false)).collect();
    let is_redirected = |gpu: &PciDevice| {
        let peers = gpus.iter().filter(|peer| peer.address != gpu.address);
        // Traffic to a GPU that is not below the same switch passes the root complex anyway.
        let first_own_bridge = peers.map(|peer| gpu.count_shared_bridges(peer)).filter(|&count| count > 0).min();
        first_own_bridge
            .is_some_and(|index| gpu.bridges[index..].iter().any(|bridge| gpu.redirecting_bridges.contains(bridge)))
    };
    let redirected: Vec<_> = gpus.iter().filter(|gpu| is_redirected(gpu)).map(|gpu| gpu.address.as_str()).collect();
    if !redirected.is_empty() {
        let message = format!(
            "ACS sends the peer-to-peer traffic of the GPUs {} through the CPU, which slows copies between GPUs without \
             NVLink; only a node that hosts VMs needs ACS",
            redirected.join(", ")
        );
        findings.push(Finding::warning(Cause::Acs, message));
    }
    findings
}

/// An idle GPU lowers its link's speed, so `checks_speed` is false for GPUs.
fn check_pcie_link(owner: &str, device: &PciDevice, checks_speed: bool) -> Option<Finding> {
    let (link, max) = device.link.zip(device.max_link)?;
    let prefix = format!("the PCIe link of the {owner} {}", device.address);
    if link.lanes < max.lanes {
        let message = format!("{prefix} has {} of {} lanes; reseat it, or use a wider slot", link.lanes, max.lanes);
        return Some(Finding::problem(Cause::PcieLink, message));
    }
    let (speed, max_speed) = (link.gigatransfers_per_second, max.gigatransfers_per_second);
    let message = format!("{prefix} runs at {speed} of {max_speed} GT/s; check the slot's generation");
    (checks_speed && speed < max_speed).then(|| Finding::warning(Cause::PcieLink, message))
}

/// Returns the host's port and the server's port of `route`.
fn find_ports<'a>(route: &Route, host_ports: &'a [RdmaPort], server: &'a Topology) -> Option<[&'a RdmaPort; 2]> {
    let find = |ports: &'a [RdmaPort], used: &Port| {
        ports.iter().find(|port| port.device == used.device && port.number == used.number)
    };
    Some([find(host_ports, &route.client)?, find(&server.ports, &route.worker)?])
}

/// Returns the rate of the slower port in bytes per second. Soft-RoCE is limited by the CPU, and has no such rate.
pub fn get_port_rate(measurement: &Measurement, server: &Topology) -> Option<f64> {
    let [host_port, server_port] = find_ports(measurement.route.as_ref()?, &measurement.host_ports, server)?;
    let is_hardware = !host_port.is_software && !server_port.is_software;
    is_hardware.then(|| host_port.gigabits_per_second.min(server_port.gigabits_per_second) * 125e6)
}

pub fn check_path(measurement: &Measurement, server: &Topology, gpu: &Gpu) -> Vec<Finding> {
    let mut findings = Vec::new();
    if measurement.link == LinkKind::Tcp {
        let message = format!("the link falls back to TCP: {}", measurement.rdma_error.as_deref().unwrap_or_default());
        let has_adapters = !measurement.host_ports.is_empty() && !server.ports.is_empty();
        findings.push(Finding { cause: Cause::TcpFallback, is_problem: has_adapters, message });
    }
    let Some(route) = &measurement.route else { return findings };
    let Some([host_port, server_port]) = find_ports(route, &measurement.host_ports, server) else { return findings };
    findings.extend(check_port("host", host_port, &route.client));
    findings.extend(check_port("server", server_port, &route.worker));
    let (host_rate, server_rate) = (host_port.gigabits_per_second, server_port.gigabits_per_second);
    if host_rate != server_rate {
        let message = format!("the host's port runs at {host_rate} Gb/s and the server's at {server_rate} Gb/s");
        findings.push(Finding::warning(Cause::Link, message));
    }
    let get_numa_node = |device: &Option<PciDevice>| device.as_ref()?.numa_node;
    if let Some((gpu_node, port_node)) = get_numa_node(&gpu.pci).zip(get_numa_node(&server_port.pci))
        && gpu_node != port_node
    {
        let message = format!(
            "the GPU is on NUMA node {gpu_node} and the server's {} on node {port_node}; connect an adapter on node \
             {gpu_node} to the fabric",
            server_port.device
        );
        findings.push(Finding::warning(Cause::Numa, message));
    }
    let bandwidth = measurement.speed.upload_bytes_per_second.min(measurement.speed.download_bytes_per_second);
    if let Some(rate) = get_port_rate(measurement, server).filter(|rate| bandwidth < MIN_EFFICIENCY * rate) {
        let message = format!("copies reach only {:.0}% of the port's rate", 100.0 * bandwidth / rate);
        findings.push(Finding::warning(Cause::Bandwidth, message));
    }
    findings
}

fn check_port(machine: &str, port: &RdmaPort, negotiated: &Port) -> Vec<Finding> {
    let name = format!("the {machine}'s {} port {}", port.device, port.number);
    let mut findings =
        Vec::from_iter(port.pci.as_ref().and_then(|pci| check_pcie_link(&format!("{machine}'s adapter"), pci, true)));
    // One lane is normal on Ethernet.
    if port.is_infiniband && port.lanes == 1 {
        let message = format!(
            "{name} has trained to one lane, at {} Gb/s; reseat or replace its cable",
            port.gigabits_per_second
        );
        findings.push(Finding::problem(Cause::Link, message));
    }
    if negotiated.mtu < FULL_MTU {
        let remedy =
            if port.is_infiniband { "raise it in the subnet manager" } else { "set the link's mtu to 4200 or more" };
        let message = format!("{name} has an RDMA MTU of {} bytes instead of 4096; {remedy}", 128 << negotiated.mtu);
        findings.push(Finding { cause: Cause::Mtu, is_problem: !port.is_software, message });
    }
    findings
}

#[cfg(test)]
mod tests {
    use outboard_test_support::SysfsModel;

    use super::*;

    #[test]
    fn acs_matters_only_below_shared_switch() {
        let model = SysfsModel::with_eight_gpus();
        let read_gpu = |index| Gpu {
            pci: PciDevice::read(model.root(), &SysfsModel::format_gpu_address(index)),
            ..Gpu::default()
        };
        let list_causes = |indices: [u8; 2]| -> Vec<_> {
            let topology = Topology { gpus: indices.map(read_gpu).into(), ports: Vec::new() };
            check_server(&topology).iter().map(|finding| finding.cause).collect()
        };
        let bridges = read_gpu(0).pci.unwrap().bridges;
        model.enable_acs_redirect(&bridges[0]);
        assert_eq!(list_causes([0, 1]), []);
        model.enable_acs_redirect(&bridges[2]);
        assert_eq!([list_causes([0, 1]), list_causes([0, 2])], [vec![Cause::Acs], vec![]]);
    }
}

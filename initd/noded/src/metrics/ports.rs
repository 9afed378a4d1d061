//! The metrics of the network interfaces and the RDMA ports.

use std::path::{Path, PathBuf};

use outboard_metrics::Value::{self, Float, Integer};
use outboard_metrics::{Counter, Gauge, Labels, Metric, MetricSet};
use outboard_topology::sysfs::{list_directory, read_value};
use outboard_topology::{RdmaPort, list_rdma_ports};

/// The InfiniBand architecture's error counters, then those of the mlx5 and Soft-RoCE drivers.
const ERROR_COUNTERS: [&str; 11] = [
    "counters/symbol_error",
    "counters/link_downed",
    "counters/link_error_recovery",
    "counters/port_rcv_errors",
    "counters/port_xmit_discards",
    "hw_counters/local_ack_timeout_err",
    "hw_counters/packet_seq_err",
    "hw_counters/out_of_sequence",
    "hw_counters/out_of_buffer",
    "hw_counters/retry_exceeded_err",
    "hw_counters/rcvd_seq_err",
];

/// The first element of each item is its path in sysfs.
const INTERFACE_METRICS: &[Metric<(PathBuf, String)>] = &[
    ("interface_up", Gauge, "1 if the interface has a link.", |(path, _)| {
        read_sum(path, &["carrier"]).or(Some(Integer(0)))
    }),
    ("interface_received_bytes", Counter, "IP traffic in.", |(path, _)| read_sum(path, &["statistics/rx_bytes"])),
    ("interface_sent_bytes", Counter, "IP traffic out.", |(path, _)| read_sum(path, &["statistics/tx_bytes"])),
    ("interface_errors", Counter, "Receive and transmit errors.", |(path, _)| {
        read_sum(path, &["statistics/rx_errors", "statistics/tx_errors"])
    }),
];

const PORT_METRICS: &[Metric<(PathBuf, RdmaPort)>] = &[
    ("rdma_port_active", Gauge, "1 if the port is active.", |(_, port)| Some(Integer(port.is_active.into()))),
    ("rdma_port_rate_bytes_per_second", Gauge, "The link's rate.", |(_, port)| {
        Some(Float(port.gigabits_per_second * 125e6))
    }),
    ("rdma_port_received_bytes", Counter, "Traffic in.", |(path, _)| read_data_counter(path, "counters/port_rcv_data")),
    ("rdma_port_sent_bytes", Counter, "Traffic out.", |(path, _)| read_data_counter(path, "counters/port_xmit_data")),
];

const ERROR_METRICS: &[Metric<(PathBuf, Labels)>] =
    &[("rdma_port_errors", Counter, "Link and transport errors.", |(path, _)| read_value(path.clone()).map(Integer))];

fn read_sum(directory: &Path, files: &[&str]) -> Option<Value> {
    files.iter().map(|file| read_value::<u64>(directory.join(file))).sum::<Option<_>>().map(Integer)
}

/// These counters are in units of four bytes.
fn read_data_counter(directory: &Path, file: &str) -> Option<Value> {
    read_value::<u64>(directory.join(file)).map(|count| Integer(count.wrapping_mul(4)))
}

pub fn add_port_metrics(metrics: &mut MetricSet, root: &Path) {
    let class = root.join("sys/class/net");
    let interfaces = list_directory(class.clone()).into_iter().map(|name| (class.join(&name), name));
    let interfaces: Vec<_> = interfaces.filter(|(path, _)| path.join("device").exists()).collect();
    metrics.add(INTERFACE_METRICS, &interfaces, |(_, name)| vec![("interface", name.clone())]);

    let ports: Vec<_> = list_rdma_ports(root).into_iter().map(|port| (port.get_directory(root), port)).collect();
    let get_labels = |port: &RdmaPort| vec![("device", port.device.clone()), ("port", port.number.to_string())];
    metrics.add(PORT_METRICS, &ports, |(_, port)| get_labels(port));
    let describe_counter = |(directory, port): &(PathBuf, RdmaPort), file: &str| {
        let name = file.rsplit('/').next().unwrap_or_default().to_owned();
        (directory.join(file), [get_labels(port), vec![("counter", name)]].concat())
    };
    let counters: Vec<_> =
        ports.iter().flat_map(|port| ERROR_COUNTERS.map(|file| describe_counter(port, file))).collect();
    metrics.add(ERROR_METRICS, &counters, |(_, labels)| labels.clone());
}

#[cfg(test)]
mod tests {
    use outboard_test_support::SysfsModel;

    use super::*;

    #[test]
    fn infiniband_counters_are_exported() {
        let (model, mut metrics) = (SysfsModel::with_eight_gpus(), MetricSet::default());
        model.set_port_attribute("mlx5_1", "counters/port_xmit_data", "10");
        model.set_port_attribute("mlx5_1", "counters/symbol_error", "2");
        model.set_port_attribute("mlx5_2", "state", "2: INIT");
        add_port_metrics(&mut metrics, model.root());
        let text = metrics.encode_text();
        for expected in [
            r#"outboard_rdma_port_sent_bytes_total{device="mlx5_1",port="1"} 40"#,
            r#"outboard_rdma_port_errors_total{device="mlx5_1",port="1",counter="symbol_error"} 2"#,
            r#"outboard_rdma_port_active{device="mlx5_2",port="1"} 0"#,
            r#"outboard_rdma_port_rate_bytes_per_second{device="mlx5_0",port="1"} 50000000000"#,
        ] {
            assert!(text.contains(expected), "{text}");
        }
    }
}

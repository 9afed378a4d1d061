//! What an operator does with a new cluster: reads the consoles, runs `outboard verify`, and sets up monitoring.

use std::{collections::BTreeSet, fs, process::Command};

use outboard_lab::{
    Boot, Disk, Hardware, Lab, Machine,
    config::{NODE_MAC, SHELL, SIMULATED_GPU, format_cluster, format_counter_vm},
    try_run, wait_for,
};
use outboard_test_support::{get_repository_path, run_shell};
use serde_json::Value;

const TRAFFIC_CLASS: u8 = 106;
const SERVER_MAC: &str = "02:ab:cd:00:00:02";
/// Enough for an RDMA MTU of 4,096 bytes.
const FABRIC_MTU: u32 = 4200;
/// A device at the simulated GPU's PCI address, on a second NUMA node, and a capture of the headers on the fabric.
const SERVER_QEMU_ARGS: &str = "-object memory-backend-ram,id=m0,size=768M -object memory-backend-ram,id=m1,size=256M
    -numa node,nodeid=0,cpus=0,memdev=m0 -numa node,nodeid=1,memdev=m1
    -device pxb-pcie,id=gpu-bridge,bus=pcie.0,bus_nr=0x17,numa_node=1
    -device pcie-root-port,id=gpu-port,bus=gpu-bridge,chassis=10 -device virtio-rng-pci,bus=gpu-port
    -object filter-dump,id=capture,netdev=fabric,file=fabric.pcap,maxlen=64";
const ADAPTER_DIRECTORY: &str = "/sys/bus/pci/devices/0000:01:00.0";
const GPU_DIRECTORY: &str = "/sys/bus/pci/devices/0000:18:00.0";
const PROMETHEUS_CONFIG: &str = r#"
global: { scrape_interval: 10s, scrape_timeout: 10s }
scrape_configs:
  - job_name: outboard
    scheme: https
    tls_config: { ca_file: keys/root.crt, cert_file: keys/reader.pem, key_file: keys/reader.pem, server_name: node.outboard.internal }
    static_configs: [{ targets: ["192.0.2.10:7473", "192.0.2.11:7473", "192.0.2.11:7472"] }]
"#;

/// `n1` hosts a VM, and `n2` serves a GPU.
fn format_config() -> String {
    let format_fabric_link =
        |mac: &str| format!("[[node.link]]\nname = 'fabric'\nmac = '06{}'\nmtu = {FABRIC_MTU}\n", &mac[2..]);
    let host = format_cluster("vm-host").replace("role = ", "node_metrics_port = 7473\nrole = ");
    let server = format!(
        "[[node]]\nname = 'n2'\nrole = 'gpu-server'\nmetrics_port = 7472\nnode_metrics_port = 7473\n\
         [[node.link]]\nname = 'lan'\nmac = '{SERVER_MAC}'\naddresses = ['192.0.2.11/24']\n"
    );
    let nodes = [host, format_fabric_link(NODE_MAC), server, format_fabric_link(SERVER_MAC)].concat();
    let fabric = format!("[fabric]\nsoft_roce = true\ntraffic_class = {TRAFFIC_CLASS}\n");
    [&nodes, &fabric, &format_counter_vm("a", ""), SIMULATED_GPU, SHELL].concat()
}

/// Returns a command for `program` of the Debian root that `make test-lab-rack` unpacks.
fn create_prometheus_command(program: &str) -> Command {
    let usr = get_repository_path("build/lab/prometheus/usr");
    let mut command = Command::new(usr.join("lib64/ld-linux-x86-64.so.2"));
    command.arg("--library-path").arg(usr.join("lib/x86_64-linux-gnu")).arg(usr.join("bin").join(program));
    command
}

/// Returns whether the ACS control register of the fabric adapter's root port redirects requests.
fn has_acs_redirect(machine: &Machine) -> bool {
    // QEMU puts the capability at offset 0x148.
    let words = machine.run_shell(&format!("od -An -tx2 -j $((0x148)) -N8 {ADAPTER_DIRECTORY}/../config"));
    let words: Vec<_> = words.split_whitespace().map(|word| u16::from_str_radix(word, 16).unwrap()).collect();
    assert_eq!(words[0], 0x000d, "the capability is not ACS");
    words[3] & 0x4 != 0
}

fn check_platform(lab: &Lab, host: &Machine, server: &Machine) {
    assert_eq!([host, server].map(has_acs_redirect), [true, false]);
    assert_eq!(server.run_shell("od -An -td4 -N4 /dev/cpu_dma_latency"), "10");
    assert_eq!(server.run_shell("cat /sys/module/cpufreq/parameters/default_governor"), "performance");
    assert!(fs::read_to_string(lab.directory.join("n2.ttyS1")).unwrap().contains("node: n2 gpu-server"));
}

/// Waits until `outboard verify` finds exactly `expected_cause` on the path from `n1`, with `expected_text` in its
/// message. Both are empty for a cluster without faults.
#[track_caller]
fn expect_finding(lab: &Lab, expected_cause: &str, expected_text: &str) {
    wait_for(&format!("`outboard verify` to find {expected_cause:?}"), || {
        let output = lab.outboard_command("verify --json").output().unwrap();
        let report: Value = serde_json::from_slice(&output.stdout).map_err(|_| format!("{output:?}"))?;
        let (server, path) = (&report[0], &report[0]["paths"][0]);
        let findings: Vec<_> =
            [server, path].into_iter().filter_map(|part| part["findings"].as_array()).flatten().collect();
        let join_field = |key| findings.iter().map(|finding| finding[key].as_str().unwrap()).collect::<String>();
        let (causes, messages) = (join_field("cause"), join_field("message"));
        println!("{causes}: {messages}");
        if path["host"] != "n1" || causes != expected_cause || !messages.contains(expected_text) {
            return Err(format!("{report:#}"));
        }
        assert_eq!(output.status.success(), findings.iter().all(|finding| finding["is_problem"] == false));
        assert_eq!(path["measurement"]["link"], if causes == "tcp-fallback" { "tcp" } else { "rdma" });
        Ok(())
    });
}

/// QEMU cannot degrade a link, so the first two faults are files that are mounted over the attributes in sysfs.
fn check_planted_faults(lab: &Lab, host: &Machine, server: &Machine) {
    let check_fault = |machine: &Machine, [plant, repair]: [String; 2], cause, text| {
        machine.run_shell(&plant);
        expect_finding(lab, cause, text);
        machine.run_shell(&repair);
    };
    let override_file = |path: &str, value: &str| {
        [format!("echo '{value}' >/run/fault && mount --bind /run/fault {path}"), format!("umount {path}")]
    };
    let narrow_link = override_file(&format!("{GPU_DIRECTORY}/max_link_width"), "16");
    check_fault(server, narrow_link, "pcie-link", "GPU 0000:18:00.0 has 1 of 16 lanes");
    let slow_port = override_file("/sys/class/infiniband/*/ports/1/rate", "0.1 Gb/sec (1X SDR)");
    check_fault(host, slow_port, "link", "the host's port runs at 0.1 Gb/s");
    let move_adapter = [0, 1].map(|node| format!("echo {node} >{ADAPTER_DIRECTORY}/numa_node"));
    check_fault(server, move_adapter, "numa", "the GPU is on NUMA node 1");
    lab.apply_config(&lab.read_config().replacen(&format!("mtu = {FABRIC_MTU}"), "mtu = 1500", 1));
    expect_finding(lab, "mtu", "the host's rxe");
    host.run_monitor_command("set_link fabric off");
    expect_finding(lab, "tcp-fallback", "no RDMA port is active");
}

fn check_traffic_class(lab: &Lab) {
    // Each record of the capture has a 16-byte header with its length. RoCE v2 is UDP port 4791, here in IPv6.
    let capture = fs::read(lab.directory.join("fabric.pcap")).unwrap();
    let (mut records, mut traffic_classes) = (&capture[24..], BTreeSet::new());
    while let Some((header, rest)) = records.split_first_chunk::<16>()
        && let Some((frame, rest)) = rest.split_at_checked(header[8].into())
    {
        if frame.len() >= 58
            && frame[12..14] == [0x86, 0xdd]
            && frame[20] == 17
            && frame[56..58] == 4791u16.to_be_bytes()
        {
            traffic_classes.insert(frame[14] << 4 | frame[15] >> 4);
        }
        records = rest;
    }
    assert_eq!(Vec::from_iter(traffic_classes), [TRAFFIC_CLASS]);
}

fn check_dashboard(lab: &Lab) {
    lab.retry_outboard("gpu lease job --gpus 1 --gpu-memory 1GiB --term 3600");
    fs::write(lab.directory.join("prometheus.yml"), PROMETHEUS_CONFIG).unwrap();
    let mut prometheus = create_prometheus_command("prometheus");
    prometheus.current_dir(&lab.directory).args(["--config.file=prometheus.yml", "--storage.tsdb.path=samples"]);
    let _prometheus = lab.spawn("prometheus", prometheus.arg("--web.listen-address=127.0.0.1:9090"));

    let dashboard = fs::read_to_string(get_repository_path("packaging/monitoring/dashboard.json")).unwrap();
    let dashboard: Value = serde_json::from_str(&dashboard).unwrap();
    let targets =
        dashboard["panels"].as_array().unwrap().iter().filter_map(|panel| panel["targets"].as_array()).flatten();
    let queries: Vec<_> =
        targets.map(|target| target["expr"].as_str().unwrap().replace("$__rate_interval", "2m")).collect();
    assert!(queries.len() > 20);
    for query in queries.iter().map(String::as_str).chain(["sum(up) == 3"]) {
        wait_for(&format!("data for `{query}`"), || {
            let mut promtool = create_prometheus_command("promtool");
            let samples = try_run(promtool.args(["query", "instant", "http://127.0.0.1:9090", query]))?;
            if samples.contains("=>") { Ok(()) } else { Err(samples) }
        });
    }
}

#[test]
#[ignore = "needs Prometheus; run `make test-lab-rack`"]
fn new_cluster_is_verified_and_monitored() {
    let lab = Lab::new("rack", &[&format_config()]);
    lab.run_image_build("disk --out out");
    let disks = ["n1", "n2"].map(|name| Disk { path: lab.directory.join(format!("out/{name}.img")), sector_size: 512 });
    lab.isolate_network();
    let hardware = Hardware { has_fabric_adapter: true, ..Hardware::default() };
    let mut host = Machine::start(&lab, "n1", Boot::Disk(&disks[0]), hardware);
    // Without a bus, QEMU would attach the disk to the GPU's bridge.
    let server_boot = Boot::DiskDevice(&disks[1], "virtio-blk-pci,bus=pcie.0");
    let server_hardware = Hardware { mac: SERVER_MAC, qemu_args: SERVER_QEMU_ARGS, ..hardware };
    let mut server = Machine::start(&lab, "n2", server_boot, server_hardware);
    run_shell(&format!("for tap in fabric-n1 fabric-n2; do ip link set $tap mtu {FABRIC_MTU}; done"));
    host.wait_for_shell();
    server.wait_for_shell();
    lab.wait_until_healthy();
    check_platform(&lab, &host, &server);
    expect_finding(&lab, "", "");
    check_traffic_class(&lab);
    check_dashboard(&lab);
    check_planted_faults(&lab, &host, &server);
}

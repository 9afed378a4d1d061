//! The product's main job from end to end: two nodes, a fabric, and a CUDA program in a stock guest.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use outboard_compat::{Values, compare_json};
use serde_json::Value;

use crate::{
    config::{SIMULATED_GPU, format_debian_vm},
    disk::Disk,
    guests::check_guest_output,
    lab::Lab,
    machine::{Boot, Hardware, Machine},
    process::{Log, try_run},
    wait::{set_poll_hook, wait_for},
};

/// The name, role, MAC and address of each node.
const NODES: [[&str; 4]; 2] = [
    ["gpu1", "gpu-server", "02:ab:cd:00:00:01", "192.0.2.10"],
    ["host1", "vm-host", "02:ab:cd:00:00:02", "192.0.2.11"],
];
/// The amount that the program copies to the GPU.
const UPLOAD_BYTES: u64 = 8 << 20;
/// RoCE's largest MTU, which gives a lower bound on the number of packets in the upload.
const MAX_PACKET_BYTES: u64 = 4096;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(20);

fn format_config() -> String {
    let nodes = NODES.map(|[name, role, mac, address]| {
        format!(
            "\n[[node]]\nname = \"{name}\"\nrole = \"{role}\"\nmac = \"{mac}\"\n\
             link = [{{ name = \"lan\", mac = \"{mac}\", addresses = [\"{address}/24\"] }}]\n"
        )
    });
    let vm = format_debian_vm("host1") + "link = \"lan\"\naddress = \"192.0.2.50/24\"\n";
    ["[cluster]\nname = \"demo\"\n\n[fabric]\nsoft_roce = true\n", &nodes.concat(), &vm, SIMULATED_GPU].concat()
}

/// Makes every wait on this thread print progress, and panic as soon as a writer of `consoles` has exited.
fn monitor_waits(start: Instant, consoles: Vec<Log>) {
    let mut last_report = Instant::now();
    set_poll_hook(move |description| {
        for console in &consoles {
            assert!(console.is_writer_running(), "QEMU exited unexpectedly; see {}", console.path().display());
        }
        if last_report.elapsed() >= PROGRESS_INTERVAL {
            println!("[{:3} s] ... waiting for {}", start.elapsed().as_secs(), description.trim_end());
            last_report = Instant::now();
        }
    });
}

/// If it is dropped during a panic, it saves each node's log in the lab's directory.
struct NodeLogGuard<'a>(&'a Lab);

impl Drop for NodeLogGuard<'_> {
    fn drop(&mut self) {
        for [name, ..] in NODES.into_iter().filter(|_| thread::panicking()) {
            let (Ok(text) | Err(text)) = try_run(&mut self.0.outboard_command(&format!("logs {name}")));
            let _ = fs::write(self.0.directory.join(format!("{name}.log")), text);
        }
    }
}

fn build_disks(lab: &Lab) -> [Disk; 2] {
    let mut build = lab.spawn("image-build", &mut lab.image_build_command("disk --out out"));
    let status = wait_for("image-build", || build.try_wait().ok_or_else(|| build.log.read_all()));
    assert!(status.success(), "image-build failed\n{}", build.log.read_all());
    NODES.map(|[name, ..]| Disk { path: lab.directory.join(format!("out/{name}.img")), sector_size: 512 })
}

fn wait_for_discovery(lab: &Lab) {
    wait_for("the nodes to discover each other", || {
        let text = try_run(&mut lab.outboard_command("fabric --json"))?;
        let nodes: Value = serde_json::from_str(&text).unwrap();
        let is_complete = nodes[0]["peers"][0]["name"] == "host1" && nodes[1]["peers"][0]["name"] == "gpu1";
        if is_complete { Ok(()) } else { Err(text) }
    });
}

fn parse_counter(console_text: &str, label: &str) -> u64 {
    let value = console_text.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok());
    value.unwrap_or_else(|| panic!("the guest printed no number after {label:?}\n{console_text}"))
}

/// Runs the demo in `build/lab/{lab_name}`, and prints each step. Panics if a step fails.
pub fn run(lab_name: &str) {
    let start = Instant::now();
    let print_step = |text: &str| println!("\n[{:3} s] {text}", start.elapsed().as_secs());
    let lab = Lab::new(lab_name, &[&format_config()]);
    let show_command = |arguments: &str| println!("$ outboard {arguments}\n{}", lab.retry_outboard(arguments).trim());
    monitor_waits(start, Vec::new());

    print_step("Everything is emulated: the GPU is simulated, the adapters are QEMU's igb, and RDMA is software RoCE.");
    println!("One file describes the cluster, {}:\n\n{}", lab.config_path().display(), lab.read_config().trim());
    print_step("Building an image for each node.");
    let disks = build_disks(&lab);
    disks[1].resize(8 << 30);

    print_step("Booting both nodes, with a second network between them for the fabric.");
    lab.isolate_network();
    lab.serve_cuda_program();
    let mut machines = [0, 1].map(|index| {
        let [name, _, mac, _] = NODES[index];
        let hardware = Hardware { mac, has_fabric_adapter: true, qemu_args: "-m 2048" };
        Machine::start(&lab, name, Boot::Disk(&disks[index]), hardware)
    });
    let _log_guard = NodeLogGuard(&lab);
    monitor_waits(start, machines.iter_mut().map(|machine| machine.console().clone()).collect());
    for (machine, [.., address]) in machines.iter_mut().zip(NODES) {
        machine.console().expect_line(address);
    }
    lab.wait_for_vm("trainer", "waiting", "outboard image push");
    lab.wait_for_output("logs host1 --source initd", "state partition size");

    print_step("Uploading a plain Debian image with cloud-init, and the guest's identity, to the host.");
    show_command("image push ../debian.qcow2");
    wait_for_discovery(&lab);
    let guest = lab.wait_for_vm("trainer", "running", "");
    assert!(guest["function"].as_str().unwrap().starts_with("0000:"), "the guest has no virtual function\n{guest}");
    print_step("The nodes have discovered each other, and the guest has a virtual function of the host's adapter.");
    show_command("fabric");
    show_command("vm list");

    print_step("The guest boots inside the emulated host, which takes minutes, and runs an unmodified nvcc program.");
    let console_text = lab.wait_for_debian_guest();
    let program_output = check_guest_output(&console_text);
    println!("{program_output}");
    assert!(program_output.to_lowercase().contains("simulated"), "the program did not use the simulated GPU");
    let packet_count = parse_counter(&console_text, "RDMA packets sent:");
    let byte_count = parse_counter(&console_text, "bytes sent through the virtual function:");
    let used_rdma = packet_count >= UPLOAD_BYTES / MAX_PACKET_BYTES && byte_count >= UPLOAD_BYTES;
    assert!(used_rdma, "the program's copies did not use RDMA\n{console_text}");
    print_step(&format!("The program ran over RDMA: the guest sent {packet_count} packets and {byte_count} bytes."));
    show_command("doctor");
    show_command("status");
    // Only this cluster has ports, virtual functions and peers, so tests/compat cannot check their JSON keys.
    wait_for("the released JSON keys", || compare_json("fabric", &lab.retry_outboard("fabric --json"), Values::None));
}

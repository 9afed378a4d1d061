//! The guest kit in other kinds of guest. They run beside the GPU node instead of inside a host, with an igb adapter
//! on the fabric in place of a virtual function.

use std::{fs, process::Command};

use outboard_lab::{
    Boot, GUEST_DONE, Hardware, Lab, Machine, add_tap, check_guest_output,
    config::{SIMULATED_GPU, SSH_KEY, format_cluster},
    create_qemu_command,
};
use outboard_test_support::{get_repository_path, run_expecting_success};

const FABRIC_MAC: &str = "06:ab:cd:00:00:50";
const DIAGNOSIS: &str = "outboard doctor; ! command -v nmcli || nmcli -c no -t -f STATE,TYPE device; sync &&";

/// Boots `debian-{variant}.qcow2`, checks that it runs the demo, and returns its console output.
fn run_guest(lab: &Lab, variant: &str) -> String {
    let create_overlay = format!("create -q -f qcow2 -b ../debian-{variant}.qcow2 -F qcow2 disk.qcow2");
    run_expecting_success(Command::new("qemu-img").current_dir(&lab.directory).args(create_overlay.split(' ')));
    let arguments = format!(
        "-m 512 -serial stdio -monitor none -netdev user,id=nat -device virtio-net-pci,netdev=nat \
         -netdev tap,id=fabric,ifname={},script=no,downscript=no -device igb,netdev=fabric,mac={FABRIC_MAC},romfile= \
         -drive if=virtio,file=disk.qcow2 -drive if=virtio,format=raw,readonly=on,file=kit/seed.img \
         -drive if=virtio,format=raw,readonly=on,file=kit/kit.img",
        add_tap("fabric", &variant[..5])
    );
    let mut guest = lab.spawn(variant, create_qemu_command(lab).args(arguments.split(' ')));
    guest.log.expect_line(GUEST_DONE);
    let console_text = guest.log.read_all();
    check_guest_output(&console_text);
    console_text
}

/// The demo uploads 8 MiB, in packets of at most 4 KiB.
fn has_used_rdma(console_text: &str) -> bool {
    let packet_count = console_text.split_once("RDMA packets sent: ").unwrap().1.split_whitespace().next().unwrap();
    packet_count.parse::<u32>().unwrap() >= 2048
}

#[test]
#[ignore = "needs three more guest images; run `make test-lab-guests`"]
fn kit_works_in_each_kind_of_guest() {
    let lab = Lab::new("guests", &[&format_cluster("gpu-server"), "[fabric]\nsoft_roce = true\n", SIMULATED_GPU]);
    let user_data = fs::read_to_string(get_repository_path("tests/lab/guests/user-data")).unwrap();
    fs::write(lab.directory.join("user-data"), user_data.replace("sync &&", DIAGNOSIS)).unwrap();
    fs::write(lab.directory.join("keys.pub"), SSH_KEY).unwrap();
    let disk = lab.build_disk("out", 512);
    lab.isolate_network();
    lab.serve_cuda_program();
    lab.run_outboard(&format!(
        "guest-kit guest --out kit --ssh-keys keys.pub --user-data user-data --mac {FABRIC_MAC}"
    ));
    let _node =
        Machine::start(&lab, "n1", Boot::Disk(&disk), Hardware { has_fabric_adapter: true, ..Hardware::default() });
    lab.wait_until_healthy();

    let console_text = run_guest(&lab, "bookworm");
    assert!(has_used_rdma(&console_text), "{console_text}");

    let console_text = run_guest(&lab, "network-manager");
    assert!(has_used_rdma(&console_text) && console_text.contains("unmanaged:ethernet"), "{console_text}");

    // The cloud kernel has neither Soft-RoCE nor a driver for igb. Both the kit and `doctor` name the package.
    let console_text = run_guest(&lab, "cloud");
    assert_eq!(console_text.matches("install the package linux-image-amd64").count(), 2, "{console_text}");
    assert!(!has_used_rdma(&console_text));
}

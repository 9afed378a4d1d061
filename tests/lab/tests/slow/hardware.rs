//! Hardware that the other tests do not have, and hardware faults.

use std::{thread, time::Duration};

use outboard_lab::{
    Boot, Hardware, Lab, Machine,
    config::{SHELL, SIMULATED_GPU, format_cluster},
};

#[test]
fn watchdog_resets_only_hung_node() {
    let lab = Lab::new("watchdog", &[&format_cluster("gpu-server"), SIMULATED_GPU, SHELL]);
    let disk = lab.build_disk("out", 512);
    lab.isolate_network();
    let hardware = Hardware::with_args("-device i6300esb -action watchdog=reset -device ahci,id=sata");
    let mut machine = Machine::start(&lab, "n1", Boot::DiskDevice(&disk, "ide-hd,bus=sata.0"), hardware);
    machine.wait_for_shell();
    machine.wait_for_log("hardware watchdog armed with a timeout of 60 s");
    let boot_id = lab.wait_until_healthy()["boot_id"].take();
    thread::sleep(Duration::from_secs(75));
    assert_eq!(lab.wait_until_healthy()["boot_id"], boot_id);

    machine
        .run_shell("cd /sys/fs/cgroup && mkdir frozen && echo 1 >frozen/cgroup.procs && echo 1 >frozen/cgroup.freeze");
    machine.wait_for_shell();
    assert_ne!(lab.wait_until_healthy()["boot_id"], boot_id);
}

/// The node boots from a USB stick, and its clock is in 2069.
#[test]
fn corrupt_state_partition_leaves_node_reachable() {
    let lab = Lab::new("usb", &[&format_cluster("gpu-server"), SIMULATED_GPU, SHELL]);
    let disk = lab.build_disk("out", 512);
    // The first byte of ext4's magic number.
    disk.invert_byte("outboard-state", 1080);
    lab.isolate_network();
    let hardware = Hardware::with_args("-device qemu-xhci,id=usb -rtc base=2069-01-01");
    let mut machine = Machine::start(&lab, "n1", Boot::DiskDevice(&disk, "usb-storage"), hardware);
    machine.console().expect_line("state will be lost at the next boot");
    machine.wait_for_shell();
    lab.wait_for_status();
    lab.run_outboard("reboot n1 --power-off");
    machine.wait_for_exit();
}

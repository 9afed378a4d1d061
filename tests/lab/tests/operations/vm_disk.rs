//! A VM that counts its boots keeps its disk through each operation, and through a power failure in each.

use std::{fs, ops::RangeInclusive, thread, time::Duration};

use outboard_lab::{
    Boot, Disk, Lab, Machine,
    config::{SHELL, format_counter_vm},
    try_run, wait_for,
};
use outboard_test_support::{run_and_capture, run_expecting_failure};

use crate::nodes::{CLUSTER_TABLE, format_node, get_hardware, wait_for_all_nodes};

/// Lets a power failure fall between two writes that would otherwise be microseconds apart.
const THROTTLED_WRITES_PER_SECOND: u32 = 3;

/// The host that gets the VM, and keeps it from then on.
struct Host<'a> {
    lab: &'a Lab,
    disk: Disk,
    machine: Option<Machine>,
    start_count: usize,
    /// The last count that the guest has printed.
    guest_boot_count: u8,
}

impl Host<'_> {
    fn machine(&mut self) -> &mut Machine {
        self.machine.as_mut().unwrap()
    }

    fn power_on(&mut self) {
        self.start_count += 1;
        let name = format!("n2-{}", self.start_count);
        self.machine = Some(Machine::start(self.lab, &name, Boot::Disk(&self.disk), get_hardware(2)));
    }

    fn simulate_power_failure(&mut self) {
        self.machine.take().unwrap().simulate_power_failure();
    }

    /// Simulates a power failure after `write_count` more disk writes, or once `is_finished` returns true.
    fn fail_power_after_writes(&mut self, write_count: u64, mut is_finished: impl FnMut() -> bool) {
        let mut monitor = self.machine().open_drive_monitor();
        monitor.throttle_writes(THROTTLED_WRITES_PER_SECOND);
        let limit = monitor.get_write_count() + write_count;
        while monitor.get_write_count() < limit && !is_finished() {
            thread::sleep(Duration::from_millis(20));
        }
        self.simulate_power_failure();
    }

    /// Runs `outboard {arguments}`, fails the power `write_count` writes after it has printed `start_message`, and
    /// starts the host again. The command must not have finished by then.
    fn interrupt_command(&mut self, arguments: &str, start_message: &str, write_count: u64) {
        self.machine().run_shell("sync");
        let mut command = self.lab.spawn("interrupted", &mut self.lab.outboard_command(arguments));
        let log = command.log.clone();
        while !log.read_all().contains(start_message) && command.try_wait().is_none() {
            thread::sleep(Duration::from_millis(5));
        }
        self.fail_power_after_writes(write_count, || command.try_wait().is_some());
        assert!(command.try_wait().is_none(), "`{arguments}` finished before the power failure\n{}", log.read_all());
        drop(command);
        println!("power failure during `{arguments}`");
        self.power_on();
    }

    /// Waits until the guest has booted again, and checks how much its count has grown. A new disk would give 1.
    #[track_caller]
    fn expect_more_boots(&mut self, expected_increase: RangeInclusive<u8>) {
        let count = wait_for("the guest to boot again", || {
            let text = try_run(&mut self.lab.outboard_command("vm console a --log"))?;
            let line = text.rsplit_once("boots ").map(|(_, line)| line).filter(|line| line.contains('\n'));
            line.map(|line| line.as_bytes()[0] - b'0')
                .filter(|&count| count != self.guest_boot_count)
                .ok_or(text.clone())
        });
        let increase = count.wrapping_sub(self.guest_boot_count);
        assert!(expected_increase.contains(&increase), "the count went from {} to {count}", self.guest_boot_count);
        println!("the guest has booted {count} times");
        self.guest_boot_count = count;
    }
}

/// Returns the number of mebibytes in the last progress line of a copy.
fn parse_copied_mebibytes(progress: &str) -> u64 {
    progress.rsplit_once("a: copied ").and_then(|(_, rest)| rest.split_once(" MiB")?.0.parse().ok()).expect(progress)
}

fn check_tenant_access(host: &mut Host) {
    let lab = host.lab;
    ["alice", "bob"].iter().for_each(|name| drop(lab.run_outboard(&format!("key tenant {name}"))));
    run_expecting_failure(&mut lab.outboard_command("vm stop a --identity keys/tenant-bob.pem"), "may not call Stop");
    lab.run_outboard("vm restart a --identity keys/tenant-alice.pem");
    lab.wait_for_output("vm console a --log --identity keys/tenant-alice.pem", "boots 2, clean shutdowns 1");
    host.expect_more_boots(1..=1);
}

fn check_move(host: &mut Host, mut old_host: Machine) {
    let lab = host.lab;
    host.interrupt_command("node replace n1 n2 --wipe --yes", "a: copying", 4);
    lab.wait_for_vm("a", "waiting", "is on n1");
    let (_, progress) = run_and_capture(&mut lab.outboard_command("node replace n1 n2 --wipe --yes")).unwrap();
    assert!(parse_copied_mebibytes(&progress) <= 4, "the 32 GiB disk has under 4 MiB of data\n{progress}");
    host.expect_more_boots(1..=1);
    old_host.wait_for_exit();
}

fn check_rename(host: &mut Host) {
    host.interrupt_command("node rename n2 renamed --yes", "rename node", 12);
    host.lab.retry_outboard("node rename n2 renamed --yes");
    // The guest also boots under the old name if the power failed before the config was committed.
    host.lab.wait_for_vm("a", "running", "");
    host.expect_more_boots(1..=2);
}

fn check_snapshot(host: &mut Host) {
    let (lab, snapshot_count) = (host.lab, host.guest_boot_count);
    for arguments in ["vm stop a", "vm snapshot create a saved", "vm start a"] {
        lab.run_outboard(arguments);
    }
    host.expect_more_boots(1..=1);
    lab.run_outboard("vm stop a");
    let (_, progress) = run_and_capture(&mut lab.outboard_command("vm export a export")).unwrap();
    assert!(parse_copied_mebibytes(&progress) <= 4, "the 32 GiB disk has under 4 MiB of data\n{progress}");
    host.interrupt_command("vm snapshot restore a saved --yes", "", 2);
    lab.retry_outboard("vm snapshot restore a saved --yes");
    lab.run_outboard("vm start a");
    host.guest_boot_count = snapshot_count;
    host.expect_more_boots(1..=1);
}

fn check_root_rotation(host: &mut Host) {
    let lab = host.lab;
    fs::copy(lab.directory.join("keys/admin.pem"), lab.directory.join("old-admin.pem")).unwrap();
    // The power fails between the key's copy on the state partition and its last write to the EFI partition.
    host.interrupt_command("key rotate-root --yes", "", 8);
    lab.retry_outboard("key rotate-root --yes");
    host.expect_more_boots(1..=2);
    lab.run_outboard("config apply");
    run_expecting_failure(&mut lab.outboard_command("status --identity old-admin.pem"), "different clusters");
}

fn check_root_recovery(host: &mut Host) {
    let lab = host.lab;
    fs::remove_dir_all(lab.directory.join("keys")).unwrap();
    lab.run_outboard("key recover-root --yes");
    host.simulate_power_failure();
    let key_file = fs::read_to_string(lab.directory.join("keys/nodes/renamed.pem")).unwrap();
    host.disk.write_esp_file("/keys/nodes/renamed.pem", &key_file);
    host.power_on();
    host.expect_more_boots(1..=1);
    host.interrupt_command("config apply", "", 3);
    lab.retry_outboard("config apply");
    host.expect_more_boots(1..=1);
}

/// An image that fills the partition stands for the images and disks that release 0.1.0 lets accumulate.
fn check_full_host(host: &mut Host) {
    let lab = host.lab;
    lab.run_image_build("upgrade --out next");
    let fill = "cd /var/lib/outboard/vms.1/images; while fallocate -l $((size += 4))M large.img; do :; done; true";
    host.machine().run_shell(&format!("size=0; {fill}"));
    lab.wait_for_vm("a", "running", "paused");
    run_expecting_failure(&mut lab.outboard_command("image push ../counter.img --name more.img --host renamed"), "MiB");
    assert!(lab.run_outboard("image list").contains("large.img"));
    lab.run_outboard("image delete large.img --yes");
    wait_for("the guest to resume", || {
        Some(lab.wait_for_vm("a", "running", "")).filter(|vm| vm["detail"] == "").ok_or_else(String::new)
    });
    lab.run_outboard("upgrade next");
    host.expect_more_boots(1..=1);
}

#[test]
fn vm_keeps_its_boot_count() {
    let nodes = [1, 2].map(|number| format_node(number, "vm-host", "")).concat();
    let tenants = "\n[[tenant]]\nname = 'alice'\nvms = ['a']\n\n[[tenant]]\nname = 'bob'\n";
    let lab = Lab::new("vm-disk", &[CLUSTER_TABLE, &nodes, &format_counter_vm("a", ""), tenants, SHELL]);
    lab.run_image_build("disk --out out");
    let [old_disk, disk] =
        ["n1", "n2"].map(|name| Disk { path: lab.directory.join(format!("out/{name}.img")), sector_size: 512 });
    [&old_disk, &disk].iter().for_each(|disk| disk.resize(2560 << 20));
    // A changed argument makes the later upgrade differ from the flashed image.
    lab.write_config(&(lab.read_config() + "\n[image]\nkernel_args = ['variant=2']\n"));
    lab.isolate_network();
    let old_host = Machine::start(&lab, "n1", Boot::Disk(&old_disk), get_hardware(1));
    let mut host = Host { lab: &lab, disk, machine: None, start_count: 0, guest_boot_count: 0 };
    host.power_on();
    wait_for_all_nodes(&lab);
    lab.wait_for_output("logs n1 --source initd", "state partition size");
    lab.push_image("counter.img");
    host.expect_more_boots(1..=1);

    check_tenant_access(&mut host);
    check_move(&mut host, old_host);
    check_rename(&mut host);
    check_snapshot(&mut host);
    check_root_rotation(&mut host);
    check_root_recovery(&mut host);
    check_full_host(&mut host);
}

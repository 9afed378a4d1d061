//! Corrupt root images.

use outboard_lab::{
    Boot, Hardware, Lab, Machine,
    config::{SHELL, SIMULATED_GPU, format_cluster},
};

const NVME_4K_DEVICE: &str = "nvme,serial=lab,logical_block_size=4096,physical_block_size=4096";
const BOOT_FAILURE: &str = "initd: cannot boot: the root image is corrupt";

#[test]
fn corrupt_trial_slot_falls_back() {
    let lab = Lab::new("slots", &[&format_cluster("gpu-server"), SIMULATED_GPU, SHELL]);
    let disk = lab.build_disk("out", 4096);
    // Any other root will do, and other tests have put the plain one in the cache.
    lab.write_config(&format_cluster("gpu-server"));
    disk.install_trial_slot(&lab.build_disk("newer", 4096));
    // This offset is in the drivers of adapters that the machine lacks, so only initd's full check reads it.
    disk.invert_byte("outboard-root-b", disk.get_root_size("outboard-root-b") * 3 / 5);

    lab.isolate_network();
    let mut machine = Machine::start(&lab, "n1", Boot::DiskDevice(&disk, NVME_4K_DEVICE), Hardware::default());
    machine.console().expect_line("is corrupted");
    machine.console().expect_line(BOOT_FAILURE);
    machine.wait_for_shell();
    machine.wait_for_log("initd: root image is on /dev/nvme0n1p2");
    assert_eq!(machine.run_shell("echo $(ls /boot/loader/entries)"), "outboard-a-1.conf outboard-b-2+0-1.conf");
    lab.wait_until_healthy();
}

#[test]
fn corrupt_first_block_starts_no_service() {
    let lab = Lab::new("corrupt-root", &[&format_cluster("gpu-server"), SIMULATED_GPU, SHELL]);
    let disk = lab.build_disk("out", 512);
    // erofs ignores this byte, so only dm-verity can detect the change.
    disk.invert_byte("outboard-root-a", 0);
    lab.isolate_network();
    let mut machine = Machine::start(&lab, "n1", Boot::Disk(&disk), Hardware::with_args("-no-reboot"));
    machine.console().expect_line(BOOT_FAILURE);
    machine.wait_for_exit();
    assert!(!machine.console().read_all().contains("lab-shell"));
}

//! A GPU server on a disk, from its first boot until its power button is pressed.

use std::process::Command;

use outboard_lab::{
    Boot, Hardware, Lab, Machine,
    config::{NODE_MAC, SHELL, SIMULATED_GPU, format_cluster},
    wait_for,
};
use outboard_test_support::run_expecting_success;

use crate::{bus, config, supervision};

const DISK_GIB: u64 = 16;
const QEMU_ARGS: &str =
    "-rtc base=2001-01-01 -device i6300esb -device pcie-root-port,id=slot1,chassis=1 -netdev hubport,id=extra,hubid=0";

#[test]
fn flashed_node_life_cycle() {
    let lab = Lab::new("flashed", &[&format_cluster("gpu-server"), SIMULATED_GPU, SHELL]);
    let disk = lab.build_disk("out", 512);
    disk.resize(DISK_GIB << 30);
    // The file as an editor on Windows saves it, with the MAC in the format that Windows shows.
    let edited = lab.read_config().replace(NODE_MAC, &NODE_MAC.to_uppercase().replace(':', "-"));
    disk.write_esp_file("/cluster.toml", &format!("\u{feff}{}", edited.replace('\n', "\r\n")));

    lab.isolate_network();
    let mut machine = Machine::start(&lab, "n1", Boot::Disk(&disk), Hardware::with_args(QEMU_ARGS));
    machine.wait_for_shell();
    machine.run_shell("grep tsc_early_khz /proc/cmdline");
    lab.wait_until_healthy();
    assert!(
        machine.run_shell("cat /sys/class/rtc/rtc0/date; dmesg | grep 'setting system clock'").contains("2001-01-01")
    );
    for line in ["node: n1 gpu-server", "up 192.0.2.10/24", "health: ok"] {
        machine.console().expect_anywhere(line);
    }

    lab.run_cuda_program();
    lab.wait_for_output("logs n1 --source gpu-serverd", "serving");
    check_storage(&machine);
    check_hot_plug(&machine);
    bus::check_stock_tools(&lab);
    bus::check_access_control(&lab);
    supervision::check_service_cgroups(&mut machine);
    supervision::check_restart_after_kill(&lab, &machine);
    supervision::check_restart_after_hang(&lab, &machine);
    config::check_rollback_of_unreachable_config(&lab, &machine);
    config::check_apply_without_reboot(&lab, &machine);
    config::check_invalid_file_at_boot(&lab, &mut machine);

    machine.wait_for_log("initd: watching the power button");
    machine.run_monitor_command("system_powerdown");
    machine.wait_for_exit();
    let state_partition = disk.get_state_partition();
    assert!(!run_expecting_success(Command::new("dumpe2fs").args(["-h", &state_partition])).contains("needs_recovery"));
    run_expecting_success(Command::new("e2fsck").args(["-fn", &state_partition]));
}

fn check_storage(machine: &Machine) {
    machine.wait_for_log("initd: state partition size");
    let state_kib: u64 = machine.run_shell("df -k /var | awk 'END { print $2 }'").parse().unwrap();
    assert!(state_kib >> 20 >= DISK_GIB - 3, "/var has {state_kib} KiB");
    assert!(machine.try_run_shell("touch /usr/new").unwrap_err().contains("Read-only"));
    assert_eq!(machine.run_shell("stat -c %a /boot/keys/nodes/n1.pem"), "700");
    machine.wait_for_log("initd: root image verified");
    machine.wait_for_log("initd: hardware watchdog armed");
}

fn check_hot_plug(machine: &Machine) {
    assert!(machine.try_run_shell("grep -w e1000e /proc/modules").is_err());
    let mac = config::HOT_PLUG_MAC;
    machine.run_monitor_command(&format!("device_add e1000e,bus=slot1,netdev=extra,mac={mac},romfile="));
    wait_for("the hot-plugged port", || machine.try_run_shell(&format!("grep {mac} /sys/class/net/*/address")));
}

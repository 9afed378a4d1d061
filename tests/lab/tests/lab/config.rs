//! Changing a running node's config.

use std::fs;

use outboard_lab::{Lab, Machine, config::NODE_ADDRESS, try_run};
use outboard_test_support::run_expecting_failure;

/// The adapter that is plugged in while the node runs.
pub const HOT_PLUG_MAC: &str = "02:ab:cd:00:00:02";

fn get_active_config(lab: &Lab) -> String {
    lab.retry_outboard("config get n1")
}

pub fn check_apply_without_reboot(lab: &Lab, machine: &Machine) {
    let boot_id = lab.wait_for_status()["boot_id"].take();
    let links = format!(
        r#"/24"]
mtu = 1400
[[node.link]]
name = "lan.7"
vlan = {{ parent = "lan", id = 7 }}
addresses = ["198.51.100.7/24"]
[[node.link]]
name = "extra"
mac = "{HOT_PLUG_MAC}"
[[node.link]]
name = "bond0"
bond = ["extra"]
mtu = 9000
dhcp = false"#
    );
    lab.write_config(&lab.read_config().replace("/24\"]", &links));
    run_expecting_failure(&mut lab.outboard_command("config diff"), "mtu = 1400");
    lab.apply_config(&lab.read_config());
    assert_eq!(machine.run_shell("cat /sys/class/net/lan/mtu"), "1400");
    let bond = machine.run_shell("cd /sys/class/net/bond0; echo $(cat bonding/mode bonding/slaves mtu)");
    assert_eq!(bond, "802.3ad 4 extra 9000");
    assert!(machine.run_shell("ip address show lan.7").contains("198.51.100.7/24"));
    assert_eq!(get_active_config(lab), lab.read_config());
    assert_eq!(lab.wait_until_healthy()["boot_id"], boot_id);
}

pub fn check_rollback_of_unreachable_config(lab: &Lab, machine: &Machine) {
    let original = get_active_config(lab);
    let unreachable = lab.read_config().replace(&format!("{NODE_ADDRESS}/24"), "203.0.113.9/24");
    let path = lab.directory.join("unreachable.toml");
    fs::write(path, unreachable.replace("rollback_seconds = 120", "rollback_seconds = 5")).unwrap();
    // The node may drop its address before it replies, so the error message varies.
    assert!(try_run(&mut lab.outboard_command("config apply --yes unreachable.toml")).is_err());
    machine.wait_for_log("add 203.0.113.9/24");
    lab.wait_for_problem("rolled back");
    assert_eq!(get_active_config(lab), original);
    assert!(!machine.run_shell("ip address show lan").contains("203.0.113.9"));
}

/// If the file on the boot partition is invalid, the node uses its last good config.
pub fn check_invalid_file_at_boot(lab: &Lab, machine: &mut Machine) {
    let boot_id = lab.wait_until_healthy()["boot_id"].take();
    machine.run_shell("sed -i 's/^role = .*/role = \"gpu-sevrer\"/' /boot/cluster.toml");
    machine.console().skip_to_end();
    lab.run_outboard("reboot n1");
    machine.wait_for_shell();
    let status = lab.wait_for_status();
    assert_ne!(status["boot_id"], boot_id);
    assert!(status["problems"].to_string().contains("node.role"), "{status}");
    assert_eq!(get_active_config(lab), lab.read_config());
    machine.console().expect_anywhere("node.role");
    assert!(machine.try_run_shell("dmesg | grep -E 'recovery complete|not properly unmounted'").is_err());
}

//! The life cycle of a VM's disk, through the CLI.

use std::fs;

use outboard_vm_tests::{DISK_READY, IMAGE_FILL, format_host, format_vm, run_with_cluster};
use serde_json::Value;

const GUEST_FILL: u8 = 2;

#[test]
fn reused_name_does_not_get_the_old_disk() {
    run_with_cluster(|cluster| {
        cluster.write_disk("h1", GUEST_FILL);
        let remove_and_add = || {
            cluster.apply("");
            cluster.apply(&format_vm("h1"));
            cluster.expect_failure("vm start a", "disk of an earlier VM");
        };
        remove_and_add();
        cluster.expect_failure("doctor", "the VM a is waiting: the host has the disk of an earlier VM");
        cluster.expect_failure("vm start a --reuse-disk", DISK_READY);
        cluster.assert_disk_contents("h1", GUEST_FILL);

        remove_and_add();
        cluster.expect_failure("vm reset a", "pass --yes");
        cluster.expect_failure("vm reset a --yes", DISK_READY);
        cluster.assert_disk_contents("h1", IMAGE_FILL);
    });
}

#[test]
fn host_detects_a_removal_that_it_missed() {
    run_with_cluster(|cluster| {
        cluster.set_connected("h1", false);
        for vms in [String::new(), format_vm("h1")] {
            cluster.try_apply(&vms).expect_err("h1 is unreachable");
        }
        cluster.set_connected("h1", true);
        cluster.wait_for_output("config apply", "h1: has config");
        cluster.wait_for_output("vm list", "disk of an earlier VM");
    });
}

#[test]
fn new_host_waits_for_an_unreachable_old_host() {
    run_with_cluster(|cluster| {
        cluster.set_connected("h1", false);
        cluster.write_config(&(format_host(3) + &format_vm("h3")));
        cluster.start_host(3);
        cluster.wait_for_output("image push base.img", "has base.img");
        cluster.expect_failure("vm start a", "may be on h1");
        assert!(!cluster.get_disk_path("h3").exists());
    });
}

#[test]
fn replaced_host_hands_over_its_disks() {
    run_with_cluster(|cluster| {
        cluster.write_disk("h1", GUEST_FILL);
        cluster.expect_failure("node remove h1 --yes", "h1 is the host of a");
        cluster.expect_failure("node wipe h1 --yes", "h1 has the disks of a");
        cluster.run("node replace h1 h2 --yes");
        cluster.wait_for_output("vm list", DISK_READY);
        cluster.assert_disk_contents("h2", GUEST_FILL);
        assert!(fs::read_to_string(cluster.path("h2/boot/cluster.toml")).unwrap().contains("h1 (node)"));
    });
}

#[test]
fn tenant_controls_only_its_own_vms() {
    run_with_cluster(|cluster| {
        let other_vm = format_vm("h1").replace("'a'", "'b'");
        cluster.apply(&format!("{}{other_vm}[[tenant]]\nname = 'tenant'\nvms = ['a']\n", format_vm("h1")));
        let as_tenant = |arguments: &str| format!("{arguments} --identity keys/tenant.pem");
        cluster.run(&as_tenant("vm stop a"));
        assert_eq!(cluster.run(&as_tenant("vm list")).lines().count(), 2);
        cluster.run(&as_tenant("vm console a --log"));
        cluster.expect_failure(&as_tenant("vm start a"), DISK_READY);
        for command in ["vm stop b", "vm console b --log", "vm delete a --yes", "logs h1"] {
            cluster.expect_failure(&as_tenant(command), "may not call");
        }
        cluster.apply(&format_vm("h1"));
        cluster.expect_failure(&as_tenant("vm stop a"), "revoked");
    });
}

#[test]
fn changed_host_waits_for_the_move() {
    run_with_cluster(|cluster| {
        cluster.write_disk("h1", GUEST_FILL);
        cluster.expect_failure("vm move a", "set the VM's `host`");
        cluster.apply(&format_vm("h2"));
        cluster.wait_for_output("vm list", "the disk of a is on h1");
        assert!(!cluster.get_disk_path("h2").exists());
        cluster.wait_for_output("vm move a", "moved the disk from h1 to h2");
        cluster.wait_for_output("vm list", DISK_READY);
        cluster.assert_disk_contents("h2", GUEST_FILL);
        assert!(!cluster.get_disk_path("h1").exists());
    });
}

#[test]
fn export_and_import_preserve_snapshots() {
    run_with_cluster(|cluster| {
        cluster.run("vm stop a");
        cluster.run("vm snapshot create a clean");
        cluster.write_disk("h1", GUEST_FILL);
        cluster.run("vm export a backup");
        cluster.expect_failure("vm export a backup", "already exists");
        cluster.expect_failure("vm import a backup", "already has a disk");
        cluster.run("vm delete a --yes");
        cluster.run("vm import a backup");
        cluster.assert_disk_contents("h1", GUEST_FILL);
        assert!(cluster.run("vm snapshot list a").contains("clean"));
        cluster.run("vm snapshot restore a clean --yes");
        cluster.assert_disk_contents("h1", IMAGE_FILL);
        cluster.expect_failure("vm restart a", DISK_READY);
    });
}

#[test]
fn only_an_admin_can_free_space() {
    run_with_cluster(|cluster| {
        let as_reader = |arguments: &str| format!("{arguments} --identity keys/reader.pem");
        let list = |command: &str| serde_json::from_str::<Value>(&cluster.run(&as_reader(command))).unwrap();
        assert_eq!(list("vm disks h1 --json")[0]["disks"][0]["virtual_bytes"], 8 << 20);
        assert_eq!(list("image list h1 --json")[0]["disk_count"], 1);
        for command in ["vm delete a --yes", "image delete base.img --yes", "vm export a backup"] {
            cluster.expect_failure(&as_reader(command), "may not call");
        }
        cluster.apply("");
        cluster.run("vm delete a --yes");
        cluster.run("image delete base.img --yes");
        assert_eq!(list("vm disks h1 --json")[0]["disks"], Value::Array(Vec::new()));
        assert_eq!(list("image list --json"), Value::Array(Vec::new()));
    });
}

#[test]
fn vm_on_an_unlisted_host_is_reported() {
    run_with_cluster(|cluster| {
        fs::write(cluster.path("cluster.toml"), format!("[cluster]\nname = 'lab'\n{}", format_host(2))).unwrap();
        cluster.wait_for_output("doctor", "h1: the node is not in the cluster file, but is online and still runs a");
        cluster.wait_for_output("vm list", "the host is not in the cluster file");
    });
}

//! Which disk a VM gets as the cluster file and the host's file systems change.

use std::fs;

use outboard_config::vm::Vm;
use outboard_dbus::vm_storage::disk_state;

use super::fixture::{TestHost, create_raw_image};
use crate::store::lifecycle::{ConfigStatus, DiskRequirement, VmOrigin};
use crate::testing::{assert_error, parse_vm};

#[test]
fn required_secrets_must_exist() {
    let (host, minimal, full) = (TestHost::new(), parse_vm(""), parse_vm("gpus = [{}]\nuser_data = 'u'"));
    let directory = host.store.locate_vm(&full.name).unwrap();
    assert_error(directory.read_secrets(&full), "outboard vm start v");
    directory.write_secrets("key", b"").unwrap();
    assert_error(directory.read_secrets(&full), "user data");
    directory.write_secrets("key", b"data").unwrap();
    let read = |vm| directory.read_secrets(vm).map(|secrets| (secrets.identity, secrets.user_data)).unwrap();
    assert_eq!([read(&full), read(&minimal)], [(Some("key".into()), b"data".to_vec()), (None, Vec::new())]);
}

#[test]
fn reused_name_needs_attach_or_reset() {
    let vm = parse_vm("");
    let host = TestHost::with_disk(&vm, 1);
    host.write_disk(&vm, 2);
    let remove_and_add = || {
        host.apply(&[]);
        host.apply(&[&vm]);
        assert_error(host.start(&vm), "disk of an earlier VM");
        assert_eq!(host.store.list_disks(&[&vm]).unwrap()[0].state, disk_state::DETACHED);
    };
    remove_and_add();
    host.store.attach_disk(&vm, ConfigStatus::default()).unwrap();
    host.start(&vm).unwrap();
    assert_eq!(host.read_first_byte(&vm), 2);

    remove_and_add();
    host.store.reset_disk(&vm).unwrap();
    host.start(&vm).unwrap();
    assert_eq!(host.read_first_byte(&vm), 1);
}

#[test]
fn next_generation_inherits_nothing() {
    let vm = parse_vm("user_data = 'u'");
    let successor = Vm { generation: 1, ..vm.clone() };
    let hosts = [TestHost::new(), TestHost::with_disk(&vm, 1)];
    assert_error(hosts[1].start(&successor), "disk of an earlier VM");
    for host in hosts {
        let directory = host.store.locate_vm(&vm.name).unwrap();
        directory.claim_if_unowned(&vm).and_then(|()| directory.write_secrets("key", b"password")).unwrap();
        host.apply(&[&successor]);
        assert_error(directory.read_secrets(&successor), "user data");
    }
}

#[test]
fn vm_is_new_only_without_missed_configs() {
    let vm = parse_vm("");
    for (config_number, expected) in [(5, VmOrigin::New), (6, VmOrigin::Unknown)] {
        let host = TestHost::new();
        host.store.record_config(&[], &vm.host, Some(4)).unwrap();
        host.store.record_config(std::slice::from_ref(&vm), &vm.host, Some(config_number)).unwrap();
        let requirement = host.store.check_disk(&vm, ConfigStatus::default()).unwrap();
        assert_eq!(requirement, DiskRequirement::NotOnOtherHosts(expected));
    }
}

#[test]
fn removed_vm_leaves_no_secrets() {
    let vm = parse_vm("user_data = 'u'");
    for host in [TestHost::new(), TestHost::with_disk(&vm, 1)] {
        let directory = host.store.locate_vm(&vm.name).unwrap();
        directory.write_secrets("key", b"password").unwrap();
        host.apply(&[&vm]);
        directory.read_secrets(&vm).unwrap();
        host.apply(&[]);
        assert_error(directory.read_secrets(&vm), "user data");
    }
}

#[test]
fn disk_without_records_is_adopted() {
    let vm = parse_vm("");
    let host = TestHost::with_disk(&vm, 1);
    ["data/vms/v/ownership.json", "state/locations.json"]
        .iter()
        .for_each(|path| fs::remove_file(host.path(path)).unwrap());
    host.apply(&[&vm]);
    host.start(&vm).unwrap();
}

#[test]
fn stale_boot_config_detaches_nothing() {
    let vm = parse_vm("");
    let host = TestHost::with_disk(&vm, 1);
    host.store.record_config(std::slice::from_ref(&vm), &vm.host, Some(5)).unwrap();
    host.store.record_config(&[], &vm.host, Some(0)).unwrap();
    host.start(&vm).unwrap();
}

#[test]
fn renamed_host_keeps_its_disks() {
    let vm = parse_vm("");
    let host = TestHost::with_disk(&vm, 1);
    host.write_disk(&vm, 2);
    host.apply(&[&vm]);
    let renamed = Vm { host: "renamed".parse().unwrap(), ..vm };
    host.store.record_config(std::slice::from_ref(&renamed), &renamed.host, None).unwrap();
    host.start(&renamed).unwrap();
    assert_eq!(host.read_first_byte(&renamed), 2);
}

#[test]
fn new_host_remembers_the_previous_one() {
    let (host, vm) = (TestHost::new(), parse_vm(""));
    host.push_image(&create_raw_image(1)).unwrap();
    let elsewhere = Vm { host: "other".parse().unwrap(), ..vm.clone() };
    [&elsewhere, &vm, &vm].into_iter().for_each(|entry| host.apply(&[entry]));
    let check = || host.store.check_disk(&vm, ConfigStatus::default()).unwrap();
    assert_eq!(check(), DiskRequirement::NotOnOtherHosts(VmOrigin::Host(elsewhere.host)));
    host.store.reset_disk(&vm).unwrap();
    assert_eq!(check(), DiskRequirement::Ready);
}

#[test]
fn unmounted_state_partition_blocks_new_disks() {
    let vm = parse_vm("");
    let mut host = TestHost::with_disk(&vm, 1);
    host.store.roots.pop();
    host.store.state_fault = Some("bad superblock".into());
    let hidden = Vm { name: "hidden".parse().unwrap(), ..vm.clone() };
    assert_error(host.start(&hidden), "not mounted (bad superblock)");
    assert_error(host.store.has_disk(&hidden.name), "not mounted");
    host.start(&vm).unwrap();
}

#[test]
fn removed_data_disk_blocks_new_disks() {
    let vm = parse_vm("");
    let mut host = TestHost::with_disk(&vm, 1);
    host.store.roots.remove(0);
    host.push_image(&create_raw_image(1)).unwrap();
    host.apply(&[&vm]);
    assert_error(host.start(&vm), "the disk of v is missing");
}

#[test]
fn shadowed_disk_is_reported_and_recoverable() {
    let vm = parse_vm("");
    let (host, original) = (TestHost::with_disk(&vm, 1), TestHost::with_disk(&vm, 2));
    fs::rename(original.path("data/vms"), host.path("state/vms")).unwrap();
    let states: Vec<_> = host.store.list_disks(&[&vm]).unwrap().into_iter().map(|disk| disk.state).collect();
    assert_eq!(states, [disk_state::ATTACHED, disk_state::SHADOWED]);
    assert_error(host.store.reset_disk(&vm), "two disks");
    host.store.delete_disk(&vm.name, true).unwrap();
    host.start(&vm).unwrap();
    assert_eq!(host.read_first_byte(&vm), 2);
}

#[test]
fn reset_without_an_image_keeps_the_disk() {
    let vm = parse_vm("");
    let host = TestHost::with_disk(&vm, 1);
    host.store.delete_image(&vm.image.name).unwrap();
    assert_error(host.store.reset_disk(&vm), "lacks the image a");
    assert_eq!(host.read_first_byte(&vm), 1);
}

#[test]
fn snapshot_restores_disk_contents() {
    let (vm, name) = (parse_vm("disk = '2MiB'"), "before".parse().unwrap());
    let host = TestHost::with_disk(&vm, 1);
    let directory = host.store.require_disk(&vm.name).unwrap();
    host.write_disk(&vm, 2);
    directory.create_snapshot(&name).unwrap();
    assert_error(directory.create_snapshot(&name), "already exists");
    assert_error(directory.create_snapshot(&"1".parse().unwrap()), "is a number");
    assert_error(directory.restore_snapshot(&"1".parse().unwrap()), "no snapshot 1");
    host.start(&parse_vm("disk = '8MiB'")).unwrap();
    host.write_disk(&vm, 3);
    directory.restore_snapshot(&name).unwrap();
    assert_eq!(host.read_first_byte(&vm), 2);
    directory.delete_snapshot(&name).unwrap();
    assert_eq!(directory.list_snapshots().unwrap(), []);
}

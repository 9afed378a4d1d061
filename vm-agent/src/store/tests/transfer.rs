//! Export and import of disks.

use anyhow::Result;
use outboard_config::vm::Vm;
use outboard_dbus::vm_storage::{DISK_FILE, DiskFile};

use super::fixture::TestHost;
use crate::store::import::DiskImport;
use crate::store::lifecycle::ConfigStatus;
use crate::testing::{assert_error, parse_vm};

fn list_files(host: &TestHost, vm: &Vm) -> Vec<DiskFile> {
    host.store.require_disk(&vm.name).unwrap().list_disk_files().unwrap()
}

fn copy_disk(source: &TestHost, destination: &TestHost, vm: &Vm) -> Result<()> {
    let (directory, files) = (source.store.require_disk(&vm.name)?, list_files(source, vm));
    let mut import = DiskImport::begin(destination.store.clone(), vm.name.clone(), &files)?;
    for file in files {
        let mut offset = 0;
        while offset < file.size {
            let (start, bytes) = directory.read_disk_file(&file.name, file.version, offset)?;
            import.write(&file.name, start, &bytes)?;
            offset = start + bytes.len() as u64;
        }
    }
    import.commit(vm, ConfigStatus::default())
}

#[test]
fn copy_preserves_contents_and_snapshots() {
    let (vm, snapshot) = (parse_vm(""), "first".parse().unwrap());
    let (source, destination) = (TestHost::with_disk(&vm, 1), TestHost::new());
    source.store.require_disk(&vm.name).unwrap().create_snapshot(&snapshot).unwrap();
    source.write_disk(&vm, 2);
    copy_disk(&source, &destination, &vm).unwrap();
    destination.start(&vm).unwrap();
    assert_eq!(destination.read_first_byte(&vm), 2);
    destination.store.require_disk(&vm.name).unwrap().restore_snapshot(&snapshot).unwrap();
    assert_eq!(destination.read_first_byte(&vm), 1);
    assert_error(copy_disk(&source, &destination, &vm), "already has a disk");
}

#[test]
fn incomplete_import_leaves_nothing() {
    let vm = parse_vm("");
    let (files, host) = (list_files(&TestHost::with_disk(&vm, 1), &vm), TestHost::new());
    let begin = |files: &[DiskFile]| DiskImport::begin(host.store.clone(), vm.name.clone(), files);
    assert_error(begin(&files).unwrap().commit(&vm, ConfigStatus::default()), "only 0 of");
    assert_error(begin(&files).unwrap().write(DISK_FILE, u64::MAX, b"x"), "outside the remaining range");
    assert_error(begin(&files[1..]), "lacks the file base");
    assert_error(begin(&[DiskFile { name: "../tenant.pem".into(), ..DiskFile::default() }]), "not a disk file");
    assert_error(begin(&[DiskFile { allocated_bytes: u64::MAX, ..files[0].clone() }]), "insufficient space");
    assert!(!host.store.has_disk(&vm.name).unwrap());
    assert_eq!(host.path("data/imports").read_dir().unwrap().count(), 0);
}

#[test]
fn import_rejects_other_backing_files() {
    let vm = parse_vm("");
    let source = TestHost::with_disk(&vm, 1);
    for options in ["-b ../other/disk.qcow2 -F raw", "-b base -F vmdk"] {
        source.run_qemu_img(&format!("rebase -u {options} data/vms/v/disk.qcow2"));
        assert_error(copy_disk(&source, &TestHost::new(), &vm), "expected \"base\" in the format \"raw\"");
    }
}

#[test]
fn export_reads_only_unchanged_disk_files() {
    let vm = parse_vm("");
    let host = TestHost::with_disk(&vm, 1);
    let (directory, disk) = (host.store.require_disk(&vm.name).unwrap(), list_files(&host, &vm).pop().unwrap());
    host.write_disk(&vm, 2);
    assert_error(directory.read_disk_file(DISK_FILE, disk.version, 0), "changed during the copy");
    assert_error(directory.read_disk_file("tenant.pem", 0, 0), "not a disk file");
}

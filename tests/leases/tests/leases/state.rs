//! The server's state directory: its permissions, failed writes, corruption, and a renamed node.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use outboard_lease_tests::{Cluster, find_free_address};
use outboard_test_support::{NamespaceUser, run_in_namespaces_as, run_shell, wait_until};

/// Runs `test_body` on a server with two GPUs, whose state is on a small file system. `job` leases one GPU, and the
/// file `filler` takes all remaining space.
fn run_with_full_disk(test_body: impl FnOnce(&mut Cluster)) {
    run_in_namespaces_as(NamespaceUser::MappedUser, || {
        run_shell("ip link set lo up");
        let mut cluster = Cluster::new(&[find_free_address()], 2, "");
        let root = cluster.file.dir().join("state");
        fs::create_dir(&root).unwrap();
        nix::mount::mount(Some("tmpfs"), &root, Some("tmpfs"), nix::mount::MsFlags::empty(), Some("size=64k")).unwrap();
        cluster.restart_daemon(0);
        cluster.run_cli("gpu lease job");
        fs::write(cluster.state_directory(0).join("filler"), [0; 64 << 10]).unwrap_err();
        test_body(&mut cluster);
        nix::mount::umount2(&root, nix::mount::MntFlags::MNT_DETACH).unwrap();
    });
}

#[test]
fn programs_run_on_full_disk() {
    run_with_full_disk(|cluster| {
        cluster.run_cli("run -- ./hold 1");
        cluster.run_cli("run --lease job -- ./hold 1");
    });
}

#[test]
fn lease_is_not_granted_on_full_disk() {
    run_with_full_disk(|cluster| {
        cluster.assert_cli_fails("gpu lease second", "No space left");
        assert_eq!(cluster.list_leases().len(), 1);
    });
}

#[test]
fn release_on_full_disk_survives_restart() {
    run_with_full_disk(|cluster| {
        cluster.run_cli("gpu release job");
        cluster.restart_daemon(0);
        assert_eq!(cluster.list_leases(), []);
    });
}

#[test]
fn failed_writes_are_retried() {
    run_with_full_disk(|cluster| {
        let (mut program, directory) = (cluster.start_program("run --lease job"), cluster.state_directory(0));
        cluster.assert_cli_fails("gpu drain gpu0 --no-wait", "not stored yet");
        fs::remove_file(directory.join("filler")).unwrap();
        wait_until("the lease file", || {
            fs::read_to_string(directory.join("leases.json")).unwrap().contains("deadline")
        });
        let list_sizes =
            || fs::read_dir(directory.join("workers")).unwrap().map(|entry| entry?.metadata().map(|file| file.len()));
        wait_until("the worker's record", || list_sizes().flatten().any(|size| size > 0));
        cluster.restart_daemon(0);
        assert_eq!(cluster.run_cli_json("gpu list")[0]["closed"], "draining");
        assert!(program.can_launch());
    });
}

#[test]
fn program_started_on_full_disk_survives_restart() {
    run_with_full_disk(|cluster| {
        let mut program = cluster.start_program("run");
        cluster.restart_daemon(0);
        assert_eq!(cluster.run_cli_json("gpu programs").as_array().unwrap().len(), 1);
        assert!(program.can_launch());
        drop(program);
        wait_until("the worker's exit", || cluster.run_cli_json("gpu programs").as_array().unwrap().is_empty());
    });
}

#[test]
fn unrecorded_worker_is_killed_at_restart() {
    let mut cluster = Cluster::start(1, 1, "");
    let mut program = cluster.start_program("run");
    cluster.kill_daemon(0);
    run_shell(&format!("rm {}/workers/*.record", cluster.state_directory(0).display()));
    cluster.restart_daemon(0);
    wait_until("the program to lose its GPU", || !program.can_launch());
}

#[test]
fn corrupt_lease_file_drains_server() {
    for contents in ["", r#"{"version":1,"leases":[{"id":"#, r#"{"version":1,"leases":7}"#, "[]"] {
        let mut cluster = Cluster::start(1, 1, "");
        cluster.run_cli("gpu lease job");
        let mut program = cluster.start_program("run --lease job");
        cluster.kill_daemon(0);
        fs::write(cluster.state_directory(0).join("leases.json"), contents).unwrap();
        // The second start reads the file that the first one wrote.
        (0..2).for_each(|_| cluster.restart_daemon(0));
        cluster.assert_cli_fails("gpu lease second", "draining: corrupt lease file");
        assert!(program.can_launch());
        assert!(cluster.read_log().lines().any(|line| line.contains("]: error: ") && line.contains("is corrupt")));
        assert_eq!(fs::read_to_string(cluster.state_directory(0).join("leases.corrupt")).unwrap(), contents);

        cluster.run_cli("gpu undrain gpu0");
        wait_until("the program to lose its GPU", || !program.can_launch());
        cluster.run_cli("gpu lease second");
    }
}

#[test]
fn state_is_private() {
    let mut cluster = Cluster::start(1, 1, "");
    let directory = cluster.state_directory(0);
    fs::set_permissions(&directory, Permissions::from_mode(0o755)).unwrap();
    cluster.restart_daemon(0);
    cluster.run_cli("gpu lease job");
    for path in [directory.join("leases.json"), directory] {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{path:?}");
    }
}

#[test]
fn renamed_server_keeps_leases_and_programs() {
    for has_device_file in [true, false] {
        let mut cluster = Cluster::start(1, 1, "");
        cluster.run_cli("gpu lease job");
        let mut program = cluster.start_program("run --lease job");
        let device_file = cluster.state_directory(0).join("devices");
        wait_until("the device file", || device_file.exists());
        cluster.kill_daemon(0);
        if !has_device_file {
            fs::remove_file(device_file).unwrap();
        }
        cluster.edit_config(|text| text.replace("'gpu0'", "'renamed'"));
        cluster.restart_daemon(0);
        cluster.assert_cli_fails("gpu lease second", "insufficient capacity");
        assert!(program.can_launch());
        cluster.run_cli("gpu release job");
        assert!(!program.can_launch());
    }
}

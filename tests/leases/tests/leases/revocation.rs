//! Revoking the key of a client that is already connected.

use std::fs;
use std::time::{Duration, SystemTime};

use outboard_identity::{Certificate, Peer, Role};
use outboard_lease::LeaseClient;
use outboard_lease_tests::Cluster;
use outboard_protocol::lease::{Request, ServerStatus};
use outboard_protocol::{MessageHeader, decode, encode};
use outboard_test_support::wait_until;
use serde_json::Value;

#[test]
fn revoked_program_loses_gpu() {
    for restarts_daemon in [false, true] {
        let mut cluster = Cluster::start(1, 2, "");
        let identity = cluster.issue_tenant("ada");
        let mut revoked = ["run", "run --gpu-memory 1GiB"]
            .map(|arguments| cluster.start_program(&format!("{arguments} --identity {identity}")));
        let mut other = cluster.start_program("run");
        if restarts_daemon {
            cluster.restart_daemon(0);
        }
        cluster.run_cli(&format!("key revoke {identity}"));
        for program in &mut revoked {
            wait_until("the program to lose its GPU", || !program.can_launch());
        }
        assert!(other.can_launch());
    }
}

/// Stops the daemon, and removes from its worker records what release 0.1.0 did not store.
fn downgrade_worker_records(cluster: &mut Cluster) {
    cluster.kill_daemon(0);
    let paths = fs::read_dir(cluster.state_directory(0).join("workers")).unwrap().map(|entry| entry.unwrap().path());
    for path in paths.filter(|path| path.extension().unwrap() == "record") {
        let mut record: Value = decode(&fs::read(&path).unwrap()[size_of::<MessageHeader>()..]).unwrap();
        record[1].as_object_mut().unwrap().remove("client").unwrap();
        fs::write(path, encode(&record)).unwrap();
    }
}

#[test]
fn worker_of_first_release_obeys_revocation() {
    let mut cluster = Cluster::start(1, 1, "");
    let [before, after, other] = ["before", "after", "other"].map(|name| cluster.issue_tenant(name));
    let [mut before_program, mut after_program, mut other_program] =
        [&before, &after, &other].map(|identity| cluster.start_program(&format!("run --identity {identity}")));
    downgrade_worker_records(&mut cluster);
    cluster.run_cli(&format!("key revoke {before}"));
    cluster.restart_daemon(0);
    wait_until("the key revoked before the upgrade", || !before_program.can_launch());
    assert!(after_program.can_launch());
    cluster.run_cli(&format!("key revoke {after}"));
    wait_until("the key revoked after the upgrade", || !after_program.can_launch());
    assert!(other_program.can_launch());
    cluster.kill_daemon(0);
    cluster.run_cli(&format!("key revoke {}", "0".repeat(64)));
    cluster.restart_daemon(0);
    wait_until("the key of an unknown holder", || !other_program.can_launch());
}

#[test]
fn revocation_ends_idle_leases() {
    let cluster = Cluster::start(1, 2, "");
    let identity = cluster.issue_tenant("ada");
    cluster.run_cli(&format!("gpu lease revoked --identity {identity}"));
    cluster.run_cli("gpu lease other");
    cluster.run_cli(&format!("key revoke {identity}"));
    wait_until("the end of the lease", || cluster.list_leases().len() == 1);
    assert_eq!(cluster.list_leases()[0].1.holder, "other");
}

#[test]
fn revocation_applies_despite_unknown_key() {
    let cluster = Cluster::start(1, 1, "");
    let identity = cluster.issue_tenant("ada");
    let mut program = cluster.start_program(&format!("run --identity {identity}"));
    let fingerprint = Certificate::load(identity.as_ref()).unwrap().fingerprint;
    let text = format!("future_key = 1\n{}[[revoked]]\nkey = '{fingerprint}'\n", cluster.file.text);
    fs::write(&cluster.file.path, text).unwrap();
    wait_until("the program to lose its GPU", || !program.can_launch());
}

#[test]
fn revocation_closes_lease_connection() {
    let cluster = Cluster::start(1, 1, "");
    let servers = cluster.load_servers(Role::Tenant);
    let mut client = LeaseClient::open(&servers.addresses[0], &servers.tls).unwrap();
    cluster.run_cli(&format!("key revoke {}", cluster.file.keys().tenant_path().display()));
    wait_until("a refusal", || client.send_request::<ServerStatus>(&Request::GetStatus).is_err());
}

#[test]
fn key_of_removed_vm_grants_nothing() {
    let vm_config = "[[vm]]\nname = 'vm'\nhost = 'host'\nimage = 'i'\n";
    let mut cluster = Cluster::start(1, 1, vm_config);
    let (peer, path) = (Peer::for_vm("vm".parse().unwrap()), cluster.temp_path("vm.pem"));
    cluster.file.keys().issue_identity(&peer, SystemTime::now() + Duration::from_secs(3600), &path).unwrap();
    cluster.edit_config(|text| text.replace(vm_config, ""));
    for (command, operands) in [("run", "./demo"), ("gpu lease", "job"), ("gpu list", "gpu0")] {
        let arguments = format!("{command} --identity {} {operands}", path.display());
        cluster.assert_cli_fails(&arguments, "not in the server's cluster file");
    }
}

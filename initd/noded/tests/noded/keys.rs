//! Renewing and revoking certificates, and the support bundle.

use std::fs;
use std::io::Write;
use std::process::Command;
use std::time::{Duration, SystemTime};

use outboard_appliance::control::Request;
use outboard_identity::{Authority, Certificate, Role};
use outboard_test_support::wait_until;

use crate::machine::Machine;
use crate::monitor::Monitor;
use crate::sandbox::{assert_contains, build_cluster_text, combine_output, run_in_sandbox};

#[test]
fn apply_renews_expiring_certificates() {
    run_in_sandbox(|sandbox| {
        sandbox.write_config(&build_cluster_text(1));
        let (keys, name) = (sandbox.keys(), "n1".parse().unwrap());
        let authority = Authority::load(&keys.authority_path()).unwrap();
        let tomorrow = SystemTime::now() + Duration::from_secs(86400);
        fs::remove_file(keys.reader_path()).unwrap();
        let (node_path, temporary_path) = (keys.node_path(&name), keys.dir().join("reader-temporary.pem"));
        for (role, path) in
            [(Role::Node, &node_path), (Role::Reader, &keys.reader_path()), (Role::Reader, &temporary_path)]
        {
            authority.issue_until(&name, role, tomorrow).unwrap().save(path).unwrap();
        }
        let fingerprint = Certificate::load(&node_path).unwrap().fingerprint;
        let mut node = Machine::flash(sandbox, 1);
        node.start();
        sandbox.wait_for_output("status n1", "outboard key renew");

        assert_contains(&sandbox.run("config apply"), "n1: renewed until");
        sandbox.wait_for_status("n1", "health", "ok");
        for path in [node_path, keys.reader_path(), node.root.join("run/outboard/keys/nodes/n1.pem")] {
            assert!(!Certificate::load(&path).unwrap().needs_renewal(), "{}", path.display());
        }
        assert!(Certificate::load(&temporary_path).unwrap().needs_renewal());
        assert_eq!(sandbox.run("key renew"), "No other certificate needs renewal.\n");
        node.start();
        sandbox.wait_for_status("n1", "health", "ok");
        assert_contains(&sandbox.run("key list --nodes"), &fingerprint);
    });
}

#[test]
fn revoked_client_is_disconnected() {
    run_in_sandbox(|sandbox| {
        sandbox.write_config(&build_cluster_text(1));
        let _node = Machine::boot(sandbox, 1);
        let mut monitor = Monitor::start(sandbox, "reader");
        sandbox.run("key revoke keys/reader.pem");
        sandbox.run("config apply");
        wait_until("the client is disconnected", || monitor.has_exited());
        sandbox.run_expecting_failure("status n1 --identity keys/reader.pem", "this identity's key is revoked");
    });
}

#[test]
fn revoked_peer_is_dropped() {
    run_in_sandbox(|sandbox| {
        sandbox.write_config(&build_cluster_text(2));
        let _nodes = [1, 2].map(|number| Machine::boot(sandbox, number));
        let has_peer = || sandbox.run("fabric n1 --json").contains("\"n2\"");
        wait_until("n2 is a peer", has_peer);
        let fingerprint = Certificate::load(&sandbox.keys().node_path(&"n2".parse().unwrap())).unwrap().fingerprint;
        sandbox.run(&format!("key revoke {fingerprint}"));
        let output = sandbox.run_expecting_failure("config apply", "the peer's key is revoked");
        assert_contains(&output, "n1: config 1 is active");
        wait_until("n2 is dropped", || !has_peer());
    });
}

/// Restarts `noded` once it has asked the mock of `initd` for a reboot.
fn complete_reboot(node: &mut Machine) {
    wait_until("the node reboots", || node.has_initd_request(&Request::Reboot));
    node.start();
}

#[test]
fn rotation_replaces_every_key() {
    run_in_sandbox(|sandbox| {
        sandbox.write_config(&build_cluster_text(1));
        let mut node = Machine::boot(sandbox, 1);
        sandbox.run("key reader bob --days 5");
        fs::copy(sandbox.keys().admin_path(), sandbox.dir.path().join("old-admin.pem")).unwrap();
        sandbox.run_expecting_failure("key rotate-root", "pass --yes");
        std::thread::scope(|scope| {
            scope.spawn(|| sandbox.run("key rotate-root --yes"));
            complete_reboot(&mut node);
        });
        sandbox.run("config apply");
        sandbox.run("status n1 --identity keys/reader-bob.pem");
        assert!(Certificate::load(&sandbox.keys().dir().join("reader-bob.pem")).unwrap().needs_renewal());
        sandbox.run_expecting_failure("status n1 --identity old-admin.pem", "different clusters");
    });
}

#[test]
fn key_replacement_is_redone_after_power_failure() {
    run_in_sandbox(|sandbox| {
        sandbox.write_config(&build_cluster_text(1));
        let mut node = Machine::boot(sandbox, 1);
        fs::remove_dir_all(sandbox.keys().dir()).unwrap();
        sandbox.run("key recover-root --yes");
        let new_key = sandbox.keys().node_path(&"n1".parse().unwrap());
        fs::copy(new_key, node.root.join("var/lib/outboard/pending-key.pem")).unwrap();
        fs::write(node.root.join("boot/keys/nodes/n1.pem"), "").unwrap();
        node.start();
        sandbox.wait_for_status("n1", "health", "ok");
    });
}

#[test]
fn support_bundle_has_no_secrets() {
    run_in_sandbox(|sandbox| {
        let service = "# hunter-1\n[[service]]\nname = 'sm'\ncommand = ['/sm']\nenv = { KEY = 'hunter-2' }\n";
        sandbox.write_config(&(build_cluster_text(1) + service));
        let mut node = Machine::boot(sandbox, 1);
        let key_file = node.read_file("boot/keys/nodes/n1.pem");
        let key_lines: Vec<_> = key_file.lines().skip(1).take_while(|line| !line.contains("CERTIFICATE")).collect();
        for (number, line) in key_lines.iter().chain(&["password=hunter-3", "using hunter-2", "no port"]).enumerate() {
            // Unlike /dev/kmsg, a FIFO would merge records that are written before the reader runs.
            node.kmsg.write_all(format!("30,{number},5,-;sm: {line}\n").as_bytes()).unwrap();
            sandbox.wait_for_output("logs n1", line);
        }

        sandbox.run("support --out bundle.tar.gz");
        let tar_output = Command::new("tar").arg("-xzOf").arg(sandbox.dir.path().join("bundle.tar.gz")).output();
        let bundle = combine_output(&tar_output.unwrap());
        for expected in ["sm: no port", "10.0.0.11/24", "\"KEY\"", "n1 (node)"] {
            assert_contains(&bundle, expected);
        }
        for secret in key_lines.into_iter().chain(["hunter", "Usage:"]) {
            assert!(!bundle.contains(secret), "{secret} is in:\n{bundle}");
        }
    });
}

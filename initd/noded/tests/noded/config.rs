//! Applying, rolling back and replicating the cluster file.

use std::fs;

use outboard_appliance::control::Request;
use outboard_identity::Certificate;
use outboard_test_support::wait_until;
use serde_json::{Value, json};

use crate::machine::Machine;
use crate::sandbox::{NODE1, Sandbox, assert_contains, build_cluster_text, run_in_sandbox};

const VM: &str = "[[vm]]\nname = 'v'\nhost = 'n1'\nimage = 'i'\n";

/// Runs `test` on nodes that have the role "both" and have committed config 1, whose text it also gets.
fn run_with_nodes<const N: usize>(test: impl FnOnce(&Sandbox, [Machine; N], String)) {
    run_in_sandbox(|sandbox| {
        let text = build_cluster_text(N.try_into().unwrap()).replace("gpu-server", "both");
        sandbox.write_config(&text);
        let nodes = std::array::from_fn(|index| Machine::boot(sandbox, (index + 1).try_into().unwrap()));
        sandbox.run("config apply");
        test(sandbox, nodes, text);
    });
}

fn add_cluster_key(text: &str, line: &str) -> String {
    text.replace("name = 'lab'\n", &format!("name = 'lab'\n{line}\n"))
}

#[test]
fn address_change_is_committed() {
    run_with_nodes(|sandbox, [node], text| {
        let moved = text.replace(".11/", ".21/");
        sandbox.write_config(&moved);
        sandbox.run_expecting_failure("config diff --at n1=10.0.0.11", "10.0.0.21");
        assert_contains(&sandbox.run("config apply --at n1=10.0.0.11"), "config 2 is active");
        assert_contains(&sandbox.run("config apply"), "has config 2 already");
        sandbox.run("config diff");
        assert_eq!(node.read_file("boot/cluster.toml"), moved);
    });
}

#[test]
fn port_change_restarts_gpu_server() {
    run_with_nodes(|sandbox, [node], text| {
        for (index, line) in ["gpu_port = 7000", "gpu_port = 7000\nmetrics_port = 7001"].into_iter().enumerate() {
            sandbox.write_config(&format!("{text}{line}\n"));
            sandbox.run("config apply");
            assert_eq!(sandbox.get_status("n1")["services"][0]["restarts"], index + 1);
        }
        assert!(node.has_initd_request(&Request::Restart { service: "gpu-serverd".into() }));
    });
}

#[test]
fn unreachable_node_rolls_back() {
    run_with_nodes(|sandbox, [node], text| {
        sandbox
            .write_file("bad.toml", &add_cluster_key(&text.replace("10.0.0.11/", "10.9.9.9/"), "rollback_seconds = 5"));
        sandbox.run_expecting_failure("config apply bad.toml", "rolled back");
        sandbox.wait_for_status("n1", "config_number", 1);
        assert_eq!(node.read_file("run/outboard/cluster.toml"), text);
        assert_contains(&sandbox.run(&format!("bus n1 -- busctl get-property {NODE1} CodedProblems")), "1 \"config\"");
        assert_contains(&sandbox.run("config apply"), "has config 1 already");
        assert_eq!(sandbox.get_status("n1")["health"], "ok");
    });
}

#[test]
fn invalid_boot_file_is_reported() {
    run_with_nodes(|sandbox, [mut node], text| {
        fs::write(node.root.join("boot/cluster.toml"), text.replace("role", "roel")).unwrap();
        node.start();
        sandbox.wait_for_output("status n1", "line 5: node.roel");
        assert_eq!(sandbox.run("config get n1"), text);
    });
}

#[test]
fn offline_node_adopts_config() {
    run_in_sandbox(|sandbox| {
        sandbox.write_config(&build_cluster_text(2));
        let (_first, mut second) = (Machine::boot(sandbox, 1), Machine::flash(sandbox, 2));
        let changed = add_cluster_key(&build_cluster_text(2), "dns = ['10.0.0.1']").replace(".12/", ".22/");
        sandbox.write_config(&changed);
        sandbox.run_expecting_failure("config apply", "n1: config 1 is active");

        second.start();
        wait_until("n2 commits the config", || second.read_file("boot/cluster.toml") == changed);
        assert_eq!(second.read_file("run/resolv.conf"), "nameserver 10.0.0.1\n");
    });
}

#[test]
fn old_address_is_learned_from_peer() {
    run_with_nodes(|sandbox, [_first, _second], text| {
        sandbox.write_config(&text.replace(".12/", ".32/"));
        assert_contains(&sandbox.run("config apply"), "n2: config 2 is active");
    });
}

#[test]
fn concurrent_applies_keep_revocation() {
    run_with_nodes(|sandbox, [mut first, mut second], text| {
        sandbox.run("key admin former");
        second.stop();
        sandbox.write_config(&add_cluster_key(&text, "dns = ['10.0.0.1']"));
        sandbox.run_expecting_failure("config apply --identity keys/admin-former.pem", "n1: config 2 is active");
        first.stop();
        second.start();
        sandbox.wait_for_status("n2", "health", "ok");
        // An operator on another machine has no record of the first apply.
        fs::remove_file(sandbox.keys().dir().join("applied.json")).unwrap();
        sandbox.run("key revoke --name former");
        sandbox.run_expecting_failure("config apply", "n2: config 2 is active");

        first.start();
        wait_until("n1 commits the config", || first.read_file("boot/cluster.toml") == sandbox.read_config());
        sandbox.run_expecting_failure("status n1 --identity keys/admin-former.pem", "key is revoked");
        let fingerprint = Certificate::load(&sandbox.keys().dir().join("admin-former.pem")).unwrap().fingerprint;
        assert_eq!(first.read_file("run/outboard/keys/revoked.txt").trim(), fingerprint);
    });
}

#[test]
fn stale_file_is_rejected() {
    run_with_nodes(|sandbox, [_node], text| {
        sandbox.write_config(&add_cluster_key(&text, "dns = ['10.0.0.1']"));
        sandbox.run("config apply");
        for stale_text in [text.clone(), format!("{text}gpu_port = 7000\n")] {
            sandbox.write_file("old.toml", &stale_text);
            sandbox.run_expecting_failure("config apply old.toml --yes", "would undo the changes");
        }
        assert_contains(&sandbox.run("config apply old.toml --force"), "config 3 is active");
    });
}

#[test]
fn revocation_cannot_be_removed() {
    run_with_nodes(|sandbox, [_node], text| {
        sandbox.run("key revoke keys/reader.pem");
        sandbox.run("config apply");
        sandbox.write_config(&text);
        sandbox.run_expecting_failure("config apply --yes --force", "a revocation is permanent");
    });
}

#[test]
fn vm_removal_needs_confirmation() {
    run_with_nodes(|sandbox, [_node], text| {
        sandbox.write_config(&format!("{text}{VM}"));
        assert_contains(&sandbox.run("config apply"), "- add VM v on n1");
        sandbox.write_config(&format!("{text}# no VM\n"));
        sandbox.run_expecting_failure("config apply", "pass --yes");
        assert_contains(&sandbox.run("config apply --dry-run"), "! remove VM v");
        assert_eq!(sandbox.get_status("n1")["config_number"], 2);
        assert_contains(&sandbox.run("config apply --yes"), "config 3 is active");
    });
}

#[test]
fn vm_removal_revokes_its_key() {
    run_with_nodes(|sandbox, [node], text| {
        sandbox.write_config(&format!("{text}{VM}"));
        sandbox.run("config apply");
        sandbox.run("key tenant v");
        let fingerprint = Certificate::load(&sandbox.keys().dir().join("tenant-v.pem")).unwrap().fingerprint;
        sandbox.write_config(&text);
        sandbox.run("config apply --yes");
        assert_contains(&node.read_file("run/outboard/cluster.toml"), &fingerprint);
        sandbox.run("config diff");
    });
}

#[test]
fn vm_cannot_take_tenant_name() {
    run_with_nodes(|sandbox, [_node], text| {
        sandbox.run("key tenant v");
        sandbox.write_config(&format!("{text}{VM}"));
        sandbox.run_expecting_failure("config apply --yes", "has the name of a tenant");
    });
}

#[test]
fn smaller_disk_is_rejected() {
    run_with_nodes(|sandbox, [_node], text| {
        sandbox.write_config(&format!("{text}{VM}"));
        sandbox.run("config apply");
        sandbox.write_config(&format!("{text}{VM}disk = '8GiB'\n"));
        sandbox.run_expecting_failure("config apply --yes", "cannot shrink from 32GiB to 8GiB");
    });
}

#[test]
fn rollback_keeps_revocations() {
    run_with_nodes(|sandbox, [node], text| {
        sandbox.write_config(&add_cluster_key(&text, "dns = ['10.0.0.1']"));
        sandbox.run("key revoke keys/reader.pem");
        sandbox.run("config apply");
        assert_contains(&sandbox.run("config rollback --yes"), "config 3 is active");
        assert!(sandbox.read_config().starts_with(&text) && sandbox.read_config().contains("reader (reader)"));
        assert_eq!(node.read_file("boot/cluster.toml"), sandbox.read_config());
        assert_eq!(sandbox.run("config get n1 --number 1"), text);
        let history: Value = serde_json::from_str(&sandbox.run("config history --json")).unwrap();
        assert_eq!((&history[3]["number"], &history[3]["signer"]), (&json!(3), &json!("admin")));
        assert_eq!(history[3]["changes"], json!(["change the cluster's dns"]));
    });
}

#[test]
fn rollback_keeps_unapplied_edits() {
    run_with_nodes(|sandbox, [_node], text| {
        sandbox.write_config(&format!("{text}# unapplied\n"));
        sandbox.run_expecting_failure("config rollback 1 --yes", "never applied");
        assert!(sandbox.read_config().ends_with("# unapplied\n"));
    });
}

#[test]
fn removed_node_gets_config() {
    run_with_nodes(|sandbox, [_first, second, mut third], _| {
        third.stop();
        let text = build_cluster_text(1).replace("gpu-server", "both");
        sandbox.write_config(&text);
        assert_contains(&sandbox.run("config apply --yes"), "n2: removed from the cluster");
        assert_eq!(second.read_file("run/outboard/cluster.toml"), text);
        third.start();
        wait_until("n3 commits its removal", || third.read_file("boot/cluster.toml") == text);
    });
}

#[test]
fn rename_replaces_node_key() {
    run_with_nodes(|sandbox, [mut node], text| {
        sandbox.write_config(&format!("{text}{VM}"));
        sandbox.run("config apply");
        sandbox.write_config(&sandbox.read_config().replace("'n1'", "'n9'"));
        assert_contains(&sandbox.run("config apply --yes"), "n1: renamed to n9");
        sandbox.wait_for_status("n9", "health", "ok");
        assert!(node.has_initd_request(&Request::Configured { node: "n9".into() }));
        node.start();
        sandbox.wait_for_status("n9", "health", "ok");
        assert_eq!(node.read_file("boot/keys/nodes/n1.pem"), "");
        assert_contains(&sandbox.run("config apply"), "n9: has config 3 already");
    });
}

#[test]
fn interrupted_rename_is_completed() {
    run_with_nodes(|sandbox, [_first, second], _| {
        // A directory at this path makes the key replacement fail, after the config is committed.
        let obstacle = second.root.join("var/lib/outboard/pending-key.pem");
        fs::create_dir(&obstacle).unwrap();
        sandbox.run_expecting_failure("node rename n2 n9 --yes", "run the command again");
        fs::remove_dir(&obstacle).unwrap();
        assert_contains(&sandbox.run("node rename n2 n9 --yes"), "n2: renamed to n9");
        assert_contains(&second.read_file("run/outboard/cluster.toml"), "n2 (node)");
    });
}

#[test]
fn removed_node_is_revoked_and_wiped() {
    run_with_nodes(|sandbox, [first, second], text| {
        sandbox.write_config(&text.replace("both", "gpu-server"));
        sandbox.run_expecting_failure("node remove n2 --wipe", "pass --yes");
        sandbox.run("node remove n2 --wipe --yes");
        assert_contains(&first.read_file("run/outboard/cluster.toml"), "n2 (node)");
        wait_until("n2 is wiped", || second.has_initd_request(&Request::Wipe { power_off: true }));
    });
}

#[test]
fn impossible_rename_changes_nothing() {
    run_with_nodes(|sandbox, [first, _second], text| {
        sandbox.write_config(&text.replace("'n2'", "'n9'").replace(".12/", ".19/"));
        sandbox.run_expecting_failure("config apply --yes", "first only rename n2 to n9");
        fs::remove_file(sandbox.keys().authority_path()).unwrap();
        sandbox.write_config(&text.replace("'n2'", "'n9'"));
        sandbox.run_expecting_failure("config apply --yes", "outboard key node n9");
        assert_eq!(first.read_file("run/outboard/cluster.toml"), text);
    });
}

#[test]
fn replacing_every_node_needs_confirmation() {
    run_with_nodes(|sandbox, [_node], text| {
        sandbox.write_config(&text.replace("'n1'", "'n9'").replace("00:01", "00:09"));
        assert_contains(&sandbox.run_expecting_failure("config apply", "pass --yes"), "! remove node n1");
    });
}

//! A node's status, log and D-Bus interface, as each role sees them through the gateway.

use std::fs;
use std::io::Write;
use std::net::TcpStream;
use std::process::Command;

use outboard_appliance::control::Request;
use outboard_identity::{Authority, Role};
use outboard_test_support::wait_until;

use crate::machine::Machine;
use crate::monitor::Monitor;
use crate::sandbox::{NODE1, Sandbox, assert_contains, build_cluster_text, combine_output, run_in_sandbox};

fn run_with_node(test: impl FnOnce(&Sandbox, &mut Machine)) {
    run_in_sandbox(|sandbox| {
        sandbox.write_config(&build_cluster_text(1));
        test(sandbox, &mut Machine::boot(sandbox, 1));
    });
}

#[test]
fn boot_applies_flashed_config() {
    run_with_node(|sandbox, node| {
        assert!(node.has_initd_request(&Request::Configured { node: "n1".into() }));
        assert_eq!(node.read_file("run/outboard/cluster.toml"), build_cluster_text(1));
        for port in ["dev/ttyS0", "dev/ttyS1"] {
            wait_until("the console shows the status", || node.read_file(port).contains("health: ok"));
        }
        sandbox.wait_for_output("status n1", "link lan: ethernet 02:00:00:00:00:01, up, MTU 1500  10.0.0.11/24");
    });
}

#[test]
fn reader_can_scrape_metrics() {
    run_in_sandbox(|sandbox| {
        sandbox.write_config(&(build_cluster_text(1) + "node_metrics_port = 7473\n"));
        let _node = Machine::boot(sandbox, 1);
        let request = "printf 'GET /metrics HTTP/1.0\\r\\n\\r\\n' |
            openssl s_client -quiet -connect 10.0.0.11:7473 -cert keys/reader.pem -key keys/reader.pem";
        let scrape =
            || combine_output(&Command::new("sh").args(["-c", request]).current_dir(&sandbox.dir).output().unwrap());
        wait_until("the node serves metrics", || scrape().contains("outboard_node_problems{node=\"n1\""));
        let text = scrape();
        for name in ["node_cpu_seconds_total{", "node_memory_available_bytes", "service_restarts_total{service="] {
            assert_contains(&text, &format!("\noutboard_{name}"));
        }
    });
}

#[test]
fn logs_filter_by_source() {
    run_with_node(|sandbox, node| {
        node.kmsg.write_all(b"27,0,5,-;opensm: no port\n").unwrap();
        sandbox.wait_for_output("logs n1", "opensm: error: no port");
        assert_eq!(sandbox.run("logs n1 --source gpu-serverd"), "");
        sandbox.run_expecting_failure("logs n1 --source gpu-server", "it has kernel, initd, gpu-serverd");
    });
}

#[test]
fn standard_tools_can_read() {
    run_with_node(|sandbox, _| {
        let run_as_reader = |command: String| sandbox.run(&format!("bus n1 --identity keys/reader.pem -- {command}"));
        let members = run_as_reader(format!("busctl introspect {NODE1}"));
        for method in ["GetConfig", "GetConfigHistory", "GetRevocations"] {
            let reply = run_as_reader(format!("busctl call {NODE1} {method}"));
            let declaration = members.lines().find(|line| line.starts_with(&format!(".{method} "))).unwrap();
            assert_eq!(declaration.split_whitespace().nth(3), reply.split(' ').next());
        }
        assert_eq!(run_as_reader(format!("busctl get-property {NODE1} Name")), "s \"n1\"\n");
        let gdbus = "gdbus call --system -d org.outboard.Node1 -o /org/outboard -m";
        let objects = run_as_reader(format!("{gdbus} org.freedesktop.DBus.ObjectManager.GetManagedObjects"));
        assert_contains(&objects, "10.0.0.11/24");
    });
}

#[test]
fn busctl_tree_prints_no_errors() {
    run_in_sandbox(|sandbox| {
        sandbox.write_config(&build_cluster_text(2));
        let _nodes = [1, 2].map(|number| Machine::boot(sandbox, number));
        let command = "bus n1 -- busctl tree --list org.outboard.Node1";
        sandbox.wait_for_output(command, "peers/n2");
        let objects = ["Fabric1", "Fabric1/peers", "Fabric1/peers/n2", "Node1", "Upgrade1"];
        let expected: String = objects.map(|object| format!("/org/outboard/{object}\n")).concat();
        wait_until("the tree has only paths", || sandbox.run(command) == format!("/\n/org\n/org/outboard\n{expected}"));
        assert_contains(
            &sandbox.run("bus n1 -- busctl introspect org.outboard.Node1 /org/outboard/Fabric1"),
            ".GetPeers",
        );
    });
}

#[test]
fn only_admin_can_reboot() {
    run_with_node(|sandbox, node| {
        sandbox.run_expecting_failure(
            &format!("bus n1 --identity keys/reader.pem -- busctl call {NODE1} Reboot"),
            "denied",
        );
        sandbox.run_expecting_failure("reboot n1 --identity keys/reader.pem", "reader may not call Reboot");
        let output = sandbox.run_expecting_failure("logs n1 --identity keys/tenant.pem", "tenant may not");
        assert_eq!(output.matches("tenant may not").count(), 1);
        assert!(!node.has_initd_request(&Request::Reboot));
        sandbox.run("reboot n1");
        wait_until("the node reboots", || node.has_initd_request(&Request::Reboot));
    });
}

#[test]
fn unauthenticated_client_is_rejected() {
    run_with_node(|sandbox, _| {
        // This identity trusts the node's root, so that the node is the one to reject the handshake.
        let name = "lab".parse().unwrap();
        let foreign_admin = Authority::generate(&name).unwrap().issue(&name, Role::Admin).unwrap().to_pem();
        let root = fs::read_to_string(sandbox.keys().root_certificate_path()).unwrap();
        sandbox.write_file("foreign.pem", &(foreign_admin + &root));
        sandbox.run_expecting_failure("reboot n1 --identity foreign.pem", "different clusters");
        let plaintext =
            Command::new("gdbus").args(["introspect", "-a", "tcp:host=10.0.0.11,port=7471", "-o", "/"]).output();
        assert_contains(&combine_output(&plaintext.unwrap()), "Error connecting");
    });
}

#[test]
fn idle_connections_do_not_block_clients() {
    run_with_node(|sandbox, _| {
        let _idle_connections: Vec<_> = (0..200).map(|_| TcpStream::connect("10.0.0.11:7471").unwrap()).collect();
        assert_eq!(sandbox.get_status("n1")["reachable"], true);
    });
}

#[test]
fn apply_emits_signal() {
    run_with_node(|sandbox, _| {
        let monitor = Monitor::start(sandbox, "admin");
        sandbox.run("config apply");
        monitor.wait_for_output("ConfigChanged (uint64 1, 'confirmed')");
    });
}

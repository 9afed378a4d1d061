//! Stock D-Bus tools against a node, and the node's access control.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    process::Command,
    time::Duration,
};

use outboard_lab::{Lab, config::NODE_ADDRESS, wait_for};
use outboard_test_support::{run_expecting_failure, run_expecting_success};
use serde_json::Value;

const BUSCTL_TARGET: &str = "org.outboard.Node1 /org/outboard/Node1 org.outboard.Node1";
const GDBUS_TARGET: &str = "--system --dest org.outboard.Node1 --object-path /org/outboard/Node1";
const CONTROL_PORT: u16 = 7471;

/// Returns a command that runs `command_line` with the node's bus as its system bus, and the identity of `role`.
fn create_bus_command(lab: &Lab, role: &str, command_line: &str) -> Command {
    lab.outboard_command(&format!("bus --identity keys/{role}.pem n1 -- {command_line}"))
}

pub fn check_stock_tools(lab: &Lab) {
    let run_as_admin = |line: String| run_expecting_success(&mut create_bus_command(lab, "admin", &line));
    assert!(run_as_admin(format!("busctl introspect {BUSCTL_TARGET}")).contains(".RestartService"));
    assert!(run_as_admin(format!("gdbus introspect {GDBUS_TARGET}")).contains("ConfigChanged("));
    assert_eq!(run_as_admin(format!("busctl get-property {BUSCTL_TARGET} Name")).trim(), "s \"n1\"");
    let call_method = |method: &str| run_as_admin(format!("gdbus call {GDBUS_TARGET} --method {method}"));
    assert_eq!(call_method("org.freedesktop.DBus.Properties.Get org.outboard.Node1 Name").trim(), "(<'n1'>,)");
    assert!(call_method("org.outboard.Node1.GetConfig").contains("rollback_seconds"));

    let socket_directory = tempfile::tempdir().unwrap();
    let socket = socket_directory.path().join("bus");
    let _relay = lab.spawn("relay", lab.outboard_command("bus n1 --socket").arg(&socket));
    wait_for("the relay's socket", || socket.metadata().map_err(|error| error.to_string()));
    let start_monitor = |program: &str, arguments: &str| {
        let mut monitor = Command::new(program);
        monitor.args(arguments.split(' ')).env("DBUS_SYSTEM_BUS_ADDRESS", format!("unix:path={}", socket.display()));
        lab.spawn(program, &mut monitor)
    };
    let mut gdbus = start_monitor("gdbus", &format!("monitor {GDBUS_TARGET}"));
    let mut busctl = start_monitor("busctl", "monitor org.outboard.Node1");
    gdbus.log.expect_line("is owned by");
    busctl.log.expect_line("Monitoring bus message stream");
    run_as_admin(format!("busctl call {BUSCTL_TARGET} RestartService s gpu-serverd"));
    gdbus.log.expect_line("PropertiesChanged");
    busctl.log.expect_line("Member=PropertiesChanged");
    wait_for("gpu-serverd to restart", || {
        let services = lab.wait_until_healthy()["services"].take();
        let has_restarted = |service: &Value| service["name"] == "gpu-serverd" && service["restarts"] == 1;
        if services.as_array().unwrap().iter().any(has_restarted) { Ok(()) } else { Err(services.to_string()) }
    });
}

pub fn check_access_control(lab: &Lab) {
    let status_before = lab.wait_until_healthy();
    let get_name = format!("busctl get-property {BUSCTL_TARGET} Name");
    assert!(run_expecting_success(&mut create_bus_command(lab, "reader", &get_name)).contains("n1"));
    for method in ["Reboot", "RestartService gpu-serverd"] {
        let call = format!("gdbus call {GDBUS_TARGET} --method org.outboard.Node1.{method}");
        run_expecting_failure(&mut create_bus_command(lab, "reader", &call), "AccessDenied");
    }
    fs::write(lab.directory.join("by-reader.toml"), format!("# changed\n{}", lab.read_config())).unwrap();
    run_expecting_failure(
        &mut lab.outboard_command("config apply --identity keys/reader.pem by-reader.toml"),
        "reader",
    );

    let foreign_identity = Lab::new("other-cluster", &[]).directory.join("keys/admin.pem");
    run_expecting_failure(lab.outboard_command("status --identity").arg(&foreign_identity), "cluster");
    // That client rejects the node's certificate too. openssl does not, so here the refusal is the node's.
    for certificate_args in [vec![], vec!["-cert".into(), foreign_identity]] {
        let mut client = Command::new("openssl");
        client.args(["s_client", "-ign_eof", "-connect", &format!("{NODE_ADDRESS}:{CONTROL_PORT}")]);
        run_expecting_failure(client.args(certificate_args), "alert");
    }
    let mut plain_stream = TcpStream::connect((NODE_ADDRESS, CONTROL_PORT)).unwrap();
    plain_stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    plain_stream.write_all(b"\0AUTH EXTERNAL 30\r\n").unwrap();
    let mut reply = Vec::new();
    let _ = plain_stream.read_to_end(&mut reply);
    assert!(!reply.starts_with(b"OK") && !reply.starts_with(b"REJECTED"), "the bus replied without TLS");

    let status_after = lab.wait_until_healthy();
    for key in ["boot_id", "config_number", "services"] {
        assert!(!status_before[key].is_null());
        assert_eq!(status_before[key], status_after[key], "{key} changed");
    }
}

//! The `org.outboard.Gpu1` interface, and the GPU faults that it reports.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;

use outboard_test_support::{get_repository_path, isolated_command, run_expecting_failure, wait_until};

use crate::bus::BusCluster;
use crate::waiting::Waiter;

fn lease_whole_gpu(bus: &BusCluster, holder: &str) -> Result<String, String> {
    bus.call_method(&format!("Lease ssa(ts)uu tenant {holder} 1 0  1 60"))
}

#[test]
fn methods_control_leases_and_drains() {
    let bus = BusCluster::start(1);
    let (_monitor, mut signals) = bus.monitor_signals();
    lease_whole_gpu(&bus, "job").unwrap();
    assert!(bus.get_property("Leases").contains("\"job\""));
    bus.call_method("Renew ss tenant job").unwrap();
    bus.call_method("Drain sub  60 false").unwrap();
    assert_eq!(bus.get_property("Drains").trim(), r#"a(sss) 1 "" "draining" "1 lease""#);
    bus.call_method("Release ss tenant job").unwrap();
    wait_until("the drain", || bus.get_property("Drains").contains("drained"));
    for signal in ["LeaseGranted", "LeaseEnded", "'drained'"] {
        assert!(signals.any(|line| line.contains(signal)), "{signal}");
    }
    bus.call_method("Undrain s ").unwrap();
    assert_eq!(bus.get_property("Drains").trim(), "a(sss) 0");
}

#[test]
fn faulty_gpu_gets_no_work_until_it_recovers() {
    let bus = BusCluster::start(3);
    let cluster = &bus.cluster;
    cluster.set_gpu_fault(0, 0, "hang");
    cluster.set_gpu_fault(0, 1, "lost");
    wait_until("two faults", || bus.get_property("Faults").starts_with("a(ss) 2"));
    let gpus = cluster.run_cli_json("gpu list");
    assert_eq!([&gpus[0]["closed"], &gpus[1]["closed"]], ["not responding", "fallen off the bus"]);
    assert!(cluster.run_cli("run -- ./demo").contains("549756338176"));
    wait_until("the healthy GPU to be idle", || cluster.run_cli_json("gpu list")[2]["used"] == 0);
    assert!(lease_whole_gpu(&bus, "first").unwrap().contains(gpus[2]["uuid"].as_str().unwrap()));
    assert!(lease_whole_gpu(&bus, "second").unwrap_err().contains("GPU unavailable (not responding)"));
    assert!(cluster.run_cli("run --lease first -- ./demo").contains("549756338176"));

    cluster.set_gpu_fault(0, 0, "");
    wait_until("the GPU to recover", || cluster.run_cli_json("gpu list")[0]["closed"].is_null());
}

#[test]
#[ignore = "needs root; run `make test-sharing-root`"]
fn packaged_policy_hides_leases_from_other_users() {
    // The default rules of a system bus, followed by the packaged policy.
    let config = format!(
        r#"<busconfig><listen>unix:tmpdir=/tmp</listen><policy context="default"><allow user="*"/>
        <allow send_destination="org.freedesktop.DBus"/><allow send_type="signal"/><allow receive_type="*"/>
        <allow send_requested_reply="true" send_type="method_return"/>
        <allow send_requested_reply="true" send_type="error"/></policy><include>{}</include></busconfig>"#,
        get_repository_path("lib/dbus/org.outboard.conf").display()
    );
    let config_file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&config_file, config).unwrap();
    let bus = BusCluster::start_with_config(1, &format!("--config-file={}", config_file.path().display()));
    fs::set_permissions(bus.cluster.temp_path(""), Permissions::from_mode(0o711)).unwrap();
    let (_monitor, mut signals) = bus.monitor_signals();
    lease_whole_gpu(&bus, "job").unwrap();
    assert!(signals.any(|line| line.contains("LeaseGranted")));

    let mut busctl = isolated_command("busctl");
    busctl.args(["--address", &bus.cluster.bus_address(), "get-property", "org.outboard.Gpu1", "/org/outboard/Gpu1"]);
    run_expecting_failure(busctl.args(["org.outboard.Gpu1", "Leases"]).uid(65534), "Leases on interface");
}

#[test]
fn method_kills_program() {
    let bus = BusCluster::start(1);
    let mut program = bus.cluster.start_program("run");
    let id = bus.cluster.run_cli_json("gpu programs")[0]["id"].clone();
    wait_until("the property", || {
        bus.get_property("Programs").starts_with(&format!(r#"a(ussasst) 1 {id} "tenant" """#))
    });
    bus.call_method(&format!("KillProgram u {id}")).unwrap();
    assert!(!program.can_launch());
    assert_eq!(bus.get_property("Programs").trim(), "a(ussasst) 0");
}

#[test]
fn method_cancels_queued_request() {
    let bus = BusCluster::start(1);
    lease_whole_gpu(&bus, "job").unwrap();
    let mut waiter = Waiter::start(&bus.cluster, "next --gpu-memory 1GiB", "position 1");
    let expected = r#"a(ssa(ts)t) 1 "tenant" "next" 1 1073741824 """#;
    wait_until("the property", || bus.get_property("Queue").starts_with(expected));
    assert!(bus.call_method("CancelWait ss tenant absent").unwrap_err().contains("is not queued"));
    bus.call_method("CancelWait ss tenant next").unwrap();
    waiter.wait_for_message("an admin has cancelled the request");
    assert_eq!(bus.get_property("Queue").trim(), "a(ssa(ts)t) 0");
}

#[test]
fn quotas_and_usage_are_reported() {
    let mut bus = BusCluster::start(1);
    bus.cluster.edit_config(|text| text + "[[tenant]]\nname = 'tenant'\nmax_gpus = 2\n");
    lease_whole_gpu(&bus, "job").unwrap();
    assert_eq!(bus.get_property("Quotas").trim(), r#"a(sxxxbtt) 1 "tenant" 2 -1 -1 false 1 85899345920"#);
    assert!(bus.call_method("GetUsage ts 0 holder").unwrap().contains(r#" 1 "tenant/job" 1 "#));
    assert!(bus.call_method("GetUsage ts 0 year").unwrap_err().contains("expected one of `tenant`"));
}

#[test]
fn methods_control_swap() {
    let mut bus = BusCluster::start(1);
    bus.cluster.edit_config(|text| text + "gpu_swap = '4GiB'\n");
    wait_until("the swap size", || bus.cluster.run_cli_json("gpu list")[0]["swappable"] == 4u64 << 30);
    bus.call_method("LeaseWithOptions ssa(ts)uuub tenant job 1 1073741824  1 60 2 true").unwrap();
    for (method, state) in [("Suspend", "suspended"), ("Resume", "resident")] {
        bus.call_method(&format!("{method} ss tenant job")).unwrap();
        assert!(bus.get_property("LeaseStates").contains(&format!(" 2 \"{state}\" ")));
    }
}

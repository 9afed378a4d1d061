//! `outboard verify` names planted faults. The machine is a sysfs model, with the simulated GPU and the modelled fabric.

use std::{fs, process::Command};

use outboard_config::{NewCluster, create_cluster};
use outboard_test_support::{
    NamespaceUser, SysfsModel, get_artifact_path, get_library_path_with_fabric, isolated_command,
    run_expecting_success, run_in_namespaces_as, wait_until,
};
use serde_json::Value;

/// A server at a non-loopback address of the test's network namespace. Its adapter is below its first GPU's switch.
struct Rack(SysfsModel);

impl Rack {
    fn start() -> Self {
        let model = SysfsModel::with_eight_gpus();
        model.add_rdma_device("modelled", 0);
        // The rate is so low that no load on the test machine can cause a finding about bandwidth.
        model.set_port_attribute("modelled", "rate", "0.001 Gb/sec (4X SDR)");
        let script = "ip link set lo up; ip address add 192.0.2.1 dev lo; mount --bind sys /sys";
        run_expecting_success(Command::new("sh").args(["-ec", script]).current_dir(model.root()));
        let config_path = create_cluster(&model.root().join("cluster"), &NewCluster::default()).unwrap();
        fs::write(&config_path, fs::read_to_string(&config_path).unwrap().replace("127.0.0.1", "192.0.2.1")).unwrap();

        let log_path = model.root().join("log");
        let mut server = isolated_command(get_artifact_path("dist/bin/gpu-serverd"));
        server.arg("--config").arg(config_path).env("LD_LIBRARY_PATH", get_library_path_with_fabric("build/sim"));
        server.env("OUTBOARD_SIM_GPUS", "1").env("DBUS_SYSTEM_BUS_ADDRESS", "unix:path=/nonexistent");
        #[expect(clippy::zombie_processes, reason = "the server ends with the PID namespace")]
        server.stderr(fs::File::create(&log_path).unwrap()).spawn().unwrap();
        wait_until("the server to listen", || fs::read_to_string(&log_path).unwrap().contains("listening"));
        Self(model)
    }

    /// Returns the cause of each finding, with a `!` if it is a problem.
    #[track_caller]
    fn list_causes(&self, variables: &[(&str, &str)]) -> Vec<String> {
        let mut command = isolated_command(get_artifact_path("dist/bin/outboard"));
        command.args(["verify", "--json", "--config"]).arg(self.0.root().join("cluster/cluster.toml"));
        let output = command
            .env("LD_LIBRARY_PATH", get_artifact_path("build/fabric"))
            .envs(variables.to_vec())
            .output()
            .unwrap();
        let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
        let findings = [&report[0], &report[0]["paths"][0]].map(|part| part["findings"].as_array().cloned());
        println!("{findings:?}");
        let format_cause = |finding: Value| {
            finding["cause"].as_str().unwrap().to_owned() + if finding["is_problem"] == true { "!" } else { "" }
        };
        let mut causes: Vec<_> = findings.into_iter().flatten().flatten().map(format_cause).collect();
        causes.dedup();
        assert_eq!(output.status.success(), !causes.concat().contains('!'));
        causes
    }
}

#[test]
fn planted_faults_are_named() {
    run_in_namespaces_as(NamespaceUser::Current, || {
        let (rack, adapter) = (Rack::start(), SysfsModel::format_adapter_address(0));
        assert_eq!(rack.list_causes(&[]), [""; 0]);
        assert_eq!(rack.list_causes(&[("FABRIC_OUTAGE_FILE", "/")]), ["tcp-fallback!"]);
        assert_eq!(rack.list_causes(&[("FABRIC_SMALL_MTU", "1")]), ["mtu!"]);

        rack.0.set_pci_attribute(&adapter, "current_link_width", "4");
        assert_eq!(rack.list_causes(&[]), ["pcie-link!"]);
        rack.0.add_rdma_device("modelled", 7);
        rack.0.set_port_attribute("modelled", "rate", "0.001 Gb/sec (4X SDR)");
        assert_eq!(rack.list_causes(&[]), ["numa"]);
        rack.0.add_rdma_device("modelled", 1);
        rack.0.set_port_attribute("modelled", "rate", "100000 Gb/sec (1X NDR)");
        assert_eq!(rack.list_causes(&[]), ["link!", "bandwidth"]);
    });
}

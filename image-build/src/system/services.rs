//! The services that `initd` runs on a node of each role.

use outboard_appliance::{
    paths,
    services::{NODE_ARGUMENT, Service},
};
use outboard_config::{Config, NodeRole};

use crate::nvidia::Driver;

pub const BUS_DAEMON: &str = "/usr/bin/dbus-daemon";
pub const BUS_CONFIG_PATH: &str = "/etc/dbus-1/outboard.conf";

/// Only root may connect. Remote callers come through `noded`, which knows their roles.
pub const BUS_CONFIG: &str = r#"<busconfig>
  <type>system</type>
  <user>messagebus</user>
  <listen>unix:path=/run/dbus/system_bus_socket</listen>
  <auth>EXTERNAL</auth>
  <policy context="default">
    <deny user="*"/>
    <allow user="root"/>
    <allow own="*"/>
    <allow send_destination="*" eavesdrop="true"/>
    <allow eavesdrop="true"/>
  </policy>
</busconfig>
"#;

/// Initializing eight GPUs, or sweeping a large fabric, takes minutes.
const LONG_START_TIMEOUT_SECONDS: u64 = 600;
/// Longer than the time that `vm-agent` allows for a guest to shut down and its QEMU to exit.
const GUEST_STOP_TIMEOUT_SECONDS: u64 = 180;

fn create_service(name: &str, command: &[&str]) -> Service {
    Service { name: name.into(), command: command.iter().map(|&word| word.into()).collect(), ..Service::default() }
}

pub fn list_services(config: &Config, role: NodeRole, driver: Option<&Driver>) -> Vec<Service> {
    let bus = [BUS_DAEMON, "--nofork", "--nopidfile", "--nosyslog", "--config-file", BUS_CONFIG_PATH];
    let mut services = vec![
        Service { essential: true, start_timeout_seconds: Some(60), ..create_service("dbus", &bus) },
        Service {
            essential: true,
            dependencies: vec!["dbus".into()],
            start_timeout_seconds: Some(60),
            watchdog_timeout_seconds: Some(15),
            ..create_service("noded", &["/usr/bin/noded"])
        },
    ];
    services.extend(config.services.iter().map(|custom| Service {
        name: custom.name.to_string(),
        command: custom.command.clone(),
        env: custom.env.clone(),
        nodes: custom.nodes.iter().map(ToString::to_string).collect(),
        start_timeout_seconds: custom.notify.then_some(LONG_START_TIMEOUT_SECONDS),
        ..Service::default()
    }));
    if driver.is_some_and(Driver::has_fabric_manager) {
        services.push(create_service("fabric-manager", &["/usr/bin/gpu-serverd", "fabric-manager"]));
    }
    if role.serves_gpus() {
        let (config, state) = (paths::RUN_CONFIG, paths::STATE_DIR);
        let command = ["/usr/bin/gpu-serverd", "--config", config, "--node", NODE_ARGUMENT, "--state", state];
        // Its children are the workers of running programs.
        let server = Service { kill_main_process_only: true, ..create_service("gpu-serverd", &command) };
        services.push(Service { start_timeout_seconds: Some(LONG_START_TIMEOUT_SECONDS), ..server });
    }
    if role.hosts_vms() {
        // Stopped after the agent and before gpu-serverd, so that guests keep their GPUs while they shut down.
        services.push(Service {
            stop_timeout_seconds: Some(GUEST_STOP_TIMEOUT_SECONDS),
            ..create_service("vms", &["/usr/bin/vm-agent", "hold"])
        });
        let command = ["/usr/bin/vm-agent", "--config", paths::RUN_CONFIG, "--node", NODE_ARGUMENT];
        let dependencies = vec!["dbus".into(), "vms".into()];
        services.push(Service {
            dependencies,
            start_timeout_seconds: Some(60),
            ..create_service("vm-agent", &command)
        });
    }
    services
}

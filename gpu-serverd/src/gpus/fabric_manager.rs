//! The `fabric-manager` service of an image, which starts the NVIDIA programs that this machine's NVSwitches need.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use outboard_appliance::paths::{FABRIC_MANAGER, FABRIC_MANAGER_CONFIG, NVLSM, NVLSM_CONFIG};
use outboard_topology::nvswitch::{NvSwitches, detect_nvswitches};

/// Both programs have these paths built in. `/var/run` is a link to `/run`.
const WRITABLE_DIRECTORIES: [&str; 3] = ["/run/nvidia-fabricmanager", "/var/cache", "/var/log"];
const NVLSM_SOCKET: &str = "/run/nvidia-fabricmanager/fm_sm_ipc.socket";
const NVLSM_START_TIMEOUT: Duration = Duration::from_secs(30);
const DETECTION_INTERVAL: Duration = Duration::from_secs(10);

/// Returns only on failure. `initd` then kills the other program and restarts the service.
pub fn run_fabric_manager() -> Result<()> {
    // Fabric Manager exits with an error on a machine without NVSwitches, and one image serves both kinds.
    let switches = detect_nvswitches("/".as_ref()).unwrap_or_else(|| {
        log::info!("this machine has no NVSwitch, so Fabric Manager is not started");
        loop {
            sleep(DETECTION_INTERVAL);
            if let Some(switches) = detect_nvswitches("/".as_ref()) {
                break switches;
            }
        }
    });
    for directory in WRITABLE_DIRECTORIES {
        fs::create_dir_all(directory).with_context(|| format!("cannot create {directory}"))?;
    }
    let mut fabric_manager = Command::new(FABRIC_MANAGER);
    fabric_manager.args(["--config", FABRIC_MANAGER_CONFIG]);
    let NvSwitches::BehindPort(port_guid) = switches else {
        return Err(fabric_manager.exec()).with_context(|| format!("cannot run {FABRIC_MANAGER}"));
    };
    start_nvlsm(&port_guid)?;
    fabric_manager.args(["--fm-sm-mgmt-port-guid", &port_guid]);
    let child = fabric_manager.spawn().with_context(|| format!("cannot run {FABRIC_MANAGER}"))?;
    let status = nix::sys::wait::wait()?;
    let is_fabric_manager = status.pid().is_some_and(|pid| pid.as_raw().cast_unsigned() == child.id());
    bail!("{} ended: {status:?}", if is_fabric_manager { FABRIC_MANAGER } else { NVLSM })
}

fn start_nvlsm(port_guid: &str) -> Result<()> {
    ensure!(Path::new(NVLSM).exists(), "this board's NVSwitches need the NVLink Subnet Manager; set image.nvlsm");
    // The socket of an earlier process would look like readiness.
    let _ = fs::remove_file(NVLSM_SOCKET);
    let mut command = Command::new(NVLSM);
    command.args([
        "--config",
        NVLSM_CONFIG,
        "--guid",
        port_guid,
        "--pid_file",
        "/run/nvlsm.pid",
        "--log_file",
        "stdout",
    ]);
    let mut child = command.spawn().with_context(|| format!("cannot run {NVLSM}"))?;
    let start = Instant::now();
    while !Path::new(NVLSM_SOCKET).exists() {
        if let Some(status) = child.try_wait()? {
            bail!("{NVLSM} ended with {status}");
        }
        ensure!(
            start.elapsed() < NVLSM_START_TIMEOUT,
            "{NVLSM} did not create {NVLSM_SOCKET} within {NVLSM_START_TIMEOUT:?}"
        );
        sleep(Duration::from_millis(100));
    }
    Ok(())
}

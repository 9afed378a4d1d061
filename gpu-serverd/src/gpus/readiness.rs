//! Waits for Fabric Manager. Until it has trained the NVSwitches, `cuInit` returns `CUDA_ERROR_SYSTEM_NOT_READY`, and a
//! process that got this result keeps getting it. Only a new process can therefore test the driver.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use gpu_worker::driver;
use outboard_calls::sys::CUresult::CUDA_ERROR_SYSTEM_NOT_READY;
use outboard_protocol::Refusal;

pub(super) const NOT_READY_REASON: &str = "the server's NVSwitches are not ready; if this persists, read the log of its \
    Fabric Manager, which an image has only with image.fabric_manager";

pub(super) fn is_not_ready(refusal: &Refusal) -> bool {
    refusal.status == CUDA_ERROR_SYSTEM_NOT_READY as i32
}

/// The body of `gpu-serverd probe-driver`. It succeeds on any other error, for which waiting is no remedy.
pub fn probe_driver() -> anyhow::Result<()> {
    anyhow::ensure!(!driver::init_cuda().is_err_and(|refusal| is_not_ready(&refusal)), NOT_READY_REASON);
    Ok(())
}

/// Runs [`probe_driver`] in a new process.
pub(super) fn is_driver_ready() -> bool {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("gpu-serverd").arg("probe-driver").stdin(Stdio::null()).stderr(Stdio::null());
    command.status().is_ok_and(|status| status.success())
}

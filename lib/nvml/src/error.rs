//! NVML errors.

use nvml_wrapper_sys::bindings as sys;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use libnvidia-ml.so.1; install NVIDIA's driver, 550 or later")]
    Load(#[source] libloading::Error),
    #[error("{function} returned {}", describe_status(*status))]
    Call { function: &'static str, status: u32 },
}

/// Converts the `nvmlReturn_t` of `function` to a `Result`.
pub fn check_status(function: &'static str, status: u32) -> Result<(), Error> {
    if status == sys::nvmlReturn_enum_NVML_SUCCESS { Ok(()) } else { Err(Error::Call { function, status }) }
}

fn describe_status(status: u32) -> String {
    let name_and_remedy = match status {
        sys::nvmlReturn_enum_NVML_ERROR_NO_PERMISSION => "NO_PERMISSION; run gpu-serverd as root",
        sys::nvmlReturn_enum_NVML_ERROR_RESET_REQUIRED => "RESET_REQUIRED; restart the machine",
        sys::nvmlReturn_enum_NVML_ERROR_IN_USE => {
            "IN_USE; stop the processes that have the GPU open, such as DCGM, and restart gpu-serverd"
        }
        sys::nvmlReturn_enum_NVML_ERROR_INSUFFICIENT_RESOURCES => {
            "INSUFFICIENT_RESOURCES; use fewer or smaller instances"
        }
        _ => return format!("NVML error {status}; see the NVRM lines in the kernel's log"),
    };
    format!("NVML_ERROR_{name_and_remedy}")
}

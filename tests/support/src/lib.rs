//! Helpers shared by the workspace's tests. Every helper panics on failure.

mod command;
mod namespaces;
mod paths;
mod process;
mod sysfs_model;
mod wait;

pub use command::{
    CapturedOutput, isolate_environment, isolated_command, run_and_capture, run_expecting_failure,
    run_expecting_success, run_shell,
};
pub use namespaces::{NamespaceUser, run_in_namespaces, run_in_namespaces_as};
pub use paths::{get_artifact_path, get_library_path_with_fabric, get_repository_path};
pub use process::{
    ProcessInfo, count_open_descriptors, count_threads, find_live_process, find_processes_by_name, get_child_pid,
};
pub use sysfs_model::SysfsModel;
pub use wait::{DEFAULT_TIMEOUT, retry_until_ok, retry_until_ok_within, wait_until};

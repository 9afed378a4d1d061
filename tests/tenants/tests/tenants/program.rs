//! Runs `tests/programs/tenant.cpp`, which executes one request for each input line.

use nix::unistd::Pid;
use outboard_lease_tests::{Cluster, InteractiveProgram};
use outboard_test_support::{find_live_process, wait_until};

pub const SUCCESS: &str = "cudaSuccess";
pub const OUT_OF_MEMORY: &str = "cudaErrorMemoryAllocation";
pub const ONE_GIB_SHARE: &str = "--gpu-memory 1GiB";

/// Creates `tenant` with a lease. Returns the options with which `outboard run` uses that lease.
pub fn create_leased_tenant(cluster: &Cluster, tenant: &str, lease_options: &str) -> String {
    let identity = cluster.issue_tenant(tenant);
    cluster.run_cli(&format!("gpu lease job --tenant {tenant} {lease_options}"));
    format!("--identity {identity} --lease job")
}

/// Returns the PIDs of the workers that were given a client, the oldest first.
fn list_logged_workers(cluster: &Cluster) -> Vec<u32> {
    let parse_pid = |line: &str| line.split_once(": worker ")?.1.split_once(" serves")?.0.parse().ok();
    cluster.read_log().lines().filter_map(parse_pid).collect()
}

/// Dropping it kills the program.
pub struct TenantProgram {
    program: InteractiveProgram,
    pub worker_pid: u32,
}

impl TenantProgram {
    pub fn start(cluster: &Cluster, run_options: &str) -> Self {
        let worker_index = list_logged_workers(cluster).len();
        let program = InteractiveProgram::spawn(&mut cluster.cli_command(&format!("run {run_options} -- ./tenant")));
        let mut tenant = Self { program, worker_pid: 0 };
        assert_eq!(tenant.execute("wait"), SUCCESS);
        wait_until("the worker's log line", || list_logged_workers(cluster).len() > worker_index);
        tenant.worker_pid = list_logged_workers(cluster)[worker_index];
        tenant
    }

    pub fn execute(&mut self, request: &str) -> String {
        let response = self.program.send_request(request);
        response.strip_prefix("ok ").unwrap_or_else(|| panic!("the program exited during `{request}`")).into()
    }

    pub fn is_worker_alive(&self) -> bool {
        find_live_process(Pid::from_raw(self.worker_pid.cast_signed())).is_some()
    }
}

impl Drop for TenantProgram {
    fn drop(&mut self) {
        let _ = self.program.process.kill();
    }
}

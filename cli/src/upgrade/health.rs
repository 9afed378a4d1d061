//! A snapshot of a node's health, and the regressions between two snapshots.

use anyhow::Result;
use outboard_dbus::Remote;
use outboard_dbus::gpu::GpuProxy;
use outboard_dbus::node::{NodeProxy, Service};
use outboard_dbus::upgrade::{Slot, UpgradeProxy};
use outboard_dbus::vm::{self, VmProxy, VmStatus};
use outboard_dbus::zbus::{self, Connection};

use super::problems::{Problem, find_new_problems, query_problems};

const GPU_SERVICE: &str = "gpu-serverd";
const VM_SERVICE: &str = "vm-agent";
const READY_STATE: &str = "ready";

#[derive(Clone, Debug, PartialEq)]
pub struct NodeHealth {
    pub boot_id: String,
    pub slots: Vec<Slot>,
    problems: Vec<Problem>,
    services: Vec<Service>,
    /// The error is that of the query to `gpu-serverd`.
    working_gpu_count: Result<usize, String>,
    /// The VMs that are running, or waiting only because this node is drained. The error is that of the query to
    /// `vm-agent`.
    working_vms: Result<Vec<String>, String>,
}

async fn count_working_gpus(bus: &Connection) -> zbus::Result<usize> {
    let server: GpuProxy<'_> = Remote::create_proxy(bus).await?;
    Ok(server.devices().await?.len().saturating_sub(server.faults().await?.len()))
}

async fn list_working_vms(bus: &Connection) -> zbus::Result<Vec<String>> {
    let mut vms = Remote::create_proxy::<VmProxy<'_>>(bus).await?.machines().await?;
    let drains = Remote::create_proxy::<GpuProxy<'_>>(bus).await?.drains().await;
    let is_drained = drains.is_ok_and(|drains| !drains.is_empty());
    let waits_for_drain = |status: &VmStatus| is_drained && status.detail.starts_with(vm::GPU_LEASE_FAILURE_PREFIX);
    vms.retain(|status| status.state == vm::state::RUNNING || waits_for_drain(status));
    Ok(vms.into_iter().map(|status| status.name).collect())
}

impl NodeHealth {
    /// A baseline with no problems, GPUs or VMs, for a trial boot whose real baseline is unknown.
    pub const EMPTY: Self = Self {
        boot_id: String::new(),
        slots: Vec::new(),
        problems: Vec::new(),
        services: Vec::new(),
        working_gpu_count: Ok(0),
        working_vms: Ok(Vec::new()),
    };

    /// Fails only if `noded` does not respond. [`Self::list_query_errors`] reports the other daemons.
    pub async fn query(remote: &Remote) -> Result<Self> {
        let bus = remote.connect().await?;
        let node: NodeProxy<'_> = Remote::create_proxy(&bus).await?;
        Ok(Self {
            boot_id: node.boot_id().await?,
            slots: Remote::create_proxy::<UpgradeProxy<'_>>(&bus).await?.slots().await?,
            problems: query_problems(&node).await?,
            services: node.services().await?,
            working_gpu_count: count_working_gpus(&bus).await.map_err(|error| error.to_string()),
            working_vms: list_working_vms(&bus).await.map_err(|error| error.to_string()),
        })
    }

    /// This depends on the image and not on the cluster file, which names a new role before the upgrade installs it.
    pub fn serves_gpus(&self) -> bool {
        self.has_service(GPU_SERVICE)
    }

    fn has_service(&self, name: &str) -> bool {
        self.services.iter().any(|service| service.name == name)
    }

    /// Returns the name and the error of each daemon that is in the image and did not respond.
    fn list_failed_queries(&self) -> impl Iterator<Item = (&str, &String)> {
        let errors =
            [(GPU_SERVICE, self.working_gpu_count.as_ref().err()), (VM_SERVICE, self.working_vms.as_ref().err())];
        errors.into_iter().filter(|(name, _)| self.has_service(name)).filter_map(|(name, error)| Some((name, error?)))
    }

    /// Returns a message for each daemon whose GPUs or VMs are unknown in this snapshot.
    pub fn list_query_errors(&self) -> Vec<String> {
        self.list_failed_queries().map(|(name, error)| format_query_error(name, error)).collect()
    }

    fn list_unready_services(&self) -> impl Iterator<Item = &str> {
        self.services.iter().filter(|service| service.state != READY_STATE).map(|service| service.name.as_str())
    }

    /// Returns what is wrong now and was not in `baseline`. An existing fault must not block the upgrade that may fix it.
    pub fn find_regressions(&self, baseline: &Self) -> Vec<String> {
        let unready =
            self.list_unready_services().filter(|&name| baseline.list_unready_services().all(|known| known != name));
        let mut regressions: Vec<_> = unready.map(|name| format!("{name} is not ready")).collect();
        let new_problems = find_new_problems(&self.problems, &baseline.problems);
        regressions.extend(new_problems.into_iter().map(|problem| problem.message.clone()));

        for (name, error) in self.list_failed_queries() {
            if baseline.list_failed_queries().all(|(known, _)| known != name) {
                regressions.push(format_query_error(name, error));
            }
        }
        if let (Ok(count), Ok(expected)) = (&self.working_gpu_count, &baseline.working_gpu_count)
            && count < expected
        {
            regressions.push(format!("only {count} of {expected} GPUs work"));
        }
        if let (Ok(vms), Ok(expected)) = (&self.working_vms, &baseline.working_vms) {
            let missing = expected.iter().filter(|name| !vms.contains(name));
            regressions.extend(missing.map(|name| format!("VM {name} is not running")));
        }
        regressions
    }

    /// Returns whether every service that was ready in `earlier` still has the same process.
    pub fn is_stable_since(&self, earlier: &Self) -> bool {
        let mut ready_services = earlier.services.iter().filter(|service| service.state == READY_STATE);
        self.boot_id == earlier.boot_id && ready_services.all(|service| self.services.contains(service))
    }
}

fn format_query_error(service: &str, error: &str) -> String {
    format!("{service} does not respond ({error})")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A node of both roles with 8 GPUs and the VM `a`.
    fn create_healthy_node() -> NodeHealth {
        let create_service = |name: &str| Service {
            name: name.into(),
            state: READY_STATE.into(),
            pid: 7,
            restarts: 0,
            last_exit: String::new(),
        };
        let services = [GPU_SERVICE, VM_SERVICE].map(create_service).into();
        NodeHealth { services, working_gpu_count: Ok(8), working_vms: Ok(vec!["a".into()]), ..NodeHealth::EMPTY }
    }

    #[test]
    fn only_new_faults_are_regressions() {
        let baseline = NodeHealth { problems: vec![Problem::new("clock", "no NTP")], ..create_healthy_node() };
        assert_eq!(baseline.find_regressions(&baseline), [""; 0]);
        let mut current = NodeHealth { working_gpu_count: Ok(7), working_vms: Ok(Vec::new()), ..baseline.clone() };
        current.services[0].state = "backoff".into();
        current.problems.push(Problem::new("network", "no link"));
        assert_eq!(
            current.find_regressions(&baseline),
            ["gpu-serverd is not ready", "no link", "only 7 of 8 GPUs work", "VM a is not running"]
        );
    }

    #[test]
    fn failed_query_is_not_empty_result() {
        let failed =
            NodeHealth { working_gpu_count: Err("x".into()), working_vms: Err("y".into()), ..create_healthy_node() };
        let expected = ["gpu-serverd does not respond (x)", "vm-agent does not respond (y)"];
        assert_eq!(failed.list_query_errors(), expected);
        assert_eq!(failed.find_regressions(&create_healthy_node()), expected);
        assert_eq!(failed.find_regressions(&failed), [""; 0]);
    }

    #[test]
    fn removed_role_is_not_regression() {
        let mut gpu_server = NodeHealth { working_vms: Err("unknown service".into()), ..create_healthy_node() };
        gpu_server.services.pop();
        assert_eq!(gpu_server.list_query_errors(), [""; 0]);
        assert_eq!(gpu_server.find_regressions(&create_healthy_node()), [""; 0]);
    }

    #[test]
    fn restarted_service_is_not_stable() {
        let (earlier, mut current) = (create_healthy_node(), create_healthy_node());
        assert!(current.is_stable_since(&earlier));
        current.services[0].restarts += 1;
        assert!(!current.is_stable_since(&earlier));
    }
}

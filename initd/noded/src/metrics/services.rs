//! The metrics of the node's health, its services and its VMs, read from the bus.

use outboard_dbus::node::{NodeProxy, Service};
use outboard_dbus::vm::{VmProxy, VmStatus};
use outboard_dbus::{Remote, zbus};
use outboard_metrics::Value::Integer;
use outboard_metrics::{Counter, Gauge, Metric, MetricSet};

const PROBLEM_METRICS: &[Metric<usize>] =
    &[("node_problems", Gauge, "Problems that `outboard status` lists.", |&count| Some(Integer(count as u64)))];

const SERVICE_METRICS: &[Metric<Service>] = &[
    ("service_ready", Gauge, "1 if the service is ready.", |service| Some(Integer((service.state == "ready").into()))),
    ("service_restarts", Counter, "Restarts since the boot.", |service| Some(Integer(service.restarts.into()))),
];

const VM_METRICS: &[Metric<VmStatus>] = &[("vm_state", Gauge, "1 for the VM's current state.", |_| Some(Integer(1)))];

pub async fn add_service_metrics(metrics: &mut MetricSet, bus: &zbus::Connection) -> zbus::Result<()> {
    let node: NodeProxy<'_> = Remote::create_proxy(bus).await?;
    let labels = vec![("node", node.name().await?), ("role", node.role().await?), ("version", node.version().await?)];
    metrics.add(PROBLEM_METRICS, &[node.problems().await?.len()], |_| labels.clone());
    metrics.add(SERVICE_METRICS, &node.services().await?, |service| vec![("service", service.name.clone())]);
    Ok(())
}

pub async fn add_vm_metrics(metrics: &mut MetricSet, bus: &zbus::Connection) -> zbus::Result<()> {
    let vms = Remote::create_proxy::<VmProxy<'_>>(bus).await?.machines().await?;
    metrics.add(VM_METRICS, &vms, |vm| vec![("vm", vm.name.clone()), ("state", vm.state.clone())]);
    Ok(())
}

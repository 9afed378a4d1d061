//! The Prometheus metrics of the GPUs and their tenants.

use std::sync::Arc;
use std::time::Duration;

use outboard_metrics::Value::{Float, Integer};
use outboard_metrics::{Counter, Gauge, Labels, Metric, MetricSet};
use outboard_protocol::lease::{Gpu, SwapState, UsageEntry};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use crate::gpus::Telemetry;
use crate::leases::StatusReporter;

pub async fn serve_metrics(listener: TcpListener, tls: TlsAcceptor, status: Arc<StatusReporter>) {
    let collect = move || {
        let status = status.clone();
        async move {
            let gpus = status.get_server_status().await.gpus;
            build_metrics(&gpus, &status.list_usage(), |uuid| status.health.get_telemetry(uuid))
        }
    };
    outboard_metrics::serve_metrics(listener, tls, collect).await
}

const GPU_METRICS: &[Metric<Gpu>] = &[
    ("gpu_memory_bytes", Gauge, "Total device memory.", |gpu| Some(Integer(gpu.memory))),
    ("gpu_leased_bytes", Gauge, "Memory that is leased.", |gpu| Some(Integer(gpu.leased))),
    ("gpu_free_bytes", Gauge, "Memory that can be leased.", |gpu| Some(Integer(gpu.free_bytes()))),
    ("gpu_swappable_bytes", Gauge, "Memory that can be leased as a swappable share.", |gpu| {
        Some(Integer(gpu.swappable))
    }),
    ("gpu_open", Gauge, "0 if the device is drained, hung or faulty.", |gpu| {
        Some(Integer(gpu.unavailable_reason.is_none().into()))
    }),
    ("gpu_utilization_ratio", Gauge, "The fraction of time in which kernels ran.", |gpu| {
        Some(Float(f64::from(gpu.utilization?) / 100.0))
    }),
];

const TENANT_METRICS: &[Metric<UsageEntry>] = &[
    ("tenant_leased_bytes", Gauge, "The lease's memory.", |entry| Some(Integer(entry.lease.as_ref()?.memory))),
    ("tenant_weight", Gauge, "The lease's weight.", |entry| Some(Integer(entry.lease.as_ref()?.weight.into()))),
    ("tenant_priority", Gauge, "The lease's priority.", |entry| Some(Integer(entry.lease.as_ref()?.priority.into()))),
    ("tenant_resident", Gauge, "1 while a swappable lease can run.", |entry| {
        Some(Integer((entry.swap?.state == SwapState::Resident).into()))
    }),
    ("tenant_swapped_bytes", Gauge, "Device memory that is in host memory.", |entry| {
        Some(Integer(entry.swap?.swapped))
    }),
    ("tenant_swap_blocked", Gauge, "1 if the last attempt to swap out failed.", |entry| {
        Some(Integer(entry.swap?.blocker.is_some().into()))
    }),
    ("tenant_wakes", Counter, "Swap-ins.", |entry| Some(Integer(entry.swap?.wake_count.into()))),
    ("tenant_wake_seconds", Counter, "Time from a call to the end of its swap-in.", |entry| {
        Some(Float(Duration::from_millis(entry.swap?.wake_millis).as_secs_f64()))
    }),
    ("tenant_programs", Gauge, "Running programs.", |entry| Some(Integer(entry.usage.process_count.into()))),
    ("tenant_memory_bytes", Gauge, "Device memory in use.", |entry| Some(Integer(entry.usage.memory))),
    ("tenant_pinned_bytes", Gauge, "Pinned host memory in use.", |entry| Some(Integer(entry.usage.pinned))),
    ("tenant_busy_seconds", Counter, "Time with work on the device.", |entry| {
        Some(Float(Duration::from_micros(entry.usage.busy_micros).as_secs_f64()))
    }),
    ("tenant_received_bytes", Counter, "Link traffic from the programs.", |entry| Some(Integer(entry.usage.received))),
    ("tenant_sent_bytes", Counter, "Link traffic to the programs.", |entry| Some(Integer(entry.usage.sent))),
];

const TELEMETRY_METRICS: &[Metric<(Labels, Telemetry)>] = &[
    ("gpu_temperature_celsius", Gauge, "The die's temperature.", |(_, gpu)| Some(Integer(gpu.celsius?.into()))),
    ("gpu_power_watts", Gauge, "Power draw.", |(_, gpu)| Some(Float(f64::from(gpu.milliwatts?) / 1000.0))),
    ("gpu_power_throttled", Gauge, "1 if the power limit lowers the clocks.", |(_, gpu)| {
        Some(Integer(gpu.is_power_throttled()?.into()))
    }),
    ("gpu_thermal_throttled", Gauge, "1 if heat or a hardware slowdown lowers the clocks.", |(_, gpu)| {
        Some(Integer(gpu.is_thermally_throttled()?.into()))
    }),
    ("gpu_ecc_corrected_errors", Counter, "Corrected memory errors.", |(_, gpu)| gpu.corrected_errors.map(Integer)),
    ("gpu_ecc_uncorrected_errors", Counter, "Uncorrected memory errors.", |(_, gpu)| {
        gpu.uncorrected_errors.map(Integer)
    }),
    ("gpu_xid_errors", Counter, "Xid events, including those that programs cause.", |(_, gpu)| {
        gpu.xid_count.map(Integer)
    }),
    ("gpu_last_xid", Gauge, "The number of the last Xid event, or 0.", |(_, gpu)| {
        gpu.xid_count.and(Some(Integer(gpu.last_xid)))
    }),
];

fn build_metrics(gpus: &[Gpu], entries: &[UsageEntry], get_telemetry: impl Fn(&str) -> Telemetry) -> MetricSet {
    let get_gpu_labels = |gpu: &Gpu| {
        vec![("gpu", gpu.uuid.clone()), ("model", gpu.name.clone()), ("mig", gpu.mig.clone().unwrap_or_default())]
    };
    let telemetry: Vec<_> = gpus.iter().map(|gpu| (get_gpu_labels(gpu), get_telemetry(&gpu.uuid))).collect();
    let mut metrics = MetricSet::default();
    metrics.add(GPU_METRICS, gpus, get_gpu_labels);
    metrics.add(TELEMETRY_METRICS, &telemetry, |(labels, _)| labels.clone());
    metrics.add(TENANT_METRICS, entries, |entry| {
        let (lease_id, holder) =
            entry.lease.as_ref().map(|lease| (lease.id.clone(), lease.holder.clone())).unwrap_or_default();
        vec![("gpu", entry.device.clone()), ("tenant", entry.tenant.clone()), ("holder", holder), ("lease", lease_id)]
    });
    metrics
}

#[cfg(test)]
mod tests {
    use outboard_protocol::lease::Usage;

    use super::*;

    fn encode_gpu(name: &str) -> String {
        let gpu = Gpu { uuid: "GPU-1".into(), name: name.into(), memory: 80 << 30, ..Gpu::default() };
        build_metrics(&[gpu], &[], |_| Telemetry::default()).encode_text()
    }

    #[test]
    fn label_values_are_escaped() {
        let text = encode_gpu("a\"b\\\n");
        assert!(text.contains(r#"outboard_gpu_free_bytes{gpu="GPU-1",model="a\"b\\\n",mig=""} 85899345920"#), "{text}");
    }

    #[test]
    fn unknown_value_is_omitted() {
        assert!(!encode_gpu("a").contains("outboard_gpu_utilization_ratio{"));
    }

    #[test]
    fn counter_names_end_in_total() {
        let usage = Usage { sent: 7, pinned: u64::MAX, ..Usage::default() };
        let entry = UsageEntry {
            key: String::new(),
            tenant: "t".into(),
            device: "GPU-1".into(),
            lease: None,
            usage,
            swap: None,
        };
        let text = build_metrics(&[], &[entry], |_| Telemetry::default()).encode_text();
        let expected = "# TYPE outboard_tenant_sent_bytes_total counter\n\
            outboard_tenant_sent_bytes_total{gpu=\"GPU-1\",tenant=\"t\",holder=\"\",lease=\"\"} 7\n";
        assert!(text.contains(expected), "{text}");
    }
}

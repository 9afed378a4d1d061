//! `outboard gpu list` and `outboard gpu leases`.

use std::process::ExitCode;

use anyhow::Result;
use outboard_protocol::lease::{ByteSize, Lease, SwapStatus, Usage, UsageEntry};
use serde::Serialize;

use super::snapshot::{ClusterSnapshot, QueryArgs, format_age, format_gpu_id, render_gpu_table};
use super::swap::append_swap_table;
use crate::table;

#[derive(Serialize)]
struct LeaseRow<'a> {
    node: &'a str,
    #[serde(skip)]
    gpu_id: String,
    #[serde(flatten)]
    lease: &'a Lease,
    usage: Usage,
    #[serde(skip_serializing_if = "Option::is_none")]
    swap: Option<SwapStatus>,
}

pub fn list_gpus(args: &QueryArgs) -> Result<ExitCode> {
    let snapshot = ClusterSnapshot::fetch_usage(&args.select_servers()?, None);
    let rows = snapshot.list_gpu_rows();
    snapshot.print_with_problems(&if args.json {
        serde_json::to_string_pretty(&rows)?
    } else {
        render_gpu_table(&rows)
    })
}

pub fn list_leases(args: &QueryArgs) -> Result<ExitCode> {
    let snapshot = ClusterSnapshot::fetch_usage(&args.select_servers()?, None);
    let rows = snapshot.servers.iter().flat_map(|(status, entries)| {
        entries.iter().filter_map(|UsageEntry { lease, usage, device, swap, .. }| {
            let gpu_id = format_gpu_id(status, device);
            Some(LeaseRow { node: &status.node, gpu_id, lease: lease.as_ref()?, usage: *usage, swap: *swap })
        })
    });
    let mut rows: Vec<_> = rows.collect();
    rows.sort_by_key(|&LeaseRow { lease, .. }| (&lease.tenant, &lease.holder, lease.ordinal));
    snapshot.print_with_problems(&if args.json {
        serde_json::to_string_pretty(&rows)?
    } else {
        append_swap_table(render_lease_table(rows), &snapshot)
    })
}

fn render_lease_table(rows: Vec<LeaseRow>) -> String {
    let header = ["TENANT", "HOLDER", "DEVICE", "GPU", "KIND", "MEMORY", "USED", "WEIGHT", "PROGRAMS", "AGE"];
    let format_row = |LeaseRow { gpu_id, lease, usage, .. }: LeaseRow| {
        let [memory, used] = [lease.memory, usage.memory].map(|bytes| ByteSize(bytes).to_string());
        let [ordinal, weight, programs] =
            [lease.ordinal, lease.weight, usage.process_count].map(|number| number.to_string());
        let (kind, age) = (lease.kind.kind_name().into(), format_age(lease.granted_at));
        [lease.tenant.clone(), lease.holder.clone(), ordinal, gpu_id, kind, memory, used, weight, programs, age]
    };
    table::render(header, rows.into_iter().map(format_row))
}

//! The table of swappable and prioritized leases, for `outboard gpu leases` and `outboard top`.

use outboard_protocol::lease::{ByteSize, ServerStatus, SwapStatus, UsageEntry};

use super::snapshot::{ClusterSnapshot, format_gpu_id};
use crate::table;

fn format_row(status: &ServerStatus, UsageEntry { lease, usage, swap, .. }: &UsageEntry) -> Option<[String; 10]> {
    let lease = lease.as_ref().filter(|lease| lease.is_swappable || lease.priority > 0)?;
    let format_swap = |format: fn(SwapStatus) -> Option<String>| swap.and_then(format).unwrap_or("-".into());
    Some([
        lease.tenant.clone(),
        lease.holder.clone(),
        format_gpu_id(status, &lease.device),
        lease.priority.to_string(),
        format_swap(|swap| Some(swap.state.as_str().into())),
        ByteSize(usage.memory).to_string(),
        format_swap(|swap| Some(ByteSize(swap.swapped).to_string())),
        format_swap(|swap| Some(swap.wake_count.to_string())),
        format_swap(|swap| (swap.wake_count > 0).then(|| format!("{}ms", swap.last_wake_millis))),
        format_swap(|swap| Some(swap.blocker?.to_string())),
    ])
}

/// Appends the table to `text`, unless it would have no rows.
pub fn append_swap_table(text: String, snapshot: &ClusterSnapshot) -> String {
    let servers = snapshot.servers.iter();
    let mut rows: Vec<_> =
        servers.flat_map(|(status, entries)| entries.iter().filter_map(|entry| format_row(status, entry))).collect();
    rows.sort();
    let header =
        ["TENANT", "HOLDER", "GPU", "PRIORITY", "STATE", "RESIDENT", "SWAPPED", "WAKES", "LAST-WAKE", "BLOCKED-BY"];
    if rows.is_empty() { text } else { format!("{text}\n\n{}", table::render(header, rows.into_iter())) }
}

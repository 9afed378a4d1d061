//! The summary of a trace: the calls that cost round trips, and how to avoid them.

use std::{cmp::Reverse, collections::BTreeMap, fmt::Write, time::Duration};

const MAX_LISTED_CALLS: usize = 8;

/// The first entry with a substring of a call's name applies to it.
const ADVICE: &[(&[&str], &str)] = &[
    (&["Synchronize"], "includes the GPU's work; queue more work between synchronizations"),
    (&["Query", "ElapsedTime"], "synchronize once instead of polling"),
    (&["DtoH"], "read less often, or copy asynchronously to pinned memory"),
    (&["Memcpy"], "combine small copies, and copy asynchronously from pinned memory"),
    (&["MemHost", "AllocHost", "FreeHost", "Managed"], "allocate once, and reuse the buffer"),
    (&["MemAlloc", "MemFree"], "reuse allocations, or use cudaMallocAsync"),
    (&["GraphExec", "GraphInstantiate", "Capture"], "instantiate a graph once, and launch it repeatedly"),
    (&["Launch"], "the first launch of each kernel and block shape waits; use fewer shapes"),
    (
        &["Module", "Library", "Kernel", "Func", "Device", "Ctx"],
        "part of start-up or exit, unless the program repeats it",
    ),
    (&["Create", "Destroy"], "create the object once, and reuse it"),
    (&[""], "move the call out of loops"),
];

#[derive(Default)]
pub struct WaitSummary(BTreeMap<&'static str, (Duration, u64)>);

impl WaitSummary {
    pub fn add_wait(&mut self, symbol: &'static str, duration: Duration) {
        let (total_duration, count) = self.0.entry(symbol).or_default();
        *total_duration += duration;
        *count += 1;
    }

    pub fn format_table(&self) -> String {
        let mut rows = Vec::from_iter(&self.0);
        rows.sort_by_key(|&(_, totals)| Reverse(totals));
        let mut table = format!("{:<32} {:>11} {:>11}  what to change\n", "call", "round trips", "waited, ms");
        for (symbol, (duration, count)) in rows.into_iter().take(MAX_LISTED_CALLS) {
            let advice = ADVICE.iter().find(|(parts, _)| parts.iter().any(|part| symbol.contains(part)));
            let (milliseconds, advice) = (duration.as_secs_f64() * 1e3, advice.map_or("", |entry| entry.1));
            let _ = writeln!(table, "{symbol:<32} {count:>11} {milliseconds:>11.3}  {advice}");
        }
        table
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn longest_total_wait_comes_first() {
        let mut summary = WaitSummary::default();
        for (symbol, microseconds) in [("cuMemAlloc_v2", 700), ("cuMemcpyDtoH_v2", 500), ("cuMemcpyDtoH_v2", 500)] {
            summary.add_wait(symbol, Duration::from_micros(microseconds));
        }
        let table = summary.format_table();
        let first_row: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().take(5).collect();
        assert_eq!(first_row, ["cuMemcpyDtoH_v2", "2", "1.000", "read", "less"]);
    }
}

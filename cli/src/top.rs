//! `outboard top`: a live view of GPUs and their tenants.

use std::io::{IsTerminal, Write, stdout};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::libc;
use outboard_protocol::lease::{ByteSize, Lease, Usage, UsageEntry};
use serde::Serialize;

use crate::gpu::snapshot::{ClusterSnapshot, QueryArgs, format_gpu_id, render_gpu_table};
use crate::gpu::swap::append_swap_table;
use crate::table;

/// How long an unresponsive server can delay each refresh.
const QUERY_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[group(id = "top")]
pub struct Args {
    #[command(flatten)]
    query: QueryArgs,
    /// The time between refreshes, over which rates are measured
    #[arg(long, value_name = "SECONDS", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    interval: u16,
    /// Print one snapshot and exit; implied by --json, and if the output is not a terminal
    #[arg(long)]
    once: bool,
}

#[derive(Serialize)]
struct TenantRow<'a> {
    node: &'a str,
    #[serde(skip)]
    gpu_id: String,
    #[serde(flatten)]
    entry: &'a UsageEntry,
    #[serde(flatten)]
    rates: Rates,
}

#[derive(Debug, Default, PartialEq, Serialize)]
struct Rates {
    busy_percent: u64,
    received_per_second: u64,
    sent_per_second: u64,
}

impl Rates {
    fn from_samples(previous: Usage, current: Usage, elapsed: Duration) -> Self {
        let compute_rate = |get_counter: fn(Usage) -> u64| {
            let increase = u128::from(get_counter(current).saturating_sub(get_counter(previous)));
            u64::try_from(increase * 1_000_000 / elapsed.as_micros().max(1)).unwrap_or(u64::MAX)
        };
        Self {
            busy_percent: (compute_rate(|usage| usage.busy_micros) / 10_000).min(100),
            received_per_second: compute_rate(|usage| usage.received),
            sent_per_second: compute_rate(|usage| usage.sent),
        }
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (servers, interval) = (args.query.select_servers()?, Duration::from_secs(args.interval.into()));
    let is_interactive = !args.once && !args.query.json && stdout().is_terminal();
    let fetch_snapshot = || {
        let now = Instant::now();
        (now, ClusterSnapshot::fetch_usage(&servers, is_interactive.then(|| now + QUERY_TIMEOUT)))
    };
    let (mut previous_time, mut previous) = fetch_snapshot();
    loop {
        std::thread::sleep(interval.saturating_sub(previous_time.elapsed()));
        let (current_time, current) = fetch_snapshot();
        let rows = list_tenant_rows(&previous, &current, current_time - previous_time);
        if args.query.json {
            let json = serde_json::json!({ "gpus": current.list_gpu_rows(), "tenants": rows });
            return current.print_with_problems(&serde_json::to_string_pretty(&json)?);
        }
        let tables =
            [render_gpu_table(&current.list_gpu_rows()), append_swap_table(render_tenant_table(&rows), &current)];
        if !is_interactive {
            return current.print_with_problems(&tables.join("\n\n"));
        }
        draw_screen(&current.list_problems(), &tables)?;
        (previous_time, previous) = (current_time, current);
    }
}

/// Returns the busiest tenant first.
fn list_tenant_rows<'a>(
    previous: &ClusterSnapshot,
    current: &'a ClusterSnapshot,
    elapsed: Duration,
) -> Vec<TenantRow<'a>> {
    let mut rows = Vec::new();
    for (status, entries) in &current.servers {
        let previous_server = previous.servers.iter().find(|(previous_status, _)| previous_status.node == status.node);
        let previous_entries = previous_server.map_or(&[][..], |(_, entries)| entries);
        for entry in entries {
            let previous_index = previous_entries.binary_search_by(|previous_entry| previous_entry.key.cmp(&entry.key));
            let rates =
                previous_index.map(|index| Rates::from_samples(previous_entries[index].usage, entry.usage, elapsed));
            let gpu_id = format_gpu_id(status, &entry.device);
            rows.push(TenantRow { node: &status.node, gpu_id, entry, rates: rates.unwrap_or_default() });
        }
    }
    rows.sort_by_key(|row| std::cmp::Reverse((row.rates.busy_percent, row.entry.usage.memory)));
    rows
}

fn render_tenant_table(rows: &[TenantRow]) -> String {
    let header = ["TENANT", "HOLDER", "GPU", "PROGRAMS", "USED", "LEASED", "PINNED", "WEIGHT", "BUSY", "IN", "OUT"];
    let format_rate =
        |bytes: u64| if bytes < 10 << 20 { format!("{}KiB/s", bytes >> 10) } else { format!("{}/s", ByteSize(bytes)) };
    let format_row = |TenantRow { gpu_id, entry: UsageEntry { tenant, lease, usage, .. }, rates, .. }: &TenantRow| {
        let format_lease = |format: fn(&Lease) -> String| lease.as_ref().map_or("-".into(), format);
        [
            tenant.clone(),
            format_lease(|lease| lease.holder.clone()),
            gpu_id.clone(),
            usage.process_count.to_string(),
            ByteSize(usage.memory).to_string(),
            format_lease(|lease| ByteSize(lease.memory).to_string()),
            ByteSize(usage.pinned).to_string(),
            format_lease(|lease| lease.weight.to_string()),
            format!("{}%", rates.busy_percent),
            format_rate(rates.received_per_second),
            format_rate(rates.sent_per_second),
        ]
    };
    table::render(header, rows.iter().map(format_row))
}

/// Replaces the terminal's contents. If the tables do not fit, each gets half of the lines.
fn draw_screen(problems: &[String], [gpu_table, tenant_table]: &[String; 2]) -> Result<()> {
    let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: TIOCGWINSZ writes one `winsize`, or fails and leaves it unchanged.
    unsafe { libc::ioctl(libc::STDOUT_FILENO, libc::TIOCGWINSZ, &mut size) };
    let [height, width] = [size.ws_row, size.ws_col].map(|length| if length == 0 { usize::MAX } else { length.into() });
    let max_gpu_lines = (height / 2).max(height.saturating_sub(tenant_table.lines().count() + problems.len() + 2));
    let upper_lines = problems.iter().take(height / 4).map(String::as_str).chain(gpu_table.lines().take(max_gpu_lines));
    let lines = upper_lines.chain([""]).chain(tenant_table.lines()).take(height - 1);
    let text: String = lines.flat_map(|line| line.chars().take(width - 1).chain("\x1b[K\n".chars())).collect();
    write!(stdout(), "\x1b[H{text}\x1b[J")?;
    Ok(stdout().flush()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_are_per_second() {
        let previous = Usage { busy_micros: 1_000_000, received: 1000, ..Usage::default() };
        let current = Usage { busy_micros: 1_500_000, received: 7000, ..previous };
        let expected = Rates { busy_percent: 25, received_per_second: 3000, sent_per_second: 0 };
        assert_eq!(Rates::from_samples(previous, current, Duration::from_secs(2)), expected);
    }

    #[test]
    fn counter_reset_gives_zero_rate() {
        let [previous, current] = [5000, 10].map(|sent| Usage { sent, ..Usage::default() });
        assert_eq!(Rates::from_samples(previous, current, Duration::from_secs(2)), Rates::default());
    }
}

//! `outboard usage`: sums the servers' usage records.

mod report;

use std::collections::BTreeMap;
use std::process::ExitCode;

use anyhow::{Context, Result};
use jiff::{SignedDuration, Timestamp};
use outboard_protocol::lease::{HistoryGroup, HistoryQuery, MILLIS_PER_DAY, ServerStatus, UsageTotal};
use serde_json::json;

use self::report::{Row, render_csv, render_table};
use crate::gpu::snapshot::{ClusterSnapshot, QueryArgs};

#[derive(clap::Args)]
pub struct Args {
    /// The start of the period: a duration before now, such as 30m, 12h or 7d, or a UTC date, such as 2027-01-31
    #[arg(long, value_name = "TIME", default_value = "7d", value_parser = |text: &str| parse_start(text, Timestamp::now()))]
    since: Timestamp,
    /// What each row stands for
    #[arg(long = "by", value_name = "KEY", default_value = "tenant")]
    group: Group,
    /// Print the rows as CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    #[command(flatten)]
    query: QueryArgs,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Group {
    Tenant,
    Holder,
    Gpu,
    Day,
}

fn parse_start(text: &str, now: Timestamp) -> Result<Timestamp> {
    let parse_with_unit = |(suffix, unit_seconds): (char, i64)| {
        let count: u32 = text.strip_suffix(suffix)?.parse().ok()?;
        Some(now.checked_sub(SignedDuration::from_secs(i64::from(count) * unit_seconds)).unwrap_or_default())
    };
    let parse_date = || format!("{text}T00:00:00Z").parse().ok();
    let start =
        [('s', 1), ('m', 60), ('h', 3600), ('d', 86400)].into_iter().find_map(parse_with_unit).or_else(parse_date);
    let start = start
        .filter(|&start| start <= now)
        .context("use a duration such as 12h or 7d, or a past date such as 2027-01-31")?;
    Ok(start.max(Timestamp::UNIX_EPOCH))
}

fn format_time(unix_millis: u64) -> String {
    format!("{:.0}", Timestamp::from_millisecond(unix_millis.cast_signed()).unwrap_or_default())
}

/// Turns the `key` of a row from the server with `status` into its label.
fn format_key(group: Group, status: &ServerStatus, key: &str) -> String {
    match group {
        Group::Tenant => key.into(),
        Group::Holder => key.strip_suffix('/').map_or_else(|| key.into(), |tenant| format!("{tenant}/-")),
        Group::Gpu => match status.gpus.iter().position(|gpu| gpu.uuid == key) {
            Some(index) => format!("{}/{index}", status.node),
            None => format!("{}/{key}", status.node),
        },
        Group::Day => format!("{:.10}", format_time(key.parse::<u64>().unwrap_or(0).saturating_mul(MILLIS_PER_DAY))),
    }
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let (key_name, group) = match args.group {
        Group::Tenant => ("tenant", HistoryGroup::Tenant),
        Group::Holder => ("holder", HistoryGroup::Holder),
        Group::Gpu => ("gpu", HistoryGroup::Gpu),
        Group::Day => ("day", HistoryGroup::Day),
    };
    let query = HistoryQuery { since_millis: args.since.as_millisecond().cast_unsigned(), group };
    let responses = args
        .query
        .select_servers()?
        .call_all(None, move |mut client| Ok((vec![client.read_history(query)?], client.status)));
    let snapshot = ClusterSnapshot::from_responses(responses);
    let (mut totals, mut record_starts) = (BTreeMap::<String, UsageTotal>::new(), BTreeMap::new());
    for (status, page) in
        snapshot.servers.iter().flat_map(|(status, pages)| pages.iter().map(move |page| (status, page)))
    {
        for (key, usage) in &page.rows {
            *totals.entry(format_key(args.group, status, key)).or_default() += *usage;
        }
        if page.recorded_since_millis > query.since_millis {
            record_starts.insert(&status.node, format_time(page.recorded_since_millis));
        }
    }
    let mut rows: Vec<_> = totals.into_iter().map(Row::from).collect();
    if matches!(args.group, Group::Tenant | Group::Holder) {
        rows.sort_by(|a, b| b.gpu_seconds.total_cmp(&a.gpu_seconds));
    }
    let text = if args.query.json {
        let (since, missing) = (format_time(query.since_millis), snapshot.list_failed_servers());
        format!(
            "{:#}",
            json!({ "since": since, "by": key_name, "rows": rows, "missing": missing, "recorded_since": record_starts })
        )
    } else if args.csv {
        render_csv(key_name, &rows, args.group != Group::Day)
    } else {
        render_table(key_name, &rows)
    };
    let exit_code = snapshot.print_with_problems(&text)?;
    if !snapshot.list_failed_servers().is_empty() {
        eprintln!("outboard: the totals omit {}", snapshot.list_failed_servers().join(", "));
    }
    for (node, start) in record_starts {
        eprintln!("outboard: {} has no records from before {start}", node.escape_debug());
    }
    Ok(exit_code)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn start_is_duration_or_past_date() {
        let parse =
            |text| parse_start(text, Timestamp::from_second(10 * 86400).unwrap()).ok().map(Timestamp::as_second);
        let expected = [863_910, 856_800, 259_200, 0, 86400].map(Some);
        assert_eq!(["90s", "2h", "7d", "4000000000d", "1970-01-02"].map(parse), expected);
        assert_eq!(["", "7", "-1d", "1.5h", "7w", "1970-02-01", "1970-01-02T10:00"].map(parse), [None; 7]);
    }
}

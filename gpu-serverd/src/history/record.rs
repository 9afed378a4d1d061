//! One interval of one lease or unleased program.

use std::collections::BTreeMap;
use std::time::UNIX_EPOCH;

use outboard_config::mig::{MAX_SLICES, Profile};
use outboard_protocol::lease::{HistoryGroup, HistoryQuery, MILLIS_PER_DAY, UsageTotal};
use serde::{Deserialize, Serialize};

/// A record that claims to be longer is corrupt, and is cut to this length so that summing it takes bounded time.
const MAX_DURATION_MILLIS: u64 = 1000 * MILLIS_PER_DAY;

pub fn get_unix_micros() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_micros().try_into().unwrap_or(u64::MAX)
}

pub fn get_unix_millis() -> u64 {
    get_unix_micros() / 1000
}

/// A lease or program has a new record after each midnight, and after each restart of the daemon.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// The lease's ID, or a name for one program's use of one device.
    pub id: String,
    /// Counts the records with the same `id`, starting at 0.
    pub part: u32,
    pub tenant: String,
    /// Empty for a program without a lease.
    pub holder: String,
    pub device: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mig: Option<String>,
    /// The lease's size, or the program's peak usage, in bytes.
    pub memory: u64,
    pub device_memory: u64,
    /// Unix timestamps in milliseconds.
    pub start: u64,
    pub end: u64,
    pub busy_micros: u64,
    pub received: u64,
    pub sent: u64,
    /// A program is counted only on its first device.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_secondary: bool,
}

/// Returns `value * numerator / denominator`, or 0 if `denominator` is 0.
fn scale(value: u64, numerator: u64, denominator: u64) -> u64 {
    let result = (u128::from(value) * u128::from(numerator)).checked_div(denominator.into());
    result.unwrap_or(0).try_into().unwrap_or(u64::MAX)
}

impl Record {
    /// Whether this is a device that an unleased program could see, but did not use.
    pub fn is_unused(&self) -> bool {
        self.is_secondary && self.memory == 0 && self.busy_micros == 0
    }

    /// Returns the usage after `since_millis` on each day. The counters are spread evenly over the record's duration.
    pub fn split_by_day(&self, since_millis: u64) -> impl Iterator<Item = (u64, UsageTotal)> {
        let start = self.start.max(self.end.saturating_sub(MAX_DURATION_MILLIS)).min(u64::MAX - 2 * MILLIS_PER_DAY);
        let end = self.end.clamp(start + 1, u64::MAX - MILLIS_PER_DAY);
        let profile = self.mig.as_ref().and_then(|name| name.parse::<Profile>().ok());
        let slice_count = profile.map_or(MAX_SLICES, |profile| profile.slice_count());
        let first = start.max(since_millis);
        let days = first / MILLIS_PER_DAY..if first < end { end.div_ceil(MILLIS_PER_DAY) } else { 0 };
        days.map(move |day| {
            let (from, to) = (first.max(day * MILLIS_PER_DAY), end.min((day + 1) * MILLIS_PER_DAY));
            let prorate = |value| scale(value, to - start, end - start) - scale(value, from - start, end - start);
            let device_millis = scale(to - from, self.memory.min(self.device_memory), self.device_memory);
            let total = UsageTotal {
                count: (from == start && self.part == 0 && !self.is_secondary).into(),
                gpu_millis: scale(device_millis, slice_count.into(), MAX_SLICES.into()),
                mib_seconds: scale(to - from, self.memory >> 20, 1000),
                busy_micros: prorate(self.busy_micros),
                received: prorate(self.received),
                sent: prorate(self.sent),
            };
            (day, total)
        })
    }
}

/// Accumulates the result of a query.
pub struct Totals {
    pub query: HistoryQuery,
    /// The only tenant to include.
    pub tenant: Option<String>,
    pub rows: BTreeMap<String, UsageTotal>,
}

impl Totals {
    pub fn add_usage(&mut self, day: u64, tenant: &str, holder: &str, device: &str, usage: UsageTotal) {
        if self.tenant.as_ref().is_none_or(|only| only == tenant) {
            let key = match self.query.group {
                HistoryGroup::Tenant => tenant.to_owned(),
                HistoryGroup::Holder => format!("{tenant}/{holder}"),
                HistoryGroup::Gpu => device.to_owned(),
                HistoryGroup::Day => day.to_string(),
            };
            *self.rows.entry(key).or_default() += usage;
        }
    }

    /// Adds the days of `record` for which `is_included` holds.
    pub fn add_record(&mut self, record: &Record, is_included: impl Fn(u64) -> bool) {
        for (day, usage) in record.split_by_day(self.query.since_millis).filter(|&(day, _)| is_included(day)) {
            self.add_usage(day, &record.tenant, &record.holder, &record.device, usage);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sum_days(record: &Record, since_millis: u64) -> UsageTotal {
        let mut total = UsageTotal::default();
        record.split_by_day(since_millis).for_each(|(_, usage)| total += usage);
        total
    }

    #[test]
    fn days_add_up_to_record() {
        let mut rng = fastrand::Rng::with_seed(6);
        for _ in 0..1000 {
            let (start, duration, sent) = (rng.u64(..9 * MILLIS_PER_DAY), rng.u64(1..4 * MILLIS_PER_DAY), rng.u64(..));
            let record =
                Record { start, end: start + duration, memory: 8, device_memory: 8, sent, ..Record::default() };
            assert_eq!(sum_days(&record, 0), UsageTotal { count: 1, gpu_millis: duration, sent, ..Default::default() });
        }
    }

    #[test]
    fn since_clips_record() {
        let (memory, device_memory) = (1 << 30, 4 << 30);
        let record = Record { start: 1000, end: 9000, memory, device_memory, received: 80, ..Record::default() };
        let expected = UsageTotal { gpu_millis: 500, mib_seconds: 2048, received: 20, ..UsageTotal::default() };
        assert_eq!([7000, 9000].map(|since| sum_days(&record, since)), [expected, UsageTotal::default()]);
    }

    #[test]
    fn mig_instance_counts_its_slices() {
        let record =
            Record { end: 7000, memory: 8, device_memory: 8, mig: Some("3g.40gb".into()), ..Record::default() };
        assert_eq!(sum_days(&record, 0).gpu_millis, 3000);
    }

    #[test]
    fn extreme_times_are_bounded() {
        let times = [0, 1, u64::MAX - 1, u64::MAX];
        for (start, end) in times.into_iter().flat_map(|start| times.map(|end| (start, end))) {
            let record = Record { start, end, sent: u64::MAX, ..Record::default() };
            assert!(times.iter().all(|&since| record.split_by_day(since).count() <= 1001));
        }
    }
}

//! The files in the `usage` directory.
//!
//! Finished records are appended to `N.log`, one JSON object per line. When there are too many logs, the oldest is added
//! to the `DAY.sum` files, which hold totals by tenant and device. When those are too large, the oldest days are deleted.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use outboard_common::fs::{MODE_PRIVATE, write_atomic};
use outboard_protocol::lease::{MILLIS_PER_DAY, UsageTotal};
use serde::{Deserialize, Serialize};

use super::record::{Record, Totals};

const LOG_EXTENSION: &str = "log";
const SUMMARY_EXTENSION: &str = "sum";

pub struct HistoryStore {
    pub directory: PathBuf,
    /// A log that has reached this size gets no more records.
    pub max_log_bytes: u64,
    pub max_log_count: usize,
    /// The limit on all summaries together.
    pub max_summary_bytes: u64,
}

#[derive(Default, Serialize, Deserialize)]
struct DaySummary {
    /// The number of the last log that is included. It makes an interrupted compaction safe to repeat.
    last_log: u64,
    /// The tenant, the device, and the fields of a [`UsageTotal`].
    rows: Vec<(String, String, [u64; 6])>,
}

fn to_array(UsageTotal { count, gpu_millis, mib_seconds, busy_micros, received, sent }: UsageTotal) -> [u64; 6] {
    [count, gpu_millis, mib_seconds, busy_micros, received, sent]
}

fn from_array([count, gpu_millis, mib_seconds, busy_micros, received, sent]: [u64; 6]) -> UsageTotal {
    UsageTotal { count, gpu_millis, mib_seconds, busy_micros, received, sent }
}

impl HistoryStore {
    pub fn new(directory: &Path) -> Self {
        Self { directory: directory.into(), max_log_bytes: 2 << 20, max_log_count: 8, max_summary_bytes: 32 << 20 }
    }

    fn get_path(&self, number: u64, extension: &str) -> PathBuf {
        self.directory.join(format!("{number}.{extension}"))
    }

    fn get_size(&self, number: u64, extension: &str) -> u64 {
        self.get_path(number, extension).metadata().map_or(0, |metadata| metadata.len())
    }

    /// Returns the numbers of the files with `extension`, in ascending order.
    fn list_files(&self, extension: &str) -> io::Result<Vec<u64>> {
        let entries = match fs::read_dir(&self.directory) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?.flatten(),
        };
        let parse_name = |name: &str| name.strip_suffix(extension)?.strip_suffix('.')?.parse().ok();
        let mut numbers: Vec<u64> = entries.filter_map(|entry| parse_name(entry.file_name().to_str()?)).collect();
        numbers.sort_unstable();
        Ok(numbers)
    }

    /// Skips lines that a power failure has damaged.
    fn read_log(&self, number: u64) -> io::Result<Vec<Record>> {
        let bytes = fs::read(self.get_path(number, LOG_EXTENSION))?;
        Ok(bytes.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok()).collect())
    }

    fn read_summary(&self, day: u64) -> io::Result<DaySummary> {
        let path = self.get_path(day, SUMMARY_EXTENSION);
        match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(DaySummary::default()),
            bytes => Ok(serde_json::from_slice(&bytes?).unwrap_or_else(|error| {
                outboard_common::warn_rate_limited!("ignoring {}, which is corrupt: {error}", path.display());
                DaySummary::default()
            })),
        }
    }

    /// Returns at least one full log of the newest records.
    pub fn read_recent_records(&self) -> Vec<Record> {
        let numbers = self.list_files(LOG_EXTENSION).unwrap_or_default();
        numbers.iter().rev().take(2).flat_map(|&number| self.read_log(number).unwrap_or_default()).collect()
    }

    /// Stores all of `records` durably, or none. Returns whether it started a new log.
    pub fn append_records(&self, records: &[Record]) -> io::Result<bool> {
        fs::create_dir_all(&self.directory)?;
        let last_number = self.list_files(LOG_EXTENSION)?.pop();
        let open_number = last_number.filter(|&number| self.get_size(number, LOG_EXTENSION) < self.max_log_bytes);
        let path = self.get_path(open_number.unwrap_or(last_number.unwrap_or(0) + 1), LOG_EXTENSION);
        let mut file = File::options().create(true).append(true).mode(MODE_PRIVATE).open(path)?;
        if open_number.is_none() {
            File::open(&self.directory)?.sync_all()?;
        }
        let mut bytes = Vec::new();
        for record in records {
            // The newline comes first, so that an incomplete line cannot damage the next one.
            bytes.push(b'\n');
            serde_json::to_writer(&mut bytes, record)?;
        }
        let previous_len = file.metadata()?.len();
        file.write_all(&bytes).and_then(|()| file.sync_data()).inspect_err(|_| drop(file.set_len(previous_len)))?;
        Ok(open_number.is_none())
    }

    /// Enforces the limits. If it deletes summaries, it returns the end of the last deleted day in milliseconds.
    pub fn compact_files(&self) -> io::Result<Option<u64>> {
        let logs = self.list_files(LOG_EXTENSION)?;
        logs[..logs.len().saturating_sub(self.max_log_count)].iter().try_for_each(|&log| self.summarize_log(log))?;
        let (mut total_bytes, mut last_deleted_day) = (0, None);
        for day in self.list_files(SUMMARY_EXTENSION)?.into_iter().rev() {
            total_bytes += self.get_size(day, SUMMARY_EXTENSION);
            if total_bytes > self.max_summary_bytes {
                fs::remove_file(self.get_path(day, SUMMARY_EXTENSION))?;
                last_deleted_day.get_or_insert(day);
            }
        }
        Ok(last_deleted_day.map(|day| (day + 1).saturating_mul(MILLIS_PER_DAY)))
    }

    fn summarize_log(&self, number: u64) -> io::Result<()> {
        let mut days = BTreeMap::<u64, BTreeMap<(String, String), UsageTotal>>::new();
        for record in self.read_log(number)? {
            for (day, usage) in record.split_by_day(0) {
                *days.entry(day).or_default().entry((record.tenant.clone(), record.device.clone())).or_default() +=
                    usage;
            }
        }
        for (day, mut totals) in days {
            let summary = self.read_summary(day)?;
            if summary.last_log < number {
                for (tenant, device, fields) in summary.rows {
                    *totals.entry((tenant, device)).or_default() += from_array(fields);
                }
                let rows = totals.into_iter().map(|((tenant, device), usage)| (tenant, device, to_array(usage)));
                let bytes = serde_json::to_vec(&DaySummary { last_log: number, rows: rows.collect() })?;
                write_atomic(self.get_path(day, SUMMARY_EXTENSION), bytes, MODE_PRIVATE)?;
            }
        }
        fs::remove_file(self.get_path(number, LOG_EXTENSION))
    }

    /// A summarized day is added whole, even if the query starts during it.
    pub fn add_to_totals(&self, totals: &mut Totals) -> io::Result<()> {
        let (first_day, mut last_log_by_day) = (totals.query.since_millis / MILLIS_PER_DAY, BTreeMap::new());
        for day in self.list_files(SUMMARY_EXTENSION)?.into_iter().filter(|&day| day >= first_day) {
            let DaySummary { last_log, rows } = self.read_summary(day)?;
            last_log_by_day.insert(day, last_log);
            rows.iter()
                .for_each(|(tenant, device, fields)| totals.add_usage(day, tenant, "", device, from_array(*fields)));
        }
        for number in self.list_files(LOG_EXTENSION)? {
            let is_unsummarized = |day| last_log_by_day.get(&day).is_none_or(|&last_log| last_log < number);
            self.read_log(number)?.iter().for_each(|record| totals.add_record(record, is_unsummarized));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use outboard_protocol::lease::{HistoryGroup, HistoryQuery};

    use super::*;

    fn create_store(directory: &Path) -> HistoryStore {
        HistoryStore { max_log_bytes: 1000, max_log_count: 2, ..HistoryStore::new(directory) }
    }

    fn generate_records(count: u64) -> Vec<Record> {
        let mut rng = fastrand::Rng::with_seed(6);
        let generate_record = |index| {
            let (start, tenant) = (index * MILLIS_PER_DAY / 10, rng.char('a'..'d').into());
            let end = start + rng.u64(1..MILLIS_PER_DAY);
            Record { start, end, tenant, memory: 1, device_memory: 2, sent: rng.u64(..1000), ..Record::default() }
        };
        (0..count).map(generate_record).collect()
    }

    fn sum_by_day(store: Option<&HistoryStore>, records: &[Record]) -> BTreeMap<String, UsageTotal> {
        let query = HistoryQuery { since_millis: 0, group: HistoryGroup::Day };
        let mut totals = Totals { query, tenant: None, rows: BTreeMap::new() };
        store.iter().for_each(|store| store.add_to_totals(&mut totals).unwrap());
        records.iter().for_each(|record| totals.add_record(record, |_| true));
        totals.rows
    }

    #[test]
    fn interrupted_compaction_keeps_totals() {
        let (directory, records) = (tempfile::tempdir().unwrap(), generate_records(60));
        let store = create_store(directory.path());
        records.chunks(10).for_each(|chunk| _ = store.append_records(chunk).unwrap());
        let (last_compacted_path, expected) = (store.get_path(4, LOG_EXTENSION), sum_by_day(None, &records));
        let last_compacted_log = fs::read(&last_compacted_path).unwrap();
        for _ in 0..2 {
            assert_eq!(store.compact_files().unwrap(), None);
            assert_eq!(store.list_files(LOG_EXTENSION).unwrap(), [5, 6]);
            assert_eq!(sum_by_day(Some(&store), &[]), expected);
            fs::write(&last_compacted_path, &last_compacted_log).unwrap();
            assert_eq!(sum_by_day(Some(&store), &[]), expected);
        }
    }

    #[test]
    fn oldest_days_are_deleted_at_limit() {
        let directory = tempfile::tempdir().unwrap();
        let store = HistoryStore { max_summary_bytes: 400, ..create_store(directory.path()) };
        generate_records(100).chunks(10).for_each(|chunk| _ = store.append_records(chunk).unwrap());
        let deleted_until = store.compact_files().unwrap().unwrap();
        let days = store.list_files(SUMMARY_EXTENSION).unwrap();
        assert_eq!(days[0] * MILLIS_PER_DAY, deleted_until);
        assert!(days.iter().map(|&day| store.get_size(day, SUMMARY_EXTENSION)).sum::<u64>() <= 400);
    }

    #[test]
    fn truncation_loses_only_last_record() {
        let (directory, records) = (tempfile::tempdir().unwrap(), generate_records(3));
        let (store, mut rng) = (HistoryStore::new(directory.path()), fastrand::Rng::with_seed(6));
        store.append_records(&records[..2]).unwrap();
        let path = store.get_path(1, LOG_EXTENSION);
        let bytes = fs::read(&path).unwrap();
        for _ in 0..10 {
            fs::write(&path, &bytes[..bytes.len() - rng.usize(1..100)]).unwrap();
            store.append_records(&records[2..]).unwrap();
            assert_eq!(store.read_recent_records(), [records[0].clone(), records[2].clone()]);
        }
    }
}

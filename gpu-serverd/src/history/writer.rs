//! The thread that does all I/O on the usage files, so that a slow disk delays no lease.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::mpsc::Receiver;
use std::{fs, io};

use outboard_common::fs::{MODE_PRIVATE, remove_temp_files, write_atomic};
use outboard_common::warn_rate_limited;
use outboard_protocol::lease::HistoryPage;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::record::{Record, Totals, get_unix_millis};
use super::store::HistoryStore;

const CHECKPOINT_FILE_NAME: &str = "open.json";
/// The limit on the records that wait in memory while they cannot be written.
pub const MAX_UNWRITTEN_RECORDS: usize = 1 << 16;
const MAX_BATCH_LEN: usize = 1024;
/// More than the checkpoint interval. It keeps a record from a wrong clock from extending the others.
const MAX_EXTENSION_MILLIS: u64 = 20_000;

/// The open records at one instant.
#[derive(Default, Serialize, Deserialize)]
pub struct Checkpoint {
    pub records: Vec<Record>,
    /// The received and sent bytes of each worker that `records` include. A worker's counters survive a restart.
    pub traffic: BTreeMap<String, (u64, u64)>,
}

#[derive(Serialize, Deserialize)]
struct CheckpointFile {
    boot_id: String,
    recorded_since_millis: u64,
    #[serde(flatten)]
    checkpoint: Checkpoint,
}

/// What the previous daemon had recorded.
#[derive(Default)]
pub struct Recovered {
    /// The highest `part` and its `end`, keyed by record ID.
    pub last_parts: BTreeMap<String, (u32, u64)>,
    pub traffic: BTreeMap<String, (u64, u64)>,
    /// If the machine has rebooted since, the last time at which it is known to have run.
    pub last_uptime_millis: Option<u64>,
}

pub enum Message {
    Append(Record),
    Checkpoint(Checkpoint),
    /// Adds the finished records to the totals.
    Query(Totals, oneshot::Sender<io::Result<HistoryPage>>),
}

pub struct Writer {
    store: HistoryStore,
    unwritten: Vec<Record>,
    file: CheckpointFile,
    is_file_stored: bool,
    needs_compaction: bool,
}

impl Writer {
    /// A record that was open at the last checkpoint, and is in no log, lasted at least until the newest record ended.
    pub fn open(directory: &Path) -> (Self, Recovered) {
        let _ = remove_temp_files(directory);
        let store = HistoryStore::new(directory);
        let boot_id = procfs::sys::kernel::random::boot_id().unwrap_or_default();
        let bytes = fs::read(directory.join(CHECKPOINT_FILE_NAME)).unwrap_or_default();
        let previous = serde_json::from_slice::<CheckpointFile>(&bytes).ok();
        let has_rebooted = previous.as_ref().is_some_and(|file| file.boot_id != boot_id);
        let recorded_since_millis = previous.as_ref().map_or_else(get_unix_millis, |file| file.recorded_since_millis);
        let Checkpoint { mut records, traffic } = previous.map(|file| file.checkpoint).unwrap_or_default();

        let mut last_parts = BTreeMap::new();
        for Record { id, part, end, .. } in store.read_recent_records() {
            let last = last_parts.entry(id).or_default();
            *last = (part, end).max(*last);
        }
        records.retain(|record| last_parts.get(&record.id).is_none_or(|&(part, _)| part < record.part));
        let last_end = last_parts.values().map(|&(_, end)| end).chain(records.iter().map(|record| record.end)).max();
        let last_end = last_end.unwrap_or(0);
        records
            .iter_mut()
            .for_each(|record| record.end = last_end.min(record.end.saturating_add(MAX_EXTENSION_MILLIS)));
        last_parts.extend(records.iter().map(|record| (record.id.clone(), (record.part, record.end))));
        let file = CheckpointFile { boot_id, recorded_since_millis, checkpoint: Checkpoint::default() };
        let writer = Self { store, unwritten: records, file, is_file_stored: false, needs_compaction: true };
        (writer, Recovered { last_parts, traffic, last_uptime_millis: has_rebooted.then_some(last_end) })
    }

    /// Returns when `messages` is closed.
    pub fn run(mut self, messages: &Receiver<Message>) {
        while let Ok(first) = messages.recv() {
            let mut checkpoint = None;
            for message in [first].into_iter().chain(messages.try_iter().take(MAX_BATCH_LEN)) {
                match message {
                    Message::Append(record) if self.unwritten.len() < MAX_UNWRITTEN_RECORDS => {
                        self.unwritten.push(record)
                    }
                    Message::Append(record) => self.file.recorded_since_millis = record.end,
                    Message::Checkpoint(newest) => checkpoint = Some(newest),
                    Message::Query(totals, reply) if !reply.is_closed() => drop(reply.send(self.run_query(totals))),
                    Message::Query(..) => {}
                }
            }
            if let Err(error) = self.write_changes(checkpoint) {
                warn_rate_limited!(
                    "cannot write usage records to {}: {error}; retrying",
                    self.store.directory.display()
                );
            }
        }
    }

    fn run_query(&self, mut totals: Totals) -> io::Result<HistoryPage> {
        self.store.add_to_totals(&mut totals)?;
        self.unwritten.iter().for_each(|record| totals.add_record(record, |_| true));
        Ok(HistoryPage {
            rows: totals.rows.into_iter().collect(),
            recorded_since_millis: self.file.recorded_since_millis,
        })
    }

    /// Finished records are written first, because the previous checkpoint may be their only copy.
    fn write_changes(&mut self, checkpoint: Option<Checkpoint>) -> io::Result<()> {
        while !self.unwritten.is_empty() {
            let batch_len = self.unwritten.len().min(MAX_BATCH_LEN);
            self.needs_compaction |= self.store.append_records(&self.unwritten[..batch_len])?;
            self.unwritten.drain(..batch_len);
        }
        let Some(checkpoint) = checkpoint else { return Ok(()) };
        self.is_file_stored &= checkpoint.records.is_empty() && self.file.checkpoint.records.is_empty();
        self.file.checkpoint = checkpoint;
        if !self.is_file_stored {
            fs::create_dir_all(&self.store.directory)?;
            write_atomic(
                self.store.directory.join(CHECKPOINT_FILE_NAME),
                serde_json::to_vec(&self.file)?,
                MODE_PRIVATE,
            )?;
            self.is_file_stored = true;
        }
        if self.needs_compaction {
            if let Some(deleted_until) = self.store.compact_files()? {
                self.file.recorded_since_millis = self.file.recorded_since_millis.max(deleted_until);
                self.is_file_stored = false;
            }
            self.needs_compaction = false;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn recovery_finishes_each_open_record_once() {
        let directory = tempfile::tempdir().unwrap();
        let create_record = |id: &str, end| Record { id: id.into(), end, ..Record::default() };
        let mut writer = Writer::open(directory.path()).0;
        let records = vec![create_record("open", 5), create_record("finished", 5)];
        writer.write_changes(Some(Checkpoint { records, traffic: BTreeMap::new() })).unwrap();
        writer.unwritten.push(create_record("finished", 7));
        writer.write_changes(None).unwrap();
        for _ in 0..2 {
            let (mut writer, recovered) = Writer::open(directory.path());
            writer.write_changes(None).unwrap();
            assert_eq!(writer.store.read_recent_records(), [create_record("finished", 7), create_record("open", 7)]);
            assert_eq!(recovered.last_parts, [("finished".into(), (0, 7)), ("open".into(), (0, 7))].into());
        }
    }
}

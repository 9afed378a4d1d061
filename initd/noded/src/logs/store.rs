//! Keeps log entries in memory, and appends them to a file so that they survive a restart of `noded` and a reboot.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use outboard_common::fs::{MODE_PRIVATE, write_if_changed};
use outboard_dbus::node::{LogEntry, LogQuery};
use tokio::sync::watch;

use super::buffer::{LogBuffer, MAX_BYTES};
use super::kmsg;

/// A file's first line is this prefix and the boot ID. Each further line is an entry as JSON.
const HEADER_PREFIX: &str = "Outboard log, format 1, boot ";

#[derive(Clone)]
pub struct LogStore {
    pub(super) buffer: watch::Sender<LogBuffer>,
    current_path: PathBuf,
    previous_path: PathBuf,
    boot_id: String,
    /// The cursor of the last entry that an earlier `noded` process in this boot had read.
    pub(super) resume_cursor: u64,
}

impl LogStore {
    pub fn open(directory: &Path, boot_id: &str) -> Self {
        let (current_path, previous_path) = (directory.join("current"), directory.join("previous"));
        let buffer = match read_log_file(&current_path) {
            Some((file_boot_id, buffer)) if file_boot_id == boot_id => buffer,
            _ => {
                // On the first boot there is no file to rename.
                let _ = fs::rename(&current_path, &previous_path);
                LogBuffer::default()
            }
        };
        let (resume_cursor, boot_id) = (buffer.last_cursor(), boot_id.to_owned());
        Self { buffer: watch::Sender::new(buffer), current_path, previous_path, boot_id, resume_cursor }
    }

    pub fn query_entries(&self, query: &LogQuery) -> Vec<LogEntry> {
        if query.previous_boot {
            read_log_file(&self.previous_path).map(|(_, buffer)| buffer.select_entries(query)).unwrap_or_default()
        } else {
            self.buffer.borrow().select_entries(query)
        }
    }

    /// Records the kernel log, which also carries every service's output. Blocks, and returns only on failure.
    pub fn record_kernel_log(&self) -> Result<()> {
        self.record_entries(kmsg::read_entries().context("cannot open /dev/kmsg")?);
        bail!("cannot read /dev/kmsg")
    }

    /// Rewrites the file from the buffer after each [`MAX_BYTES`] that are appended, which limits it to twice that size.
    pub(super) fn record_entries(&self, entries: impl Iterator<Item = LogEntry>) {
        let mut file = self.rewrite_file();
        let mut appended_bytes = 0;
        for entry in entries.filter(|entry| entry.cursor > self.resume_cursor) {
            let line = format_line(&entry);
            self.buffer.send_modify(|buffer| buffer.push(entry));
            appended_bytes += line.len();
            if appended_bytes > MAX_BYTES {
                (file, appended_bytes) = (self.rewrite_file(), 0);
            } else if let Some(file) = &mut file {
                // Logging this failure would cause another. The entry is in memory, and the next rewrite reports it.
                let _ = file.write_all(line.as_bytes());
            }
        }
    }

    /// Replaces the file with the contents of the buffer, and opens it for appending.
    fn rewrite_file(&self) -> Option<File> {
        let entries = self.query_entries(&LogQuery { limit: u32::MAX, ..LogQuery::default() });
        let lines: String = entries.iter().map(format_line).collect();
        write_if_changed(&self.current_path, format!("{HEADER_PREFIX}{}\n{lines}", self.boot_id), MODE_PRIVATE)
            .and_then(|()| File::options().append(true).open(&self.current_path))
            .inspect_err(|error| log::warn!("the log will not survive a reboot: {error}"))
            .ok()
    }
}

/// Returns the boot ID and the entries in `path`, skipping any that a crash left incomplete.
fn read_log_file(path: &Path) -> Option<(String, LogBuffer)> {
    let mut lines = BufReader::new(File::open(path).ok()?).lines().map_while(Result::ok);
    let (boot_id, mut buffer) = (lines.next()?.strip_prefix(HEADER_PREFIX)?.to_owned(), LogBuffer::default());
    lines.filter_map(|line| serde_json::from_str(&line).ok()).for_each(|entry| buffer.push(entry));
    Some((boot_id, buffer))
}

fn format_line(entry: &LogEntry) -> String {
    serde_json::to_string(entry).expect("a log entry is serializable") + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Opens the store as a new process would, and records the entries 1 to `last_cursor`.
    fn record_boot(directory: &Path, boot_id: &str, last_cursor: u64) -> LogStore {
        let store = LogStore::open(directory, boot_id);
        let create_entry = |cursor| LogEntry { cursor, time: 0, level: 6, source: "a".into(), text: "x".repeat(900) };
        store.record_entries((1..=last_cursor).map(create_entry));
        store
    }

    fn list_cursors(store: &LogStore, previous_boot: bool) -> Vec<u64> {
        let query = LogQuery { limit: 9, previous_boot, ..LogQuery::default() };
        store.query_entries(&query).iter().map(|entry| entry.cursor).collect()
    }

    #[test]
    fn file_size_is_limited() {
        let directory = tempfile::tempdir().unwrap();
        let store = record_boot(directory.path(), "boot", 4000);
        assert!(fs::metadata(&store.current_path).unwrap().len() <= 2 * MAX_BYTES as u64);
    }

    #[test]
    fn restart_repeats_no_entry() {
        let directory = tempfile::tempdir().unwrap();
        record_boot(directory.path(), "boot", 2);
        assert_eq!(list_cursors(&record_boot(directory.path(), "boot", 3), false), [1, 2, 3]);
    }

    #[test]
    fn reboot_keeps_previous_log() {
        let directory = tempfile::tempdir().unwrap();
        record_boot(directory.path(), "first", 2);
        let store = record_boot(directory.path(), "second", 1);
        assert_eq!((list_cursors(&store, false), list_cursors(&store, true)), (vec![1], vec![1, 2]));
    }
}

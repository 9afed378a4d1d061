//! The in-memory ring buffer of log entries.

use std::collections::VecDeque;

use outboard_dbus::gateway::AUDIT_PREFIX;
use outboard_dbus::node::{LogEntry, LogQuery};

/// The limit on the total size of the entries.
pub(super) const MAX_BYTES: usize = 1 << 20;
/// Other entries cannot displace this much of the newest audit entries, so a flood cannot erase an admin's calls.
const AUDIT_RESERVED_BYTES: usize = MAX_BYTES / 4;
/// The approximate size of an entry without its text, in memory and in the file.
const ENTRY_OVERHEAD_BYTES: usize = 100;

#[derive(Default)]
struct Queue {
    entries: VecDeque<LogEntry>,
    byte_count: usize,
}

impl Queue {
    fn push(&mut self, entry: LogEntry) {
        self.byte_count += entry.text.len() + ENTRY_OVERHEAD_BYTES;
        self.entries.push_back(entry);
    }

    fn remove_oldest(&mut self) {
        self.byte_count -= self.entries.pop_front().map_or(0, |entry| entry.text.len() + ENTRY_OVERHEAD_BYTES);
    }

    fn oldest_cursor(&self) -> u64 {
        self.entries.front().map_or(u64::MAX, |entry| entry.cursor)
    }
}

#[derive(Default)]
pub(super) struct LogBuffer {
    audit: Queue,
    other: Queue,
    last_cursor: u64,
}

impl LogBuffer {
    pub fn push(&mut self, entry: LogEntry) {
        self.last_cursor = entry.cursor;
        let is_audit = entry.source == "noded" && entry.text.starts_with(AUDIT_PREFIX);
        if is_audit { &mut self.audit } else { &mut self.other }.push(entry);
        while self.audit.byte_count + self.other.byte_count > MAX_BYTES {
            let evicts_audit =
                self.audit.byte_count > AUDIT_RESERVED_BYTES && self.audit.oldest_cursor() < self.other.oldest_cursor();
            if evicts_audit { &mut self.audit } else { &mut self.other }.remove_oldest();
        }
    }

    pub fn last_cursor(&self) -> u64 {
        self.last_cursor
    }

    /// Returns the newest `query.limit` entries that match `query`, oldest first.
    pub fn select_entries(&self, query: &LogQuery) -> Vec<LogEntry> {
        let limit = query.limit as usize;
        let mut entries = Vec::new();
        for queue in [&self.audit, &self.other] {
            let newer = queue.entries.iter().rev().take_while(|entry| entry.cursor > query.after);
            entries.extend(newer.filter(|entry| query.source.is_empty() || entry.source == query.source).take(limit));
        }
        entries.sort_by_key(|entry| entry.cursor);
        entries[entries.len().saturating_sub(limit)..].iter().copied().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Pushes entries of 1,000 bytes with the cursors 1 to 4,000.
    fn fill_buffer(is_audit: impl Fn(u64) -> bool) -> LogBuffer {
        let mut buffer = LogBuffer::default();
        for cursor in 1..=4000 {
            let text = format!("{:900}", if is_audit(cursor) { AUDIT_PREFIX } else { "refused a client" });
            let source = if cursor % 2 == 1 || is_audit(cursor) { "noded" } else { "kernel" }.to_owned();
            buffer.push(LogEntry { cursor, time: 0, level: 6, source, text });
        }
        buffer
    }

    fn select_cursors(buffer: &LogBuffer, source: &str, after: u64, limit: u32) -> Vec<u64> {
        let query = LogQuery { previous_boot: false, source: source.to_owned(), after, limit };
        buffer.select_entries(&query).iter().map(|entry| entry.cursor).collect()
    }

    #[test]
    fn oldest_entries_are_evicted() {
        for is_audit in [false, true] {
            assert_eq!(select_cursors(&fill_buffer(|_| is_audit), "", 0, u32::MAX), Vec::from_iter(2953..=4000));
        }
    }

    #[test]
    fn flood_keeps_audit_entries() {
        assert_eq!(select_cursors(&fill_buffer(|cursor| cursor <= 2), "", 0, u32::MAX)[..3], [1, 2, 2955]);
    }

    #[test]
    fn query_filters_by_source_and_cursor() {
        let buffer = fill_buffer(|cursor| cursor == 3999);
        assert_eq!(select_cursors(&buffer, "noded", 0, 2), [3997, 3999]);
        assert_eq!(select_cursors(&buffer, "", 3997, 9), [3998, 3999, 4000]);
    }
}

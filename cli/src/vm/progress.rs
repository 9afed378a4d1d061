//! Progress reports for long copies.

use std::time::{Duration, Instant};

use super::storage::format_size;

const REPORT_INTERVAL: Duration = Duration::from_secs(5);

/// Prints a line to standard error at most once in each [`REPORT_INTERVAL`].
pub struct Progress {
    label: String,
    total_bytes: u64,
    copied_bytes: u64,
    reported_at: Instant,
}

impl Progress {
    pub fn start(label: String, total_bytes: u64) -> Self {
        eprintln!("{label}: copying {}", format_size(total_bytes));
        Self { label, total_bytes, copied_bytes: 0, reported_at: Instant::now() }
    }

    pub fn advance(&mut self, byte_count: usize) {
        self.copied_bytes += byte_count as u64;
        if self.reported_at.elapsed() >= REPORT_INTERVAL {
            self.report();
        }
    }

    pub fn report(&mut self) {
        eprintln!("{}: copied {} of {}", self.label, format_size(self.copied_bytes), format_size(self.total_bytes));
        self.reported_at = Instant::now();
    }
}

//! A running machine's disk, through QEMU's monitor.

use std::{
    io::{BufRead, BufReader, Write},
    os::unix::net::UnixStream,
};

pub struct DriveMonitor(pub(crate) BufReader<UnixStream>);

impl DriveMonitor {
    /// Returns the number of write operations that have reached the disk.
    pub fn get_write_count(&mut self) -> u64 {
        writeln!(self.0.get_ref(), "info blockstats").unwrap();
        let line = (&mut self.0).lines().map(Result::unwrap).find(|line| line.starts_with("disk:")).unwrap();
        line.split_whitespace().find_map(|word| word.strip_prefix("wr_operations=")).unwrap().parse().unwrap()
    }

    pub fn throttle_writes(&mut self, writes_per_second: u32) {
        writeln!(self.0.get_ref(), "block_set_io_throttle disk 0 0 0 0 0 {writes_per_second}").unwrap();
        // Monitor commands run in order, so the throttle is active once this returns.
        self.get_write_count();
    }
}

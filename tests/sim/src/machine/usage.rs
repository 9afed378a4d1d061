//! Accounts each device's memory across the processes of a machine.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

use super::gpus::{Device, Uuid, get_machine_directory};
use crate::error::{OUT_OF_MEMORY, Result, Status, require};
use crate::sync::lock;

/// Device memory that counts as allocated until this is dropped.
pub struct MemoryCharge {
    device: &'static Device,
    bytes: usize,
}

impl MemoryCharge {
    pub fn new(device: &'static Device, bytes: usize) -> Result<Self> {
        let mut charge = Self { device, bytes: 0 };
        charge.resize(bytes).and(Ok(charge))
    }

    pub fn resize(&mut self, bytes: usize) -> Status {
        require(bytes <= self.bytes || bytes - self.bytes <= get_free_memory(self.device), OUT_OF_MEMORY)?;
        update_process_usage(self.device.uuid, |total| total - self.bytes + bytes);
        self.bytes = bytes;
        Ok(())
    }
}

impl Drop for MemoryCharge {
    fn drop(&mut self) {
        update_process_usage(self.device.uuid, |total| total - self.bytes);
    }
}

/// This process's bytes on each device, and the file that publishes them. The file is locked while the process lives.
static PROCESS_USAGE: Mutex<BTreeMap<Uuid, (usize, Option<File>)>> = Mutex::new(BTreeMap::new());

fn format_file_prefix(uuid: Uuid) -> String {
    format!("held-{:032x}-", u128::from_be_bytes(uuid))
}

fn update_process_usage(uuid: Uuid, update: impl FnOnce(usize) -> usize) {
    let create_file = || {
        let path = get_machine_directory()?.join(format!("{}{}", format_file_prefix(uuid), std::process::id()));
        let _ = fs::remove_file(&path);
        File::create(path).ok().filter(|file| file.lock().is_ok())
    };
    let mut usage = lock(&PROCESS_USAGE);
    let (bytes, file) = usage.entry(uuid).or_insert_with(|| (0, create_file()));
    *bytes = update(*bytes);
    file.iter().for_each(|file| _ = file.write_all_at(&bytes.to_le_bytes(), 0));
}

pub fn get_free_memory(device: &Device) -> usize {
    device.memory_bytes.saturating_sub(list_process_memory(device.uuid).iter().map(|(_, bytes)| bytes).sum())
}

/// Returns the PID and allocated bytes of each process that has memory on the device.
pub fn list_process_memory(uuid: Uuid) -> Vec<(u32, usize)> {
    let (prefix, own_pid) = (format_file_prefix(uuid), std::process::id());
    let read_other_process = |entry: fs::DirEntry| {
        let pid = entry.file_name().to_str()?.strip_prefix(&prefix)?.parse().ok().filter(|&pid| pid != own_pid)?;
        let (file, mut bytes) = (File::open(entry.path()).ok()?, [0; _]);
        file.read_exact_at(&mut bytes, 0).ok()?;
        if file.try_lock_shared().is_ok() {
            let _ = fs::remove_file(entry.path());
            return None;
        }
        Some((pid, usize::from_le_bytes(bytes)))
    };
    let entries = get_machine_directory().into_iter().flat_map(fs::read_dir).flatten().flatten();
    let own_usage = lock(&PROCESS_USAGE).get(&uuid).map(|&(bytes, _)| (own_pid, bytes));
    entries.filter_map(read_other_process).chain(own_usage).filter(|&(_, bytes)| bytes > 0).collect()
}

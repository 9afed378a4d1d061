//! Changing a running node's slots.
//!
//! Power may fail between any two steps. Each step is therefore flushed before the next starts, no boot entry ever
//! refers to an incomplete slot, and a good entry of the running slot is never modified.

use std::{
    fs::{self, File},
    io::{self, Seek, SeekFrom, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use outboard_appliance::slots::{BootState, ENTRIES_DIR, Entry, Label, Slot};

use crate::{
    error::{Error, wrap_io_error},
    package::{HashingWriter, Manifest, check_size_limit},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Empty,
    /// Complete, and never booted.
    Staged,
    /// Running and unconfirmed, or scheduled for the next boot.
    Trial,
    Good,
    /// Booted once, and not confirmed.
    Failed,
}

#[derive(Clone, Debug)]
pub struct Disk {
    /// The mount point of the EFI partition.
    boot_directory: PathBuf,
    /// The directory with a link to each slot's device, named after the slot.
    device_directory: PathBuf,
    pub running: Slot,
}

impl Disk {
    /// Returns `None` on a node that booted from the network.
    pub fn find(boot_directory: &Path, device_directory: &Path) -> Option<Self> {
        Some(Self {
            running: Slot::find_running(device_directory)?,
            boot_directory: boot_directory.to_owned(),
            device_directory: device_directory.to_owned(),
        })
    }

    fn device_path(&self, slot: Slot) -> PathBuf {
        self.device_directory.join(slot.name())
    }

    pub fn read_label(&self, slot: Slot) -> Option<Label> {
        Label::read(&self.device_path(slot))
    }

    fn read_entries(&self) -> Result<Vec<Entry>, Error> {
        Entry::read_all(&self.boot_directory).map_err(wrap_io_error("read", &self.boot_directory.join(ENTRIES_DIR)))
    }

    pub fn read_state(&self, slot: Slot) -> Result<State, Error> {
        let entries = self.read_entries()?;
        let was_good = entries.iter().any(|entry| entry.slot == slot && entry.state == BootState::Good);
        Ok(match Entry::find_newest(&entries, slot).map(|entry| entry.state) {
            _ if self.read_label(slot).is_none() => State::Empty,
            None => State::Staged,
            Some(BootState::Pending(_)) => State::Trial,
            Some(BootState::Attempted(_)) if slot == self.running => State::Trial,
            // An image that was confirmed earlier stays good if a rollback to it is interrupted.
            Some(BootState::Attempted(_)) if !was_good => State::Failed,
            Some(_) => State::Good,
        })
    }

    /// Returns the inactive slot, or an error if the node still needs it as a fallback.
    fn get_replaceable_slot(&self) -> Result<Slot, Error> {
        match self.read_state(self.running)? {
            State::Good => Ok(self.running.other()),
            State::Trial => Err(Error::TrialInProgress),
            _ => Err(Error::NoBootEntry),
        }
    }

    fn check_slot_image(&self, slot: Slot, image: &str) -> Result<(), Error> {
        let label = self.read_label(slot).filter(|label| label.image.to_string() == image);
        label.map(drop).ok_or_else(|| Error::ImageMismatch { slot: slot.name(), image: image.to_owned() })
    }

    /// Invalidates the inactive slot, and starts writing the image that `manifest` describes to it.
    pub fn begin_upload(&self, manifest: Manifest) -> Result<Upload, Error> {
        let (slot, label) = (self.get_replaceable_slot()?, manifest.label()?);
        if self.read_label(self.running).is_some_and(|running| running.image == label.image) {
            return Err(Error::AlreadyRunning);
        }
        let (device, kernel) = (self.device_path(slot), self.boot_directory.join(slot.kernel_path()));
        let mut root = File::options().write(true).open(&device).map_err(wrap_io_error("open", &device))?;
        let size = root.seek(SeekFrom::End(0)).and_then(|size| root.rewind().map(|()| size));
        let label_offset = size.map_err(wrap_io_error("get the size of", &device))?.saturating_sub(Label::SIZE);
        check_size_limit("root", manifest.root.size, label_offset)?;

        self.remove_entries(slot, |_| true)?;
        let root = PartWriter { file: root, path: device, hasher: HashingWriter::new() };
        root.write_and_sync(&vec![0; label.encode().len()], label_offset)?;
        let file = File::create(&kernel).map_err(wrap_io_error("write", &kernel))?;
        Ok(Upload {
            manifest,
            label,
            label_offset,
            root,
            kernel: PartWriter { file, path: kernel, hasher: HashingWriter::new() },
        })
    }

    /// Makes the next boot, and only that one, start `image` from the inactive slot, with a trial timeout of `seconds`.
    pub fn schedule_trial_boot(&self, image: &str, seconds: u32) -> Result<(), Error> {
        let slot = self.get_replaceable_slot()?;
        self.check_slot_image(slot, image)?;
        let entries = self.read_entries()?;
        let number = entries.iter().map(|entry| entry.number).max().unwrap_or(0).saturating_add(1);
        let good = entries.iter().filter(|entry| entry.state == BootState::Good);
        self.remove_entries(slot, |file| !good.clone().any(|entry| file.ends_with(entry.path())))?;
        self.add_entry(Entry { slot, number, state: BootState::Pending(seconds) })
    }

    /// Makes the running slot, which must hold `image`, the default for later boots. It is idempotent.
    pub fn confirm_running_slot(&self, image: &str) -> Result<(), Error> {
        self.check_slot_image(self.running, image)?;
        let newest = Entry::find_newest(&self.read_entries()?, self.running).ok_or(Error::NoBootEntry)?;
        let good = Entry { state: BootState::Good, ..newest };
        if good != newest {
            self.add_entry(good)?;
        }
        self.remove_entries(self.running, |file| !file.ends_with(good.path()))
    }

    fn add_entry(&self, entry: Entry) -> Result<(), Error> {
        let path = self.boot_directory.join(entry.path());
        let write = |mut file: File| file.write_all(entry.text().as_bytes()).and_then(|()| file.sync_all());
        File::create(&path)
            .and_then(write)
            .and_then(|()| sync_parent_directory(&path))
            .map_err(wrap_io_error("write", &path))
    }

    /// Removes the boot entries of `slot` that match `should_remove`. It selects files by name, so that it also removes
    /// entries that a power failure left incomplete.
    fn remove_entries(&self, slot: Slot, should_remove: impl Fn(&Path) -> bool) -> Result<(), Error> {
        let dir = self.boot_directory.join(ENTRIES_DIR);
        for file in fs::read_dir(&dir).map_err(wrap_io_error("read", &dir))?.flatten() {
            let path = file.path();
            if file.file_name().to_string_lossy().starts_with(&Entry::file_prefix(slot)) && should_remove(&path) {
                fs::remove_file(&path)
                    .and_then(|()| sync_parent_directory(&path))
                    .map_err(wrap_io_error("remove", &path))?;
            }
        }
        Ok(())
    }
}

fn sync_parent_directory(file: &Path) -> io::Result<()> {
    File::open(file.with_file_name(""))?.sync_all()
}

struct PartWriter {
    file: File,
    path: PathBuf,
    hasher: HashingWriter,
}

impl PartWriter {
    /// Flushes each chunk, so that no single call has to flush a whole image.
    fn write_and_sync(&self, bytes: &[u8], offset: u64) -> Result<(), Error> {
        self.file
            .write_all_at(bytes, offset)
            .and_then(|()| self.file.sync_all())
            .map_err(wrap_io_error("write", &self.path))
    }

    /// Appends `bytes` until the file has `size` bytes, and returns the remainder.
    fn append_up_to<'a>(&mut self, bytes: &'a [u8], size: u64) -> Result<&'a [u8], Error> {
        let remaining = usize::try_from(size - self.hasher.size).unwrap_or(usize::MAX);
        let (chunk, rest) = bytes.split_at(remaining.min(bytes.len()));
        if !chunk.is_empty() {
            self.write_and_sync(chunk, self.hasher.size)?;
            self.hasher.write_all(chunk).map_err(wrap_io_error("write", &self.path))?;
        }
        Ok(rest)
    }
}

/// A slot that is being written. Its state is [`State::Empty`] until [`Self::finish`] succeeds.
pub struct Upload {
    manifest: Manifest,
    label: Label,
    label_offset: u64,
    root: PartWriter,
    kernel: PartWriter,
}

impl Upload {
    /// Writes the next chunk of [`crate::Package::open_payload`].
    pub fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        let rest = self.root.append_up_to(bytes, self.manifest.root.size)?;
        match self.kernel.append_up_to(rest, self.manifest.kernel.size)? {
            [] => Ok(()),
            _ => Err(Error::Corrupt("kernel")),
        }
    }

    pub fn finish(self) -> Result<(), Error> {
        let Manifest { root, kernel, .. } = &self.manifest;
        for (name, target, part) in [("root", &self.root, root), ("kernel", &self.kernel, kernel)] {
            if target.hasher.to_part() != *part {
                return Err(Error::Corrupt(name));
            }
        }
        sync_parent_directory(&self.kernel.path).map_err(wrap_io_error("write", &self.kernel.path))?;
        self.root.write_and_sync(&self.label.encode(), self.label_offset)
    }
}

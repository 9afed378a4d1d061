//! A disk's A/B slots: the label that identifies each slot's image, and the boot entries that select a slot.
//!
//! systemd-boot starts the entry with the highest `version`. If that entry's file name ends in `+1`, it first renames
//! it to `+0-1`, and skips it in later boots. A trial boot therefore happens once, whatever its outcome.

use std::{
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
};

use uuid::Uuid;

use crate::partitions::BLOCK_SIZE;

/// Relative to the root of the EFI partition.
pub const ENTRIES_DIR: &str = "loader/entries";
/// In [`crate::paths::SLOTS_DIR`], the link to the slot that this boot came from.
pub const RUNNING_LINK: &str = "running";

const LABEL_PREFIX: &str = "Outboard slot, format 1: ";
const TRIAL_PREFIX: &str = "# Seconds until an unconfirmed trial ends: ";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    A,
    B,
}

impl Slot {
    pub const BOTH: [Self; 2] = [Self::A, Self::B];

    pub fn name(self) -> &'static str {
        if self == Self::A { "a" } else { "b" }
    }

    pub fn other(self) -> Self {
        if self == Self::A { Self::B } else { Self::A }
    }

    pub fn partition_name(self) -> String {
        format!("outboard-root-{}", self.name())
    }

    /// The slot's unified kernel image, relative to the root of the EFI partition.
    pub fn kernel_path(self) -> String {
        format!("EFI/outboard/{}.efi", self.name())
    }

    /// Returns the slot that the node booted from, or `None` if it booted from the network.
    pub fn find_running(slots_dir: &Path) -> Option<Self> {
        let name = fs::read_link(slots_dir.join(RUNNING_LINK)).ok()?;
        Self::BOTH.into_iter().find(|slot| name == Path::new(slot.name()))
    }
}

/// A slot's last block, which is written after the rest of the slot. `initd` finds the root by its label, so an upgrade
/// never modifies the GPT.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Label {
    pub image: Uuid,
    /// The build time of the upgrade, in seconds since 1970. It is 0 for a flashed image.
    pub built: u64,
    pub version: String,
}

impl Label {
    pub const SIZE: u64 = BLOCK_SIZE;

    pub fn encode(&self) -> Vec<u8> {
        let mut block = format!("{LABEL_PREFIX}{} {} {}\n", self.image, self.built, self.version).into_bytes();
        block.resize(4096, 0);
        block
    }

    fn decode(block: &[u8]) -> Option<Self> {
        let line = block.split(|&byte| byte == b'\n').next()?;
        let mut words = str::from_utf8(line).ok()?.strip_prefix(LABEL_PREFIX)?.splitn(3, ' ');
        Some(Self {
            image: words.next()?.parse().ok()?,
            built: words.next()?.parse().ok()?,
            version: words.next()?.into(),
        })
    }

    pub fn read(device: &Path) -> Option<Self> {
        let (mut file, mut block) = (File::open(device).ok()?, Vec::new());
        file.seek(SeekFrom::End(-Self::SIZE.cast_signed())).ok()?;
        file.read_to_end(&mut block).ok()?;
        Self::decode(&block)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BootState {
    Good,
    /// The next boot starts this entry, with this trial timeout in seconds.
    Pending(u32),
    /// The entry has been booted, and has not been confirmed.
    Attempted(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub slot: Slot,
    /// Increases with each trial boot.
    pub number: u32,
    pub state: BootState,
}

impl Entry {
    pub fn file_prefix(slot: Slot) -> String {
        format!("outboard-{}-", slot.name())
    }

    /// The entry's file, relative to the root of the EFI partition.
    pub fn path(&self) -> PathBuf {
        let counter = match self.state {
            BootState::Good => "",
            BootState::Pending(_) => "+1",
            BootState::Attempted(_) => "+0-1",
        };
        Path::new(ENTRIES_DIR).join(format!("{}{}{counter}.conf", Self::file_prefix(self.slot), self.number))
    }

    pub fn text(&self) -> String {
        let (name, number, kernel) = (self.slot.name(), self.number, self.slot.kernel_path());
        let text = format!("title Outboard, slot {name}\nsort-key outboard\nversion {number}\nefi /{kernel}\n");
        match self.state {
            BootState::Good => text,
            BootState::Pending(seconds) | BootState::Attempted(seconds) => format!("{text}{TRIAL_PREFIX}{seconds}\n"),
        }
    }

    /// Accepts only the exact output of [`Self::path`] and [`Self::text`], and so ignores a file that a power failure
    /// truncated.
    fn decode(file: &Path, text: &str) -> Option<Self> {
        let field = |prefix| text.lines().find_map(|line| line.strip_prefix(prefix)?.parse().ok());
        let (number, seconds) = (field("version ")?, field(TRIAL_PREFIX).unwrap_or(0));
        let states = [BootState::Good, BootState::Pending(seconds), BootState::Attempted(seconds)];
        let mut candidates = Slot::BOTH.into_iter().flat_map(|slot| states.map(|state| Self { slot, number, state }));
        candidates.find(|entry| file.ends_with(entry.path()) && entry.text() == text)
    }

    /// Reads the entries of the EFI partition that is mounted on `boot_directory`.
    pub fn read_all(boot_directory: &Path) -> io::Result<Vec<Self>> {
        let files = fs::read_dir(boot_directory.join(ENTRIES_DIR))?.flatten().map(|file| file.path());
        Ok(files.filter_map(|file| Self::decode(&file, &fs::read_to_string(&file).ok()?)).collect())
    }

    /// Returns the entry that determines the state of `slot`: the one with the highest number, and among those the
    /// confirmed one.
    pub fn find_newest(entries: &[Self], slot: Slot) -> Option<Self> {
        let slot_entries = entries.iter().filter(|entry| entry.slot == slot);
        slot_entries.max_by_key(|entry| (entry.number, entry.state == BootState::Good)).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_complete_labels_and_entries_decode() {
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..500 {
            let label = Label { image: Uuid::from_u128(rng.u128(..)), built: rng.u64(..), version: "1.2 rc".into() };
            assert_eq!(Label::decode(&label.encode()), Some(label));
            let states = [BootState::Good, BootState::Pending(rng.u32(..)), BootState::Attempted(rng.u32(..))];
            let (slot, state) = (rng.choice(Slot::BOTH).unwrap(), rng.choice(states).unwrap());
            let entry = Entry { slot, number: rng.u32(..), state };
            let (file, text) = (Path::new("/boot").join(entry.path()), entry.text());
            assert_eq!(Entry::decode(&file, &text), Some(entry));
            assert_eq!(Entry::decode(&file, &text[..rng.usize(..text.len())]), None);
        }
        assert_eq!(Label::decode(&[0; 4096]), None);
    }
}

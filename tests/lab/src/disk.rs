//! Inspecting and modifying a node's disk image while the node is off.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::PathBuf,
    process::Command,
};

use gpt::{GptConfig, disk::LogicalBlockSize};
use outboard_appliance::{
    partitions::SLOT_SIZE,
    slots::{BootState, Entry, Label, Slot},
};
use outboard_test_support::run_expecting_success;

pub struct Disk {
    pub path: PathBuf,
    pub sector_size: u64,
}

impl Disk {
    fn open_file(&self) -> File {
        File::options().read(true).write(true).open(&self.path).unwrap()
    }

    /// Returns the offset of the partition called `name`, in bytes.
    fn get_partition_offset(&self, name: &str) -> u64 {
        let block_size = LogicalBlockSize::try_from(self.sector_size).unwrap();
        let table = GptConfig::new().logical_block_size(block_size).open(&self.path).unwrap();
        table.partitions().values().find(|partition| partition.name == name).unwrap().first_lba * self.sector_size
    }

    /// Returns the state partition as a device argument for e2fsprogs.
    pub fn get_state_partition(&self) -> String {
        format!("{}?offset={}", self.path.display(), self.get_partition_offset("outboard-state"))
    }

    /// Simulates copying the image to a disk of `size_bytes`.
    pub fn resize(&self, size_bytes: u64) {
        self.open_file().set_len(size_bytes).unwrap();
    }

    /// Returns the size in bytes of the file system in the root slot `partition`, from the erofs superblock.
    pub fn get_root_size(&self, partition: &str) -> u64 {
        let mut block_count = [0; 4];
        self.open_file().read_exact_at(&mut block_count, self.get_partition_offset(partition) + 1024 + 36).unwrap();
        u64::from(u32::from_le_bytes(block_count)) * 4096
    }

    pub fn invert_byte(&self, partition: &str, offset: u64) {
        let (position, mut byte) = (self.get_partition_offset(partition) + offset, [0]);
        self.open_file().read_exact_at(&mut byte, position).unwrap();
        self.open_file().write_all_at(&[!byte[0]], position).unwrap();
    }

    /// Runs one of the mtools programs on the EFI system partition (ESP).
    pub fn run_mtools(&self, program: &str, arguments: &[&str]) -> String {
        let drive = format!("{}@@{}", self.path.display(), self.get_partition_offset("outboard-efi"));
        run_expecting_success(Command::new(program).args(["-i", &drive]).args(arguments))
    }

    pub fn write_esp_file(&self, path: &str, text: &str) {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, text).unwrap();
        self.run_mtools("mcopy", &["-o", file.path().to_str().unwrap(), &format!("::{path}")]);
    }

    /// Copies `source_path` on the ESP of `source_disk` to `target_path` on this disk's ESP.
    pub fn copy_esp_file(&self, source_disk: &Self, source_path: &str, target_path: &str) {
        let file = self.path.with_extension("copied");
        source_disk.run_mtools("mcopy", &["-n", &format!("::{source_path}"), file.to_str().unwrap()]);
        self.run_mtools("mcopy", &[file.to_str().unwrap(), &format!("::{target_path}")]);
    }

    /// Installs the system of `source_disk` in slot B and schedules a trial boot of it, as an upgrade does.
    pub fn install_trial_slot(&self, source_disk: &Self) {
        // The verity tree follows the root file system, and is under 1% of its size.
        let root_size = source_disk.get_root_size("outboard-root-a") * 101 / 100;
        let source_offset = source_disk.get_partition_offset("outboard-root-a");
        let target_offset = self.get_partition_offset("outboard-root-b");
        for (offset, size) in [(0, root_size), (SLOT_SIZE - Label::SIZE, Label::SIZE)] {
            let mut bytes = vec![0; usize::try_from(size).unwrap()];
            source_disk.open_file().read_exact_at(&mut bytes, source_offset + offset).unwrap();
            self.open_file().write_all_at(&bytes, target_offset + offset).unwrap();
        }
        self.copy_esp_file(source_disk, &Slot::A.kernel_path(), &Slot::B.kernel_path());
        let entry = Entry { slot: Slot::B, number: 2, state: BootState::Pending(900) };
        self.write_esp_file(entry.path().to_str().unwrap(), &entry.text());
    }
}

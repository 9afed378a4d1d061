//! The position of each partition in a disk image.

use outboard_appliance::partitions::{ALIGNMENT, ESP_SIZE, SLOT_SIZE};

pub const MIB: u64 = 1 << 20;

/// A range of the disk, in bytes.
#[derive(Clone, Copy)]
pub struct Extent {
    pub start: u64,
    pub size: u64,
}

impl Extent {
    pub const fn end(self) -> u64 {
        self.start + self.size
    }

    pub const fn followed_by(self, size: u64) -> Self {
        Self { start: self.end(), size }
    }
}

pub const ESP: Extent = Extent { start: ALIGNMENT, size: ESP_SIZE };
pub const SLOT_A: Extent = ESP.followed_by(SLOT_SIZE);
pub const SLOT_B: Extent = SLOT_A.followed_by(SLOT_A.size);
/// `initd` grows it to fill the disk.
pub const STATE: Extent = SLOT_B.followed_by(128 * MIB);
pub const DISK_SIZE: u64 = STATE.end() + ALIGNMENT;

//! The virtual address range that one worker uses and that its client reserves.

use std::ops::Range;

use serde::{Deserialize, Serialize};

const FIRST_WINDOW_ADDRESS: usize = 0x1800_0000_0000;
/// Leaves 3 TiB for devices. Eight B300s have 2.25 TiB.
const WINDOW_BYTES: usize = (3 << 40) + ARENA_BYTES;
const ARENA_BYTES: usize = 512 << 30;
const WINDOW_COUNT: u8 = 16;

/// The address range of one worker, identified by its index.
///
/// A worker keeps its device allocations and its heap, which holds the driver's handles, inside its window. A pointer
/// or handle therefore identifies its worker, and never equals an address in the client's own memory. The windows lie
/// between the ranges that Linux, AddressSanitizer and Go use on x86-64.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "u8", into = "u8")]
pub struct AddressWindow(u8);

impl AddressWindow {
    pub fn addresses(self) -> Range<usize> {
        let start = FIRST_WINDOW_ADDRESS + usize::from(self.0) * WINDOW_BYTES;
        start..start + WINDOW_BYTES
    }

    /// Host memory that has the same address on both sides: pinned allocations, staging buffers and code images.
    pub fn arena(self) -> Range<usize> {
        let end = self.addresses().end;
        end - ARENA_BYTES..end
    }
}

impl TryFrom<u8> for AddressWindow {
    type Error = String;

    fn try_from(index: u8) -> Result<Self, String> {
        if index < WINDOW_COUNT {
            Ok(Self(index))
        } else {
            Err(format!("address window {index} is out of range: a process can use at most {WINDOW_COUNT} servers"))
        }
    }
}

impl From<AddressWindow> for u8 {
    fn from(window: AddressWindow) -> u8 {
        window.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_avoid_system_ranges() {
        // Under `ulimit -s unlimited`, Linux maps libraries below this address.
        assert!(AddressWindow(0).addresses().start > 0x1555_5555_6000);
        // AddressSanitizer's allocator starts here.
        assert!(AddressWindow(WINDOW_COUNT - 1).addresses().end <= 0x5000_0000_0000);
    }

    #[test]
    fn window_holds_eight_b300s() {
        let (addresses, arena) = (AddressWindow(0).addresses(), AddressWindow(0).arena());
        assert!(addresses.len() - arena.len() > 8 * (288 << 30));
    }
}

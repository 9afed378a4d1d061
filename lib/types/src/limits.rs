//! Limits on the devices of one lease holder, such as a VM or a job.

use crate::size::Size;

/// The maximum number of devices.
pub const MAX_DEVICES: u32 = 64;
/// The maximum number of shares and MIG instances. A client process reserves an address range for each.
pub const MAX_PARTIAL_DEVICES: usize = 16;
/// The maximum scheduling weight of a share.
pub const MAX_WEIGHT: u32 = 100;
/// The maximum scheduling priority of a share.
pub const MAX_PRIORITY: u32 = 9;
/// The minimum memory of a share.
pub const MIN_SHARE: Size = Size { mib: 16 };

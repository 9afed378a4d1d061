//! GPT partition types of a node's disk.

use uuid::{Uuid, uuid};

/// The EFI system partition: boot selector, kernels, cluster file and the node's identity.
pub const ESP: Uuid = uuid!("c12a7328-f81f-11d2-ba4b-00a0c93ec93b");
/// A root slot: erofs, its verity tree, and a label. The type is the UAPI group's for an x86-64 root.
pub const ROOT: Uuid = uuid!("4f68bce3-e8cd-4db1-96e7-fbcaf984b709");
/// The state partition, last on the disk so that it can grow. The type is the UAPI group's for `/var`.
pub const STATE: Uuid = uuid!("4d21b016-b534-45c2-a9fb-5c16e091fd2d");

/// Block size of the root, its verity tree and the state file system.
pub const BLOCK_SIZE: u64 = 4096;
/// The size of the EFI partition, which starts at [`ALIGNMENT`].
pub const ESP_SIZE: u64 = 320 << 20;
/// The size of each root slot.
pub const SLOT_SIZE: u64 = 768 << 20;
/// Partitions start and end on multiples of this.
pub const ALIGNMENT: u64 = 1 << 20;

//! What a host stores across boots: base images, and a directory with a disk for each VM.
//!
//! Only an admin's explicit request deletes a disk.

mod data_disk;
mod export;
mod header;
mod images;
mod import;
mod lifecycle;
mod ownership;
mod roots;
mod snapshots;
pub mod space;
#[cfg(test)]
mod tests;
mod uploads;
mod usage;
mod vm_directory;

pub use self::data_disk::unmount_data_disk;
pub use self::import::DiskImport;
pub use self::lifecycle::{ConfigStatus, DiskRequirement, VmOrigin};
pub use self::roots::{Root, Store, StoreOpener};
pub use self::uploads::ImageUpload;
pub use self::vm_directory::{Secrets, VmDirectory};

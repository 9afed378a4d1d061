//! Definitions that `image-build`, `initd` and `noded` share: an image's paths, its boot process, and the control
//! protocol of `initd`.

pub mod block;
pub mod cmdline;
pub mod control;
pub mod modules;
pub mod notify;
pub mod nvidia;
pub mod partitions;
pub mod paths;
pub mod services;
pub mod slots;

//! A cluster in QEMU: images from `dist/bin/image-build`, booted on a bridge in a private network namespace.
//!
//! This is test code, so every failure panics. Each lab leaves its files and logs in `build/lab/NAME`.

mod clock;
pub mod config;
pub mod demo;
mod disk;
mod drive;
mod guests;
mod lab;
mod machine;
pub mod netboot;
mod network;
mod process;
mod wait;

pub use clock::get_clock_kernel_args;
pub use disk::Disk;
pub use drive::DriveMonitor;
pub use guests::{GUEST_DONE, check_guest_output};
pub use lab::Lab;
pub use machine::{Boot, Hardware, Machine, create_qemu_command};
pub use network::add_tap;
pub use process::{Daemon, Log, try_run};
pub use wait::wait_for;

//! The hardware watchdog, which resets the machine if the kernel or `initd`'s event loop stops.

use std::{fs::File, io::Write, os::fd::AsRawFd};

const TIMEOUT_SECONDS: i32 = 60;

nix::ioctl_readwrite!(set_timeout, b'W', 6, i32);

/// It is never disarmed, so it also ends a shutdown that hangs.
#[derive(Default)]
pub struct Watchdog(Option<File>);

impl Watchdog {
    /// The device appears only once `noded` has loaded its driver, and on some machines never.
    pub fn ping(&mut self) {
        if self.0.as_ref().is_none_or(|mut device| device.write_all(b"\0").is_err()) {
            self.0 = None;
            self.0 = open_device();
        }
    }
}

fn open_device() -> Option<File> {
    let device = File::options().write(true).open("/dev/watchdog").ok()?;
    let mut seconds = TIMEOUT_SECONDS;
    // SAFETY: the kernel reads and writes one int, which outlives the call.
    match unsafe { set_timeout(device.as_raw_fd(), &mut seconds) } {
        Ok(_) => log::info!("hardware watchdog armed with a timeout of {seconds} s"),
        Err(errno) => log::warn!("hardware watchdog armed with its default timeout: {errno}"),
    }
    Some(device)
}

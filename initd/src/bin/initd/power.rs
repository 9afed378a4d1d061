//! The power button, and the final steps of a shutdown.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::Read,
    os::fd::AsFd,
    path::{Path, PathBuf},
    sync::mpsc::Sender,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, poll},
    sys::{
        reboot::{RebootMode, reboot},
        signal::{Signal, kill},
        wait::{WaitPidFlag, waitpid},
    },
    unistd::{Pid, sync},
};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::{event::Event, storage};

const EV_KEY: u16 = 1;
const KEY_POWER: u16 = 116;
const RESCAN_INTERVAL_MS: u16 = 2000;
/// A process that is blocked in a driver cannot be killed, and must not prevent the shutdown.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);

/// `struct input_event` of <linux/input.h>.
#[repr(C)]
#[derive(FromBytes, IntoBytes)]
struct InputEvent {
    time: [i64; 2],
    kind: u16,
    code: u16,
    value: i32,
}

/// Sends an event when an ACPI power button is pressed. The buttons appear only after `noded` has loaded their driver.
pub fn watch_power_button(events: &Sender<Event>) -> Result<()> {
    let mut buttons = BTreeMap::<PathBuf, File>::new();
    loop {
        for entry in fs::read_dir("/sys/class/input")?.flatten() {
            let device = Path::new("/dev/input").join(entry.file_name());
            if !buttons.contains_key(&device)
                && fs::read(entry.path().join("device/name")).is_ok_and(|name| name == b"Power Button\n")
                && let Ok(file) = File::open(&device)
            {
                log::info!("watching the power button {}", device.display());
                buttons.insert(device, file);
            }
        }
        let mut poll_fds: Vec<_> = buttons.values().map(|file| PollFd::new(file.as_fd(), PollFlags::POLLIN)).collect();
        if matches!(poll(&mut poll_fds, RESCAN_INTERVAL_MS), Ok(0) | Err(Errno::EINTR)) {
            continue;
        }
        let mut readable = poll_fds.iter().map(|poll_fd| poll_fd.any() == Some(true)).collect::<Vec<_>>().into_iter();
        let mut pressed = false;
        buttons.retain(|_, file| {
            let mut event = InputEvent::new_zeroed();
            let present = readable.next() != Some(true) || file.read_exact(event.as_mut_bytes()).is_ok();
            pressed |= (event.kind, event.code, event.value) == (EV_KEY, KEY_POWER, 1);
            present
        });
        if pressed {
            log::info!("the power button was pressed");
            events.send(Event::Halt(RebootMode::RB_POWER_OFF))?;
        }
    }
}

pub fn kill_all_processes() {
    let _ = kill(Pid::from_raw(-1), Signal::SIGKILL);
    let deadline = Instant::now() + KILL_TIMEOUT;
    while waitpid(None, Some(WaitPidFlag::WNOHANG)).is_ok() && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(5));
    }
}

/// Kills the remaining processes, unmounts the disk, and reboots or powers off.
pub fn halt(mode: RebootMode) -> ! {
    kill_all_processes();
    sync();
    storage::unmount_storage();
    loop {
        let Err(errno) = reboot(mode);
        log::error!("the kernel refused to stop the machine: {errno}");
        thread::sleep(KILL_TIMEOUT);
    }
}

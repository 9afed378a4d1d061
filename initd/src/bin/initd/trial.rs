//! Reboots the node if its trial boot is not confirmed in time. `initd` does this because any other program may be the
//! broken one.

use std::{fs, io, path::Path, sync::mpsc::Sender, thread, time::Duration};

use anyhow::Result;
use nix::{
    sys::reboot::RebootMode,
    time::{ClockId, clock_gettime},
};
use outboard_appliance::{
    paths::{BOOT_DIR, SLOTS_DIR},
    slots::{BootState, Entry, Slot},
};

use crate::{event::Event, threads::spawn_thread};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Starts the timer if this is a trial boot.
pub fn enforce_timeout(events: Sender<Event>) -> Result<()> {
    let boot_directory = Path::new(BOOT_DIR);
    let Some(running) = Slot::find_running(SLOTS_DIR.as_ref()) else { return Ok(()) };
    let Some(BootState::Pending(seconds) | BootState::Attempted(seconds)) = read_boot_state(boot_directory, running)
    else {
        return Ok(());
    };
    log::info!("trial boot with a timeout of {seconds} s");
    if let Err(error) = mark_as_attempted(boot_directory) {
        log::error!("cannot mark the boot entry as attempted: {error}");
    }
    spawn_thread("trial", move || {
        if !wait_for_confirmation(Duration::from_secs(seconds.into()), boot_directory, running) {
            log::error!("trial boot was not confirmed within {seconds} s; rebooting into the other slot");
            events.send(Event::Halt(RebootMode::RB_AUTOBOOT))?;
        }
        Ok(())
    })
}

fn read_boot_state(boot_directory: &Path, slot: Slot) -> Option<BootState> {
    Some(Entry::find_newest(&Entry::read_all(boot_directory).ok()?, slot)?.state)
}

/// Returns whether `slot` is confirmed before the system's uptime reaches `uptime`. An unreadable entry counts as
/// unconfirmed, because the new image may be unable to read the disk.
fn wait_for_confirmation(uptime: Duration, boot_directory: &Path, slot: Slot) -> bool {
    while read_boot_state(boot_directory, slot) != Some(BootState::Good) {
        if !clock_gettime(ClockId::CLOCK_MONOTONIC).is_ok_and(|now| Duration::from(now) < uptime) {
            return false;
        }
        thread::sleep(POLL_INTERVAL);
    }
    true
}

/// The boot loader does this too, but fails if a power failure has left a file with the new name. The trial would then
/// repeat.
fn mark_as_attempted(boot_directory: &Path) -> io::Result<()> {
    Entry::read_all(boot_directory)?.into_iter().try_for_each(|entry| match entry.state {
        BootState::Pending(seconds) => fs::rename(
            boot_directory.join(entry.path()),
            boot_directory.join(Entry { state: BootState::Attempted(seconds), ..entry }.path()),
        ),
        _ => Ok(()),
    })
}

#[cfg(test)]
mod tests {
    use outboard_appliance::slots::ENTRIES_DIR;

    use super::*;

    #[test]
    fn only_good_entry_confirms_trial() {
        let dir = tempfile::tempdir().unwrap();
        let confirmed = || wait_for_confirmation(Duration::ZERO, dir.path(), Slot::B);
        assert!(!confirmed(), "an unreadable partition counted as a confirmation");
        fs::create_dir_all(dir.path().join(ENTRIES_DIR)).unwrap();
        for state in [BootState::Attempted(60), BootState::Good] {
            let entry = Entry { slot: Slot::B, number: 2, state };
            fs::write(dir.path().join(entry.path()), entry.text()).unwrap();
            assert_eq!(confirmed(), state == BootState::Good);
        }
    }
}

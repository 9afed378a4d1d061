//! A service's notifications to `initd`, in the protocol of sd_notify(3). They do nothing if `NOTIFY_SOCKET` is unset.

use std::io;

use sd_notify::NotifyState;

/// Reports that this service has started, so that those that depend on it may start.
pub fn report_ready() -> io::Result<()> {
    sd_notify::notify(&[NotifyState::Ready])
}

/// Resets this service's watchdog timer. `initd` kills the service if the timer expires.
pub fn ping_watchdog() -> io::Result<()> {
    sd_notify::notify(&[NotifyState::Watchdog])
}

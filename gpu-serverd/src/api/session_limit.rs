//! Limits the number of concurrent sessions of one identity.

use std::collections::HashMap;

use parking_lot::Mutex;

/// The limit on an identity's handshakes and lease API connections. Established links do not count.
pub const MAX_SESSIONS: usize = 1024;

/// The session count of each identity name.
#[derive(Default)]
pub struct SessionLimiter(Mutex<HashMap<String, usize>>);

impl SessionLimiter {
    /// Returns a guard that counts as one session of `name`, or `None` at the limit.
    pub fn try_acquire(&self, name: String) -> Option<impl Send> {
        let mut counts = self.0.lock();
        let count = counts.entry(name.clone()).or_default();
        if *count == MAX_SESSIONS {
            return None;
        }
        *count += 1;
        Some(scopeguard::guard(name, |name| {
            let mut counts = self.0.lock();
            if let Some(count @ 2..) = counts.remove(&name) {
                counts.insert(name, count - 1);
            }
        }))
    }
}

//! `org.outboard.Upgrade1`: a node's two slots, and the steps of an upgrade.

use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use zbus::{Type, fdo, interface};

use crate::service::{Reply, send_request};
use crate::vm::Bytes;

pub const NAME: &str = "org.outboard.Upgrade1";
pub const PATH: &str = "/org/outboard/Upgrade1";

/// The values of [`Slot::state`].
pub mod state {
    pub const EMPTY: &str = "empty";
    /// The slot holds a complete image that has never booted.
    pub const STAGED: &str = "staged";
    /// The slot is running unconfirmed, or is selected for the next boot.
    pub const TRIAL: &str = "trial";
    pub const GOOD: &str = "good";
    /// The slot's trial boot was not confirmed.
    pub const FAILED: &str = "failed";
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Type)]
pub struct Slot {
    pub name: String,
    pub running: bool,
    pub state: String,
    pub image: String,
    pub version: String,
    /// When its image was built as an upgrade, in seconds since 1970. 0 if it was flashed.
    pub built: u64,
}

/// A method call for the daemon to handle.
pub enum Request {
    ListSlots(Reply<Vec<Slot>>),
    Begin { manifest: String, signature: String, reply: Reply<u64> },
    Write { upload: u64, bytes: Vec<u8>, reply: Reply<()> },
    Finish { upload: u64, reply: Reply<()> },
    TryInactiveSlot { image: String, seconds: u32, reply: Reply<()> },
    Confirm { image: String, reply: Reply<()> },
}

pub struct Upgrade(pub mpsc::Sender<Request>);

impl Upgrade {
    async fn call_daemon<T>(&self, request: impl FnOnce(Reply<T>) -> Request) -> fdo::Result<T> {
        send_request("noded", &self.0, request).await
    }
}

#[interface(
    name = "org.outboard.Upgrade1",
    proxy(default_service = "org.outboard.Upgrade1", default_path = "/org/outboard/Upgrade1")
)]
impl Upgrade {
    /// Checks an upgrade's manifest and signature, clears the inactive slot, and returns the upload ID.
    pub async fn begin_upgrade(&self, manifest: String, signature: String) -> fdo::Result<u64> {
        self.call_daemon(|reply| Request::Begin { manifest, signature, reply }).await
    }

    /// Appends the next bytes: the root, then the kernel.
    pub async fn write_upgrade(&self, upload: u64, bytes: Bytes) -> fdo::Result<()> {
        self.call_daemon(|reply| Request::Write { upload, bytes: bytes.0, reply }).await
    }

    /// Checks the bytes against the manifest, and marks the slot as holding the image.
    pub async fn finish_upgrade(&self, upload: u64) -> fdo::Result<()> {
        self.call_daemon(|reply| Request::Finish { upload, reply }).await
    }

    /// Selects the inactive slot for the next boot. Unless that boot is confirmed within `seconds`, the node reboots.
    pub async fn try_spare(&self, image: String, seconds: u32) -> fdo::Result<()> {
        self.call_daemon(|reply| Request::TryInactiveSlot { image, seconds, reply }).await
    }

    /// Makes the running image permanent.
    pub async fn confirm_image(&self, image: String) -> fdo::Result<()> {
        self.call_daemon(|reply| Request::Confirm { image, reply }).await
    }

    /// Each slot: name, whether it runs, state, image, version and build time. A netbooted node has none.
    #[zbus(property(emits_changed_signal = "false"))]
    pub async fn slots(&self) -> fdo::Result<Vec<Slot>> {
        self.call_daemon(Request::ListSlots).await
    }
}

//! `org.outboard.Vm1`: a host's virtual machines and their images.

use std::fmt;

use serde::de::Visitor;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use tokio::sync::{mpsc, watch};
use zbus::{Type, fdo, interface};

use crate::service::{Reply, send_request};

pub const NAME: &str = "org.outboard.Vm1";
pub const PATH: &str = "/org/outboard/Vm1";

/// The values of [`VmStatus::state`].
pub mod state {
    /// The VM should run but cannot yet. The detail names the missing resource.
    pub const WAITING: &str = "waiting";
    pub const STARTING: &str = "starting";
    pub const RUNNING: &str = "running";
    pub const STOPPING: &str = "stopping";
    pub const STOPPED: &str = "stopped";
}

/// The start of the detail of a VM that waits for GPU leases. Upgrade tools match it across releases.
pub const GPU_LEASE_FAILURE_PREFIX: &str = "cannot lease its GPUs";
/// The detail of a VM that is paused for lack of disk space.
pub const DISK_FULL_DETAIL: &str = "paused, because the host's disk is full";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Type)]
pub struct VmStatus {
    pub name: String,
    pub state: String,
    pub detail: String,
    /// The PCI address of its virtual function on the host, while it has one.
    #[serde(rename = "function")]
    pub vf_pci_address: String,
    /// The fabric address of that virtual function.
    pub fabric_address: String,
}

/// A byte array that is serialized in one step. serde visits each element of a `Vec<u8>` separately.
#[derive(Clone, Debug, Default, PartialEq, Eq, Type)]
pub struct Bytes(pub Vec<u8>);

impl Serialize for Bytes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_bytes(Self::default())
    }
}

impl Visitor<'_> for Bytes {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("bytes")
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Self, E> {
        Ok(Self(bytes.to_vec()))
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct ConsoleOutput {
    /// The offset at which the next read starts.
    pub end: u64,
    pub bytes: Bytes,
}

/// A method call for the agent to handle.
pub enum Request {
    Provision { vm: String, identity: String, user_data: Vec<u8>, reply: Reply<()> },
    GetStatus { vm: String, reply: Reply<VmStatus> },
    Start { vm: String, reply: Reply<()> },
    Restart { vm: String, reply: Reply<()> },
    Stop { vm: String, force: bool, reply: Reply<()> },
    ReadConsole { vm: String, from: u64, reply: Reply<ConsoleOutput> },
    WriteConsole { vm: String, bytes: Vec<u8>, reply: Reply<()> },
    BeginImage { name: String, size: u64, reply: Reply<u64> },
    WriteImage { upload: u64, bytes: Vec<u8>, reply: Reply<()> },
    FinishImage { upload: u64, reply: Reply<()> },
}

#[derive(Clone)]
pub struct Vm {
    pub machines: watch::Receiver<Vec<VmStatus>>,
    pub requests: mpsc::Sender<Request>,
}

impl Vm {
    async fn call_daemon<T>(&self, request: impl FnOnce(Reply<T>) -> Request) -> fdo::Result<T> {
        send_request("vm-agent", &self.requests, request).await
    }
}

#[interface(name = "org.outboard.Vm1", proxy(default_service = "org.outboard.Vm1", default_path = "/org/outboard/Vm1"))]
impl Vm {
    /// Stores what the cluster file cannot carry: the VM's tenant key file and its cloud-init user data. Either may be
    /// empty. The guest gets them at its next start.
    pub async fn provision(&self, vm: String, identity: String, user_data: Bytes) -> fdo::Result<()> {
        self.call_daemon(|reply| Request::Provision { vm, identity, user_data: user_data.0, reply }).await
    }

    /// Returns one element of the Machines property, which a tenant may not read.
    pub async fn get_status(&self, vm: String) -> fdo::Result<VmStatus> {
        self.call_daemon(|reply| Request::GetStatus { vm, reply }).await
    }

    /// Lets a VM run, now and after each boot of the host. The Machines property shows the progress.
    pub async fn start(&self, vm: String) -> fdo::Result<()> {
        self.call_daemon(|reply| Request::Start { vm, reply }).await
    }

    /// Like Start, but first shuts the VM down if it is running.
    pub async fn restart(&self, vm: String) -> fdo::Result<()> {
        self.call_daemon(|reply| Request::Restart { vm, reply }).await
    }

    /// Requests an ACPI shutdown of a VM, or with `force` kills it, and keeps it off until Start.
    pub async fn stop(&self, vm: String, force: bool) -> fdo::Result<()> {
        self.call_daemon(|reply| Request::Stop { vm, force, reply }).await
    }

    /// Returns the buffered output of a VM's serial port, starting at the offset `from`. Waits a few seconds if there
    /// is none.
    #[zbus(out_args("end", "bytes"))]
    pub async fn read_console(&self, vm: String, from: u64) -> fdo::Result<(u64, Bytes)> {
        let ConsoleOutput { end, bytes } = self.call_daemon(|reply| Request::ReadConsole { vm, from, reply }).await?;
        Ok((end, bytes))
    }

    /// Writes to a VM's serial port.
    pub async fn write_console(&self, vm: String, bytes: Bytes) -> fdo::Result<()> {
        self.call_daemon(|reply| Request::WriteConsole { vm, bytes: bytes.0, reply }).await
    }

    /// Starts the upload of an image of `size` bytes, and returns the upload ID.
    pub async fn begin_image(&self, name: String, size: u64) -> fdo::Result<u64> {
        self.call_daemon(|reply| Request::BeginImage { name, size, reply }).await
    }

    /// Appends the next bytes to an upload.
    pub async fn write_image(&self, upload: u64, bytes: Bytes) -> fdo::Result<()> {
        self.call_daemon(|reply| Request::WriteImage { upload, bytes: bytes.0, reply }).await
    }

    /// Validates a complete upload and stores it under its name. Disks created from an earlier image of that name are unaffected.
    pub async fn finish_image(&self, upload: u64) -> fdo::Result<()> {
        self.call_daemon(|reply| Request::FinishImage { upload, reply }).await
    }

    /// Each VM: name, state, detail, its virtual function's PCI address, and its address on the fabric.
    #[zbus(property)]
    pub fn machines(&self) -> Vec<VmStatus> {
        self.machines.borrow().clone()
    }
}

//! Handlers for the methods of `org.outboard.Upgrade1`. They block on the disk, so they run on their own thread.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use nix::sys::statvfs::statvfs;
use outboard_appliance::paths;
use outboard_appliance::slots::Slot;
use outboard_config::NodeRole;
use outboard_dbus::upgrade::{self, Request, state};
use outboard_identity::{Identity, Role};
use outboard_upgrade::{Disk, Header, Manifest, State, Upload};
use tokio::sync::{mpsc, watch};

use crate::bus::send_reply;

/// The free space on the state partition that a new image needs for its config and logs.
const MIN_FREE_STATE_BYTES: u64 = 8 << 20;
const SECURE_BOOT_VARIABLE: &str = "SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c";
const DB_VARIABLE: &str = "db-d719b2cb-3d3a-4596-a3bc-dad00e67656f";

/// The node's key and role, once it has them.
pub type NodeCredentials = Option<(Arc<Identity>, NodeRole)>;

struct UpgradeHandler {
    credentials: watch::Receiver<NodeCredentials>,
    /// The ID and state of the current upload. Beginning an upload cancels the previous one.
    upload: Option<(u64, Upload)>,
}

/// Blocks until `requests` closes.
pub fn serve_requests(mut requests: mpsc::Receiver<Request>, credentials: watch::Receiver<NodeCredentials>) {
    let mut handler = UpgradeHandler { credentials, upload: None };
    while let Some(request) = requests.blocking_recv() {
        match request {
            Request::ListSlots(reply) => {
                send_reply(reply, Ok(find_boot_disk().map(|disk| list_slots(&disk)).unwrap_or_default()))
            }
            Request::Begin { manifest, signature, reply } => {
                send_reply(reply, handler.begin_upload(&Header { manifest, signature }));
            }
            Request::Write { upload, bytes, reply } => send_reply(reply, handler.write_upload(upload, &bytes)),
            Request::Finish { upload, reply } => {
                send_reply(reply, handler.take_upload(upload).and_then(|upload| Ok(upload.finish()?)))
            }
            Request::TryInactiveSlot { image, seconds, reply } => {
                send_reply(reply, find_boot_disk().and_then(|disk| Ok(disk.schedule_trial_boot(&image, seconds)?)));
            }
            Request::Confirm { image, reply } => {
                send_reply(reply, find_boot_disk().and_then(|disk| Ok(disk.confirm_running_slot(&image)?)))
            }
        }
    }
}

fn find_boot_disk() -> Result<Disk> {
    Disk::find(paths::BOOT_DIR.as_ref(), paths::SLOTS_DIR.as_ref())
        .context("this node boots from the network, and runs whatever `image-build serve` gives it")
}

fn list_slots(disk: &Disk) -> Vec<upgrade::Slot> {
    let describe = |slot: Slot| {
        let state = match disk.read_state(slot) {
            // `begin_upload` reports the error on the EFI partition.
            Ok(State::Empty) | Err(_) => state::EMPTY,
            Ok(State::Staged) => state::STAGED,
            Ok(State::Trial) => state::TRIAL,
            Ok(State::Good) => state::GOOD,
            Ok(State::Failed) => state::FAILED,
        };
        let label = disk.read_label(slot).map(|label| (label.image.to_string(), label.version, label.built));
        let (image, version, built) = label.unwrap_or_default();
        upgrade::Slot {
            name: slot.name().into(),
            running: slot == disk.running,
            state: state.into(),
            image,
            version,
            built,
        }
    };
    Slot::BOTH.map(describe).into()
}

impl UpgradeHandler {
    /// Every check comes before the inactive slot is modified, because a rollback needs its contents.
    fn begin_upload(&mut self, header: &Header) -> Result<u64> {
        let (disk, manifest) =
            (find_boot_disk()?, Manifest::decode(&header.manifest).context("the image is rejected")?);
        let (identity, role) = self.credentials.borrow().clone().context("this node has no config; apply one first")?;
        let signer = identity.verify(&header.signed_bytes(), &header.signature);
        let unsigned_message =
            "the image is not signed by an admin of this cluster; build it with `image-build upgrade`";
        ensure!(signer.context(unsigned_message)?.role == Role::Admin, unsigned_message);
        let role = role.as_str();
        ensure!(manifest.role == role, "the image is for the role {:?}, and this node's is {role:?}", manifest.role);

        let read_variable = |name| fs::read(Path::new(paths::EFI_VARIABLES).join(name)).unwrap_or_default();
        ensure!(
            is_trusted_by_firmware(&manifest, &read_variable(SECURE_BOOT_VARIABLE), &read_variable(DB_VARIABLE)),
            "Secure Boot is on, and the firmware has no key that signed this image; build it with image.secure_boot set \
             to the enrolled keys"
        );
        let state = statvfs(paths::STATE_MOUNT).context("cannot measure the state partition")?;
        ensure!(
            state.blocks_available() * state.fragment_size() >= MIN_FREE_STATE_BYTES,
            "the state partition is full; a new system needs {} MiB of it, so delete VMs' disks or images",
            MIN_FREE_STATE_BYTES >> 20
        );

        // First, since even a failed call may have changed the slot under the earlier upload.
        self.upload = None;
        let (upload_id, image) = (fastrand::u64(..), manifest.image.clone());
        self.upload = Some((upload_id, disk.begin_upload(manifest)?));
        log::info!("writing the image {image} to slot {}", disk.running.other().name());
        Ok(upload_id)
    }

    fn take_upload(&mut self, upload_id: u64) -> Result<Upload> {
        let upload = self.upload.take_if(|(current, _)| *current == upload_id);
        Ok(upload.with_context(|| format!("upload {upload_id} has ended, or another has replaced it"))?.1)
    }

    fn write_upload(&mut self, upload_id: u64, bytes: &[u8]) -> Result<()> {
        let mut upload = self.take_upload(upload_id)?;
        upload.write(bytes)?;
        self.upload = Some((upload_id, upload));
        Ok(())
    }
}

/// Firmware that rejects a kernel waits for a key press, so the node would not fall back by itself. Each variable is
/// four bytes of attributes and then its value, and `db` contains its certificates as DER.
fn is_trusted_by_firmware(manifest: &Manifest, secure_boot: &[u8], db: &[u8]) -> bool {
    let signer = manifest.secure_boot.as_ref().filter(|certificate| !certificate.is_empty());
    secure_boot.get(4) != Some(&1) || signer.is_some_and(|certificate| hex::encode(db).contains(certificate))
}

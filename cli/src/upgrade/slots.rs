//! Querying a node's A/B slots.

use anyhow::Result;
use outboard_dbus::Remote;
use outboard_dbus::upgrade::{Slot, UpgradeProxy};

/// Returns no slots for a netbooted node.
pub async fn query_slots(remote: &Remote) -> Result<Vec<Slot>> {
    Ok(remote.connect_proxy::<UpgradeProxy<'_>>().await?.slots().await?)
}

pub fn find_running_slot(slots: &[Slot]) -> Option<&Slot> {
    slots.iter().find(|slot| slot.running)
}

pub fn find_inactive_slot(slots: &[Slot]) -> Option<&Slot> {
    slots.iter().find(|slot| !slot.running)
}

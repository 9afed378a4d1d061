//! Groups a holder's devices by the worker that serves them.

use std::sync::Arc;

use outboard_protocol::lease::{DeviceRequest, Holder};
use outboard_types::limits::MAX_PARTIAL_DEVICES;
use rustls::ClientConfig;

use crate::error::Error;
use crate::query_result::GrantedLease;
use crate::servers::Servers;

/// The devices of one worker: one share, one MIG instance, or all whole GPUs on one server, which allows peer access.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceGroup {
    pub server: String,
    /// Comma-separated.
    pub lease_ids: String,
    pub devices: Vec<Device>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    pub ordinal: u32,
    /// The UUID of the physical GPU or MIG instance. Two shares may have the same one.
    pub uuid: String,
    pub memory: u64,
    pub is_share: bool,
}

/// Returns the device groups of `holder`, sorted by their lowest ordinal.
pub fn find_device_groups(
    addresses: &[String],
    tls: &Arc<ClientConfig>,
    holder: &str,
) -> Result<Vec<DeviceGroup>, Error> {
    let servers = Servers { addresses: addresses.to_vec(), tls: tls.clone() };
    group_by_worker(servers.find_leases(&Holder::from_name(holder)?)?)
}

pub(crate) fn group_by_worker(leases: Vec<GrantedLease>) -> Result<Vec<DeviceGroup>, Error> {
    // A group of whole GPUs is paired with its node name, and any other group with `None`.
    let mut groups: Vec<(Option<String>, DeviceGroup)> = Vec::new();
    for GrantedLease { server, node, lease, .. } in leases {
        let merge_key = (lease.kind == DeviceRequest::Whole).then_some(node);
        let device =
            Device { is_share: lease.is_share(), ordinal: lease.ordinal, uuid: lease.device, memory: lease.memory };
        match groups.iter_mut().find(|(key, _)| key.is_some() && *key == merge_key) {
            Some((_, group)) => {
                group.lease_ids = format!("{},{}", group.lease_ids, lease.id);
                group.devices.push(device);
            }
            None => groups.push((merge_key, DeviceGroup { server, lease_ids: lease.id, devices: vec![device] })),
        }
    }
    if groups.len() > MAX_PARTIAL_DEVICES {
        return Err(Error::TooManyWorkers(groups.len()));
    }
    Ok(groups.into_iter().map(|(_, group)| group).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::query_result::tests::create_lease;

    #[test]
    fn only_whole_gpus_of_one_server_share_a_worker() {
        let (share, whole) = (|| DeviceRequest::Share { memory: 1 }, || DeviceRequest::Whole);
        let devices = [("a", whole()), ("a", share()), ("b", whole()), ("a", whole()), ("a", share())];
        let leases = (0..)
            .zip(devices)
            .map(|(ordinal, (server, kind))| create_lease(&ordinal.to_string(), ordinal, server, kind));
        let groups = group_by_worker(leases.collect()).unwrap();
        assert_eq!(groups.into_iter().map(|group| group.lease_ids).collect::<Vec<_>>(), ["0,3", "1", "2", "4"]);
    }
}

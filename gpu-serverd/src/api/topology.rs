//! The parts of a client's handshake that depend on how the GPUs and adapters are attached.

use outboard_calls::{VISIBLE_DEVICES, parse_visible_devices};
use outboard_identity::Role;
use outboard_protocol::handshake::OpenRequest;
use tokio::task::spawn_blocking;

use super::session::Session;
use crate::gpus::{RouteSelector, list_uuids, read_topology};
use crate::refusal::refuse_not_permitted;
use crate::services::Services;

pub async fn send_topology(session: &mut Session, services: &Services) -> anyhow::Result<()> {
    if session.peer.role == Role::Tenant {
        return session
            .reject(refuse_not_permitted("a tenant may not read the topology; use an admin's identity"))
            .await;
    }
    let topology = match services.manager.discover_devices().await.map(<[_]>::to_vec) {
        Ok(devices) => Ok(spawn_blocking(move || read_topology(&devices)).await?),
        Err(refusal) => Err(refusal),
    };
    session.send_or_reject(topology).await
}

/// Returns the UUID of the first device that `request` is likely to get. The link is chosen before the worker, and a
/// wrong prediction only costs bandwidth.
pub fn predict_first_device(services: &Services, request: &OpenRequest) -> Option<String> {
    let leases = services.manager.lock_table().list_leases();
    if let Some(ids) = &request.assignment_id {
        return leases.into_iter().find(|lease| ids.split(',').next() == Some(&lease.id)).map(|lease| lease.device);
    }
    let devices = services.inventory.devices().iter();
    let sum_leased =
        |uuid: &str| leases.iter().filter(|lease| lease.device == uuid).map(|lease| lease.memory).sum::<u64>();
    let uuids: Vec<_> =
        devices.filter(|device| sum_leased(&device.uuid) < device.memory).map(|device| device.uuid.as_str()).collect();
    let index = match request.environment.get(VISIBLE_DEVICES) {
        Some(list) => *parse_visible_devices(list, &uuids).ok()?.first()?,
        None => 0,
    };
    uuids.get(index).map(|&uuid| uuid.to_owned())
}

pub fn create_route_selector(services: &Services, first_device: Option<String>) -> RouteSelector {
    let mut devices = list_uuids(services.inventory.devices()).into_iter().enumerate();
    let gpu = devices.find(|(_, uuid)| Some(uuid) == first_device.as_ref());
    RouteSelector::new(&services.assigner.config.current().config, &services.status.node, gpu)
}

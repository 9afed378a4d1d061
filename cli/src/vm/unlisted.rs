//! Finds VMs on nodes that are alive but absent from the cluster file.

use std::collections::BTreeMap;
use std::net::IpAddr;

use futures_util::future::select_ok;
use outboard_config::{Endpoint, Name};
use outboard_dbus::Remote;
use outboard_dbus::fabric::Peer;
use outboard_dbus::vm::{VmProxy, VmStatus, state};

use crate::cluster::{Cluster, run_concurrently};

/// The state of a VM whose host cannot be queried.
pub const UNKNOWN_STATE: &str = "unknown";

pub struct UnlistedHost {
    pub name: String,
    /// The VMs that are not stopped, or `None` if the host cannot be queried.
    pub active_vms: Option<Vec<VmStatus>>,
}

/// Queries the VM hosts among `peers`, as other nodes reported them, that the cluster file does not list.
pub async fn query_unlisted_hosts(cluster: &Cluster, peers: impl IntoIterator<Item = &Peer>) -> Vec<UnlistedHost> {
    let is_unlisted_host =
        |peer: &&Peer| peer.role != "gpu-server" && cluster.file.config.find_node(&peer.name).is_none();
    let hosts: BTreeMap<_, _> = peers.into_iter().filter(is_unlisted_host).map(|peer| (&peer.name, peer)).collect();
    run_concurrently(
        hosts.into_values().map(async |peer| UnlistedHost {
            name: peer.name.clone(),
            active_vms: fetch_active_vms(cluster, peer).await,
        }),
    )
    .await
}

/// Tries all of the peer's addresses at once, because its fabric address is usually unreachable from here.
async fn fetch_active_vms(cluster: &Cluster, peer: &Peer) -> Option<Vec<VmStatus>> {
    let (node, tls): (Name, _) = (peer.name.parse().ok()?, cluster.identity.client_config().ok()?);
    let query = async |address: IpAddr| {
        let endpoint = Endpoint { host: address.into(), port: peer.control_port };
        let remote = Remote { node: node.clone(), endpoint, tls: tls.clone() };
        // A node that does not run vm-agent, as after its removal, has no VMs.
        anyhow::Ok(remote.connect_proxy::<VmProxy<'_>>().await?.machines().await.unwrap_or_default())
    };
    let queries: Vec<_> = peer.addresses.iter().flat_map(|text| text.parse()).map(|ip| Box::pin(query(ip))).collect();
    if queries.is_empty() {
        return None;
    }
    let (mut statuses, _) = select_ok(queries).await.ok()?;
    statuses.retain(|status| status.state != state::STOPPED);
    Some(statuses)
}

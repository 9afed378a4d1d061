//! What the commands that use `org.outboard.VmStorage1` share.

use anyhow::{Result, bail};
use outboard_config::Name;
use outboard_dbus::vm_storage::VmStorageProxy;
use outboard_dbus::zbus::fdo;

use super::client::from_agent_error;
use crate::cluster::{self, Cluster, run_concurrently};

/// Identifies one disk.
#[derive(clap::Args)]
pub struct DiskArgs {
    /// The VM whose disk to use
    pub vm: Name,
    /// The node that has the disk [default: the VM's host, or for a removed VM the only node that has its disk]
    #[arg(long, value_name = "NODE")]
    host: Option<Name>,
    #[command(flatten)]
    cluster: cluster::Args,
}

impl DiskArgs {
    /// Connects to the host that has the disk, and returns its name too.
    pub async fn connect(&self) -> Result<(Name, VmStorageProxy<'static>)> {
        let cluster = self.cluster.open()?;
        let configured_host = cluster.file.config.find_vm(self.vm.as_str()).map(|vm| &vm.host);
        let host = match self.host.as_ref().or(configured_host) {
            Some(host) => host.clone(),
            None => find_disk_host(&cluster, &self.vm, None, "--host").await?,
        };
        let storage = connect_storage(&cluster, &host).await?;
        Ok((host, storage))
    }
}

pub async fn connect_storage(cluster: &Cluster, host: &Name) -> Result<VmStorageProxy<'static>> {
    Ok(cluster.create_remote_by_name(host.as_str())?.connect_proxy().await?)
}

/// Runs `query` on the nodes in `names`, or on every VM host if `names` is empty. Prints the error of each host that
/// fails, and returns the other results with whether all succeeded.
pub async fn query_hosts<T>(
    cluster: &Cluster,
    names: &[String],
    query: impl AsyncFn(&Name, VmStorageProxy<'static>) -> fdo::Result<T>,
) -> Result<(Vec<T>, bool)> {
    let mut hosts = cluster.select_nodes(names)?;
    hosts.retain(|node| !names.is_empty() || node.role.hosts_vms());
    let results = run_concurrently(hosts.iter().map(async |node| {
        let result =
            async { query(&node.name, connect_storage(cluster, &node.name).await?).await.map_err(from_agent_error) };
        result.await.inspect_err(|error| eprintln!("{}: {error:#}", node.name)).ok()
    }))
    .await;
    let is_complete = results.iter().all(Option::is_some);
    Ok((results.into_iter().flatten().collect(), is_complete))
}

/// Finds the only VM host other than `excluded` that has a disk of `vm`. `option` is how the user names one instead.
pub async fn find_disk_host(cluster: &Cluster, vm: &Name, excluded: Option<&Name>, option: &str) -> Result<Name> {
    let (hosts, is_complete) = query_hosts(cluster, &[], async |host: &Name, storage| {
        let has_disk = Some(host) != excluded && storage.has_disk(vm.to_string()).await?;
        Ok(has_disk.then(|| host.to_string()))
    })
    .await?;
    match &hosts.into_iter().flatten().collect::<Vec<_>>()[..] {
        _ if !is_complete => {
            bail!("not every host could be searched for the disk of {vm}; name its host with {option}")
        }
        [host] => Ok(host.parse()?),
        [] => match excluded {
            Some(excluded) => {
                bail!("no host other than {excluded} has a disk of {vm}; set the VM's `host` to the destination first")
            }
            None => bail!("no host has a disk of {vm}; `outboard vm disks` lists the disks"),
        },
        several => bail!("{} each have a disk of {vm}; choose one with {option}", several.join(" and ")),
    }
}

pub fn format_size(bytes: u64) -> String {
    match bytes.div_ceil(1 << 20) {
        mib @ ..10_240 => format!("{mib} MiB"),
        mib => format!("{} GiB", mib >> 10),
    }
}

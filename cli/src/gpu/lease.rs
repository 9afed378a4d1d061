//! `outboard gpu lease`, `renew`, `release`, `suspend`, `resume` and `key`.

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, anyhow};
use outboard_config::KeyDirectory;
use outboard_identity::Identity;
use outboard_lease::{Error, GrantedLease, Holder, Lease};
use outboard_protocol::lease::ByteSize;

use super::connection::GpuCluster;
use super::request::RequestArgs;
use crate::cluster;

/// Long enough for interactive use, and short enough that a forgotten lease is reclaimed.
const DEFAULT_TTL: Duration = Duration::from_secs(3600);

#[derive(clap::Args)]
pub struct HolderArgs {
    /// The name of the lease holder
    holder: String,
    /// Act for this tenant, with the admin's key [default: the tenant of keys/tenant.pem]
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    #[command(flatten)]
    connection: cluster::Args,
}

impl HolderArgs {
    fn resolve(&self) -> Result<(GpuCluster, Holder)> {
        let holder = Holder::from_name(&self.holder)?;
        Ok(match &self.tenant {
            Some(tenant) => {
                (GpuCluster::open(&self.connection, &[KeyDirectory::admin_path])?, holder.with_tenant(tenant)?)
            }
            None => (GpuCluster::open(&self.connection, &[KeyDirectory::tenant_path])?, holder),
        })
    }
}

#[derive(clap::Args)]
pub struct AcquireArgs {
    #[command(flatten)]
    holder: HolderArgs,
    #[command(flatten)]
    request: RequestArgs,
    /// Assume that the holder has no leases on servers that do not respond
    #[arg(long)]
    skip_unreachable: bool,
}

#[derive(clap::Args)]
pub struct KeyArgs {
    #[command(flatten)]
    holder: HolderArgs,
    /// The key file to create
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

pub fn acquire_leases(args: &AcquireArgs) -> Result<ExitCode> {
    args.request.check_wait_syntax()?;
    let (cluster, holder) = args.holder.resolve()?;
    let add_remedy = |error: anyhow::Error| match error.downcast_ref() {
        Some(Error::HolderUnverified { .. }) => anyhow!("{error}. If the name is unused, pass --skip-unreachable"),
        _ => error,
    };
    let leases =
        args.request.acquire_leases(&cluster, holder, DEFAULT_TTL, args.skip_unreachable).map_err(add_remedy)?;
    for GrantedLease { node, lease, .. } in leases {
        let Lease { ordinal, device, ttl_seconds, .. } = &lease;
        let (kind, memory) = (lease.kind.kind_name(), ByteSize(lease.memory));
        writeln!(stdout(), "device {ordinal}: {kind}, {memory} of {device} on {node}, for {ttl_seconds} s")?;
    }
    Ok(ExitCode::SUCCESS)
}

pub fn renew_leases(args: &HolderArgs) -> Result<ExitCode> {
    let (cluster, holder) = args.resolve()?;
    cluster.servers.renew(&holder)?;
    Ok(ExitCode::SUCCESS)
}

pub fn release_leases(args: &HolderArgs) -> Result<ExitCode> {
    let (cluster, holder) = args.resolve()?;
    if cluster.servers.release(&holder)? == 0 {
        return Err(Error::NoLease(holder.name).into());
    }
    Ok(ExitCode::SUCCESS)
}

pub fn set_suspended(args: &HolderArgs, is_suspended: bool) -> Result<ExitCode> {
    let (cluster, holder) = args.resolve()?;
    cluster.servers.set_suspended(&holder, is_suspended)?;
    Ok(ExitCode::SUCCESS)
}

pub fn write_lease_key(args: &KeyArgs) -> Result<ExitCode> {
    let (cluster, holder) = args.holder.resolve()?;
    let tenant = holder.tenant.as_deref().unwrap_or(cluster.peer.name.as_str()).parse()?;
    let key = Identity::load(&cluster.identity_path)?.generate_lease_key(&tenant)?;
    cluster.servers.add_key(&holder, &key)?;
    key.save(&args.out)?;
    Ok(ExitCode::SUCCESS)
}

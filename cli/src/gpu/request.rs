//! The options that describe a lease request, for `outboard gpu lease` and `outboard run`.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::value_parser;
use outboard_config::Size;
use outboard_config::limits::{MAX_DEVICES, MAX_PRIORITY, MAX_WEIGHT};
use outboard_config::mig::Profile;
use outboard_identity::{Identity, Role};
use outboard_lease::{AcquireOptions, DeviceRequest, GrantedLease, Holder, WaitReason};
use outboard_protocol::lease::MAX_TTL_SECONDS;

use super::connection::GpuCluster;

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "Leasing")]
#[group(id = "request")]
pub struct RequestArgs {
    /// Lease this many devices, which are whole GPUs unless --gpu-memory or --mig is given
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(MAX_DEVICES)))]
    gpus: Option<u32>,
    /// Make each device a share of a GPU with this much memory, such as 20GiB
    #[arg(long, value_name = "SIZE")]
    gpu_memory: Option<Size>,
    /// Make each device a MIG instance of this profile, such as 1g.10gb
    #[arg(long, value_name = "PROFILE", conflicts_with = "gpu_memory")]
    mig: Option<Profile>,
    /// The scheduling weight of each share; a weight above 1 requires the admin's key [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(MAX_WEIGHT)))]
    weight: Option<u32>,
    /// Preempt shares of lower priority; a priority above 0 requires the admin's key [default: 0]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(0..=i64::from(MAX_PRIORITY)))]
    priority: Option<u32>,
    /// Let the server move the shares to host memory while others need the GPU's memory
    #[arg(long, requires = "gpu_memory")]
    swappable: bool,
    /// Place the shares on one GPU if they fit, instead of spreading them
    #[arg(long)]
    pack: bool,
    /// Wait in the queue for capacity, up to SECONDS or indefinitely
    #[arg(long, value_name = "SECONDS", require_equals = true)]
    wait: Option<Option<u32>>,
    /// The time after which the lease expires unless renewed [default: 45 for `run`, which renews it, otherwise 3600]
    #[arg(long = "term", value_name = "SECONDS")]
    #[arg(value_parser = value_parser!(u32).range(1..=i64::from(MAX_TTL_SECONDS)))]
    ttl_seconds: Option<u32>,
}

fn print_wait_reason(reason: &WaitReason) {
    match reason {
        WaitReason::Queued { position } => eprintln!("outboard: waiting at position {position} in the queue"),
        WaitReason::Unavailable => {
            eprintln!("outboard: waiting for GPUs that are drained, faulty, unreachable or leased to VMs");
        }
        WaitReason::Error(message) => eprintln!("outboard: waiting: {message}"),
    }
}

impl RequestArgs {
    /// Whether no lease option was given.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Rejects `--wait 30`. The option's value is optional, so `30` would be parsed as a program or holder name.
    pub fn check_wait_syntax(&self) -> Result<()> {
        let next_argument = std::env::args_os().skip_while(|argument| argument != "--wait").nth(1).unwrap_or_default();
        let text = next_argument.to_string_lossy();
        let number = text.strip_suffix(['s', 'm', 'h']).unwrap_or(&text);
        if self.wait == Some(None)
            && number.starts_with(|first: char| first.is_ascii_digit())
            && number.parse::<f64>().is_ok()
        {
            bail!("--wait takes its value after `=`, as in --wait=30; if {text} is a name, write `--wait -- {text}`");
        }
        Ok(())
    }

    pub fn acquire_leases(
        &self,
        cluster: &GpuCluster,
        mut holder: Holder,
        default_ttl: Duration,
        skip_unreachable: bool,
    ) -> Result<Vec<GrantedLease>> {
        let (mut servers, weight) = (cluster.servers.clone(), self.weight.unwrap_or(1));
        let priority = self.priority.unwrap_or(0);
        if (weight > 1 || priority > 0) && cluster.peer.role != Role::Admin {
            let admin = cluster.require_cluster_file().and_then(|file| Ok(Identity::load(&file.keys().admin_path())?));
            let option = if weight > 1 { "a weight above 1" } else { "a priority above 0" };
            servers.tls = admin.with_context(|| format!("{option} requires the admin's key"))?.client_config()?;
            holder.tenant.get_or_insert_with(|| cluster.peer.name.to_string());
        }
        let to_duration = |seconds: u32| Duration::from_secs(seconds.into());
        let device = DeviceRequest::new(self.gpu_memory.map(Size::bytes), self.mig.as_ref());
        let leases = servers.acquire(&AcquireOptions {
            weight,
            priority,
            is_swappable: self.swappable,
            ttl: self.ttl_seconds.map_or(default_ttl, to_duration),
            wait_timeout: self.wait.map_or(Duration::ZERO, |seconds| seconds.map_or(Duration::MAX, to_duration)),
            pack: self.pack,
            skip_unreachable,
            on_wait: if self.wait.is_some() { print_wait_reason } else { |_| {} },
            ..AcquireOptions::new(holder, vec![device; self.gpus.unwrap_or(1) as usize])
        })?;
        if let Some(GrantedLease { node, .. }) =
            leases.iter().find(|granted| self.swappable && !granted.lease.is_swappable)
        {
            eprintln!(
                "outboard: the lease is not swappable; that needs all its shares on one server, and free `gpu_swap` on {node}"
            );
        }
        if let Some(GrantedLease { node, .. }) = leases.iter().find(|granted| granted.lease.priority != priority) {
            eprintln!("outboard: the lease has priority 0, because {node} runs a release without priorities");
        }
        Ok(leases)
    }
}

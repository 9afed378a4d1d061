//! `outboard slurm`: a job requests GPUs as Slurm licenses, which Slurm counts and queues for, and these hooks lease
//! the devices.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, chown};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use outboard_common::fs::{MODE_PUBLIC, write_atomic};
use outboard_config::Size;
use outboard_config::limits::MAX_DEVICES;
use outboard_config::mig::Profile;
use outboard_identity::Identity;
use outboard_lease::{AcquireOptions, DeviceRequest, Error, Holder, Servers};
use outboard_link::settings::ClientFile;
use outboard_protocol::lease::MAX_TTL_SECONDS;

/// A job's holder name is this prefix and the job ID. `packaging/slurm/task-prolog` builds the same name.
const HOLDER_PREFIX: &str = "slurm-";
/// It has a directory for each job on this node. `packaging/slurm/task-prolog` builds the same paths.
const CREDENTIALS_DIRECTORY: &str = "/run/outboard-slurm";
const LICENSE_PREFIX: &str = "remote_gpu";
/// Slurm may start a job while the previous job's epilog is still releasing its GPUs.
const CAPACITY_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    /// The client file, which names the GPU servers and the identity that jobs use
    #[arg(long, value_name = "FILE", default_value = ClientFile::PATH, global = true)]
    client: PathBuf,
    #[command(subcommand)]
    hook: Hook,
}

#[derive(clap::Subcommand)]
enum Hook {
    /// As PrologSlurmctld, lease the GPUs that a job's licenses request
    Prolog(Job),
    /// As EpilogSlurmctld, release a job's GPUs
    Epilog(Job),
    /// As Prolog, give the job's user a key for the job's GPUs alone
    NodeProlog {
        #[command(flatten)]
        job: Job,
        /// The ID of the job's user
        #[arg(long, env = "SLURM_JOB_UID")]
        uid: u32,
    },
    /// As Epilog, delete that key
    NodeEpilog(Job),
    /// Renew the jobs' leases, which last a day, and release those whose epilog did not run
    Sync,
}

#[derive(clap::Args)]
struct Job {
    /// The job ID
    #[arg(env = "SLURM_JOB_ID")]
    id: u32,
}

pub fn run(Args { client, hook }: Args) -> Result<ExitCode> {
    // Loaded only for jobs that request GPUs, so that a broken client file does not affect other jobs.
    let load_servers = || -> Result<Servers> {
        let file = ClientFile::load(&client)?;
        Ok(Servers { addresses: file.servers, tls: Identity::load(&file.identity)?.client_config()? })
    };
    match hook {
        Hook::Prolog(job) => {
            let licenses = job.query_licenses()?.with_context(|| format!("Slurm is not starting job {}", job.id))?;
            let devices = parse_licenses(&licenses)?;
            if !devices.is_empty() {
                job.acquire_leases(&load_servers()?, devices)?;
            }
        }
        Hook::Epilog(job) => {
            let jobs = list_jobs(&["--states=all", &job.squeue_filter()]);
            let licenses = jobs.ok().and_then(|mut jobs| jobs.remove(&job.id));
            if licenses.is_none_or(|licenses| licenses.contains(LICENSE_PREFIX)) {
                load_servers()?.release(&job.holder()?)?;
            }
        }
        Hook::NodeProlog { job, uid } => {
            if job.query_licenses()?.is_some_and(|licenses| licenses.contains(LICENSE_PREFIX)) {
                job.write_credentials(&load_servers()?, ClientFile::load(&client)?, uid)?;
            }
        }
        Hook::NodeEpilog(job) => job.remove_credentials()?,
        Hook::Sync => return sync_leases(&load_servers()?),
    }
    Ok(ExitCode::SUCCESS)
}

impl Job {
    fn holder(&self) -> Result<Holder> {
        Ok(Holder::from_name(&format!("{HOLDER_PREFIX}{}", self.id))?)
    }

    fn credentials_directory(&self) -> PathBuf {
        Path::new(CREDENTIALS_DIRECTORY).join(self.id.to_string())
    }

    /// Writes a client file for the job, with a lease key that only `uid` can read.
    fn write_credentials(&self, servers: &Servers, client: ClientFile, uid: u32) -> Result<()> {
        let (holder, identity) = (self.holder()?, Identity::load(&client.identity)?);
        let servers = servers.filter_by_leases(&servers.find_leases(&holder)?);
        let key = identity.generate_lease_key(&identity.peer().name)?;
        servers.add_key(&holder, &key)?;
        // A requeued job keeps its ID.
        self.remove_credentials()?;
        let directory = self.credentials_directory();
        let created = DirBuilder::new().recursive(true).mode(0o755).create(&directory);
        created.with_context(|| format!("cannot create {}", directory.display()))?;
        let client = ClientFile {
            servers: servers.addresses,
            identity: directory.join("key.pem"),
            lease: Some(holder.name),
            ..client
        };
        key.save(&client.identity)?;
        chown(&client.identity, Some(uid), None).with_context(|| format!("cannot give the job's key to user {uid}"))?;
        Ok(write_atomic(directory.join("client.toml"), client.to_toml(), MODE_PUBLIC)?)
    }

    fn remove_credentials(&self) -> Result<()> {
        let directory = self.credentials_directory();
        if directory.exists() {
            fs::remove_dir_all(&directory).with_context(|| format!("cannot remove {}", directory.display()))?;
        }
        Ok(())
    }

    fn squeue_filter(&self) -> String {
        format!("--jobs={}", self.id)
    }

    /// Returns `None` once the job has been cancelled.
    fn query_licenses(&self) -> Result<Option<String>> {
        Ok(list_jobs(&["--states=configuring,running", &self.squeue_filter()])?.remove(&self.id))
    }

    fn acquire_leases(&self, servers: &Servers, devices: Vec<DeviceRequest>) -> Result<()> {
        let options = AcquireOptions {
            ttl: Duration::from_secs(MAX_TTL_SECONDS.into()),
            wait_timeout: CAPACITY_TIMEOUT,
            skip_unreachable: true,
            ..AcquireOptions::new(self.holder()?, devices)
        };
        let leases = match servers.acquire(&options) {
            // A requeued job keeps its ID, and its previous epilog may not have run.
            Err(Error::HolderExists(_)) => servers.release(&options.holder).and_then(|_| servers.acquire(&options)),
            other => other,
        }?;
        // If the job was cancelled in the meantime, its epilog may have run before the leases existed.
        if matches!(self.query_licenses(), Ok(None)) {
            servers.filter_by_leases(&leases).release(&options.holder)?;
        }
        Ok(())
    }
}

/// Renews every lease if Slurm does not respond. Lists the leases before the jobs, so that a job that starts in between
/// does not lose its leases.
fn sync_leases(servers: &Servers) -> Result<ExitCode> {
    ensure!(nix::unistd::geteuid().is_root(), "Slurm may hide running jobs from this user; run the command as root");
    let mut failures: Vec<anyhow::Error> = Vec::new();
    let mut job_ids = BTreeSet::new();
    for result in servers.call_all(None, |mut client| client.list_usage()) {
        let entries = result.map_err(|error| failures.push(error.into())).into_iter().flatten();
        job_ids
            .extend(entries.filter_map(|entry| entry.lease?.holder.strip_prefix(HOLDER_PREFIX)?.parse::<u32>().ok()));
    }
    let active_jobs = list_jobs(&[]).map_err(|error| failures.push(error));
    for id in job_ids {
        let holder = Job { id }.holder()?;
        let result = if active_jobs.as_ref().is_ok_and(|jobs| !jobs.contains_key(&id)) {
            servers.release(&holder).map(|count| println!("Job {id} has ended; released {count} leases."))
        } else {
            servers.renew(&holder).map(drop)
        };
        failures.extend(result.err().filter(|error| !matches!(error, Error::NoLease(_))).map(Into::into));
    }
    failures.iter().for_each(|failure| eprintln!("outboard: {failure:#}"));
    Ok(crate::runtime::exit_code_from_success(failures.is_empty()))
}

/// Returns the licenses of each job, keyed by job ID. Without `filters`, `squeue` lists the jobs that have not ended.
fn list_jobs(filters: &[&str]) -> Result<BTreeMap<u32, String>> {
    let mut squeue = Command::new("squeue");
    squeue.args(["--all", "--noheader", "--format=%A %W"]).args(filters).stderr(Stdio::inherit());
    // These variables would act as additional filters.
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"SQUEUE_")) {
        squeue.env_remove(name);
    }
    let output = squeue.output().context("cannot run squeue; put Slurm's commands on the PATH")?;
    ensure!(output.status.success(), "squeue ended with {}; check that slurmctld runs", output.status);
    let parse_line = |line: &str| {
        let job = line.split_once(' ').and_then(|(id, licenses)| Some((id.parse().ok()?, licenses.into())));
        job.with_context(|| format!("cannot parse the squeue output {line:?}"))
    };
    String::from_utf8_lossy(&output.stdout).lines().map(parse_line).collect()
}

/// Returns the devices that a license list such as `remote_gpu:2,remote_gpu_20GiB,matlab` requests.
fn parse_licenses(licenses: &str) -> Result<Vec<DeviceRequest>> {
    let mut devices = Vec::new();
    for license in licenses.split([',', ';', '|']) {
        let (name, count) = license.split_once([':', '*', '=']).unwrap_or((license, "1"));
        // A license that slurmdbd counts is named NAME@SERVER.
        let Some(device) = parse_license_name(name.split('@').next().unwrap_or(name))? else { continue };
        ensure!(!licenses.contains('|'), "Slurm does not report which of {licenses:?} the job got; request one kind");
        let count = count.parse::<u32>().ok().filter(|&count| count <= MAX_DEVICES);
        let count = count.with_context(|| format!("cannot lease {license:?}; request up to {MAX_DEVICES}"))?;
        devices.extend(std::iter::repeat_n(device, count as usize));
    }
    Ok(devices)
}

/// Returns `None` for a license that is not a GPU.
fn parse_license_name(name: &str) -> Result<Option<DeviceRequest>> {
    if name == LICENSE_PREFIX {
        return Ok(Some(DeviceRequest::Whole));
    }
    let Some(kind) = name.strip_prefix(LICENSE_PREFIX).and_then(|suffix| suffix.strip_prefix('_')) else {
        return Ok(None);
    };
    match (kind.replace("gib", "GiB").replace("mib", "MiB").parse::<Size>(), kind.parse::<Profile>()) {
        (Ok(size), _) => Ok(Some(DeviceRequest::Share { memory: size.bytes() })),
        (_, Ok(profile)) => Ok(Some(DeviceRequest::Mig { profile: profile.to_string() })),
        _ => bail!("the license {name:?} names no GPU; use {0}, {0}_20GiB or {0}_1g.10gb", LICENSE_PREFIX),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn licenses_map_to_devices_in_order() {
        let share = DeviceRequest::Share { memory: 20 << 30 };
        let instance = DeviceRequest::Mig { profile: "1g.10gb+me".into() };
        let devices = parse_licenses("matlab:9,remote_gpu_20gib@db,remote_gpu:2,remote_gpus,remote_gpu_1g.10gb+me*1");
        assert_eq!(devices.unwrap(), [share, DeviceRequest::Whole, DeviceRequest::Whole, instance]);
        assert_eq!(parse_licenses("(null)").unwrap(), []);
    }

    #[test]
    fn invalid_licenses_are_rejected() {
        for licenses in ["remote_gpu_big", "remote_gpu:65", "remote_gpu:x", "remote_gpu|matlab"] {
            assert!(parse_licenses(licenses).is_err(), "{licenses}");
        }
    }
}

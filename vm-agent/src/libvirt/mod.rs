//! `vm-agent libvirt`: on an ordinary distribution, runs a libvirt domain with a virtual function, the guest kit and
//! leased GPUs. The devices are added to a transient definition, so the domain's persistent definition never changes.

mod virsh;
mod xml;

use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use outboard_appliance::{notify, paths};
use outboard_config::fabric::Medium;
use outboard_config::vm::Vm;
use outboard_config::{ClusterFile, Endpoint, Name, Node};
use outboard_identity::{Identity, append_revoked_keys};
use outboard_kit::{list_server_endpoints, read_user_data};
use outboard_sriov::{Vf, VfPool};
use tokio::signal::unix::{SignalKind, signal};

use self::virsh::Virsh;
use crate::launch::claim_vf;
use crate::leases::{GpuClaim, is_swappable, list_device_requests};
use crate::monitor::POWER_BUTTON_INTERVAL;
use crate::util::{ignore_not_found, run_blocking};
use crate::volumes::{GpuAccess, KIT_FILE, VolumeWriter, check_identity};

/// Contains a directory for each domain that has resources allocated.
const RUNTIME_ROOT: &str = "/run/outboard-libvirt";
/// The file in a domain's directory that records its [`GpuClaim`].
const CLAIM_FILE: &str = "claim";
const POLL_INTERVAL: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// The domain, which a [[vm]] entry of the same name describes.
    domain: Name,
    /// The cluster file, with the host's and the guest's keys beside it.
    #[arg(long, value_name = "FILE", default_value = "/etc/outboard/cluster.toml")]
    config: PathBuf,
    /// Attach no cloud-init seed, for a guest that has its own or no cloud-init.
    #[arg(long)]
    no_seed: bool,
}

#[derive(Clone)]
struct Domain {
    file: ClusterFile,
    vm: Vm,
    host: Node,
    directory: PathBuf,
    attach_seed: bool,
}

pub async fn run(args: Args) -> Result<()> {
    let file = ClusterFile::load(&std::path::absolute(&args.config)?)?;
    let vm = file.require_vm(args.domain.as_str())?.clone();
    ensure!(!vm.gpus.is_empty(), "{} has no `gpus`, so vm-agent has nothing to add to the domain; add a GPU", vm.name);
    let (host, directory) =
        (file.require_node(vm.host.as_str())?.clone(), Path::new(RUNTIME_ROOT).join(vm.name.as_str()));
    let domain = Domain { file, vm, host, directory, attach_seed: !args.no_seed };
    let (name, virsh) = (&domain.vm.name, Virsh::new(&domain.vm.name)?);
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let _lock = domain.lock()?;

    // If the domain is already running, an earlier agent has died and this one adopts the domain.
    if virsh.is_active().await? {
        let has_kit = virsh.read_running_xml().await?.contains(&*domain.directory.join(KIT_FILE).to_string_lossy());
        ensure!(has_kit, "{name} was started without its GPUs; shut it down first");
    } else if let Err(error) = domain.start(&virsh).await {
        // The domain may have started even though libvirt reported an error.
        if matches!(virsh.is_active().await, Ok(false)) {
            domain.release_resources().await.unwrap_or_else(|cleanup_error| log::warn!("{cleanup_error:#}"));
        }
        return Err(error);
    }
    let renewer = domain.load_claim().spawn_renewer();
    log::info!("{name} is running");
    notify::report_ready()?;
    let mut next_press = None;
    // The domain survives a restart of libvirt, so a failed query does not mean that it has stopped.
    while !matches!(virsh.is_active().await, Ok(false)) {
        if next_press.is_some_and(|due| due <= Instant::now()) {
            next_press = Some(Instant::now() + POWER_BUTTON_INTERVAL);
            virsh.press_power_button().await.unwrap_or_else(|error| log::warn!("{error:#}"));
        }
        tokio::select! {
            () = tokio::time::sleep(POLL_INTERVAL) => continue,
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        log::info!("asking {name} to shut down");
        next_press = Some(Instant::now());
    }
    renewer.stop().await;
    domain.release_resources().await.inspect(|()| log::info!("{name} has stopped"))
}

impl Domain {
    /// The mode is 0600 because any user who can open the file can lock it.
    fn lock(&self) -> Result<File> {
        let path = self.directory.with_extension("lock");
        let created = DirBuilder::new().recursive(true).mode(0o711).create(RUNTIME_ROOT);
        let file = created.and_then(|()| File::options().append(true).create(true).mode(0o600).open(path));
        let file = file.with_context(|| format!("cannot write in {RUNTIME_ROOT}; run vm-agent as root"))?;
        file.try_lock().ok().with_context(|| format!("another vm-agent is running {}", self.vm.name))?;
        Ok(file)
    }

    fn create_pool(&self) -> VfPool {
        VfPool::new(&self.file.config, &self.host)
    }

    fn list_servers(&self, fabric: Option<Medium>) -> Vec<Endpoint> {
        list_server_endpoints(&self.file.config, &self.file.config.gpu_servers().collect::<Vec<_>>(), fabric)
    }

    /// Returns the claim that the domain was started with, if any, because its entry may have changed since.
    fn load_claim(&self) -> GpuClaim {
        let recorded =
            fs::read(self.directory.join(CLAIM_FILE)).ok().and_then(|text| serde_json::from_slice(&text).ok());
        recorded.unwrap_or_else(|| GpuClaim {
            vm: self.vm.name.clone(),
            identity: self.file.keys().node_path(&self.host.name),
            // The host uses the servers' ordinary addresses, because only `noded` assigns a fabric address.
            servers: self.list_servers(None).iter().map(ToString::to_string).collect(),
            devices: list_device_requests(&self.vm),
            is_swappable: is_swappable(&self.vm),
        })
    }

    async fn start(&self, virsh: &Virsh<'_>) -> Result<()> {
        // A transient start would boot the domain, and a later `virsh start` would resume the saved memory over changed
        // disks.
        ensure!(
            !virsh.is_saved().await?,
            "{0} has a saved state; discard it with `virsh managedsave-remove {0}`, or resume it and shut it down",
            self.vm.name
        );
        let (domain, stored_xml) = (self.clone(), virsh.read_stored_xml().await?);
        virsh.start_from(&run_blocking(move || domain.prepare(&stored_xml)).await?).await
    }

    /// Allocates the domain's resources, and returns the path of its transient definition.
    fn prepare(&self, stored_xml: &str) -> Result<PathBuf> {
        ignore_not_found(fs::remove_dir_all(&self.directory))?;
        // libvirt changes the owner of the volumes in this directory to QEMU's user.
        DirBuilder::new().mode(0o711).create(&self.directory)?;
        let vf = claim_vf(&self.create_pool(), &self.vm)?;
        if vf.is_none() && self.vm.requests_vf() {
            log::warn!("{} gets no RDMA, because the host has no fabric port with SR-IOV", self.vm.name);
        }
        let disks = self.write_volumes(vf.as_ref())?;
        let definition = xml::add_devices(stored_xml, &disks, vf.as_ref().map(|vf| vf.pci.as_str()))?;
        // The definition may contain passwords, and a temporary file has mode 0600.
        let (mut file, path) = tempfile::NamedTempFile::new_in(&self.directory)?.keep()?;
        file.write_all(definition.as_bytes())?;
        let claim = self.load_claim();
        fs::write(self.directory.join(CLAIM_FILE), serde_json::to_vec(&claim)?)?;
        claim.acquire_leases().and(Ok(path))
    }

    fn load_identity(&self) -> Result<Identity> {
        let (name, keys) = (&self.vm.name, self.file.keys());
        // Release 0.1.0 issued a VM the same kind of key as a person. Such a key is used only on a host to which the
        // operator copied it: beside the root key, it may belong to a person who has the VM's name.
        let (vm_path, tenant_path) = (keys.vm_path(name), keys.named_tenant_path(name));
        let may_be_personal =
            keys.authority_path().exists() && !Identity::load(&tenant_path).is_ok_and(|identity| identity.peer().is_vm);
        let path = if vm_path.exists() || may_be_personal { vm_path } else { tenant_path };
        let load = || {
            let identity = Identity::load(&path)?;
            let certificate = identity.certificate()?;
            ensure!(!self.file.config.is_revoked(&certificate.fingerprint), "the key is revoked");
            ensure!(!certificate.remaining_validity().is_zero(), "the key has expired");
            check_identity(name, &identity).map(|()| identity)
        };
        load().with_context(|| format!("{name} needs a key from `outboard key tenant {name}` as {}", path.display()))
    }

    fn write_volumes(&self, vf: Option<&Vf>) -> Result<Vec<PathBuf>> {
        let disks = VolumeWriter { cluster: &self.file.config.cluster.name, vm: &self.vm, directory: &self.directory };
        let access = GpuAccess {
            servers: self.list_servers(vf.map(|vf| vf.id.medium())),
            vf: vf.cloned(),
            shared_memory: false,
        };
        let identity = append_revoked_keys(&self.load_identity()?.to_pem(), self.file.config.revoked_server_keys());
        let mut paths = vec![disks.write_kit(&identity, access, paths::find_client_library_directory()?)?];
        if self.attach_seed {
            let user_data = self.vm.user_data.as_ref().map(|path| read_user_data(&self.file.dir().join(path)));
            paths.push(disks.write_seed(&user_data.transpose()?.unwrap_or_default(), None)?);
        }
        Ok(paths)
    }

    async fn release_resources(&self) -> Result<()> {
        let domain = self.clone();
        run_blocking(move || {
            let (lease_result, vf_result) =
                (domain.load_claim().release_leases(), domain.create_pool().release(&domain.vm.name));
            ignore_not_found(fs::remove_dir_all(&domain.directory))?;
            lease_result.and(Ok(vf_result?))
        })
        .await
    }
}

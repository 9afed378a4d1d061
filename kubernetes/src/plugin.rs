//! The kubelet plugin. It gives a claim its leases, a key for them, and a CDI spec that mounts the key and the client.

use std::fs::{self, Permissions};
use std::future::ready;
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use k8s_openapi::api::resource::v1::{DeviceRequestAllocationResult, ResourceClaim};
use kube::{Api, Client};
use outboard_cdi::{LIBRARY_NAMES, build_client_device, build_spec};
use outboard_common::fs::{MODE_PUBLIC, write_if_changed};
use outboard_identity::Identity;
use outboard_link::settings::ClientFile;
use tokio::task::spawn_blocking;

use crate::claim::list_allocated_devices;
use crate::grpc::{self, ClaimList, ClaimReference, HttpRequest, HttpResponse, handle_unary};
use crate::leasing::{AddressCache, acquire_leases};
use crate::settings::{DRIVER_NAME, Settings};

const CDI_KIND: &str = "outboard.org/claim";
/// It shows whether the node has /dev/userfaultfd, without access to the node's /dev.
const USERFAULTFD_SYSFS_PATH: &str = "/sys/class/misc/userfaultfd";
/// How long one call waits for a device. The kubelet then shows the reason as an event of the pod, and calls again.
const LEASE_TIMEOUT: Duration = Duration::from_secs(15);
const RETRY_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Options {
    /// The kubelet's root directory, which must have the same path in this container as on the node
    #[arg(long, value_name = "DIR", default_value = "/var/lib/kubelet")]
    kubelet_directory: PathBuf,
    /// The directory from which the container runtime reads CDI specs
    #[arg(long, value_name = "DIR", default_value = "/var/run/cdi")]
    cdi_directory: PathBuf,
    /// The directory of the CUDA client that pods get
    #[arg(long, value_name = "DIR", default_value = "/usr/lib/outboard")]
    client_directory: PathBuf,
    /// Do not give pods /dev/userfaultfd
    #[arg(long)]
    no_userfaultfd: bool,
}

struct Plugin {
    client: Client,
    settings: Settings,
    options: Options,
    /// Only root can enter it, so the keys in it can be readable by whichever user a container runs as.
    directory: PathBuf,
    addresses: AddressCache,
}

pub async fn run_plugin(client: Client, settings: Settings, options: Options) -> Result<()> {
    let directory = options.kubelet_directory.join("plugins").join(DRIVER_NAME);
    // The kubelet sends this path, percent-encoded, as the HTTP authority. h2 accepts `%` only before an `@`.
    let registration_path = options.kubelet_directory.join(format!("plugins_registry/dra@{DRIVER_NAME}.sock"));
    let installed = install_client(&options.client_directory, &directory);
    installed.with_context(|| format!("cannot install the CUDA client in {}", directory.display()))?;
    let plugin = Arc::new(Plugin { client, settings, options, directory, addresses: AddressCache::default() });
    let endpoint = plugin.get_endpoint();
    let route = move |request| plugin.clone().route_request(request);
    tokio::try_join!(grpc::bind_server(&endpoint, route.clone())?, grpc::bind_server(&registration_path, route)?)?;
    Ok(())
}

/// Replaces each file atomically, so running containers keep the version that they mounted.
fn install_client(source: &Path, directory: &Path) -> io::Result<()> {
    fs::create_dir_all(directory.join("lib"))?;
    fs::set_permissions(directory, Permissions::from_mode(0o700))?;
    for name in LIBRARY_NAMES {
        let destination = directory.join("lib").join(name);
        match fs::read_link(source.join(name)) {
            Ok(_) if destination.is_symlink() => {}
            Ok(target) => symlink(target, destination)?,
            Err(_) => write_if_changed(destination, fs::read(source.join(name))?, MODE_PUBLIC)?,
        }
    }
    Ok(())
}

async fn log_registration(status: grpc::RegistrationStatus) {
    if status.is_registered {
        log::info!("registered with the kubelet");
    } else {
        log::error!("the kubelet rejected this plugin: {}", status.error);
    }
}

impl Plugin {
    fn get_endpoint(&self) -> PathBuf {
        self.directory.join("dra.sock")
    }

    fn get_key_path(&self, claim_uid: &str) -> PathBuf {
        self.directory.join(format!("keys/{claim_uid}.pem"))
    }

    fn get_spec_path(&self, claim_uid: &str) -> PathBuf {
        self.options.cdi_directory.join(format!("{DRIVER_NAME}-{claim_uid}.json"))
    }

    async fn route_request(self: Arc<Self>, request: HttpRequest) -> HttpResponse {
        match request.uri().path() {
            grpc::GET_INFO => handle_unary(request, |(): ()| ready(self.get_info())).await,
            grpc::NOTIFY_REGISTRATION => handle_unary(request, log_registration).await,
            grpc::PREPARE => handle_unary(request, |list| self.clone().prepare_claims(list)).await,
            grpc::UNPREPARE => handle_unary(request, |list| ready(self.unprepare_claims(list))).await,
            path => tonic::Status::unimplemented(path).into_http(),
        }
    }

    fn get_info(&self) -> grpc::PluginInfo {
        grpc::PluginInfo {
            plugin_type: "DRAPlugin".into(),
            name: DRIVER_NAME.into(),
            endpoint: self.get_endpoint().display().to_string(),
            supported_versions: vec!["v1.DRAPlugin".into()],
        }
    }

    async fn prepare_claims(self: Arc<Self>, list: ClaimList) -> grpc::PrepareResponse {
        let uids: Vec<_> = list.claims.iter().map(|claim| claim.uid.clone()).collect();
        let results = join_all(list.claims.into_iter().map(|claim| self.clone().prepare_claim(claim))).await;
        let to_message = |result: Result<_>| match result {
            Ok(devices) => grpc::PrepareResult { devices, error: String::new() },
            Err(error) => grpc::PrepareResult { devices: Vec::new(), error: format!("{error:#}") },
        };
        grpc::PrepareResponse { claims: uids.into_iter().zip(results.into_iter().map(to_message)).collect() }
    }

    async fn prepare_claim(self: Arc<Self>, reference: ClaimReference) -> Result<Vec<grpc::PreparedDevice>> {
        let (ClaimReference { namespace, uid, name }, deadline) = (reference, Instant::now() + LEASE_TIMEOUT);
        let identity = Arc::new(self.settings.load_namespace_key(&namespace)?);
        loop {
            // The claim is read for each attempt, because its pod may be deleted while it waits.
            let claim = Api::<ResourceClaim>::namespaced(self.client.clone(), &namespace).get(&name).await?;
            let results: Vec<_> = list_allocated_devices(&claim).into_iter().cloned().collect();
            ensure!(
                claim.metadata.uid.as_ref() == Some(&uid) && !results.is_empty(),
                "the claim {name} is not allocated"
            );
            let to_device = |result: &DeviceRequestAllocationResult| grpc::PreparedDevice {
                request_names: result.request.split('/').take(1).map(String::from).collect(),
                pool_name: result.pool.clone(),
                device_name: result.device.clone(),
                cdi_device_ids: vec![format!("{CDI_KIND}={uid}")],
            };
            let devices = results.iter().map(to_device).collect();
            let (plugin, identity, claim_uid) = (self.clone(), identity.clone(), uid.clone());
            match spawn_blocking(move || plugin.provide_devices(&identity, &claim_uid, &results)).await? {
                Err(_) if Instant::now() < deadline => tokio::time::sleep(RETRY_INTERVAL).await,
                result => return result.map(|()| devices).inspect(|_| log::info!("prepared {namespace}/{name}")),
            }
        }
    }

    fn provide_devices(
        &self,
        identity: &Identity,
        claim_uid: &str,
        results: &[DeviceRequestAllocationResult],
    ) -> Result<()> {
        let holder = self.settings.get_holder(claim_uid)?;
        let servers = acquire_leases(&self.settings.get_servers(identity)?, &self.addresses, &holder, results)?;
        let key_path = self.get_key_path(claim_uid);
        let stored_key = Identity::load(&key_path).ok().filter(|key| key.peer() == identity.peer());
        let key = stored_key.map_or_else(|| identity.generate_lease_key(&identity.peer().name), Ok)?;
        write_if_changed(&key_path, key.to_pem(), MODE_PUBLIC)?;
        servers.add_key(&holder, &key)?;

        let client =
            ClientFile { servers: servers.addresses, identity: key_path, link: None, lease: Some(holder.name) };
        let has_userfaultfd = !self.options.no_userfaultfd && Path::new(USERFAULTFD_SYSFS_PATH).exists();
        let device = build_client_device(claim_uid, &client, &self.directory.join("lib"), has_userfaultfd);
        Ok(write_if_changed(self.get_spec_path(claim_uid), build_spec(CDI_KIND, &[device]).to_string(), MODE_PUBLIC)?)
    }

    /// The leases remain, because pods on other nodes may share the claim.
    fn unprepare_claims(&self, list: ClaimList) -> grpc::UnprepareResponse {
        let unprepare_claim = |ClaimReference { uid, .. }| {
            let errors = [self.get_spec_path(&uid), self.get_key_path(&uid)].map(|path| fs::remove_file(path).err());
            let error = errors.into_iter().flatten().find(|error| error.kind() != io::ErrorKind::NotFound);
            (uid, grpc::UnprepareResult { error: error.map(|error| error.to_string()).unwrap_or_default() })
        };
        grpc::UnprepareResponse { claims: list.claims.into_iter().map(unprepare_claim).collect() }
    }
}

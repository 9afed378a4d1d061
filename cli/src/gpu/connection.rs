//! Resolves the connection options to the addresses of the GPU servers and an identity.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use outboard_config::{ClusterFile, Node};
use outboard_identity::{Identity, Peer};
use outboard_lease::{LeaseClient, Servers};
use outboard_link::settings::ClientFile;

use crate::cluster::{self, EndpointOverrides, IdentityCandidates};

pub struct GpuCluster {
    pub servers: Servers,
    /// An absolute path.
    pub identity_path: PathBuf,
    pub peer: Peer,
    pub source: ConfigSource,
}

pub enum ConfigSource {
    Cluster(Box<ClusterFile>),
    Client(ClientFile),
}

impl GpuCluster {
    pub fn new(addresses: Vec<String>, identity_path: &Path, source: ConfigSource) -> Result<Self> {
        let identity = Identity::load(identity_path)?;
        if let ConfigSource::Cluster(file) = &source {
            identity.revocations().extend(file.config.revoked_keys());
        }
        let servers = Servers { addresses, tls: identity.client_config()? };
        Ok(Self { servers, identity_path: std::path::absolute(identity_path)?, peer: identity.peer().clone(), source })
    }

    /// Uses the cluster file, or else the client file, or else the environment. Returns `None` if none of them is set.
    pub fn discover(args: &cluster::Args, identities: IdentityCandidates) -> Result<Option<Self>> {
        if let Some(file) = ClusterFile::find(args.config.as_deref())? {
            return Self::from_cluster_file(args, file, identities).map(Some);
        }
        let Some(path) = ClientFile::default_path() else { return Self::from_environment(args) };
        Self::from_client_file(args, ClientFile::load(&path)?).map(Some)
    }

    /// Uses `OUTBOARD_SERVER` and `OUTBOARD_IDENTITY`, which `outboard run` sets for its program. Returns `None` if one
    /// of them is unset, or if `args` select a cluster file.
    pub fn from_environment(args: &cluster::Args) -> Result<Option<Self>> {
        let variables =
            ["OUTBOARD_SERVER", "OUTBOARD_IDENTITY"].map(|name| env::var_os(name).filter(|value| !value.is_empty()));
        match variables {
            [Some(servers), Some(identity)] if args.config.is_none() && args.at.is_empty() => {
                let servers = servers.to_string_lossy().split(',').map(|server| server.trim().into()).collect();
                let file = ClientFile { servers, identity: identity.into(), link: None, lease: None };
                Self::from_client_file(args, file).map(Some)
            }
            _ => Ok(None),
        }
    }

    pub fn open(args: &cluster::Args, identities: IdentityCandidates) -> Result<Self> {
        Self::discover(args, identities)?.with_context(cluster::describe_missing_cluster_file)
    }

    fn from_cluster_file(args: &cluster::Args, file: ClusterFile, identities: IdentityCandidates) -> Result<Self> {
        let overrides = EndpointOverrides::parse(&args.at, |name| Ok(file.select_gpu_server(Some(name))?.gpu_port))?;
        let get_address = |node: &Node| overrides.get_endpoint(node).unwrap_or_else(|| node.gpu_endpoint()).to_string();
        let addresses: Vec<_> = file.config.gpu_servers().map(get_address).collect();
        ensure!(!addresses.is_empty(), "{} has no node with the role gpu-server; add one", file.path.display());
        let identity_path = cluster::select_identity_path(args.identity.as_deref(), &file, identities);
        Self::new(addresses, &identity_path, ConfigSource::Cluster(file.into()))
    }

    fn from_client_file(args: &cluster::Args, file: ClientFile) -> Result<Self> {
        ensure!(args.at.is_empty(), "--at requires the cluster file, which names the nodes; pass --config FILE");
        let identity_path = args.identity.as_ref().unwrap_or(&file.identity).clone();
        Self::new(file.servers.clone(), &identity_path, ConfigSource::Client(file))
    }

    pub fn require_cluster_file(&self) -> Result<&ClusterFile> {
        match &self.source {
            ConfigSource::Cluster(file) => Ok(file),
            ConfigSource::Client(_) => {
                bail!("this operation requires the cluster file and its keys; pass --config FILE")
            }
        }
    }

    /// Returns the servers in `node_names`, or all servers if it is empty.
    pub fn select_servers(&self, node_names: &[String]) -> Result<Servers> {
        if node_names.is_empty() {
            return Ok(self.servers.clone());
        }
        let file = self.require_cluster_file()?;
        node_names.iter().try_for_each(|name| file.select_gpu_server(Some(name)).map(drop))?;
        let nodes = file.config.gpu_servers().zip(&self.servers.addresses);
        let selected = nodes.filter(|(node, _)| node_names.iter().any(|name| name == node.name.as_str()));
        Ok(Servers { addresses: selected.map(|(_, address)| address.clone()).collect(), ..self.servers.clone() })
    }

    /// Connects to one server, and checks that it is `node_name`.
    pub fn connect_to_node(&self, node_name: &str) -> Result<LeaseClient> {
        let servers = self.select_servers(&[node_name.to_owned()])?;
        let client = LeaseClient::open(&servers.addresses[0], &servers.tls)?;
        let actual_name = &client.status.node;
        ensure!(actual_name == node_name, "{actual_name} answers at the address of {node_name}; check the address");
        Ok(client)
    }
}

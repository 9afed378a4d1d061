//! The connection options that all commands share: the cluster file, an identity and each node's address.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use futures_util::{StreamExt, stream};
use outboard_config::{CONFIG_VARIABLE, ClusterFile, Endpoint, KeyDirectory, Name, Node};
use outboard_dbus::{Remote, zbus};
use outboard_identity::Identity;
use tokio::net::TcpStream;
use tokio::time::timeout;

/// Each connection uses three file descriptors, and the usual limit is 1,024.
const MAX_CONCURRENCY: usize = 200;
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[group(id = "cluster")]
pub struct Args {
    /// The cluster file [default: $OUTBOARD_CONFIG, ~/.config/outboard/cluster.toml or /etc/outboard/cluster.toml]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The key file to authenticate with [default: one from keys/ beside the cluster file]
    #[arg(long, value_name = "FILE")]
    pub identity: Option<PathBuf>,
    /// Connect to a node at this address instead of the one in the cluster file
    #[arg(long, value_name = "NODE=HOST[:PORT]")]
    pub at: Vec<String>,
}

pub struct Cluster {
    pub file: ClusterFile,
    pub identity: Identity,
    pub overrides: EndpointOverrides,
}

/// Loads `path`, or else the default cluster file.
pub fn load_cluster_file(path: Option<&Path>) -> Result<ClusterFile> {
    ClusterFile::find(path)?.with_context(describe_missing_cluster_file)
}

pub fn describe_missing_cluster_file() -> String {
    format!("no cluster file; pass --config FILE or set {CONFIG_VARIABLE}, or create one with `outboard init DIR`")
}

/// The paths of the identities that a command can use, the most privileged first.
pub type IdentityCandidates<'a> = &'a [fn(&KeyDirectory) -> PathBuf];

/// Returns `explicit_path`, or else the first of `candidates` that exists. If none does, returns the least privileged,
/// so that the error asks for that one.
pub fn select_identity_path(
    explicit_path: Option<&Path>,
    file: &ClusterFile,
    candidates: IdentityCandidates,
) -> PathBuf {
    let keys = file.keys();
    let existing = || candidates.iter().map(|path| path(&keys)).find(|path| path.exists());
    explicit_path.map(Path::to_owned).or_else(existing).unwrap_or_else(|| candidates[candidates.len() - 1](&keys))
}

/// The values of `--at`, by node.
pub struct EndpointOverrides(BTreeMap<String, Endpoint>);

impl EndpointOverrides {
    /// `get_default_port` returns the port for a node whose argument has none.
    pub fn parse(arguments: &[String], get_default_port: impl Fn(&str) -> Result<u16>) -> Result<Self> {
        let parse = |text: &String| {
            let (name, address) = text.split_once('=').with_context(|| format!("--at {text}: write NODE=HOST"))?;
            let port = get_default_port(name)?;
            Ok((name.to_owned(), address.parse().or_else(|_| address.parse().map(|host| Endpoint { host, port }))?))
        };
        arguments.iter().map(parse).collect::<Result<_>>().map(Self)
    }

    pub fn get_endpoint(&self, node: &Node) -> Option<Endpoint> {
        self.0.get(node.name.as_str()).cloned()
    }
}

impl Args {
    pub fn has_file(&self) -> bool {
        self.config.is_some() || ClusterFile::default_path().is_some()
    }

    /// Returns `--config` and `--identity` as arguments for a child process.
    pub fn to_file_arguments(&self) -> Vec<OsString> {
        let files = [("--config=", &self.config), ("--identity=", &self.identity)];
        let option = |(name, path): (&str, &Option<PathBuf>)| {
            Some(OsString::from_iter([name.as_ref(), path.as_ref()?.as_os_str()]))
        };
        files.into_iter().filter_map(option).collect()
    }

    pub fn load_file(&self) -> Result<ClusterFile> {
        load_cluster_file(self.config.as_deref())
    }

    pub fn open(&self) -> Result<Cluster> {
        self.open_with(self.load_file()?)
    }

    /// Returns the cluster, and the file to compare with it or apply to it: `path`, or else its own. If there is no other
    /// cluster file, `path` is used as both.
    pub fn open_for(&self, path: Option<&Path>) -> Result<(Cluster, ClusterFile)> {
        let current = self.config.clone().or_else(ClusterFile::default_path);
        let cluster = self.open_with(load_cluster_file(current.as_deref().or(path))?)?;
        let desired = path.map_or_else(|| Ok(cluster.file.clone()), ClusterFile::load)?;
        Ok((cluster, desired))
    }

    fn open_with(&self, file: ClusterFile) -> Result<Cluster> {
        let identity = Identity::load(&select_identity_path(
            self.identity.as_deref(),
            &file,
            &[KeyDirectory::admin_path, KeyDirectory::reader_path],
        ))?;
        self.open_as(file, identity)
    }

    /// Like [`Self::open`], with `identity` instead of the one that the options select.
    pub fn open_as(&self, file: ClusterFile, identity: Identity) -> Result<Cluster> {
        identity.revocations().extend(file.config.revoked_keys());
        let overrides = EndpointOverrides::parse(&self.at, |name| Ok(file.require_node(name)?.control_port))?;
        Ok(Cluster { file, identity, overrides })
    }
}

impl Cluster {
    /// Returns the nodes with these names, without duplicates, or all nodes if `names` is empty.
    pub fn select_nodes(&self, names: &[String]) -> Result<Vec<&Node>> {
        if names.is_empty() {
            return Ok(self.file.config.nodes.iter().collect());
        }
        let mut seen = BTreeSet::new();
        names.iter().filter(|&name| seen.insert(name)).map(|name| Ok(self.file.require_node(name)?)).collect()
    }

    pub fn get_endpoint(&self, node: &Node) -> Endpoint {
        self.overrides.get_endpoint(node).unwrap_or_else(|| node.control_endpoint())
    }

    pub fn create_remote(&self, node: &Node) -> Result<Remote> {
        self.create_remote_at(node, self.get_endpoint(node))
    }

    pub fn create_remote_at(&self, node: &Node, endpoint: Endpoint) -> Result<Remote> {
        Ok(Remote { node: node.name.clone(), endpoint, tls: self.identity.client_config()? })
    }

    /// Connects to a node's bus. A server on an ordinary distribution has no gateway, and the error explains that.
    pub async fn connect(&self, node: &Node) -> Result<zbus::Connection> {
        let result = self.create_remote(node)?.connect().await;
        if let Err(outboard_dbus::Error::Connect { endpoint, source }) = &result
            && source.kind() == ErrorKind::ConnectionRefused
            && node.role.serves_gpus()
        {
            let gpu_port = Endpoint { port: node.gpu_port, ..endpoint.clone() };
            if let Ok(Ok(_)) = timeout(PROBE_TIMEOUT, TcpStream::connect(gpu_port.to_string())).await {
                bail!(
                    "cannot connect to {endpoint}, though its GPU port answers. That is usual unless it runs an \
                     Outboard image; use `outboard gpu list` and `outboard top`"
                );
            }
        }
        Ok(result?)
    }

    pub fn create_remote_by_name(&self, name: &str) -> Result<Remote> {
        self.create_remote(self.file.require_node(name)?)
    }
}

/// Runs `jobs` concurrently, and returns their results in order.
pub async fn run_concurrently<T>(jobs: impl IntoIterator<Item = impl Future<Output = T>>) -> Vec<T> {
    stream::iter(jobs).buffered(MAX_CONCURRENCY).collect().await
}

/// Prints the outcome for a node or VM, and returns whether it succeeded.
pub fn report_outcome(name: &Name, outcome: Result<String>) -> bool {
    match &outcome {
        Ok(message) => println!("{name}: {message}"),
        Err(error) => eprintln!("{name}: {error:#}"),
    }
    outcome.is_ok()
}

/// Converts an error reply to its message, without the name of the D-Bus error.
pub fn from_dbus_error(error: zbus::fdo::Error) -> anyhow::Error {
    match error {
        zbus::fdo::Error::Failed(reason) | zbus::fdo::Error::AccessDenied(reason) => anyhow!(reason),
        other => other.into(),
    }
}

/// For a call that may itself break the connection. Returns `None` if no reply arrived, which does not imply failure.
pub fn ignore_disconnect<T>(reply: zbus::fdo::Result<T>) -> Result<Option<T>> {
    match reply {
        Err(zbus::fdo::Error::ZBus(zbus::Error::InputOutput(_)) | zbus::fdo::Error::NoReply(_)) => Ok(None),
        other => other.map(Some).map_err(from_dbus_error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_missing_reply_is_ignored() {
        let timeout = zbus::Error::from(std::io::Error::from(ErrorKind::TimedOut));
        assert_eq!(ignore_disconnect::<()>(Err(timeout.into())).unwrap(), None);
        assert_eq!(ignore_disconnect::<()>(Err(zbus::fdo::Error::Failed("no".into()))).unwrap_err().to_string(), "no");
    }
}

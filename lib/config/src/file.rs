//! Finding and loading the cluster file.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use outboard_types::Name;

use crate::document::Document;
use crate::key_directory::KeyDirectory;
use crate::machine::MachineIds;
use crate::parse::{MAX_FILE_BYTES, MAX_PROBLEMS, Strictness};
use crate::problem::{Problems, suggest_choice};
use crate::schema::{Config, Node};
use crate::vm::Vm;

pub const FILE_NAME: &str = "cluster.toml";
/// The environment variable with the path of the default cluster file.
pub const CONFIG_VARIABLE: &str = "OUTBOARD_CONFIG";
/// The environment variable that replaces `/etc/outboard`.
const SYSTEM_DIR_VARIABLE: &str = "OUTBOARD_SYSTEM_CONFIG_DIR";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read the cluster file {}", path.display())]
    Read { path: PathBuf, source: io::Error },
    #[error("{} is not a valid cluster file:\n{problems}", path.display())]
    Invalid { path: PathBuf, problems: Problems },
    #[error("{} has no node {name:?}; {remedy}", path.display())]
    UnknownNode { path: PathBuf, name: String, remedy: String },
    #[error("{} has no VM {name:?}; {remedy}", path.display())]
    UnknownVm { path: PathBuf, name: String, remedy: String },
    #[error("node {name} of {} serves no GPUs; set its role to \"gpu-server\" or \"both\"", path.display())]
    NotGpuServer { path: PathBuf, name: Name },
    #[error(
        "cannot determine which node of {} this machine is; pass --node NAME, or put its mac, guid or serial in exactly \
         one gpu-server's entry",
        path.display()
    )]
    UnknownMachine { path: PathBuf },
}

impl Error {
    pub(crate) fn to_string_with_source(&self) -> String {
        std::error::Error::source(self).map_or_else(|| self.to_string(), |source| format!("{self}: {source}"))
    }
}

/// Reads a cluster file's text. Fails for a file above [`MAX_FILE_BYTES`] without reading all of it.
pub fn read_cluster_text(path: &Path) -> Result<String, Error> {
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        if bytes.len() > MAX_FILE_BYTES {
            return Err(io::Error::other(format!("the file is larger than the limit of {MAX_FILE_BYTES} bytes")));
        }
        String::from_utf8(bytes).map_err(|_| io::Error::other("the file is not UTF-8 text; save it as UTF-8"))
    };
    read().map_err(|source| Error::Read { path: path.to_owned(), source })
}

/// A validated cluster file and its path.
#[derive(Clone, Debug)]
pub struct ClusterFile {
    pub path: PathBuf,
    pub text: String,
    pub config: Config,
}

impl ClusterFile {
    /// Loads `path` with [`Strictness::Strict`].
    pub fn load(path: &Path) -> Result<Self, Error> {
        Self::load_with(path, Strictness::Strict)
    }

    /// Loads `path`, and logs the problems that `strictness` tolerates.
    pub fn load_with(path: &Path, strictness: Strictness) -> Result<Self, Error> {
        Self::from_text(path, read_cluster_text(path)?, strictness)
    }

    /// Like [`load_with`](Self::load_with), with `text` as the contents of `path`.
    pub fn from_text(path: &Path, text: String, strictness: Strictness) -> Result<Self, Error> {
        let (config, warnings) = Config::parse_with_warnings(&text, strictness)
            .map_err(|problems| Error::Invalid { path: path.to_owned(), problems })?;
        for warning in warnings {
            log::warn!("ignoring a problem in {}: {warning}", path.display());
        }
        Ok(Self { path: path.to_owned(), text, config })
    }

    /// Loads `path`, or else the default file. Returns `None` if there is neither.
    pub fn find(path: Option<&Path>) -> Result<Option<Self>, Error> {
        path.map(Path::to_owned).or_else(Self::default_path).map(|path| Self::load(&path)).transpose()
    }

    /// Returns `$OUTBOARD_CONFIG` if it is set, or else the first that exists of `~/.config/outboard/cluster.toml` and
    /// `/etc/outboard/cluster.toml`. `$XDG_CONFIG_HOME` replaces `~/.config`, and `$OUTBOARD_SYSTEM_CONFIG_DIR` replaces
    /// `/etc/outboard`.
    pub fn default_path() -> Option<PathBuf> {
        let get_variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        get_variable(CONFIG_VARIABLE).or_else(|| {
            let user_dir = get_variable("XDG_CONFIG_HOME").or_else(|| Some(get_variable("HOME")?.join(".config")));
            let system_dir = get_variable(SYSTEM_DIR_VARIABLE).unwrap_or_else(|| "/etc/outboard".into());
            let directories = user_dir.map(|dir| dir.join("outboard")).into_iter().chain([system_dir]);
            directories.map(|dir| dir.join(FILE_NAME)).find(|path| path.exists())
        })
    }

    /// The directory that relative paths in the file are resolved against.
    pub fn dir(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new(""))
    }

    pub fn keys(&self) -> KeyDirectory {
        KeyDirectory::in_cluster_dir(self.dir())
    }

    /// Checks that each VM's `user_data` file exists and is not empty. Loading does not check this, because only the
    /// operator's machine has these files.
    pub fn check_user_data_files(&self) -> Result<(), Error> {
        let (document, _) = Document::parse(&self.text, 0);
        let check_vm = |(index, vm): (usize, &Vm)| {
            let path = self.dir().join(vm.user_data.as_ref()?);
            let cause = match path.metadata() {
                Ok(metadata) if !metadata.is_file() => "not a regular file".to_owned(),
                Ok(metadata) if metadata.len() == 0 => "the file is empty".to_owned(),
                Ok(_) => return None,
                Err(error) => error.to_string(),
            };
            let message = format!("cannot use {path:?}: {cause}; correct the path or remove the key");
            Some(document.create_problem(&["vm".to_owned(), index.to_string(), "user_data".to_owned()], message))
        };
        let problems: Vec<_> = self.config.vms.iter().enumerate().filter_map(check_vm).take(MAX_PROBLEMS).collect();
        if problems.is_empty() {
            return Ok(());
        }
        Err(Error::Invalid { path: self.path.clone(), problems: Problems(problems) })
    }

    pub fn require_node(&self, name: &str) -> Result<&Node, Error> {
        self.config.find_node(name).ok_or_else(|| {
            let names: Vec<&str> = self.config.nodes.iter().map(|node| node.name.as_str()).collect();
            Error::UnknownNode { path: self.path.clone(), name: name.to_owned(), remedy: suggest_choice(name, &names) }
        })
    }

    pub fn require_vm(&self, name: &str) -> Result<&Vm, Error> {
        self.config.find_vm(name).ok_or_else(|| {
            let names: Vec<&str> = self.config.vms.iter().map(|vm| vm.name.as_str()).collect();
            let remedy = if names.is_empty() { "add a [[vm]] table".to_owned() } else { suggest_choice(name, &names) };
            Error::UnknownVm { path: self.path.clone(), name: name.to_owned(), remedy }
        })
    }

    /// Returns the entry for `gpu-serverd`: the node `name`, or else this machine's entry, or else the only GPU server.
    pub fn select_gpu_server(&self, name: Option<&str>) -> Result<&Node, Error> {
        let node = match name {
            Some(name) => self.require_node(name)?,
            None => {
                let mut candidates = self.config.find_matching_nodes(&MachineIds::read_local());
                if candidates.is_empty() {
                    candidates = self.config.gpu_servers().collect();
                }
                let [node] = candidates[..] else { return Err(Error::UnknownMachine { path: self.path.clone() }) };
                node
            }
        };
        if !node.role.serves_gpus() {
            return Err(Error::NotGpuServer { path: self.path.clone(), name: node.name.clone() });
        }
        Ok(node)
    }
}

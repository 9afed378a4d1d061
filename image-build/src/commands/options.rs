//! The options that several subcommands share.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use outboard_config::{CONFIG_VARIABLE, ClusterFile, Node};

use crate::{cache::Cache, system::Builder};

#[derive(clap::Args)]
pub struct Cluster {
    /// The cluster file
    #[arg(long, value_name = "FILE", env = CONFIG_VARIABLE)]
    config: PathBuf,
}

impl Cluster {
    pub fn load(&self) -> Result<ClusterFile> {
        Ok(ClusterFile::load(&self.config)?)
    }
}

#[derive(clap::Args)]
pub struct CacheDir {
    /// The directory for cached downloads and root images [default: ~/.cache/outboard]
    #[arg(long, value_name = "DIR", env = "OUTBOARD_CACHE")]
    cache: Option<PathBuf>,
}

impl CacheDir {
    pub fn open(&self) -> Result<Cache> {
        let dir = self.cache.clone().or_else(|| Some(env::home_dir()?.join(".cache/outboard")));
        Cache::open(&dir.context("cannot find the home directory for the cache; pass --cache")?)
    }
}

#[derive(clap::Args)]
pub struct Build {
    #[command(flatten)]
    pub cluster: Cluster,
    /// Only this node [default: every node]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    #[command(flatten)]
    cache: CacheDir,
    /// Download Debian's current packages in place of the cached ones
    #[arg(long)]
    refresh: bool,
}

impl Build {
    /// Returns the selected nodes, and a builder that has downloaded the packages for their roles.
    pub fn prepare<'a>(&self, file: &'a ClusterFile) -> Result<(Vec<&'a Node>, Builder<'a>)> {
        let nodes = match &self.node {
            Some(name) => vec![file.require_node(name)?],
            None => file.config.nodes.iter().collect(),
        };
        let roles: Vec<_> = nodes.iter().map(|node| node.role).collect();
        Ok((nodes, Builder::new(file, self.cache.open()?, self.refresh, &roles)?))
    }
}

/// The options of a subcommand that writes to an output directory.
#[derive(clap::Args)]
pub struct Output {
    #[command(flatten)]
    pub build: Build,
    /// The output directory
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

impl Output {
    pub fn build_into_directory(&self, write: impl FnOnce(&Builder, &[&Node], &Path) -> Result<()>) -> Result<()> {
        let file = self.build.cluster.load()?;
        fs::create_dir_all(&self.out).with_context(|| format!("cannot create {}", self.out.display()))?;
        let (nodes, builder) = self.build.prepare(&file)?;
        write(&builder, &nodes, &self.out)
    }
}

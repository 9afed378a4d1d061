//! A temporary one-server cluster on this machine, for `outboard run` without any configuration.

use std::env;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use outboard_config::{ClusterFile, NewCluster, create_cluster};
use tempfile::TempDir;

use crate::gpu::connection::{ConfigSource, GpuCluster};

/// The server exits when its standard input closes: when this is dropped, or when this process dies.
pub struct PrivateServer {
    _process: Child,
    _directory: TempDir,
}

impl PrivateServer {
    pub fn start() -> Result<(Self, GpuCluster)> {
        let directory = crate::files::create_private_temp_dir()?;
        let options = NewCluster { gpu_port: 0, ..NewCluster::default() };
        let file = ClusterFile::load(&create_cluster(&directory.path().join("cluster"), &options)?)?;
        let executable = env::current_exe()?.with_file_name("gpu-serverd");
        let mut process = Command::new(&executable)
            .args(["--private".as_ref(), "--config".as_ref(), file.path.as_os_str()])
            .env("OUTBOARD_LOG", env::var_os("OUTBOARD_LOG").unwrap_or("warn".into()))
            // The client sends this variable with its connection, so it would otherwise apply twice.
            .env_remove("CUDA_VISIBLE_DEVICES")
            .env_remove("NOTIFY_SOCKET")
            // A program that handles Ctrl-C still needs its GPU.
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .with_context(|| format!("cannot start {}", executable.display()))?;
        let first_line = process.stdout.take().and_then(|output| BufReader::new(output).lines().next());
        let address = first_line.context("the private server did not start")??;
        let cluster = GpuCluster::new(vec![address], &file.keys().tenant_path(), ConfigSource::Cluster(file.into()))?;
        Ok((Self { _process: process, _directory: directory }, cluster))
    }
}

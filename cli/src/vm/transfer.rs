//! `outboard vm export`, `outboard vm import` and `outboard vm move`
//!
//! All three copy the allocated ranges of a disk's files, so snapshots are preserved and holes cost nothing.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use outboard_common::fs::rename_durably;
use outboard_common::sparse::read_next_data;
use outboard_config::Name;
use outboard_config::vm::Vm;
use outboard_dbus::vm::Bytes;
use outboard_dbus::vm_storage::{CHUNK_BYTES, DISK_FILE, DISK_FILES, DiskFile, VmStorageProxy};

use super::client::{connect_agent, from_agent_error, provision_vm};
use super::progress::Progress;
use super::storage::{DiskArgs, connect_storage, find_disk_host};
use crate::cluster::{self, Cluster};

#[derive(clap::Args)]
pub struct Export {
    #[command(flatten)]
    disk: DiskArgs,
    /// The directory to create
    directory: PathBuf,
}

#[derive(clap::Args)]
pub struct Import {
    /// The VM that gets the disk. It must have none
    vm: String,
    /// A directory that `outboard vm export` wrote
    directory: PathBuf,
    #[command(flatten)]
    cluster: cluster::Args,
}

#[derive(clap::Args)]
pub struct Move {
    /// The VM, whose `host` in the applied cluster file is the destination
    vm: String,
    /// The node that has the disk [default: the only other node that has one]
    #[arg(long, value_name = "NODE")]
    from: Option<Name>,
    #[command(flatten)]
    cluster: cluster::Args,
}

enum Source<'a> {
    Host { storage: &'a VmStorageProxy<'static>, vm: &'a Name },
    Directory(&'a Path),
}

impl Source<'_> {
    async fn list_files(&self) -> Result<Vec<DiskFile>> {
        match self {
            Self::Host { storage, vm } => {
                let files = storage.list_disk_files(vm.to_string()).await.map_err(from_agent_error)?;
                // An export uses these names as paths.
                for DiskFile { name, .. } in &files {
                    ensure!(DISK_FILES.contains(&name.as_str()), "the host reported the unknown disk file {name:?}");
                }
                Ok(files)
            }
            Self::Directory(path) => {
                ensure!(
                    path.join(DISK_FILE).is_file(),
                    "{} has no {DISK_FILE}; pass an export's directory",
                    path.display()
                );
                let names = DISK_FILES.into_iter().filter(|name| path.join(name).exists());
                names.map(|name| Ok(DiskFile::from_metadata(name, &path.join(name).metadata()?))).collect()
            }
        }
    }

    /// Returns the first allocated bytes of `file` at or after `offset` with their offset, or its size and no bytes.
    async fn read(&self, file: &DiskFile, offset: u64) -> Result<(u64, Vec<u8>)> {
        match self {
            Self::Host { storage, vm } => {
                let chunk = storage.read_disk_file(vm.to_string(), file.name.clone(), file.version, offset).await;
                chunk.map(|(start, bytes)| (start, bytes.0)).map_err(from_agent_error)
            }
            Self::Directory(directory) => {
                let path = directory.join(&file.name);
                let chunk = File::open(&path).and_then(|file| read_next_data(&file, offset, CHUNK_BYTES));
                chunk.with_context(|| format!("cannot read {}", path.display()))
            }
        }
    }

    /// Passes each allocated range of `files` to `write`, ending each file with an empty range at its size.
    async fn copy(
        &self,
        vm: &Name,
        files: &[DiskFile],
        write: impl AsyncFn(&DiskFile, u64, Vec<u8>) -> Result<()>,
    ) -> Result<()> {
        let total_bytes = files.iter().map(|file| file.allocated_bytes).fold(0, u64::saturating_add);
        let mut progress = Progress::start(vm.to_string(), total_bytes);
        for file in files {
            let mut chunk = self.read(file, 0).await?;
            while !chunk.1.is_empty() {
                let (start, bytes) = chunk;
                progress.advance(bytes.len());
                let next_offset = start.saturating_add(bytes.len() as u64);
                (chunk, ()) = tokio::try_join!(self.read(file, next_offset), write(file, start, bytes))?;
            }
            ensure!(
                chunk.0 == file.size,
                "{} changed its size from {} to {} during the copy",
                file.name,
                file.size,
                chunk.0
            );
            write(file, file.size, Vec::new()).await?;
        }
        progress.report();
        Ok(())
    }
}

pub async fn export(args: Export) -> Result<ExitCode> {
    let (vm, destination) = (&args.disk.vm, std::path::absolute(&args.directory)?);
    ensure!(destination.symlink_metadata().is_err(), "{} already exists; name a new directory", destination.display());
    let (_, storage) = args.disk.connect().await?;
    let source = Source::Host { storage: &storage, vm };
    let files = source.list_files().await?;
    let write_error = || format!("cannot write {}", destination.display());
    // The directory gets its name only when it is complete, so an interrupted export cannot be mistaken for a backup.
    let mut builder = tempfile::Builder::new();
    builder.prefix("incomplete-export-").permissions(Permissions::from_mode(0o700));
    let staging = builder.tempdir_in(destination.with_file_name("")).with_context(write_error)?;
    source
        .copy(vm, &files, async |file, offset, bytes| {
            let path = staging.path().join(&file.name);
            let output = fs::OpenOptions::new().write(true).create(true).truncate(false).open(path);
            let result = output.and_then(|output| match &bytes[..] {
                [] => output.set_len(offset).and_then(|()| output.sync_all()),
                bytes => output.write_all_at(bytes, offset),
            });
            result.with_context(write_error)
        })
        .await?;
    rename_durably(staging.path(), &destination)?;
    println!("{vm}: exported the disk to {}", args.directory.display());
    Ok(ExitCode::SUCCESS)
}

pub async fn import(args: Import) -> Result<ExitCode> {
    let cluster = args.cluster.open()?;
    let vm = cluster.file.require_vm(&args.vm)?;
    send_disk(&cluster, vm, &Source::Directory(&args.directory)).await?;
    println!("{}: imported the disk on {}", vm.name, vm.host);
    Ok(ExitCode::SUCCESS)
}

pub async fn move_disk(args: Move) -> Result<ExitCode> {
    let cluster = args.cluster.open()?;
    let vm = cluster.file.require_vm(&args.vm)?;
    let (name, destination) = (&vm.name, &vm.host);
    let origin = match args.from {
        Some(origin) => origin,
        None => find_disk_host(&cluster, name, Some(destination), "--from").await?,
    };
    ensure!(origin != *destination, "{origin} is the host of {name}; set its `host` to the destination first");
    // While the old host has the VM in its config or is shutting it down, the disk may still change.
    let statuses = connect_agent(&cluster, &origin).await?.machines().await.map_err(from_agent_error)?;
    if let Some(status) = statuses.iter().find(|status| status.name == name.as_str()) {
        anyhow::bail!(
            "{origin} still manages {name}, which is {}; run `outboard config apply`, and wait until the VM has stopped",
            status.state
        );
    }
    transfer_disk(&cluster, vm, &origin).await.map(|()| ExitCode::SUCCESS)
}

/// Moves the disk of `vm` from `origin`, which must no longer manage it, to the VM's host.
pub async fn transfer_disk(cluster: &Cluster, vm: &Vm, origin: &Name) -> Result<()> {
    let (name, destination, storage) = (&vm.name, &vm.host, connect_storage(cluster, origin).await?);
    send_disk(cluster, vm, &Source::Host { storage: &storage, vm: name }).await?;
    storage.delete_disk(name.to_string()).await.map_err(from_agent_error).with_context(|| {
        format!("{destination} has the disk, but the original remains; run `outboard vm delete {name} --host {origin}`")
    })?;
    println!("{name}: moved the disk from {origin} to {destination}");
    Ok(())
}

/// Copies a disk to the host of `vm`. Returns once the disk is verified and on stable storage.
async fn send_disk(cluster: &Cluster, vm: &Vm, source: &Source<'_>) -> Result<()> {
    let (files, storage) = (source.list_files().await?, connect_storage(cluster, &vm.host).await?);
    // The VM starts as soon as it has a disk, so it needs its secrets first.
    provision_vm(cluster, &connect_agent(cluster, &vm.host).await?, vm).await?;
    let id = storage.begin_import(vm.name.to_string(), files.clone()).await.map_err(from_agent_error)?;
    source
        .copy(&vm.name, &files, async |file, offset, bytes| {
            storage.write_import(id, file.name.clone(), offset, Bytes(bytes)).await.map_err(from_agent_error)
        })
        .await?;
    storage.finish_import(id).await.map_err(from_agent_error)
}

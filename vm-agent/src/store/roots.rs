//! The file systems that hold the store: the data disk, if the host has one, and the state partition.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, bail};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use outboard_appliance::paths::{STATE_DIR, STATE_FAULT};
use outboard_config::Name;
use outboard_dbus::vm_storage::file_system;

use super::data_disk::mount_data_disk;
use super::images::Images;
use super::vm_directory::VmDirectory;
use crate::util::{ignore_not_found, list_names};

/// The suffix is the version of the layout inside the directory.
const ROOT_NAME: &str = "vms.1";

/// The store's top directory on one file system.
#[derive(Clone)]
pub struct Root {
    pub path: PathBuf,
    /// One of the constants in [`file_system`].
    pub file_system: &'static str,
}

impl Root {
    pub fn on_state_partition() -> Self {
        Self { path: Path::new(STATE_DIR).join(ROOT_NAME), file_system: file_system::STATE_PARTITION }
    }

    pub fn images(&self) -> Images {
        Images(self.path.join("images"))
    }

    pub fn imports_path(&self) -> PathBuf {
        self.path.join("imports")
    }

    pub fn vms_path(&self) -> PathBuf {
        self.path.join("vms")
    }

    pub fn vm_directory(&self, vm: &Name) -> VmDirectory {
        VmDirectory(self.vms_path().join(vm.as_str()))
    }

    /// Lists the VMs that have a directory here, with or without a disk.
    pub fn list_vms(&self) -> Result<Vec<Name>> {
        list_names(&self.vms_path())
    }

    /// Creates the root, and removes the unfinished transfers of an earlier agent.
    pub fn initialize(&self) -> Result<()> {
        self.images().initialize()?;
        let imports = self.imports_path();
        ignore_not_found(fs::remove_dir_all(&imports)).with_context(|| format!("cannot remove {}", imports.display()))
    }
}

/// Opens the store, and initializes each root the first time that this process uses it.
#[derive(Default)]
pub struct StoreOpener {
    initialized_roots: Mutex<Vec<PathBuf>>,
    metadata_lock: Arc<Mutex<()>>,
}

impl StoreOpener {
    /// Fails if `data_disk` is set and unusable, because its VMs would get new disks on any other file system.
    pub fn open(&self, data_disk: Option<&str>) -> Result<Store> {
        let mut initialized_roots = self.initialized_roots.lock().unwrap_or_else(PoisonError::into_inner);
        let state_fault = fs::read_to_string(STATE_FAULT).ok();
        let mut roots = Vec::new();
        if let Some(name) = data_disk {
            roots.push(Root { path: mount_data_disk(name)?.join(ROOT_NAME), file_system: file_system::DATA_DISK });
        }
        if statfs(STATE_DIR)?.filesystem_type() != TMPFS_MAGIC {
            roots.push(Root::on_state_partition());
        }
        match (roots.first(), &state_fault) {
            (None, Some(fault)) => bail!("the state partition is not mounted ({fault}); reboot the host"),
            (None, None) => {
                bail!("this host runs from memory, where a VM's disk would be lost; name a disk in its `data_disk`")
            }
            (Some(root), _) if !initialized_roots.contains(&root.path) => {
                root.initialize()?;
                initialized_roots.push(root.path.clone());
            }
            (Some(_), _) => {}
        }
        Ok(Store { roots, state_fault, metadata_lock: self.metadata_lock.clone() })
    }
}

#[derive(Clone)]
pub struct Store {
    /// Never empty. New images and disks are created in the first root.
    pub(super) roots: Vec<Root>,
    /// Why the state partition is not mounted, on a host that has one. It may hold disks that are not visible.
    pub(super) state_fault: Option<String>,
    pub(super) metadata_lock: Arc<Mutex<()>>,
}

impl Store {
    pub fn images(&self) -> Images {
        self.roots[0].images()
    }

    /// Returns the roots that hold a disk of `vm`. The VM uses the first.
    pub(super) fn find_roots_with_disk(&self, vm: &Name) -> Result<Vec<&Root>> {
        let mut roots = Vec::new();
        for root in &self.roots {
            if root.vm_directory(vm).has_disk()? {
                roots.push(root);
            }
        }
        Ok(roots)
    }

    /// Returns the root that holds the disk of `vm`, or in which a disk would be created. A VM that was created before
    /// the host had a data disk stays on the state partition.
    pub fn locate_root(&self, vm: &Name) -> Result<&Root> {
        Ok(self.find_roots_with_disk(vm)?.first().copied().unwrap_or(&self.roots[0]))
    }

    pub fn locate_vm(&self, vm: &Name) -> Result<VmDirectory> {
        Ok(self.locate_root(vm)?.vm_directory(vm))
    }

    /// Like [`Self::locate_vm`], but fails if `vm` has no disk.
    pub fn require_disk(&self, vm: &Name) -> Result<VmDirectory> {
        let root = self.find_roots_with_disk(vm)?.first().copied();
        let root =
            root.with_context(|| format!("the host has no disk of {vm}; `outboard vm disks` lists the disks"))?;
        Ok(root.vm_directory(vm))
    }

    /// Serializes updates of the ownership records and the location index.
    pub(super) fn lock_metadata(&self) -> MutexGuard<'_, ()> {
        self.metadata_lock.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

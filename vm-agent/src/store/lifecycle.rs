//! Tracks which VM each disk belongs to and where each VM's disk is, so that a VM never boots another VM's disk and
//! never silently gets a new disk in place of its own.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use outboard_config::Name;
use outboard_config::vm::Vm;
use serde::{Deserialize, Serialize};

use super::ownership::Ownership;
use super::roots::Store;
use crate::util::{read_json, write_json};

/// What `noded` reports about the config that the agent is applying.
#[derive(Clone, Copy, Debug, Default)]
pub struct ConfigStatus {
    /// `None` if unknown.
    pub number: Option<u64>,
    /// The config may still be rolled back, so it must not detach a disk permanently.
    pub is_provisional: bool,
}

/// Where this host has recorded that a VM's disk is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Location {
    Local,
    /// The cluster file last placed the VM on this other node.
    Node(Name),
    /// An admin has deleted the disk or asked for a new one.
    Discarded,
    /// The VM has no disk yet, and the config before the one that added it lacked it.
    New,
    /// The VM has no disk here, and may have run elsewhere under a config that this host missed.
    Unknown,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct LocationIndex {
    /// The number of the last recorded config, if known.
    config_number: Option<u64>,
    /// Has every VM of that config.
    locations: BTreeMap<Name, Location>,
}

/// Where a VM that has no disk on this host ran before.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum VmOrigin {
    New,
    Host(Name),
    Unknown,
}

/// What a VM needs before it can start.
#[derive(Debug, PartialEq, Eq)]
pub enum DiskRequirement {
    /// The disk exists, or an admin has asked for a new one.
    Ready,
    /// A disk may be created if no other host has one.
    NotOnOtherHosts(VmOrigin),
}

impl Store {
    /// The index is on the state partition if there is one, so that it outlasts a change of `data_disk`.
    fn index_path(&self) -> PathBuf {
        self.roots[self.roots.len() - 1].path.join("locations.json")
    }

    fn read_index(&self) -> Result<LocationIndex> {
        Ok(read_json(&self.index_path())?.unwrap_or_default())
    }

    fn set_location(&self, vm: &Name, location: Location) -> Result<()> {
        // An unreadable index is replaced, so that an admin's command can always recover from one.
        let mut index = self.read_index().unwrap_or_default();
        index.locations.insert(vm.clone(), location);
        write_json(&self.index_path(), &index)
    }

    /// Records a confirmed config, in which the cluster has `vms` and this host is `node`. Detaches the disks of VMs
    /// that have left this host, and removes their secrets.
    pub fn record_config(&self, vms: &[Vm], node: &Name, config_number: Option<u64>) -> Result<()> {
        let _lock = self.lock_metadata();
        // A failure for one VM must not keep the disks of the others attached.
        let mut result = Ok(());
        for root in &self.roots {
            for name in root.list_vms()? {
                let vm = vms.iter().find(|vm| vm.name == name && vm.host == *node);
                result = result.and(root.vm_directory(&name).update_ownership(vm, config_number));
            }
        }
        let (mut previous, mut index) = (self.read_index()?, LocationIndex { config_number, ..Default::default() });
        let is_next_config =
            previous.config_number.zip(config_number).is_some_and(|(old, new)| new.checked_sub(old) == Some(1));
        for vm in vms {
            let location = if vm.host != *node {
                Location::Node(vm.host.clone())
            } else if self.locate_vm(&vm.name)?.has_disk()? {
                Location::Local
            } else {
                match previous.locations.remove(&vm.name) {
                    // A missed config may have placed the VM on another host.
                    Some(Location::New) if !is_next_config && previous.config_number != config_number => {
                        Location::Unknown
                    }
                    Some(location) => location,
                    None if is_next_config => Location::New,
                    None => Location::Unknown,
                }
            };
            index.locations.insert(vm.name.clone(), location);
        }
        result.and(write_json(&self.index_path(), &index))
    }

    /// Fails if starting `vm` would boot another VM's disk, or would replace a local disk that is not visible now.
    pub fn check_disk(&self, vm: &Vm, config: ConfigStatus) -> Result<DiskRequirement> {
        let (_lock, name) = (self.lock_metadata(), &vm.name);
        let directory = self.locate_vm(name)?;
        if directory.has_disk()? {
            ensure!(
                Ownership::derive(directory.read_ownership()?.as_ref(), Some(vm), config.number) != Ownership::Detached,
                "the host has the disk of an earlier VM named {name}; to boot that disk, run `outboard vm start \
                 --reuse-disk {name}`, or to replace it with a new one, run `outboard vm reset {name}`"
            );
            return Ok(DiskRequirement::Ready);
        }
        match self.read_index()?.locations.remove(name) {
            Some(Location::Discarded) => Ok(DiskRequirement::Ready),
            location => {
                self.check_no_hidden_disk(name, location.as_ref())?;
                Ok(DiskRequirement::NotOnOtherHosts(match location {
                    Some(Location::Node(node)) => VmOrigin::Host(node),
                    Some(Location::New) => VmOrigin::New,
                    _ => VmOrigin::Unknown,
                }))
            }
        }
    }

    /// Returns whether this host has a disk of `vm`. Fails if it might have one that is not visible now.
    pub fn has_disk(&self, vm: &Name) -> Result<bool> {
        if self.locate_vm(vm)?.has_disk()? {
            return Ok(true);
        }
        self.check_no_hidden_disk(vm, self.read_index()?.locations.get(vm)).map(|()| false)
    }

    fn check_no_hidden_disk(&self, vm: &Name, location: Option<&Location>) -> Result<()> {
        let remedy = format!("or to start from a new disk, run `outboard vm reset {vm}`");
        if let Some(fault) = &self.state_fault {
            bail!(
                "the disk of {vm} may be on the state partition, which is not mounted ({fault}); reboot the host, {remedy}"
            );
        }
        ensure!(
            location != Some(&Location::Local),
            "the disk of {vm} is missing; restore the host's previous `data_disk` or run `outboard vm import`, {remedy}"
        );
        Ok(())
    }

    /// Creates the disk of `vm` if there is none, and grows it to the configured size. Call [`Self::check_disk`] first.
    pub fn prepare_disk(&self, vm: &Vm, config: ConfigStatus) -> Result<()> {
        let directory = self.locate_vm(&vm.name)?;
        if !directory.has_disk()? {
            // The record comes first, so that the new disk never appears with the record of a deleted one.
            directory.write_ownership(&Ownership::attached_to(vm, config.number))?;
            directory.create_disk(vm, &self.images())?;
            let _lock = self.lock_metadata();
            self.set_location(&vm.name, Location::Local)?;
        }
        directory.apply_disk_settings(vm)
    }

    /// Makes the existing disk with the name of `vm` belong to `vm`.
    pub fn attach_disk(&self, vm: &Vm, config: ConfigStatus) -> Result<()> {
        let _lock = self.lock_metadata();
        self.require_disk(&vm.name)?.write_ownership(&Ownership::attached_to(vm, config.number))?;
        self.set_location(&vm.name, Location::Local)
    }

    /// Deletes the disk that `vm` uses, with its snapshots and secrets. If `is_configured`, the VM may get a new disk.
    pub fn delete_disk(&self, vm: &Name, is_configured: bool) -> Result<()> {
        let _lock = self.lock_metadata();
        // The index is written last, because a full file system has no space for it until the disk is gone.
        self.require_disk(vm)?.delete()?;
        log::info!("deleted the disk of {vm}");
        if is_configured { self.set_location(vm, Location::Discarded) } else { Ok(()) }
    }

    /// Deletes the local disk of `vm`, if any, and allows a new one even if another host has the old one.
    pub fn reset_disk(&self, vm: &Vm) -> Result<()> {
        let (_lock, name) = (self.lock_metadata(), &vm.name);
        let roots = self.find_roots_with_disk(name)?;
        ensure!(roots.len() < 2, "the host has two disks of {name}; delete one with `outboard vm delete {name}`");
        // Without this check, a VM whose image has been deleted would be left with no disk at all.
        self.images().check_available(vm)?;
        if let Some(root) = roots.first() {
            root.vm_directory(name).delete_disk_files()?;
            log::info!("deleted the disk of {name}");
        }
        self.set_location(name, Location::Discarded)
    }
}

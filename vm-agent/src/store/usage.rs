//! Reports what the store holds and how much space it uses, and deletes images.

use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, ensure};
use outboard_config::vm::{ImageName, Vm};
use outboard_dbus::vm_storage::{DiskInfo, FileSystemInfo, ImageInfo, disk_state, file_system};

use super::header::ImageHeader;
use super::ownership::Ownership;
use super::roots::Store;
use super::space::{DiskSpace, STATE_RESERVE_BYTES};
use super::vm_directory::VmDirectory;
use crate::util::list_names;

impl Store {
    pub fn list_file_systems(&self) -> Result<Vec<FileSystemInfo>> {
        let mut file_systems = Vec::new();
        for root in &self.roots {
            // The root itself is created only when it is first used.
            let DiskSpace { total_bytes, free_bytes } = DiskSpace::measure(root.path.parent().unwrap_or(&root.path))?;
            let reserved_bytes = if root.file_system == file_system::STATE_PARTITION { STATE_RESERVE_BYTES } else { 0 };
            let available_bytes = free_bytes.saturating_sub(reserved_bytes);
            file_systems.push(FileSystemInfo { name: root.file_system.into(), total_bytes, available_bytes });
        }
        Ok(file_systems)
    }

    /// Lists every disk on this host. `vms` are the entries that the cluster file places here.
    pub fn list_disks(&self, vms: &[&Vm]) -> Result<Vec<DiskInfo>> {
        let mut disks = Vec::<DiskInfo>::new();
        for root in &self.roots {
            for name in root.list_vms()? {
                let directory = root.vm_directory(&name);
                if !directory.has_disk()? {
                    continue;
                }
                let mut disk =
                    DiskInfo { vm: name.to_string(), file_system: root.file_system.into(), ..DiskInfo::default() };
                let is_shadowed = disks.iter().any(|other| other.vm == disk.vm);
                let vm = vms.iter().copied().find(|vm| vm.name == name);
                // A damaged disk is still listed, so that it can be found and deleted.
                if let Err(error) = describe_disk(&mut disk, &directory, vm, is_shadowed) {
                    disk.problem = format!("{error:#}");
                }
                disks.push(disk);
            }
        }
        Ok(disks)
    }

    pub fn list_images(&self) -> Result<Vec<ImageInfo>> {
        let mut images = Vec::new();
        for root in &self.roots {
            for name in list_names::<ImageName>(&root.images().0)? {
                let metadata = root.images().0.join(name.as_str()).metadata()?;
                images.push(ImageInfo {
                    name: name.to_string(),
                    file_system: root.file_system.into(),
                    allocated_bytes: get_allocated_bytes(&metadata),
                    disk_count: u32::try_from(metadata.nlink().saturating_sub(1))?,
                });
            }
        }
        Ok(images)
    }

    /// Disks that are based on the image keep their own link to it, so its space is freed with the last of them.
    pub fn delete_image(&self, name: &ImageName) -> Result<()> {
        let mut paths: Vec<_> = self.roots.iter().map(|root| root.images().0.join(name.as_str())).collect();
        paths.retain(|path| path.exists());
        ensure!(!paths.is_empty(), "the host has no image {name}; `outboard image list` lists the images");
        paths.iter().try_for_each(fs::remove_file).with_context(|| format!("cannot delete the image {name}"))?;
        log::info!("deleted the image {name}");
        Ok(())
    }
}

fn get_allocated_bytes(metadata: &fs::Metadata) -> u64 {
    metadata.blocks() * 512
}

fn describe_disk(disk: &mut DiskInfo, directory: &VmDirectory, vm: Option<&Vm>, is_shadowed: bool) -> Result<()> {
    let name = disk.vm.clone();
    disk.allocated_bytes = get_allocated_bytes(&directory.disk_path().metadata()?);
    let is_detached = Ownership::derive(directory.read_ownership()?.as_ref(), vm, None) == Ownership::Detached;
    disk.state = match (is_shadowed, is_detached) {
        (true, _) => disk_state::SHADOWED,
        (false, true) => disk_state::DETACHED,
        (false, false) => disk_state::ATTACHED,
    }
    .into();
    disk.virtual_bytes = ImageHeader::read(&directory.disk_path())?.virtual_size;
    disk.problem = match vm {
        _ if is_shadowed => format!(
            "the host has a second disk of {name}, on the data disk, and uses that one; `outboard vm delete {name}` \
             deletes the disk in use and reveals this one"
        ),
        Some(_) if is_detached => format!(
            "the disk belongs to an earlier VM of this name; run `outboard vm start --reuse-disk {name}` or \
             `outboard vm reset {name}`"
        ),
        Some(vm) => directory.check_disk_size(vm)?.unwrap_or_default(),
        None => String::new(),
    };
    Ok(())
}

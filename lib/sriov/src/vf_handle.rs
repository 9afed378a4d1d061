//! Assigns one virtual function to a VM, and resets it afterwards.

use std::io;
use std::path::PathBuf;

use outboard_config::Name;
use outboard_config::fabric::{Medium, VfId};
use rtnetlink::sys::protocols::NETLINK_ROUTE;

use crate::error::FabricError;
use crate::inventory::PortInventory;
use crate::netlink::{self, VfSetting};
use crate::port::{Adapter, Port, VirtualFunction};
use crate::sysfs::{VFIO_DRIVER, claims_directory, list_directory, pci_directory, read_link_name};
use crate::system::{MODPROBE, System};

/// A VF with its port and adapter.
pub(crate) struct VfHandle<'a> {
    pub port: &'a Port,
    pub adapter: &'a Adapter,
    pub function: &'a VirtualFunction,
}

impl<'a> VfHandle<'a> {
    fn iter_adapter(port: &'a Port, adapter: &'a Adapter) -> impl Iterator<Item = Self> {
        adapter.vfs.iter().map(move |function| Self { port, adapter, function })
    }

    pub fn iter_free(port: &'a Port, adapter: &'a Adapter) -> impl Iterator<Item = Self> {
        Self::iter_adapter(port, adapter).filter(|handle| handle.adapter.iommu && !handle.function.is_in_use())
    }

    pub fn iter_all(inventory: &'a PortInventory) -> impl Iterator<Item = Self> {
        inventory.iter().filter_map(|port| Some(Self::iter_adapter(port, port.adapter.as_ref()?))).flatten()
    }

    /// Finds the VF that `vm` has claimed, even if its port no longer carries the fabric.
    pub fn find_claimed(inventory: &'a PortInventory, vm: &Name) -> Option<Self> {
        Self::iter_all(inventory).find(|handle| handle.function.vm.as_ref() == Some(vm))
    }

    fn sysfs_directory(&self, system: &dyn System) -> PathBuf {
        pci_directory(system.root(), &self.function.pci)
    }

    /// Returns an error if another device in this VF's IOMMU group is in use, because a VM gets the whole group.
    pub fn find_iommu_conflict(&self, system: &dyn System) -> Option<FabricError> {
        let is_in_use = |pci: &String| {
            let driver = read_link_name(pci_directory(system.root(), pci).join("driver"));
            let is_harmless =
                driver.is_none_or(|driver| [VFIO_DRIVER, "pci-stub", "pcieport"].contains(&driver.as_str()));
            *pci != self.function.pci && (!is_harmless || claims_directory(system.root()).join(pci).exists())
        };
        let other =
            list_directory(self.sysfs_directory(system).join("iommu_group/devices")).into_iter().find(is_in_use)?;
        Some(FabricError::SharedGroup { pci: self.function.pci.clone(), other })
    }

    pub fn assign(&self, system: &dyn System, id: VfId, vlan: Option<u16>) -> Result<(), FabricError> {
        let (pci, directory, driver) =
            (&self.function.pci, self.sysfs_directory(system), self.function.driver.as_deref());
        if let Some(driver) = driver.filter(|&driver| driver != VFIO_DRIVER) {
            system
                .write_sysfs(&directory.join("driver/unbind"), pci)
                .map_err(FabricError::from_io(format!("unbind {pci} from {driver}")))?;
        }
        let ethernet_settings = [VfSetting::Vlan(vlan.unwrap_or(0)), VfSetting::SpoofCheck, VfSetting::Untrusted];
        let ethernet_settings = ethernet_settings.into_iter().filter(|_| self.port.medium == Medium::Ethernet);
        self.apply_settings(system, id, ethernet_settings.chain([VfSetting::Link(true)]))?;
        let bind = || {
            let bus = system.root().join("sys/bus/pci");
            if !bus.join("drivers").join(VFIO_DRIVER).exists() {
                system.run_command(&[MODPROBE, VFIO_DRIVER])?;
            }
            system.write_sysfs(&directory.join("driver_override"), VFIO_DRIVER)?;
            // Unlike `drivers_probe`, this reports a driver's refusal.
            system.write_sysfs(&bus.join("drivers").join(VFIO_DRIVER).join("bind"), pci)
        };
        if driver == Some(VFIO_DRIVER) {
            Ok(())
        } else {
            bind().map_err(FabricError::from_io(format!("bind {pci} to {VFIO_DRIVER}")))
        }
    }

    /// Replaces the VM's MAC address or GUID with `unassigned_id` and disables the link. The VF stays bound to VFIO,
    /// which has reset it.
    pub fn reset(&self, system: &dyn System, unassigned_id: VfId) -> Result<(), FabricError> {
        self.apply_settings(system, unassigned_id, [VfSetting::Link(false)])
    }

    fn apply_settings(
        &self,
        system: &dyn System,
        id: VfId,
        extra_settings: impl IntoIterator<Item = VfSetting>,
    ) -> Result<(), FabricError> {
        let Self { port, adapter, function } = self;
        let to_error = |property| {
            FabricError::from_io(format!("set the {property} of virtual function {} of {}", function.pci, port.name))
        };
        if let (VfId::Guid(guid), Some(rdma), true) = (id, &port.rdma, adapter.is_mlx4()) {
            // Entry 0 belongs to the port. mlx4 VFs have no link state and no settable node GUID.
            let entry = format!("{}/iov/ports/{}/admin_guids/{}", rdma.device, port.number, function.number + 1);
            let path = system.root().join("sys/class/infiniband").join(entry);
            return system
                .write_sysfs(&path, &format!("{:x}", u64::from_be_bytes(guid.0)))
                .map_err(to_error("port GUID"));
        }
        for setting in VfSetting::for_identity(id).into_iter().chain(extra_settings) {
            match system.send_netlink(NETLINK_ROUTE, &netlink::encode_set_vf(port.index, function.number, setting)) {
                Err(error) if setting.is_optional() && error.kind() == io::ErrorKind::Unsupported => {}
                result => result.map_err(to_error(setting.name()))?,
            }
        }
        Ok(())
    }
}

//! A sysfs tree with GPUs and InfiniBand adapters.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use tempfile::TempDir;

pub struct SysfsModel(TempDir);

impl SysfsModel {
    /// Two NUMA nodes with two PCIe switches each. Each switch has two GPUs and two adapters, `mlx5_N` with `ibN`.
    pub fn with_eight_gpus() -> Self {
        let model = Self(TempDir::new().unwrap());
        for index in 0..8 {
            let (switch, numa_node) = (index / 2, index / 4);
            let add_below_switch = |slot: u8, address: &str| {
                let bridges = format!("0000:00:0{switch}.0/0000:4{switch}:00.0/0000:5{switch}:0{slot}.0");
                model.add_pci_device(&format!("{bridges}/{address}"), numa_node);
            };
            add_below_switch(index % 2, &Self::format_gpu_address(index));
            add_below_switch(index % 2 + 2, &Self::format_adapter_address(index));
            model.add_rdma_device(&format!("mlx5_{index}"), index);
        }
        model
    }

    /// The same as the address of the simulated GPU `index`.
    pub fn format_gpu_address(index: u8) -> String {
        format!("0000:{:02x}:00.0", 0x18 + index)
    }

    pub fn format_adapter_address(index: u8) -> String {
        format!("0000:3{index}:00.0")
    }

    /// The directory that contains `sys`.
    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn write_file(&self, path: impl AsRef<Path>, contents: impl AsRef<[u8]>) {
        let path = self.root().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    pub fn set_pci_attribute(&self, address: &str, name: &str, value: &str) {
        self.write_file(format!("sys/bus/pci/devices/{address}/{name}"), format!("{value}\n"));
    }

    pub fn set_port_attribute(&self, device: &str, name: &str, value: &str) {
        self.write_file(format!("sys/class/infiniband/{device}/ports/1/{name}"), format!("{value}\n"));
    }

    /// Gives the bridge at `address` the capabilities AER and ACS, with the control bits that Linux sets for an IOMMU.
    pub fn enable_acs_redirect(&self, address: &str) {
        let mut config = [0; 4096];
        config[0x100..0x104].copy_from_slice(&[0x01, 0, 0x81, 0x14]);
        config[0x148..0x150].copy_from_slice(&[0x0d, 0, 0x01, 0, 0x5f, 0, 0x1d, 0]);
        self.write_file(format!("sys/bus/pci/devices/{address}/config"), config);
    }

    /// Adds the RDMA device `name` on the adapter `index`.
    pub fn add_rdma_device(&self, name: &str, index: u8) {
        let address = Self::format_adapter_address(index);
        self.set_pci_attribute(&address, &format!("net/ib{index}/dev_port"), "0");
        self.create_link(
            &format!("sys/class/infiniband/{name}/device"),
            &Path::new("../../../bus/pci/devices").join(address),
        );
        let gid = format!("fe80:0000:0000:0000:0002:c903:0000:003{index}");
        let attributes = [("state", "4: ACTIVE"), ("rate", "400 Gb/sec (4X NDR)"), ("link_layer", "InfiniBand")];
        for (attribute, value) in attributes.into_iter().chain([("cap_mask", "0xa751e848"), ("gids/0", &gid)]) {
            self.set_port_attribute(name, attribute, value);
        }
    }

    /// The target is relative, so that the tree also works when it is mounted on `/sys`.
    fn create_link(&self, path: &str, target: &Path) {
        let path = self.root().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let _ = fs::remove_file(&path);
        symlink(target, path).unwrap();
    }

    /// Adds each device of `path`, which lists PCI addresses from the root port down.
    fn add_pci_device(&self, path: &str, numa_node: u8) {
        let mut directory = PathBuf::from("devices/pci0000:00");
        for address in path.split('/') {
            directory.push(address);
            self.write_file(Path::new("sys").join(&directory).join("vendor"), "0x10de\n");
            self.create_link(&format!("sys/bus/pci/devices/{address}"), &Path::new("../../..").join(&directory));
            self.set_pci_attribute(address, "numa_node", &numa_node.to_string());
            self.set_pci_attribute(address, "local_cpulist", ["0-7", "8-15"][usize::from(numa_node)]);
            for prefix in ["current", "max"] {
                self.set_pci_attribute(address, &format!("{prefix}_link_width"), "16");
                self.set_pci_attribute(address, &format!("{prefix}_link_speed"), "32.0 GT/s PCIe");
            }
        }
    }
}

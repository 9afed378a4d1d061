//! The state of the mock machine, with a sysfs tree in a temporary directory.

use std::collections::BTreeMap;
use std::fs;
use std::net::IpAddr;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use tempfile::TempDir;

use crate::sysfs::{pci_directory, read_value};

/// An adapter with one port.
#[derive(Clone, Copy)]
pub struct Card {
    pub name: &'static str,
    /// The PCI bus number, which is also the interface index.
    pub bus: u8,
    pub driver: &'static str,
    pub infiniband: bool,
    pub max_vfs: usize,
    pub speed: u32,
}

pub const MLX5: Card =
    Card { name: "ib0", bus: 0x3b, driver: "mlx5_core", infiniband: true, max_vfs: 127, speed: 200_000 };
pub const MLX4: Card = Card { driver: "mlx4_core", max_vfs: 126, speed: 56_000, ..MLX5 };
pub const ROCE: Card = Card { name: "eth2", bus: 0x5e, infiniband: false, speed: 100_000, ..MLX5 };
pub const IGB: Card = Card { name: "eth0", bus: 1, driver: "igb", infiniband: false, max_vfs: 7, speed: 1000 };

/// The adapter's settings for one VF.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Registers {
    pub mac: [u8; 6],
    pub node_guid: u64,
    pub port_guid: u64,
    pub vlan: u32,
    pub spoof_check: bool,
    pub is_trusted: bool,
    /// `IFLA_VF_LINK_STATE_AUTO` is 0 and `DISABLE` 2.
    pub link: Option<u32>,
}

#[derive(Default)]
pub struct State {
    pub(super) cards: Vec<Card>,
    /// Keyed by PCI bus and VF number.
    pub vfs: BTreeMap<(u8, u32), Registers>,
    pub addresses: Vec<(String, IpAddr)>,
    /// The addresses of other machines, each with the interface on which it answers.
    pub neighbors: Vec<(&'static str, IpAddr)>,
    /// Every operation that the kernel was asked to perform.
    pub log: Vec<String>,
    pub slept: Duration,
    /// An interface that gets its carrier once `slept` reaches the duration.
    pub slow_link: Option<(&'static str, Duration)>,
}

pub struct Machine {
    pub(super) directory: TempDir,
    state: Mutex<State>,
}

impl Card {
    pub fn pci_address(self) -> String {
        format!("0000:{:02x}:00.0", self.bus)
    }

    pub fn vf_address(self, number: u32) -> String {
        format!("0000:{:02x}:{:02x}.{}", self.bus, (number + 2) / 8, (number + 2) % 8)
    }

    pub fn rdma_device_name(self) -> String {
        format!("{}_{}", &self.driver[..3], self.bus)
    }
}

pub(super) fn write_attributes(directory: &Path, files: &[(&str, &dyn ToString)]) {
    for (name, value) in files {
        fs::create_dir_all(directory.join(name).parent().unwrap()).unwrap();
        fs::write(directory.join(name), value.to_string() + "\n").unwrap();
    }
}

fn create_symlink(from: PathBuf, to: &Path) {
    [from.parent().unwrap(), to].iter().for_each(|directory| fs::create_dir_all(directory).unwrap());
    let _ = fs::remove_file(&from);
    symlink(to, from).unwrap();
}

impl Machine {
    pub fn new(cards: &[Card]) -> Self {
        let machine = Self { directory: TempDir::new().unwrap(), state: Mutex::default() };
        cards.iter().for_each(|&card| machine.add_card(card));
        machine
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn sysfs_path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.directory.path().join("sys").join(path)
    }

    pub fn pci_path(&self, pci: &str) -> PathBuf {
        pci_directory(self.directory.path(), pci)
    }

    pub fn write_attribute(&self, directory: PathBuf, file: &str, value: impl ToString) {
        write_attributes(&directory, &[(file, &value)]);
    }

    pub fn join_iommu_group(&self, pci: &str, group: &str) {
        let group = self.sysfs_path("kernel/iommu_groups").join(group);
        create_symlink(self.pci_path(pci).join("iommu_group"), &group);
        create_symlink(group.join("devices").join(pci), &self.pci_path(pci));
    }

    pub fn bind(&self, pci: &str, driver: &str) {
        create_symlink(self.pci_path(pci).join("driver"), &self.sysfs_path("bus/pci/drivers").join(driver));
    }

    fn add_function(&self, pci: &str, vendor: &str) -> PathBuf {
        let directory = self.sysfs_path("devices/pci0000:00").join(pci);
        create_symlink(self.pci_path(pci), &directory);
        create_symlink(directory.join("subsystem"), &self.sysfs_path("bus/pci"));
        write_attributes(
            &directory,
            &[("vendor", &vendor), ("numa_node", &1), ("enable", &0), ("driver_override", &"(null)")],
        );
        self.join_iommu_group(pci, pci);
        directory
    }

    fn add_interface(&self, function: &Path, card: Card, name: &str, index: u32, id: u8) {
        let directory = function.join("net").join(name);
        create_symlink(self.sysfs_path("class/net").join(name), &directory);
        create_symlink(directory.join("device"), function);
        let guid = if id == 0 { ["00"; 8].join(":") } else { format!("b8:59:9f:03:00:d4:00:{id:02x}") };
        let (kind, mtu, address) = match card.infiniband {
            true => (32, 2044, format!("00:00:10:29:fe:80:00:00:00:00:00:00:{guid}")),
            false => (1, 1500, format!("b8:59:9f:d4:00:{id:02x}")),
        };
        write_attributes(
            &directory,
            &[("type", &kind), ("mtu", &mtu), ("address", &address), ("ifindex", &index), ("iflink", &index)],
        );
        write_attributes(
            &directory,
            &[("flags", &"0x1003"), ("carrier", &1), ("speed", &card.speed), ("dev_port", &0)],
        );
    }

    fn add_card(&self, card: Card) {
        let connectx = card.driver.starts_with("mlx");
        let directory = self.add_function(&card.pci_address(), if connectx { "0x15b3" } else { "0x8086" });
        self.bind(&card.pci_address(), card.driver);
        self.add_interface(&directory, card, card.name, card.bus.into(), card.bus);
        if card.max_vfs > 0 {
            write_attributes(
                &directory,
                &[("sriov_totalvfs", &card.max_vfs), ("sriov_numvfs", &0), ("sriov_drivers_autoprobe", &1)],
            );
        }
        if connectx {
            let rdma = directory.join("infiniband").join(card.rdma_device_name());
            create_symlink(self.sysfs_path("class/infiniband").join(card.rdma_device_name()), &rdma);
            write_attributes(&rdma, &[("ports/1/state", &"4: ACTIVE"), ("ports/1/pkeys/0", &"0xffff")]);
        }
        if card.driver == MLX4.driver {
            write_attributes(
                &self.sysfs_path("module"),
                &[("mlx4_core/parameters/num_vfs", &"0,0,0"), ("mlx4_ib/refcnt", &0)],
            );
        }
        self.state().cards.push(card);
    }

    /// Replaces the VFs of `card`. New VFs have no GUID, and bind to the host's driver if autoprobe is on.
    pub fn create_vfs(&self, card: Card, count: u32) {
        let adapter = self.pci_path(&card.pci_address());
        for number in (0..).take_while(|&number| self.state().vfs.remove(&(card.bus, number)).is_some()) {
            fs::remove_file(adapter.join(format!("virtfn{number}"))).unwrap();
            fs::remove_dir_all(self.pci_path(&card.vf_address(number)).canonicalize().unwrap()).unwrap();
        }
        for number in 0..count {
            let directory = self.add_function(&card.vf_address(number), "0x15b3");
            create_symlink(adapter.join(format!("virtfn{number}")), &directory);
            create_symlink(directory.join("physfn"), &adapter);
            if card.driver == MLX4.driver {
                self.write_attribute(
                    adapter.join("infiniband").join(card.rdma_device_name()),
                    &format!("iov/ports/1/admin_guids/{}", number + 1),
                    0,
                );
            } else if read_value(adapter.join("sriov_drivers_autoprobe")) == Some(1) {
                self.bind(&card.vf_address(number), card.driver);
                self.add_interface(&directory, card, &format!("{}v{number}", card.name), 1000 + number, 0);
            }
            self.state().vfs.insert((card.bus, number), Registers::default());
        }
        self.write_attribute(adapter, "sriov_numvfs", count);
    }
}

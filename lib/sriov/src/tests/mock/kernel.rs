//! The kernel's behavior on the mock machine.
//!
//! Netlink requests are parsed at the offsets of the kernel's own structures, independently of the crate that wrote
//! them.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use nix::errno::Errno;

use super::machine::{Card, IGB, MLX4, MLX5, Machine, write_attributes};
use crate::sysfs::{list_directory, read_link_name, read_text, read_value};
use crate::system::System;

/// Returns each attribute's payload by its type.
fn parse_attributes(mut bytes: &[u8]) -> BTreeMap<u16, &[u8]> {
    let mut attributes = BTreeMap::new();
    while let [a, b, c, d, ..] = *bytes {
        let length = usize::from(u16::from_ne_bytes([a, b]));
        attributes.insert(u16::from_ne_bytes([c, d]) & 0x3fff, &bytes[4..length]);
        bytes = &bytes[length.next_multiple_of(4)..];
    }
    attributes
}

fn read_u32(bytes: &[u8], offset: usize) -> u32 {
    u32::from_ne_bytes(bytes[offset..offset + 4].try_into().unwrap())
}

impl Machine {
    fn find_card(&self, predicate: impl Fn(&Card) -> bool) -> Card {
        self.state().cards.iter().copied().find(predicate).unwrap()
    }

    /// `sriov_numvfs_store` in drivers/pci/iov.c.
    fn set_count(&self, card: Card, count: u32) -> Result<(), Errno> {
        let present: u32 = read_value(self.pci_path(&card.pci_address()).join("sriov_numvfs")).unwrap();
        match count {
            _ if count as usize > card.max_vfs => Err(Errno::ERANGE),
            _ if count == present => Ok(()),
            _ if card.driver == MLX4.driver => Err(Errno::ENOENT),
            1.. if present > 0 => Err(Errno::EBUSY),
            _ => {
                self.create_vfs(card, count);
                Ok(())
            }
        }
    }

    /// `do_setvfinfo` in net/core/rtnetlink.c. Every structure begins with the function's number.
    fn set_vf(&self, card: Card, info: &BTreeMap<u16, &[u8]>) -> Result<(), Errno> {
        let mut state = self.state();
        for (kind, bytes) in info {
            let vf = state.vfs.get_mut(&(card.bus, read_u32(bytes, 0))).ok_or(Errno::EINVAL)?;
            let guid = || u64::from_ne_bytes(bytes[8..].try_into().unwrap());
            let has_guids = card.infiniband && card.driver == MLX5.driver;
            match (kind, bytes.len()) {
                (1, 36) if !card.infiniband => vf.mac.copy_from_slice(&bytes[4..10]),
                (2, 12) if !card.infiniband => vf.vlan = read_u32(bytes, 4),
                (4, 8) if !card.infiniband => vf.spoof_check = read_u32(bytes, 4) == 1,
                (5, 8) if card.driver != IGB.driver => vf.link = Some(read_u32(bytes, 4)),
                (9, 8) if !card.infiniband && card.driver != IGB.driver => vf.is_trusted = read_u32(bytes, 4) == 1,
                (10, 16) if has_guids => {
                    vf.node_guid = guid();
                    break;
                }
                (11, 16) if has_guids => vf.port_guid = guid(),
                _ => return Err(Errno::EOPNOTSUPP),
            }
        }
        Ok(())
    }
}

impl System for Machine {
    fn root(&self) -> &Path {
        self.directory.path()
    }

    fn list_addresses(&self) -> Vec<(String, IpAddr)> {
        self.state().addresses.clone()
    }

    fn has_neighbor(&self, interface: &str, targets: &[std::net::Ipv6Addr]) -> bool {
        self.state().neighbors.iter().any(|(name, ip)| *name == interface && targets.iter().any(|target| ip == target))
    }

    fn write_sysfs(&self, path: &Path, value: &str) -> io::Result<()> {
        let (directory, file) = (path.parent().unwrap(), path.file_name().unwrap().to_str().unwrap());
        self.state().log.push(format!("{file}={value}"));
        match file {
            "sriov_numvfs" => {
                self.set_count(self.find_card(|card| directory.ends_with(card.pci_address())), value.parse().unwrap())?
            }
            "unbind" => {
                fs::remove_file(self.pci_path(value).join("driver"))?;
                fs::remove_dir_all(self.pci_path(value).join("net"))?;
            }
            "bind" if !directory.exists() => Err(Errno::ENOENT)?,
            "bind" if read_link_name(self.pci_path(value).join("driver")).is_some() => Err(Errno::EBUSY)?,
            "bind" if read_text(self.pci_path(value).join("driver_override")).unwrap() != "vfio-pci" => {
                Err(Errno::ENODEV)?
            }
            "bind" => self.bind(value, "vfio-pci"),
            _ if path.exists() => fs::write(path, value)?,
            _ => Err(Errno::ENOENT)?,
        }
        Ok(())
    }

    fn send_netlink(&self, protocol: isize, message: &[u8]) -> io::Result<()> {
        let read_u16 = |offset: usize| u16::from_ne_bytes([message[offset], message[offset + 1]]);
        // nlmsghdr: the length, the type, and NLM_F_REQUEST with NLM_F_ACK.
        assert_eq!((read_u32(message, 0) as usize, read_u16(6)), (message.len(), 1 | 4));
        self.state().log.push("netlink".into());
        if (protocol, read_u16(4)) == (20, 5 << 10 | 3) {
            let attributes = parse_attributes(&message[16..]);
            let [device, interface, kind] =
                [2, 51, 65].map(|kind| str::from_utf8(attributes[&kind]).unwrap().strip_suffix('\0').unwrap());
            assert!(kind == "rxe" && list_directory(self.sysfs_path("class/net")).contains(&interface.into()));
            write_attributes(
                &self.sysfs_path("class/infiniband").join(device),
                &[("parent", &interface), ("ports/1/state", &"4: ACTIVE")],
            );
            return Ok(());
        }
        // RTM_SETLINK, and an ifinfomsg with the index, the flags and which of them change.
        assert_eq!((protocol, read_u16(4)), (0, 19));
        let card = self.find_card(|card| read_u32(message, 20) == u32::from(card.bus));
        if read_u32(message, 24) & read_u32(message, 28) & 1 == 1 {
            self.write_attribute(self.sysfs_path("class/net").join(card.name), "flags", "0x1003");
        }
        // IFLA_VFINFO_LIST, and IFLA_VF_INFO in it.
        let list = parse_attributes(&message[32..]).get(&22).map(|list| parse_attributes(parse_attributes(list)[&1]));
        Ok(list.map_or(Ok(()), |info| self.set_vf(card, &info))?)
    }

    fn run_command(&self, command: &[&str]) -> io::Result<()> {
        self.state().log.push(command.join(" "));
        match command[1..] {
            ["vfio-pci"] => fs::create_dir_all(self.sysfs_path("bus/pci/drivers/vfio-pci"))?,
            ["mlx4_core", parameter, _] => {
                let count = parameter.strip_prefix("num_vfs=").unwrap();
                self.write_attribute(self.sysfs_path("module"), "mlx4_core/parameters/num_vfs", count);
                self.create_vfs(self.find_card(|card| card.driver == MLX4.driver), count.parse().unwrap());
            }
            _ => {}
        }
        Ok(())
    }

    fn unload_module(&self, module: &str) -> io::Result<()> {
        self.state().log.push(format!("unload {module}"));
        Ok(())
    }

    fn sleep(&self, time: Duration) {
        let mut state = self.state();
        state.slept += time;
        if let Some((name, _)) = state.slow_link.filter(|(_, after)| *after <= state.slept) {
            self.write_attribute(self.sysfs_path("class/net").join(name), "carrier", 1);
        }
    }
}

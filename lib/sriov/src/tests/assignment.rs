//! Assignment of VFs to VMs.

use std::collections::HashSet;
use std::fs;

use outboard_config::fabric::VfId;
use outboard_config::{Guid, Mac};

use super::fixture::{GUID, Host, MAC, assert_errors, claim_vf, parse_name};
use super::mock::machine::{IGB, MLX5, ROCE, Registers};
use crate::pool::Vf;

#[test]
fn mlx5_default_setup_is_idempotent() {
    let host = Host::new(&[IGB, MLX5]);
    host.set_interface_attribute("ib0", "flags", "0x1002");
    let pool = host.create_pool("", "");
    assert_errors(pool.prepare(), &[]);
    assert_eq!(host.take_log(), ["netlink", "sriov_drivers_autoprobe=0", "sriov_numvfs=16"]);

    let vf = claim_vf(&pool, "trainer");
    assert_eq!((vf.pci.as_str(), vf.numa_node, vf.mtu, vf.soft_roce), ("0000:3b:00.2", Some(1), 2044, false));
    assert_eq!(vf.id, VfId::Guid(Guid(GUID.to_be_bytes())));
    assert_eq!(vf.address.to_string(), "fd12:6596:191d:0:8ae5:a573:20e:e40d/64");
    let expected = Registers { node_guid: GUID, port_guid: GUID, link: Some(0), ..Registers::default() };
    assert_eq!(host.get_registers(MLX5, 0), expected);
    assert_eq!(host.take_log()[3..], ["/sbin/modprobe vfio-pci", "driver_override=vfio-pci", "bind=0000:3b:00.2"]);

    let restarted = host.create_pool("", "");
    assert_errors(restarted.prepare(), &[]);
    assert_eq!(claim_vf(&restarted, "trainer"), vf);
    assert_errors(restarted.diagnose(), &[]);
    assert_eq!(host.take_log(), [""; 0]);

    host.0.create_vfs(MLX5, 16);
    assert_eq!((claim_vf(&restarted, "trainer"), host.get_registers(MLX5, 0)), (vf.clone(), expected));

    restarted.release(&parse_name("trainer")).unwrap();
    let released = host.get_registers(MLX5, 0);
    assert!(
        ![0, GUID].contains(&released.port_guid)
            && released.node_guid == released.port_guid
            && released.link == Some(2)
    );
    assert_eq!(claim_vf(&restarted, "other").pci, vf.pci);
    assert_eq!(claim_vf(&restarted, "trainer"), Vf { pci: MLX5.vf_address(1), ..vf });
    restarted.release(&parse_name("unknown")).unwrap();
}

#[test]
fn only_unused_existing_vfs_are_assigned() {
    let host = Host::new(&[MLX5]);
    host.0.create_vfs(MLX5, 4);
    // The host has an address on VF 0, a container has VF 1, and a libvirt VM has VF 2.
    host.add_address("ib0v0", "10.0.0.5");
    fs::remove_dir_all(host.0.pci_path(&MLX5.vf_address(1)).join("net/ib0v1")).unwrap();
    host.0.bind(&MLX5.vf_address(2), "vfio-pci");
    host.0.write_attribute(host.0.pci_path(&MLX5.vf_address(2)), "enable", 1);
    host.add_address("ib0v3", "fe80::1");

    let pool = host.create_pool("", "");
    assert_eq!(pool.scan_ports().iter().map(|port| &port.name).collect::<Vec<_>>(), ["ib0"]);
    assert_errors(host.create_pool("", "vfs = 8").prepare(), &["would destroy 0000:3b:00.2"]);
    assert_errors(pool.prepare(), &[]);
    assert_eq!(host.take_log(), [""; 0]);
    assert_eq!(claim_vf(&pool, "trainer").pci, MLX5.vf_address(3));
    assert_eq!(host.take_log()[0], "unbind=0000:3b:00.5");
    assert_eq!([0, 1, 2, 3].map(|number| host.get_registers(MLX5, number).port_guid), [0, 0, 0, GUID]);
    assert_errors(pool.claim(&parse_name("fifth")).err(), &["no virtual function is free for fifth"]);
}

#[test]
fn concurrent_claims_get_distinct_vfs() {
    let host = Host::new(&[MLX5]);
    let pool = host.create_pool("", "vfs = 127");
    std::thread::scope(|scope| {
        for thread in 0..4 {
            let pool = &pool;
            scope.spawn(move || (thread..127).step_by(4).for_each(|vm| drop(claim_vf(pool, &format!("vm{vm}")))));
        }
    });
    let guids: HashSet<_> = (0..127).map(|number| host.get_registers(MLX5, number).port_guid).collect();
    assert!(guids.len() == 127 && !guids.contains(&0));
    assert_errors(pool.claim(&parse_name("vm127")).err(), &["no virtual function is free"]);
    host.take_log();
    assert_errors(pool.prepare(), &[]);
    assert_eq!(host.take_log(), [""; 0]);
}

#[test]
fn ethernet_vf_settings_are_applied() {
    let expected = Registers { mac: MAC, vlan: 10, spoof_check: true, ..Registers::default() };
    for (card, link, is_software) in [(IGB, None, true), (ROCE, Some(0), false)] {
        let host = Host::new(&[card]);
        host.add_address(card.name, "10.0.0.5");
        let pool = host.create_pool("vlan = 10, soft_roce = true", "");
        let vf = claim_vf(&pool, "trainer");
        assert_eq!((vf.id, vf.soft_roce), (VfId::Mac(Mac(MAC)), is_software));
        assert_eq!(vf.address.to_string(), "fd12:6596:191d:1:88e5:a5ff:fe73:20e/64");
        assert_eq!(host.get_registers(card, 0), Registers { link, ..expected.clone() });
        assert_eq!(pool.scan_ports().selected()[0].rdma.as_ref().unwrap().is_software, is_software);
        assert!(host.take_log().iter().all(|entry| !entry.starts_with("unbind")));
        assert_errors(pool.prepare(), &[]);
        assert_eq!(host.take_log(), [""; 0]);
    }
}

#[test]
fn reused_vf_loses_trust() {
    let host = Host::new(&[ROCE]);
    let pool = host.create_pool("", "");
    assert_errors(pool.prepare(), &[]);
    host.0.state().vfs.values_mut().for_each(|vf| vf.is_trusted = true);
    claim_vf(&pool, "trainer");
    assert!(!host.get_registers(ROCE, 0).is_trusted);
}

#[test]
fn assignment_requires_exclusive_iommu_group() {
    let host = Host::new(&[IGB]);
    let pool = host.create_pool("", "vfs = 3");
    let group = host.0.pci_path(&IGB.pci_address()).join("iommu_group");
    fs::remove_file(group).unwrap();
    assert_errors(pool.claim(&parse_name("a")).err(), &["no IOMMU"]);
    assert_eq!(host.take_log(), [""; 0]);

    host.0.join_iommu_group(&IGB.pci_address(), "1");
    assert_errors(pool.prepare(), &[]);
    [(0, "1"), (1, "2"), (2, "2")]
        .iter()
        .for_each(|&(number, group)| host.0.join_iommu_group(&IGB.vf_address(number), group));
    assert_errors(pool.diagnose(), &["0000:01:00.2 shares its IOMMU group with 0000:01:00.0"]);
    assert_eq!(claim_vf(&pool, "a").pci, IGB.vf_address(1));
    assert_errors(pool.claim(&parse_name("b")).err(), &["shares its IOMMU group"]);
}

//! VF creation within driver and firmware limits.

use super::fixture::{GUID, Host, assert_errors, claim_vf, parse_name};
use super::mock::machine::{Card, IGB, MLX4, MLX5};

#[test]
fn vf_count_changes_only_when_unused() {
    let host = Host::new(&[MLX5]);
    let (small, large, trainer) =
        (host.create_pool("", "vfs = 2"), host.create_pool("", "vfs = 8"), parse_name("trainer"));
    let vf = claim_vf(&small, "trainer");
    host.take_log();
    assert_errors(large.prepare(), &["which the VM trainer uses"]);

    host.0.write_attribute(host.0.pci_path(&vf.pci), "enable", 1);
    assert_errors(large.release(&trainer).err(), &["still open"]);
    assert_eq!(host.take_log(), [""; 0]);
    assert_eq!(claim_vf(&large, "second").pci, MLX5.vf_address(1));

    host.0.write_attribute(host.0.pci_path(&vf.pci), "enable", 0);
    [trainer, parse_name("second")].iter().for_each(|vm| large.release(vm).unwrap());
    host.take_log();
    assert_errors(large.prepare(), &[]);
    assert_eq!(host.take_log(), ["sriov_drivers_autoprobe=0", "sriov_numvfs=0", "sriov_numvfs=8"]);
}

#[test]
fn mlx4_reloads_only_when_safe() {
    let host = Host::new(&[MLX4]);
    let pool = host.create_pool("", "");
    host.add_address("ib0", "10.0.0.5");
    assert_errors(pool.claim(&parse_name("trainer")).err(), &["boot with mlx4_core.num_vfs=16"]);
    assert_eq!(host.take_log(), [""; 0]);

    host.0.state().addresses.clear();
    host.add_address("ib0", "fd12:6596:191d::1");
    claim_vf(&pool, "trainer");
    let reload = ["unload mlx4_ib", "unload mlx4_core", "/sbin/modprobe mlx4_core num_vfs=16 probe_vf=0"];
    let log = host.take_log();
    assert_eq!((&log[..3], &log[4]), (&reload.map(String::from)[..], &format!("1={GUID:x}")));
    assert_errors(host.create_pool("", "vfs = 100").prepare(), &["allows 63", "the VM trainer"]);

    // The driver loads without SR-IOV if the machine has too little MMIO space for the VFs.
    host.0.create_vfs(MLX4, 0);
    assert_errors(pool.prepare(), &["loaded with 16 virtual functions, but ib0 has 0"]);
    assert_eq!(host.take_log(), [""; 0]);
}

#[test]
fn firmware_configuration_is_opt_in() {
    let host = Host::new(&[Card { max_vfs: 0, ..MLX5 }]);
    assert_errors(host.create_pool("", "").claim(&parse_name("a")).err(), &["set fabric.configure_firmware"]);
    assert_eq!(host.take_log(), [""; 0]);
    for _ in 0..2 {
        assert_errors(host.create_pool("configure_firmware = true", "").prepare(), &["now set for SR-IOV"]);
    }
    assert_eq!(host.take_log(), ["/usr/bin/mstconfig -y -d 0000:3b:00.0 set SRIOV_EN=1 NUM_OF_VFS=16"]);
    assert_errors(Host::new(&[IGB]).create_pool("configure_firmware = true", "vfs = 8").prepare(), &["allows 7"]);
}

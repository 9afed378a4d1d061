//! Port selection, including ports that are down.

use std::time::Duration;

use outboard_config::fabric::Medium;

use super::fixture::{Host, assert_errors, claim_vf, parse_name};
use super::mock::machine::{Card, IGB, MLX5, ROCE};
use crate::pool::{PORT_ACTIVE_TIMEOUT, SETTLE_TIMEOUT};

#[test]
fn ports_rank_by_type_speed_and_address() {
    let (second_roce, plain) =
        (Card { name: "eth3", bus: 0x5f, ..ROCE }, Card { name: "eth1", bus: 2, max_vfs: 0, ..IGB });
    let list_selected = |host: &Host, cluster_keys, node_keys| -> Vec<_> {
        host.create_pool(cluster_keys, node_keys).scan_ports().selected().iter().map(|port| port.name.clone()).collect()
    };
    let host = Host::new(&[IGB, MLX5, ROCE, second_roce]);
    assert_eq!(list_selected(&host, "", ""), ["ib0"]);
    assert_eq!(list_selected(&host, "", "ports = ['eth0', 'eth3']"), ["eth0", "eth3"]);
    assert_errors(host.create_pool("", "ports = ['eth9']").claim(&parse_name("a")).err(), &["names eth9"]);

    let host = Host::new(&[IGB, MLX5, ROCE, second_roce]);
    // One marked PCI function identifies the whole NVSwitch adapter.
    host.0.write_attribute(host.0.pci_path("0000:3b:00.1"), "vpd", "ConnectX7 mezz VA MLX:MN=MLNX:SMDL=SW_MNG");
    assert_eq!(
        (list_selected(&host, "", ""), host.create_pool("", "").scan_ports().nvswitch_indices),
        (vec!["eth2".into(), "eth3".into()], vec![0x3b])
    );
    let pool = host.create_pool("", "");
    assert_eq!(["a", "b", "c"].map(|vm| claim_vf(&pool, vm).port), ["eth2", "eth3", "eth2"]);
    host.set_interface_attribute("eth2", "upper_br0", "");
    host.add_address("br0", "10.0.0.5");
    assert_eq!(list_selected(&host, "", ""), ["eth3"]);
    host.set_interface_attribute("eth3", "speed", "25000");
    assert_eq!(list_selected(&host, "", ""), ["eth2"]);
    host.set_interface_attribute("eth2", "carrier", "0");
    assert_eq!(list_selected(&host, "", ""), ["eth3"]);

    let host = Host::new(&[plain]);
    assert_eq!(
        (list_selected(&host, "", ""), list_selected(&host, "soft_roce = true", "")),
        (vec![], vec!["eth1".into()])
    );
    assert_eq!(host.create_pool("", "").claim(&parse_name("a")).unwrap(), None);
    assert_eq!(Host::new(&[MLX5]).create_pool("", "vfs = 0").claim(&parse_name("a")).unwrap(), None);
}

#[test]
fn vf_is_on_fabric_of_gpu_servers() {
    let host = Host::new(&[MLX5, Card { name: "ib1", bus: 0x3c, ..MLX5 }]);
    let mut pool = host.create_pool("", "");
    pool.config.gpu_servers = vec![parse_name("off"), parse_name("on")];
    let address = pool.config.list_server_addresses(Medium::Infiniband)[1];
    host.0.state().neighbors.push(("ib1", address.into()));
    assert_eq!(["a", "b"].map(|vm| claim_vf(&pool, vm).port), ["ib1", "ib1"]);
}

#[test]
fn slow_fabric_port_outranks_management_port() {
    for (delay, waited, port) in [(5, 5, "eth3"), (1000, 20, "eth2")] {
        let host = Host::new(&[ROCE, Card { name: "eth3", bus: 0x5f, ..ROCE }]);
        host.add_address("eth2", "10.0.0.5");
        host.set_interface_attribute("eth3", "carrier", "0");
        host.0.state().slow_link = Some(("eth3", Duration::from_secs(delay)));
        assert_eq!(["a", "b"].map(|vm| claim_vf(&host.create_pool("", ""), vm).port), [port; 2]);
        assert_eq!(host.0.state().slept, Duration::from_secs(waited));
        assert_eq!(host.0.state().vfs.len(), 16);
    }
}

#[test]
fn inactive_port_times_out_with_cause() {
    let second = Card { name: "ib1", bus: 0x3c, ..MLX5 };
    let host = Host::new(&[MLX5, second]);
    let pool = host.create_pool("pkey = 0x10", "");
    [MLX5, second].iter().for_each(|&card| host.set_port_attribute(card, "state", "1: DOWN"));
    assert_errors(pool.claim(&parse_name("trainer")).err(), &["ib0 has no link"]);
    assert_eq!(host.0.state().slept, SETTLE_TIMEOUT + PORT_ACTIVE_TIMEOUT);

    host.set_port_attribute(second, "state", "2: INIT");
    assert_errors(pool.claim(&parse_name("trainer")).err(), &["`virt_enabled 2`"]);
    assert_errors(pool.diagnose(), &["ib1 has a link, but no subnet manager"]);

    host.set_port_attribute(second, "state", "4: ACTIVE");
    assert_errors(pool.diagnose(), &["is 0x7fff, expected 0x0010"]);
    host.set_port_attribute(second, "pkeys/0", "0x8010");
    assert_errors(pool.diagnose(), &[]);
    assert_eq!(claim_vf(&pool, "trainer").port, "ib1");
}

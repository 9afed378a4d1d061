//! Finding a node's entry and its addresses.

use std::fs;

use outboard_config::fabric::{Medium, derive_node_address};
use outboard_config::{ClusterFile, Config, Error, MachineIds};

const CLUSTER: &str = r#"
cluster.name = "lab"
node = [
    { name = "by-mac", role = "gpu-server", mac = "02-00-00-00-00-0B", address = "fd00::1" },
    { name = "by-guid", role = "both", guid = "0x0002c90300a1b2c3", link = [{ name = "a", addresses = ["10.0.0.2/8"] }] },
    { name = "by-serial", role = "vm-host", serial = "abc123" },
]
"#;

#[test]
fn machine_matches_its_entry() {
    let config = Config::parse(CLUSTER).unwrap();
    for (path, text, expected) in [
        ("sys/class/net/eth1/address", "02:00:00:00:00:0b\n", Some("by-mac")),
        ("sys/class/net/eth1/bonding_slave/perm_hwaddr", "02:00:00:00:00:0b\n", Some("by-mac")),
        ("sys/class/net/ib0/address", "00:00:10:49:fe:80:00:00:00:00:00:00:00:02:c9:03:00:a1:b2:c3\n", Some("by-guid")),
        ("sys/class/infiniband/mlx5_0/node_guid", "0002:c903:00a1:b2c3\n", Some("by-guid")),
        ("sys/class/dmi/id/product_serial", "ABC123 \n", Some("by-serial")),
        ("proc/sys/kernel/hostname", "by-mac.example.org\n", Some("by-mac")),
        ("sys/class/net/eth0/address", "02:00:00:00:00:0c\n", None),
    ] {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
        fs::write(root.path().join(path), text).unwrap();
        let found = config.find_matching_nodes(&MachineIds::read(root.path()));
        assert_eq!(found.first().map(|node| node.name.as_str()), expected, "{path}");
    }
}

#[test]
fn endpoint_prefers_address_over_link_over_name() {
    let config = Config::parse(CLUSTER).unwrap();
    let endpoints: Vec<_> = config.nodes.iter().map(|node| node.gpu_endpoint().to_string()).collect();
    assert_eq!(endpoints, ["[fd00::1]:7470", "10.0.0.2:7470", "by-serial:7470"]);
    assert_eq!(config.nodes[0].control_listen_address().to_string(), "[::]:7471");
}

#[test]
fn gpu_server_selection_must_be_unambiguous() {
    let file = ClusterFile { path: "c.toml".into(), text: CLUSTER.into(), config: Config::parse(CLUSTER).unwrap() };
    assert_eq!(file.select_gpu_server(Some("by-guid")).unwrap().name.as_str(), "by-guid");
    assert!(matches!(file.select_gpu_server(None), Err(Error::UnknownMachine { .. })));
    assert!(matches!(file.select_gpu_server(Some("by-serial")), Err(Error::NotGpuServer { .. })));
    assert!(file.select_gpu_server(Some("bymac")).unwrap_err().to_string().contains("did you mean `by-mac`?"));
}

#[test]
fn fabric_address_is_stable_across_releases() {
    let address = derive_node_address(&"lab".parse().unwrap(), &"gpu1".parse().unwrap(), Medium::Ethernet);
    assert_eq!(address.to_string(), "fd12:6596:191d:1:46df:5962:6b53:2415/64");
}

//! A mock host and assertion helpers.

use std::sync::Arc;

use outboard_config::{Config, Name};

use super::mock::machine::{Card, Machine, Registers};
use crate::config::NodeFabricConfig;
use crate::error::FabricError;
use crate::pool::{Vf, VfPool};

/// The GUID of the VM `trainer` in the cluster `lab`. Operators list it in their partitions, so no release may change
/// it.
pub const GUID: u64 = 0x8ae5_a573_020e_e40d;
pub const MAC: [u8; 6] = [0x8a, 0xe5, 0xa5, 0x73, 0x02, 0x0e];

pub struct Host(pub Arc<Machine>);

impl Host {
    pub fn new(cards: &[Card]) -> Self {
        Self(Arc::new(Machine::new(cards)))
    }

    /// `cluster_keys` and `node_keys` are the contents of `[fabric]` and `[node.fabric]`.
    pub fn create_pool(&self, cluster_keys: &str, node_keys: &str) -> VfPool {
        let node = format!("{{ name = 'h', role = 'vm-host', fabric = {{ {node_keys} }} }}");
        let config =
            Config::parse(&format!("cluster.name = 'lab'\nfabric = {{ {cluster_keys} }}\nnode = [{node}]")).unwrap();
        VfPool { system: self.0.clone(), config: NodeFabricConfig::new(&config, &config.nodes[0]) }
    }

    pub fn take_log(&self) -> Vec<String> {
        std::mem::take(&mut self.0.state().log)
    }

    pub fn get_registers(&self, card: Card, number: u32) -> Registers {
        self.0.state().vfs[&(card.bus, number)].clone()
    }

    pub fn add_address(&self, interface: &str, ip: &str) {
        self.0.state().addresses.push((interface.into(), ip.parse().unwrap()));
    }

    pub fn set_interface_attribute(&self, interface: &str, file: &str, value: &str) {
        self.0.write_attribute(self.0.sysfs_path("class/net").join(interface), file, value);
    }

    pub fn set_port_attribute(&self, card: Card, file: &str, value: &str) {
        self.0.write_attribute(
            self.0.sysfs_path("class/infiniband").join(card.rdma_device_name()).join("ports/1"),
            file,
            value,
        );
    }
}

pub fn parse_name(text: &str) -> Name {
    text.parse().unwrap()
}

pub fn claim_vf(pool: &VfPool, vm: &str) -> Vf {
    pool.claim(&parse_name(vm)).unwrap().unwrap()
}

#[track_caller]
pub fn assert_errors(errors: impl IntoIterator<Item = FabricError>, expected: &[&str]) {
    let messages: Vec<_> = errors.into_iter().map(|error| error.to_string_with_source()).collect();
    let all_match =
        messages.len() == expected.len() && messages.iter().zip(expected).all(|(message, part)| message.contains(part));
    assert!(all_match, "{messages:#?}");
}

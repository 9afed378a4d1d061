//! Plans for bonds, VLANs and IPoIB, which not every kernel that runs these tests can make.

use outboard_config::Config;
use outboard_net::dhcp::Leases;
use outboard_net::{FabricAttachment, Interface, InterfaceKind, NetworkConfig, Plan, State, Step, compute_plan};

const BOND_AND_VLAN: &str = "{ name = 'bond0', bond = ['eth0', 'eth1'], mtu = 9000 },
    { name = 'data', vlan = { parent = 'bond0', id = 5 }, addresses = ['10.5.0.2/24'] }";

fn create_interface(index: u32, name: &str, kind: InterfaceKind) -> Interface {
    Interface { index, name: name.into(), kind, mtu: 1500, up: true, ..Interface::default() }
}

fn plan_links(links: &str, interfaces: &[Interface]) -> Plan {
    plan_links_with_fabric(FabricAttachment::default(), links, interfaces)
}

fn plan_links_with_fabric(fabric: FabricAttachment, links: &str, interfaces: &[Interface]) -> Plan {
    let mut config =
        Config::parse(&format!("cluster.name = 'lab'\nnode = [{{ name = 'n', role = 'both', link = [{links}] }}]"))
            .unwrap();
    let config = NetworkConfig { fabric, hostname: None, links: config.nodes.remove(0).links };
    compute_plan(&config, &State { interfaces: interfaces.to_vec(), routes: Vec::new() }, &Leases::new())
}

fn plan_steps(links: &str, interfaces: &[Interface]) -> Vec<Step> {
    plan_links(links, interfaces).steps.into_iter().map(|(_, step)| step).collect()
}

#[test]
fn vlan_on_bond_steps_are_ordered() {
    use Step::*;
    let mut state = vec![
        create_interface(1, "eth0", InterfaceKind::Ethernet),
        create_interface(2, "eth1", InterfaceKind::Ethernet),
    ];
    assert_eq!(plan_steps(BOND_AND_VLAN, &state), [CreateBond { name: "bond0".into() }]);

    state.push(Interface { up: false, ..create_interface(3, "bond0", InterfaceKind::Bond { lacp: false }) });
    assert_eq!(plan_steps(BOND_AND_VLAN, &state), [Delete(3)]);

    state[2].kind = InterfaceKind::Bond { lacp: true };
    let join = [SetUp(1, false), SetBond(1, Some(3)), SetUp(2, false), SetBond(2, Some(3))];
    let rest = [SetMtu(3, 9000), SetUp(3, true), CreateVlan { name: "data".into(), parent: 3, id: 5 }];
    assert_eq!(plan_steps(BOND_AND_VLAN, &state), [&join[..], &rest].concat());

    state.push(create_interface(4, "data", InterfaceKind::Vlan { parent: 3, id: 5 }));
    state.iter_mut().for_each(|interface| {
        (interface.mtu, interface.up, interface.controller) = (9000, true, interface.is_port().then_some(3))
    });
    let address = "10.5.0.2/24".parse().unwrap();
    assert_eq!(plan_steps(BOND_AND_VLAN, &state), [SetMtu(4, 1500), AddAddress(4, address)]);

    (state[3].mtu, state[3].addresses) = (1500, vec![address]);
    assert_eq!(plan_links(BOND_AND_VLAN, &state), Plan::default());
    assert_eq!(plan_steps(&BOND_AND_VLAN.replace("id = 5", "id = 6"), &state), [Delete(4)]);
    assert_eq!(plan_steps("", &state), [SetBond(1, None), SetBond(2, None), Delete(3), Delete(4)]);
}

#[test]
fn only_selected_port_gets_fabric_address() {
    use Step::*;
    let down = |index, name, kind| Interface { up: false, ..create_interface(index, name, kind) };
    let address = "fd00::1/64".parse().unwrap();
    let fabric =
        FabricAttachment { candidates: vec![2, 3], address: Some((address, 3)), vlan: None, unmanaged: vec![4] };
    for (kind, dhcp) in [(InterfaceKind::Infiniband, vec![1, 2, 3]), (InterfaceKind::Ethernet, vec![1])] {
        let state = [
            create_interface(1, "eth0", InterfaceKind::Ethernet),
            down(2, "a", kind),
            down(3, "b", kind),
            down(4, "c", kind),
        ];
        let plan = plan_links_with_fabric(fabric.clone(), "{ name = 'eth0' }", &state);
        let steps: Vec<_> = plan.steps.into_iter().map(|(_, step)| step).collect();
        assert_eq!((steps, plan.dhcp), (vec![SetUp(2, true), SetUp(3, true), AddAddress(3, address)], dhcp));
    }
}

#[test]
fn fabric_vlan_is_created_only_if_undefined() {
    use Step::*;
    let address = "fd00::1/64".parse().unwrap();
    let plan_steps = |id, state: &[Interface]| -> Vec<_> {
        let fabric = FabricAttachment { address: Some((address, 1)), vlan: Some(id), ..FabricAttachment::default() };
        plan_links_with_fabric(fabric, BOND_AND_VLAN, state).steps.into_iter().map(|(_, step)| step).collect()
    };
    let member =
        |index, name| Interface { controller: Some(3), ..create_interface(index, name, InterfaceKind::Ethernet) };
    let bond = Interface { mtu: 9000, ..create_interface(3, "bond0", InterfaceKind::Bond { lacp: true }) };
    let mut state = vec![member(1, "eth0"), member(2, "eth1"), bond];
    assert_eq!(plan_steps(5, &state), [CreateVlan { name: "data".into(), parent: 3, id: 5 }]);

    let addresses = vec!["10.5.0.2/24".parse().unwrap()];
    state.push(Interface { addresses, ..create_interface(4, "data", InterfaceKind::Vlan { parent: 3, id: 5 }) });
    assert_eq!(plan_steps(5, &state), [AddAddress(4, address)]);
    assert_eq!(plan_steps(6, &state), [CreateVlan { name: "_fabric".into(), parent: 3, id: 6 }]);

    state.push(create_interface(5, "_fabric", InterfaceKind::Vlan { parent: 3, id: 6 }));
    assert_eq!(plan_steps(6, &state), [SetMtu(5, 9000), AddAddress(5, address)]);
    assert_eq!(plan_steps(7, &state), [Delete(5), CreateVlan { name: "_fabric".into(), parent: 3, id: 7 }]);
}

#[test]
fn unmatched_links_fall_back_to_dhcp() {
    let plan = plan_links(
        "{ name = 'lan', mac = '02:00:00:00:00:09' }",
        &[create_interface(1, "eth0", InterfaceKind::Ethernet)],
    );
    assert_eq!((plan.dhcp, plan.missing.len()), (vec![1], 1));
}

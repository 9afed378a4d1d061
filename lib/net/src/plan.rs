//! Plans the steps from the observed network state to the desired one.

use std::fmt;

use ipnet::IpNet;
use outboard_config::network::Link;

use crate::config::NetworkConfig;
use crate::desired::{DesiredInterface, LinkMatches, temporary_name};
use crate::dhcp::Leases;
use crate::state::{Interface, InterfaceKind, Route, State};

/// A link in the config cannot begin with an underscore.
const FABRIC_VLAN: &str = "_fabric";

/// One change to the network. Each `u32` that identifies an interface is its index.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    CreateBond {
        name: String,
    },
    CreateVlan {
        name: String,
        parent: u32,
        id: u16,
    },
    Delete(u32),
    /// `original` is stored in the port's alias, so that the rename can be undone.
    Rename {
        port: u32,
        name: String,
        original: String,
    },
    SetBond(u32, Option<u32>),
    SetMtu(u32, u32),
    SetUp(u32, bool),
    AddAddress(u32, IpNet),
    RemoveAddress(u32, IpNet),
    AddRoute(Route),
    RemoveRoute(Route),
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// The steps that can be applied now, each with its link's name. Dependent steps appear in the next plan.
    pub steps: Vec<(String, Step)>,
    /// The interfaces that should run DHCP.
    pub dhcp: Vec<u32>,
    /// One message for each configured port that the machine lacks.
    pub missing: Vec<String>,
}

/// Computes the next steps. There are none exactly when `state` matches `config` and `leases`.
pub fn compute_plan(config: &NetworkConfig, state: &State, leases: &Leases) -> Plan {
    let matches = LinkMatches::new(config, state);
    let mut plan = Plan::default();
    let mut additions = Vec::new();
    let is_managed = |interface: &&Interface| {
        interface.kind != InterfaceKind::Other && !config.fabric.unmanaged.contains(&interface.index)
    };
    for interface in state.interfaces.iter().filter(is_managed) {
        let steps = match matches.derive_desired_state(interface, leases) {
            Some(desired) => {
                plan.dhcp.extend(desired.dhcp.then_some(interface.index));
                plan_interface(interface, &desired, &matches, state)
            }
            None if interface.kind != InterfaceKind::Loopback => vec![Step::Delete(interface.index)],
            None if interface.up => Vec::new(),
            None => vec![Step::SetUp(interface.index, true)],
        };
        for step in steps {
            // An address or route that moves between interfaces must leave the old one first.
            let is_addition = matches!(step, Step::AddAddress(..) | Step::AddRoute(_));
            if is_addition { &mut additions } else { &mut plan.steps }.push((interface.name.clone(), step));
        }
    }
    plan.steps.append(&mut additions);
    for (link, _) in matches.links.iter().zip(&matches.interfaces).filter(|(_, interface)| interface.is_none()) {
        let name = link.name.to_string();
        let is_name_free = !state.interfaces.iter().any(|interface| interface.name == name);
        let step = match &link.vlan {
            Some(vlan) => matches.find_interface(vlan.parent.as_str()).map(|parent| Step::CreateVlan {
                name: name.clone(),
                parent: parent.index,
                id: vlan.id,
            }),
            None if link.bond.is_some() => Some(Step::CreateBond { name: name.clone() }),
            None => {
                plan.missing.push(describe_missing_port(link));
                None
            }
        };
        plan.steps.extend(step.filter(|_| is_name_free).map(|step| (name, step)));
    }
    if let (Some(base), Some(id), None) = (matches.fabric_base, config.fabric.vlan, matches.fabric) {
        // The cluster file may define this VLAN as an ordinary link.
        let creates_fabric_vlan = |step: &Step| match *step {
            Step::CreateVlan { parent, id: step_id, .. } => parent == base.index && step_id == id,
            _ => false,
        };
        if !plan.steps.iter().any(|(_, step)| creates_fabric_vlan(step)) {
            plan.steps
                .push((FABRIC_VLAN.into(), Step::CreateVlan { name: FABRIC_VLAN.into(), parent: base.index, id }));
        }
    }
    plan
}

fn describe_missing_port(link: &Link) -> String {
    let selector = match (link.mac, link.guid) {
        (Some(mac), _) => format!("the MAC {mac}"),
        (_, Some(guid)) => format!("the GUID {guid}"),
        _ => "this name".to_owned(),
    };
    format!(
        "link {}: no port has {selector}; correct the cluster file, or add the port's driver to image.modules",
        link.name
    )
}

fn plan_interface(
    interface: &Interface,
    desired: &DesiredInterface,
    matches: &LinkMatches<'_>,
    state: &State,
) -> Vec<Step> {
    let index = interface.index;
    let mut steps = Vec::new();
    if interface.name != desired.name {
        // Swapping the names of two ports requires a temporary name.
        let is_name_taken = state.interfaces.iter().any(|other| other.name == desired.name);
        let name = if is_name_taken { temporary_name(interface) } else { desired.name.clone() };
        if name != interface.name {
            steps.push(Step::Rename { port: index, name, original: interface.kernel_name().to_owned() });
        }
    }
    let routes: Vec<Route> = state.routes.iter().filter(|route| route.interface == index).copied().collect();
    steps.extend(difference(&routes, &desired.routes).map(Step::RemoveRoute));
    steps.extend(
        difference(&interface.addresses, &desired.addresses).map(|address| Step::RemoveAddress(index, address)),
    );

    let bond = desired.bond.as_deref().and_then(|name| matches.find_interface(name)).map(|bond| bond.index);
    let in_bridge = state
        .interfaces
        .iter()
        .any(|other| Some(other.index) == interface.controller && other.kind == InterfaceKind::Other);
    if interface.controller != bond && !in_bridge {
        // The bonding driver accepts only a port that is down, and brings it up itself.
        steps.extend((interface.up && bond.is_some()).then_some(Step::SetUp(index, false)));
        steps.push(Step::SetBond(index, bond));
        return steps;
    }
    steps.extend(desired.mtu.filter(|&mtu| mtu != interface.mtu).map(|mtu| Step::SetMtu(index, mtu)));
    // A VLAN cannot come up before its parent, which may come later in this plan.
    if let InterfaceKind::Vlan { parent, .. } = interface.kind
        && !state.interfaces.iter().any(|other| other.index == parent && other.up)
    {
        return steps;
    }
    steps.extend((interface.up != desired.up).then_some(Step::SetUp(index, desired.up)));
    let present = [&interface.addresses[..], &interface.automatic_addresses].concat();
    steps.extend(difference(&desired.addresses, &present).map(|address| Step::AddAddress(index, address)));
    steps.extend(difference(&desired.routes, &routes).map(Step::AddRoute));
    steps
}

/// Returns the items of `left` that are not in `right`.
fn difference<'a, T: Copy + PartialEq>(left: &'a [T], right: &'a [T]) -> impl Iterator<Item = T> + 'a {
    left.iter().filter(|item| !right.contains(item)).copied()
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::CreateBond { .. } => write!(f, "create the bond"),
            Self::CreateVlan { id, .. } => write!(f, "create VLAN {id}"),
            Self::Delete(_) => write!(f, "delete the link"),
            Self::Rename { name, .. } => write!(f, "rename the link to {name}"),
            Self::SetBond(_, Some(_)) => write!(f, "join the bond"),
            Self::SetBond(_, None) => write!(f, "leave the bond"),
            Self::SetMtu(_, mtu) => write!(f, "set the MTU to {mtu}"),
            Self::SetUp(_, true) => write!(f, "bring the link up"),
            Self::SetUp(_, false) => write!(f, "take the link down"),
            Self::AddAddress(_, address) => write!(f, "add {address}"),
            Self::RemoveAddress(_, address) => write!(f, "remove {address}"),
            Self::AddRoute(route) => write!(f, "add {route}"),
            Self::RemoveRoute(route) => write!(f, "remove {route}"),
        }
    }
}

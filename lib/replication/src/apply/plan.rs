//! The effects of replacing one config with another.

use std::collections::{BTreeSet, HashMap};
use std::fmt;

use outboard_config::tenant::Tenant;
use outboard_config::vm::Vm;
use outboard_config::{Config, Name, Node};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Impact {
    Routine,
    /// The change stops a VM, abandons a disk or widens access, so it needs confirmation.
    Disruptive,
    /// The change cannot take effect.
    Invalid,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Change {
    pub impact: Impact,
    pub description: String,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", if self.impact == Impact::Routine { '-' } else { '!' }, self.description)
    }
}

#[derive(Default)]
struct Plan(Vec<Change>);

impl Plan {
    fn add(&mut self, impact: Impact, description: String) {
        self.0.push(Change { impact, description });
    }
}

/// Returns the names of the fields that differ between `$old` and `$new`.
macro_rules! list_changed_keys {
    ($old:expr, $new:expr, $($field:ident),+) => {
        [$((stringify!($field), $old.$field != $new.$field)),+]
            .into_iter()
            .filter_map(|(key, is_changed)| is_changed.then_some(key))
            .collect::<Vec<_>>()
    };
}

/// Describes what replacing `old` with `new` does.
pub fn plan_changes(old: &Config, new: &Config) -> Vec<Change> {
    let mut plan = Plan::default();
    plan_cluster(&mut plan, old, new);
    for (name, pair) in pair_by_name(&old.nodes, &new.nodes, |node| &node.name) {
        match pair {
            (Some(old_node), Some(new_node)) => plan_node(&mut plan, old_node, new_node, old),
            (None, _) => plan.add(Impact::Routine, format!("add node {name}")),
            (_, None) => plan.add(
                Impact::Disruptive,
                format!("remove node {name}: it stops its VMs and keeps their disks; its key is valid until revoked"),
            ),
        }
    }
    for (name, pair) in pair_by_name(&old.vms, &new.vms, |vm| &vm.name) {
        match pair {
            (Some(old_vm), Some(new_vm)) => plan_vm(&mut plan, old_vm, new_vm),
            (Some(Vm { host, .. }), None) => {
                plan.add(
                    Impact::Disruptive,
                    format!("remove VM {name}: it is shut down, and its disk stays on {host}"),
                );
            }
            (None, new_vm) => {
                new_vm.iter().for_each(|vm| plan.add(Impact::Routine, format!("add VM {name} on {}", vm.host)));
            }
        }
    }
    for (name, (old_tenant, new_tenant)) in pair_by_name(&old.tenants, &new.tenants, |tenant| &tenant.name) {
        plan_tenant(&mut plan, name, old_tenant, new_tenant);
    }
    let old_keys: BTreeSet<_> = old.revoked_keys().collect();
    for revoked in new.revoked.iter().filter(|revoked| !old_keys.contains(&revoked.key.to_ascii_lowercase())) {
        let holder = revoked.holder.as_ref().map(|holder| format!(" of {}", holder.escape_debug())).unwrap_or_default();
        plan.add(Impact::Routine, format!("permanently revoke the key {:.16}{holder}", revoked.key));
    }
    plan.0
}

type Pair<'a, T> = (Option<&'a T>, Option<&'a T>);

/// Returns the old and the new item for each name, sorted by name.
fn pair_by_name<'a, T>(old: &'a [T], new: &'a [T], get_name: fn(&T) -> &Name) -> Vec<(&'a Name, Pair<'a, T>)> {
    let index = |items: &'a [T]| items.iter().map(|item| (get_name(item), item)).collect::<HashMap<_, _>>();
    let (old, new) = (index(old), index(new));
    let names: BTreeSet<&Name> = old.keys().chain(new.keys()).copied().collect();
    names.into_iter().map(|name| (name, (old.get(name).copied(), new.get(name).copied()))).collect()
}

fn plan_cluster(plan: &mut Plan, old: &Config, new: &Config) {
    let keys = list_changed_keys!(old.cluster, new.cluster, name, dns, ntp, syslog, rollback_seconds);
    let keys = [keys, list_changed_keys!(old, new, fabric, image, services)].concat();
    if !keys.is_empty() {
        plan.add(Impact::Routine, format!("change the cluster's {}", keys.join(", ")));
    }
    if old.cluster.name != new.cluster.name && !old.vms.is_empty() {
        let description = "rename the cluster: fabric addresses change, so running VMs lose their GPUs until restarted";
        plan.add(Impact::Disruptive, description.to_owned());
    }
    if let Some(server) = new.cluster.syslog.as_ref().filter(|&server| old.cluster.syslog.as_ref() != Some(server)) {
        plan.add(Impact::Disruptive, format!("send every node's log, unencrypted, to {server}"));
    }
    if (old.fabric.pkey.is_some() && new.fabric.pkey.is_none())
        || (old.fabric.vlan.is_some() && new.fabric.vlan.is_none())
    {
        plan.add(Impact::Disruptive, "move unencrypted RDMA traffic to the default partition or VLAN".to_owned());
    }
}

fn plan_tenant(plan: &mut Plan, name: &Name, old: Option<&Tenant>, new: Option<&Tenant>) {
    let Some(entry) = new else {
        return plan.add(Impact::Disruptive, format!("remove tenant {name}: its keys are revoked"));
    };
    plan_tenant_vms(plan, name, old, entry);
    let list_limits = |tenant: Option<&Tenant>| {
        let limits = tenant.map(|tenant| {
            let (memory, unleased) = (tenant.max_gpu_memory.map(|size| size.mib), tenant.can_run_unleased());
            [tenant.max_gpus, memory, tenant.max_lease_seconds, (!unleased).then_some(0)]
        });
        limits.unwrap_or_default().map(|limit| limit.map_or(u64::MAX, u64::from))
    };
    let (old_limits, new_limits) = (list_limits(old), list_limits(new));
    if old_limits.iter().zip(&new_limits).any(|(old_limit, new_limit)| new_limit > old_limit) {
        plan.add(Impact::Disruptive, format!("raise or remove a limit of tenant {name}"));
    } else if old_limits != new_limits {
        plan.add(Impact::Routine, format!("limit tenant {name}; its current leases and programs continue"));
    }
}

fn plan_node(plan: &mut Plan, old: &Node, new: &Node, old_config: &Config) {
    if old == new {
        return;
    }
    let name = &new.name;
    let keys = [
        list_changed_keys!(old, new, role, mac, guid, serial, address, listen, gpu_port, control_port, metrics_port),
        list_changed_keys!(old, new, node_metrics_port, gpu_swap, gpu_swap_reserve, mig, links, fabric),
        list_changed_keys!(old, new, data_disk, install_disk),
    ];
    plan.add(Impact::Routine, format!("change node {name}: {}", keys.concat().join(", ")));
    let (old_ip, new_ip) = (old.control_listen_address().ip(), new.control_listen_address().ip());
    if old_ip != new_ip && !old_ip.is_unspecified() && !new_ip.is_loopback() {
        let addresses = if new_ip.is_unspecified() { "every address".to_owned() } else { new_ip.to_string() };
        plan.add(Impact::Disruptive, format!("node {name} listens on {addresses} instead of only {old_ip}"));
    }
    // Disks on the state partition stay in use when a data disk is added.
    if let Some(disk) = old.data_disk.as_ref().filter(|_| old.data_disk != new.data_disk) {
        plan.add(Impact::Disruptive, format!("node {name} abandons the VM disks on the data disk {disk:?}"));
    }
    if !new.role.serves_gpus() && old.role.serves_gpus() && old_config.vms.iter().any(|vm| !vm.gpus.is_empty()) {
        plan.add(Impact::Disruptive, format!("node {name} stops serving GPUs, which VMs may be using"));
    }
}

fn plan_tenant_vms(plan: &mut Plan, name: &Name, old: Option<&Tenant>, new: &Tenant) {
    let old_vms = BTreeSet::from_iter(old.into_iter().flat_map(|tenant| &tenant.vms));
    let new_vms = BTreeSet::from_iter(&new.vms);
    for vm in new_vms.difference(&old_vms) {
        plan.add(Impact::Disruptive, format!("allow tenant {name} to control VM {vm} and use its console"));
    }
    for vm in old_vms.difference(&new_vms) {
        plan.add(Impact::Routine, format!("end the control of tenant {name} over VM {vm}"));
    }
}

fn plan_vm(plan: &mut Plan, old: &Vm, new: &Vm) {
    let name = &new.name;
    if new.generation > old.generation {
        let description =
            format!("replace VM {name}, which was once removed: it is shut down, and its disk is detached");
        plan.add(Impact::Disruptive, description);
    }
    let keys = [
        list_changed_keys!(old, new, image, checksum, cpus, memory, huge_pages, disk, firmware, gpus, vf),
        list_changed_keys!(old, new, link, address, gateway, ssh_port, ssh_keys, user_data),
    ]
    .concat();
    if !keys.is_empty() {
        plan.add(Impact::Routine, format!("change VM {name} at its next start: {}", keys.join(", ")));
    }
    if old.host != new.host {
        let (from, to) = (&old.host, &new.host);
        plan.add(Impact::Disruptive, format!("move VM {name} to {to}: it is shut down, and its disk stays on {from}"));
    }
    if new.disk < old.disk {
        let description = format!("the disk of VM {name} cannot shrink from {} to {}", old.disk, new.disk);
        plan.add(Impact::Invalid, description);
    }
    if let Some(port) = new.ssh_port.filter(|_| old.ssh_port.is_none()) {
        plan.add(Impact::Disruptive, format!("expose the SSH server of VM {name} on port {port} of {}", new.host));
    }
    if let Some(link) = new.link.as_ref().filter(|_| old.link != new.link) {
        plan.add(Impact::Disruptive, format!("connect VM {name} directly to the network on {link}"));
    }
    if new.ssh_keys.iter().any(|key| !old.ssh_keys.contains(key)) {
        plan.add(Impact::Disruptive, format!("allow another SSH key to log in to VM {name}"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OLD: &str = "cluster.name = 'a'\nfabric.vlan = 5\n\
        [[node]]\nname = 'n1'\nrole = 'both'\nlisten = '192.0.2.1'\ndata_disk = 'D1'\n\
        [[node]]\nname = 'n2'\nrole = 'vm-host'\n\
        [[vm]]\nname = 'v'\nhost = 'n1'\nimage = 'i'\ndisk = '8GiB'\n";

    /// Returns the highest impact of replacing `from` with `to` in [`OLD`].
    fn get_impact(from: &str, to: &str) -> Option<Impact> {
        let (old, new) = (Config::parse(OLD).unwrap(), Config::parse(&OLD.replace(from, to)).unwrap());
        plan_changes(&old, &new).iter().map(|change| change.impact).max()
    }

    #[test]
    fn comment_is_no_change() {
        assert_eq!(get_impact("[[vm]]", "# comment\n[[vm]]"), None);
    }

    #[test]
    fn routine_changes_need_no_confirmation() {
        for (from, to) in [
            ("8GiB", "9GiB"),
            ("image =", "cpus = 4\nimage ="),
            ("192.0.2.1", "127.0.0.1"),
            ("fabric.vlan", "cluster.dns = ['192.0.2.9']\nfabric.vlan"),
            ("[[vm]]", "[[vm]]\nname = 'w'\nhost = 'n2'\nimage = 'i'\n[[vm]]"),
        ] {
            assert_eq!(get_impact(from, to), Some(Impact::Routine), "{to}");
        }
    }

    #[test]
    fn stopping_vm_or_abandoning_disk_is_disruptive() {
        for (from, to) in [
            ("name = 'v'", "name = 'w'"),
            ("host = 'n1'", "host = 'n2'"),
            ("[[node]]\nname = 'n2'\nrole = 'vm-host'\n", ""),
            ("D1", "D2"),
            ("name = 'a'", "name = 'b'"),
        ] {
            assert_eq!(get_impact(from, to), Some(Impact::Disruptive), "{from}");
        }
    }

    #[test]
    fn widening_access_is_disruptive() {
        for (from, to) in [
            ("listen = '192.0.2.1'", ""),
            ("fabric.vlan = 5", ""),
            ("fabric.vlan", "cluster.syslog = '192.0.2.9:514'\nfabric.vlan"),
            ("image =", "ssh_port = 22\nimage ="),
            ("image =", "link = 'lan'\nimage ="),
            ("[[vm]]", "[[tenant]]\nname = 't'\nvms = ['v']\n[[vm]]"),
            ("image =", "ssh_keys = ['ssh-ed25519 AAAA']\nimage ="),
        ] {
            assert_eq!(get_impact(from, to), Some(Impact::Disruptive), "{from} {to}");
        }
    }

    #[test]
    fn shrinking_disk_is_invalid() {
        assert_eq!(get_impact("8GiB", "7GiB"), Some(Impact::Invalid));
    }
}

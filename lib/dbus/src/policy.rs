//! The messages that each role may send to a node's bus.

use std::collections::BTreeMap;

use outboard_identity::{Peer, Role};
use outboard_types::Name;
use zbus::message::{Header, Message, Type};

/// The VMs that each tenant may control.
pub type TenantVms = BTreeMap<Name, Vec<Name>>;

/// The methods of `Vm1` that a tenant may call. The first argument of each is the VM's name.
const TENANT_METHODS: [&str; 6] = ["GetStatus", "ReadConsole", "Restart", "Start", "Stop", "WriteConsole"];

/// The read-only methods, by interface. Every other message needs an admin, so a new method is safe by default.
const READ_ONLY_METHODS: &[(&str, &[&str])] = &[
    (
        "org.freedesktop.DBus",
        &[
            "Hello",
            "AddMatch",
            "RemoveMatch",
            "GetId",
            "ListNames",
            "ListActivatableNames",
            "NameHasOwner",
            "GetNameOwner",
            "GetConnectionCredentials",
            "GetConnectionUnixUser",
            "GetConnectionUnixProcessID",
        ],
    ),
    ("org.freedesktop.DBus.Peer", &["Ping", "GetMachineId"]),
    ("org.freedesktop.DBus.Introspectable", &["Introspect"]),
    ("org.freedesktop.DBus.Properties", &["Get", "GetAll"]),
    ("org.freedesktop.DBus.ObjectManager", &["GetManagedObjects"]),
    (crate::node::NAME, &["GetConfig", "GetConfigHistory", "GetLogs", "GetRevocations"]),
    (crate::gpu::NAME, &["GetUsage"]),
    (crate::vm::NAME, &["GetStatus"]),
    (crate::fabric::NAME, &["Diagnose", "GetPeers", "GetPorts"]),
    (crate::vm_storage::NAME, &["HasDisk", "ListDisks", "ListFileSystems", "ListImages", "ListSnapshots"]),
];

/// A call without an interface is not read-only, because the receiver may dispatch it to any interface.
pub(crate) fn is_read_only(header: &Header<'_>) -> bool {
    let (Some(interface), Some(member)) = (header.interface(), header.member()) else { return false };
    header.message_type() == Type::MethodCall
        && READ_ONLY_METHODS
            .iter()
            .any(|(name, members)| interface.as_str() == *name && members.contains(&member.as_str()))
}

pub(crate) fn is_allowed(peer: &Peer, message: &Message, tenant_vms: &TenantVms) -> bool {
    match peer.role {
        Role::Admin => true,
        Role::Reader | Role::Node => is_read_only(&message.header()),
        Role::Tenant => !peer.is_vm && tenant_vms.get(&peer.name).is_some_and(|vms| is_tenant_call(message, vms)),
    }
}

/// Whether `message` registers on the bus, or calls one of [`TENANT_METHODS`] for one of `vms`.
fn is_tenant_call(message: &Message, vms: &[Name]) -> bool {
    let (header, body) = (message.header(), message.body());
    let (Some(interface), Some(member)) = (header.interface(), header.member()) else { return false };
    let has_own_vm = || {
        body.signature().to_string_no_parens().starts_with('s')
            && body.deserialize_ignore_signature::<&str>().is_ok_and(|name| vms.iter().any(|vm| vm.as_str() == name))
    };
    header.message_type() == Type::MethodCall
        && header.destination().is_some_and(|destination| destination.as_str() == interface.as_str())
        && match interface.as_str() {
            "org.freedesktop.DBus" => member.as_str() == "Hello",
            crate::vm::NAME => TENANT_METHODS.contains(&member.as_str()) && has_own_vm(),
            _ => false,
        }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_allowed_for(role: Role, message: &Message) -> bool {
        let tenant_vms = [("alice".parse().unwrap(), vec!["own".parse().unwrap()])].into();
        is_allowed(&Peer::new("alice".parse().unwrap(), role), message, &tenant_vms)
    }

    #[test]
    fn tenant_may_control_only_own_vm() {
        let call = |member| Message::method_call("/", member).destination(crate::vm::NAME).interface(crate::vm::NAME);
        assert!(is_allowed_for(Role::Tenant, &call("Stop").build(&("own", true)).unwrap()));
        for denied in [
            call("Stop").build(&("other", true)),
            call("Provision").build(&("own", "")),
            call("Start").build(&()),
            call("Start").build(&(3u32, *b"own\0")),
        ] {
            assert!(!is_allowed_for(Role::Tenant, &denied.unwrap()));
        }
    }

    #[test]
    fn only_admin_may_modify() {
        let call = |interface: &str, member: &str| Message::method_call("/", member).interface(interface).build(&());
        let read = call("org.freedesktop.DBus.Properties", "Get").unwrap();
        assert_eq!(Role::ALL.map(|role| is_allowed_for(role, &read)), [true, true, true, false]);
        for change in [
            call("org.outboard.Node1", "Reboot"),
            call("org.freedesktop.DBus.Properties", "Set"),
            call("org.freedesktop.DBus", "RequestName"),
            call("org.freedesktop.DBus.Monitoring", "BecomeMonitor"),
            call("org.example.Other", "Get"),
            Message::method_call("/", "GetConfig").build(&()),
            Message::signal("/", "org.outboard.Node1", "GetConfig").build(&()),
        ] {
            let change = change.unwrap();
            assert_eq!(Role::ALL.map(|role| is_allowed_for(role, &change)), [true, false, false, false], "{change}");
        }
    }
}

//! The authorization policy for leases.

use outboard_config::vm::Vm;
use outboard_config::{Config, Size};
use outboard_identity::{Peer, Role};
use outboard_protocol::lease::{DeviceRequest, Holder, Lease, LeaseRequest};

use super::table::{Grantee, Schedule};

pub struct Caller<'a> {
    pub peer: &'a Peer,
    pub config: &'a Config,
}

/// Whether `peer` may see the leases and usage of `tenant`.
pub fn can_view_tenant(peer: &Peer, tenant: &str) -> bool {
    peer.role != Role::Tenant || peer.name.as_str() == tenant
}

impl<'a> Caller<'a> {
    fn has_name(&self, name: &str) -> bool {
        self.peer.name.as_str() == name
    }

    /// Returns the VM whose guest the caller is.
    pub fn find_vm(&self) -> Option<&Vm> {
        self.config.find_vm(self.peer.name.as_str()).filter(|_| self.peer.role == Role::Tenant)
    }

    pub fn resolve_tenant(&self, holder: &'a Holder) -> &'a str {
        holder.tenant.as_deref().unwrap_or(self.peer.name.as_str())
    }

    /// Whether the caller may run programs under `lease`.
    pub fn can_use(&self, lease: &Lease) -> bool {
        self.has_name(&lease.tenant)
            && if lease.host.is_some() { self.peer.role == Role::Tenant } else { self.find_vm().is_none() }
    }

    /// Whether the caller may renew and release `lease`.
    pub fn can_manage(&self, lease: &Lease) -> bool {
        match (self.peer.role, &lease.host) {
            (Role::Admin, _) => true,
            (Role::Reader, _) => false,
            (role, Some(host)) => role == Role::Node && self.has_name(host),
            (_, None) => self.can_use(lease),
        }
    }

    /// Returns the owner and the schedules of the requested leases, or the reason for denying `request`.
    pub fn authorize_request(&self, request: &LeaseRequest) -> Result<Grantee, String> {
        let tenant = self.resolve_tenant(&request.holder);
        if let Some(vm) = self.config.find_vm(tenant) {
            return self.authorize_vm_request(vm, request);
        }
        match self.peer.role {
            Role::Reader => Err("a reader may not lease GPUs; use a tenant's identity".into()),
            Role::Node if !self.has_name(tenant) => {
                Err(format!("the server's cluster file has no VM {tenant}; run `outboard config apply`"))
            }
            Role::Tenant if !self.has_name(tenant) => Err("only an admin may lease for another tenant".into()),
            Role::Node | Role::Tenant if request.weight > 1 => {
                Err("a weight above 1 requires an admin's identity".into())
            }
            Role::Node | Role::Tenant if request.priority > 0 => {
                Err("a priority above 0 requires an admin's identity".into())
            }
            _ => {
                let max_seconds = self.config.find_tenant(tenant).and_then(|limits| limits.max_lease_seconds);
                let schedules =
                    vec![Schedule { weight: request.weight, priority: request.priority }; request.devices.len()];
                Ok(Grantee {
                    tenant: tenant.into(),
                    schedules,
                    is_swappable: request.is_swappable,
                    max_seconds,
                    ..Grantee::default()
                })
            }
        }
    }

    fn authorize_vm_request(&self, vm: &Vm, request: &LeaseRequest) -> Result<Grantee, String> {
        let Vm { name, host, gpus, .. } = vm;
        if self.peer.role != Role::Node || self.peer.name != *host {
            return Err(format!(
                "{name} is a VM, whose host leases its devices; change its `gpus` in the cluster file"
            ));
        }
        let find_schedule = |(ordinal, device): &(u32, DeviceRequest)| {
            let entry = gpus.get(*ordinal as usize)?;
            (DeviceRequest::new(entry.memory.map(Size::bytes), entry.mig.as_ref()) == *device)
                .then_some(Schedule { weight: entry.weight, priority: entry.priority })
        };
        let schedules: Option<Vec<_>> = request.devices.iter().map(find_schedule).collect();
        match schedules.filter(|_| request.device_count as usize == gpus.len() && request.holder.name == name.as_str())
        {
            Some(schedules) => {
                let is_swappable = gpus.iter().all(|gpu| gpu.swappable);
                Ok(Grantee {
                    tenant: name.to_string(),
                    host: Some(host.to_string()),
                    schedules,
                    is_swappable,
                    ..Grantee::default()
                })
            }
            None => Err(format!("the server's cluster file has other `gpus` for {name}; run `outboard config apply`")),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;
    use crate::leases::table::LeaseTable;
    use crate::leases::table::tests::{create_request, grant_devices};

    fn with_caller<T>(name: &str, role: Role, action: impl FnOnce(Caller) -> T) -> T {
        let text = "cluster.name = 'c'\nnode = [{ name = 'host', role = 'both' }]\n\
            vm = [{ name = 'vm', host = 'host', image = 'i', gpus = [{ memory = '1GiB', weight = 3 }] }]";
        action(Caller { peer: &Peer::new(name.parse().unwrap(), role), config: &Config::parse(text).unwrap() })
    }

    /// Returns the weight granted to `name` as an admin, a reader, a node and a tenant.
    fn get_weights_by_role(name: &str, request: &LeaseRequest) -> [Option<u32>; 4] {
        Role::ALL.map(|role| {
            with_caller(name, role, |caller| Some(caller.authorize_request(request).ok()?.schedules[0].weight))
        })
    }

    fn create_vm_request() -> LeaseRequest {
        let holder = Holder::from_name("vm").unwrap().with_tenant("vm").unwrap();
        LeaseRequest { holder, ..create_request(&[DeviceRequest::Share { memory: 1 << 30 }]) }
    }

    fn create_job_lease() -> Lease {
        grant_devices(&mut LeaseTable::default(), &[DeviceRequest::Whole], Instant::now()).unwrap().remove(0)
    }

    /// Returns `can_use` and `can_manage`.
    fn get_rights(name: &str, role: Role, lease: &Lease) -> (bool, bool) {
        with_caller(name, role, |caller| (caller.can_use(lease), caller.can_manage(lease)))
    }

    #[test]
    fn only_admin_raises_weight() {
        let request = create_request(&[DeviceRequest::Whole]);
        assert_eq!(get_weights_by_role("t", &request), [Some(1), None, Some(1), Some(1)]);
        assert_eq!(get_weights_by_role("t", &LeaseRequest { weight: 2, ..request }), [Some(2), None, None, None]);
    }

    #[test]
    fn only_admin_raises_priority() {
        let request = LeaseRequest { priority: 1, ..create_request(&[DeviceRequest::Whole]) };
        assert_eq!(get_weights_by_role("t", &request), [Some(1), None, None, None]);
    }

    #[test]
    fn only_admin_leases_for_another_tenant() {
        let mut request = create_request(&[DeviceRequest::Whole]);
        request.holder.tenant = Some("other".into());
        assert_eq!(get_weights_by_role("t", &request), [Some(1), None, None, None]);
    }

    #[test]
    fn only_host_leases_for_vm() {
        assert_eq!(get_weights_by_role("host", &create_vm_request()), [None, None, Some(3), None]);
        assert_eq!(["vm", "other"].map(|name| get_weights_by_role(name, &create_vm_request())), [[None; 4]; 2]);
    }

    #[test]
    fn vm_request_must_match_cluster_file() {
        let wrong_count = LeaseRequest { device_count: 2, ..create_vm_request() };
        let wrong_kind = LeaseRequest { devices: vec![(0, DeviceRequest::Whole)], ..create_vm_request() };
        assert_eq!([wrong_count, wrong_kind].map(|request| get_weights_by_role("host", &request)), [[None; 4]; 2]);
    }

    #[test]
    fn job_lease_is_private_to_tenant() {
        assert_eq!(get_rights("t", Role::Tenant, &create_job_lease()), (true, true));
        assert_eq!(get_rights("u", Role::Tenant, &create_job_lease()), (false, false));
    }

    #[test]
    fn guest_uses_lease_that_host_manages() {
        let lease = Lease { tenant: "vm".into(), host: Some("host".into()), ..create_job_lease() };
        assert_eq!(get_rights("vm", Role::Tenant, &lease), (true, false));
        assert_eq!(get_rights("host", Role::Node, &lease), (false, true));
        assert_eq!(get_rights("vm", Role::Node, &lease), (false, false));
        assert_eq!(get_rights("host", Role::Tenant, &lease), (false, false));
    }

    #[test]
    fn guest_cannot_use_job_lease_of_same_name() {
        let lease = Lease { tenant: "vm".into(), ..create_job_lease() };
        assert_eq!(get_rights("vm", Role::Tenant, &lease), (false, false));
    }
}

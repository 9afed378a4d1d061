//! A guest's two read-only volumes: the cloud-init seed and the guest kit.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use outboard_config::vm::Vm;
use outboard_config::{Endpoint, Name};
use outboard_identity::{Identity, Role};
use outboard_kit::{GuestNetwork, GuestVf, Kit, KitSources, Seed};
use outboard_sriov::Vf;

pub const KIT_FILE: &str = "kit.img";
const SEED_FILE: &str = "seed.img";

/// Writes the volumes of `vm` into `directory`.
pub struct VolumeWriter<'a> {
    pub cluster: &'a Name,
    pub vm: &'a Vm,
    pub directory: &'a Path,
}

/// How a guest reaches its GPUs.
pub struct GpuAccess {
    pub servers: Vec<Endpoint>,
    pub vf: Option<Vf>,
    pub shared_memory: bool,
}

impl VolumeWriter<'_> {
    pub fn write_seed(&self, user_data: &[u8], network: Option<GuestNetwork<'_>>) -> Result<PathBuf> {
        let Self { cluster, vm, directory } = *self;
        let has_kit = !vm.gpus.is_empty();
        let seed = Seed { cluster, name: &vm.name, ssh_keys: &vm.ssh_keys, user_data, network, has_kit };
        let path = directory.join(SEED_FILE);
        seed.build_volume().save(&path)?;
        Ok(path)
    }

    /// `client_directory` contains the client's libraries.
    pub fn write_kit(&self, identity: &str, access: GpuAccess, client_directory: PathBuf) -> Result<PathBuf> {
        let GpuAccess { servers, vf, shared_memory } = access;
        let vf = vf.map(|vf| GuestVf { id: vf.id, mtu: Some(vf.mtu), soft_roce: vf.soft_roce });
        let kit = Kit { cluster: self.cluster, identity, lease: Some(&self.vm.name), servers, vf, shared_memory };
        let path = self.directory.join(KIT_FILE);
        kit.build_volume(&KitSources::new(std::env::current_exe()?, client_directory))?.save(&path)?;
        Ok(path)
    }
}

/// Checks that `identity` is the tenant identity of `vm`. Every user of the guest can read the key, so it must grant
/// nothing else.
pub fn check_identity(vm: &Name, identity: &Identity) -> Result<()> {
    let peer = identity.peer();
    ensure!(
        peer.name == *vm && peer.role == Role::Tenant,
        "the key belongs to {peer}, but the guest may hold only the tenant key of {vm}"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use outboard_identity::Authority;

    use super::*;

    #[test]
    fn only_own_tenant_identity_is_accepted() {
        let [vm, other]: [Name; 2] = ["vm", "other"].map(|name| name.parse().unwrap());
        let authority = Authority::generate(&vm).unwrap();
        let is_accepted = |name, role| check_identity(&vm, &authority.issue(name, role).unwrap()).is_ok();
        assert_eq!(Role::ALL.map(|role| is_accepted(&vm, role)), Role::ALL.map(|role| role == Role::Tenant));
        assert!(!is_accepted(&other, Role::Tenant));
    }
}

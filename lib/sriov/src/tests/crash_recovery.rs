//! Killing the agent or a VM at seeded points leaks no VF. The agent is reduced to what `vm-agent` does for a VM that
//! is not running: release its VF, then claim one if the VM should run.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use outboard_config::fabric::{Medium, VfId};

use super::fixture::{Host, claim_vf, parse_name};
use super::mock::machine::{MLX5, Machine, Registers};
use crate::pool::{Vf, VfPool};
use crate::system::System;
use crate::vf_handle::VfHandle;

const VMS: [&str; 4] = ["a", "b", "c", "d"];

struct Killed;

/// Unwinds its caller immediately before or after one kernel operation.
struct CrashingSystem {
    machine: Arc<Machine>,
    crash_countdown: AtomicU32,
}

impl CrashingSystem {
    fn run_operation(&self, operation: impl FnOnce(&Machine) -> io::Result<()>) -> io::Result<()> {
        let maybe_crash = || (self.crash_countdown.fetch_sub(1, Relaxed) == 0).then(|| resume_unwind(Box::new(Killed)));
        maybe_crash();
        let result = operation(&self.machine);
        maybe_crash();
        result
    }
}

impl System for CrashingSystem {
    fn root(&self) -> &Path {
        self.machine.root()
    }

    fn list_addresses(&self) -> Vec<(String, IpAddr)> {
        self.machine.list_addresses()
    }

    fn has_neighbor(&self, interface: &str, targets: &[std::net::Ipv6Addr]) -> bool {
        self.machine.has_neighbor(interface, targets)
    }

    fn write_sysfs(&self, path: &Path, value: &str) -> io::Result<()> {
        self.run_operation(|machine| machine.write_sysfs(path, value))
    }

    fn send_netlink(&self, protocol: isize, message: &[u8]) -> io::Result<()> {
        self.run_operation(|machine| machine.send_netlink(protocol, message))
    }

    fn run_command(&self, command: &[&str]) -> io::Result<()> {
        self.run_operation(|machine| machine.run_command(command))
    }

    fn unload_module(&self, module: &str) -> io::Result<()> {
        self.run_operation(|machine| machine.unload_module(module))
    }

    fn sleep(&self, time: Duration) {
        self.machine.sleep(time);
    }
}

/// Runs one reconciliation pass over every VM. Returns `false` if the pass was killed.
fn reconcile_once(host: &Host, crash_point: u32, desired: &[&str], running: &mut BTreeMap<&str, Vf>) -> bool {
    let system = Arc::new(CrashingSystem { machine: host.0.clone(), crash_countdown: crash_point.into() });
    let pool = VfPool { system, ..host.create_pool("", "vfs = 4") };
    let pass = || {
        for vm in VMS {
            if !running.contains_key(vm) {
                pool.release(&parse_name(vm)).unwrap();
                if desired.contains(&vm) {
                    let vf = running.entry(vm).insert_entry(claim_vf(&pool, vm));
                    host.0.write_attribute(host.0.pci_path(&vf.get().pci), "enable", 1);
                }
            }
        }
    };
    catch_unwind(AssertUnwindSafe(pass)).map_err(|cause| assert!(cause.is::<Killed>())).is_ok()
}

#[test]
fn crashes_leak_no_vf_or_guid() {
    let (host, mut rng, mut running) = (Host::new(&[MLX5]), fastrand::Rng::with_seed(8), BTreeMap::<_, Vf>::new());
    let mut kill_count = 0;
    while kill_count < 500 {
        for (_, vf) in running.extract_if(.., |_, _| rng.bool()) {
            host.0.write_attribute(host.0.pci_path(&vf.pci), "enable", 0);
            kill_count += 1;
        }
        // The set of desired VMs may change while the agent is down.
        while !reconcile_once(&host, rng.u32(..40), &rng.choose_multiple(VMS, 2), &mut running) {
            kill_count += 1;
        }
        let pool = host.create_pool("", "vfs = 4");
        let inventory = pool.scan_ports();
        for vm in VMS {
            let VfId::Guid(guid) = VfId::for_vm(&pool.config.cluster, &parse_name(vm), Medium::Infiniband) else {
                unreachable!()
            };
            let has_guid = |&number: &u32| {
                let Registers { node_guid, port_guid, .. } = host.get_registers(MLX5, number);
                [node_guid, port_guid].contains(&u64::from_be_bytes(guid.0))
            };
            let vfs_with_guid = (0..4).filter(has_guid).map(|number| MLX5.vf_address(number)).collect();
            let claimed = VfHandle::find_claimed(&inventory, &parse_name(vm)).map(|handle| handle.function.pci.clone());
            let used = Vec::from_iter(running.get(vm).map(|vf| vf.pci.clone()));
            assert_eq!(
                [vfs_with_guid, Vec::from_iter(claimed)],
                [used.clone(), used],
                "{vm}, after {kill_count} kills"
            );
        }
    }
}

//! A VM's leases, managed by the code of `vm-agent`. Programs with the VM's identity act as its guest.

use outboard_identity::Role;
use outboard_lease::DeviceRequest;
use outboard_lease_tests::Cluster;
use outboard_test_support::{run_and_capture, wait_until};
use tokio::runtime::Runtime;
use vm_agent::leases::{GpuClaim, RenewerHandle};

const VM_CONFIG: &str = "[[vm]]\nname = 'vm'\nhost = 'host'\nimage = 'i'\ngpus = [{ memory = '1GiB', weight = 2 }]\n";

fn create_claim(cluster: &Cluster, memory: u64) -> GpuClaim {
    GpuClaim {
        is_swappable: false,
        vm: "vm".parse().unwrap(),
        identity: cluster.file.keys().node_path(&"host".parse().unwrap()),
        servers: cluster.load_servers(Role::Reader).addresses,
        devices: vec![DeviceRequest::Share { memory }],
    }
}

/// A cluster in which the VM has a lease that its host renews.
struct RunningVm {
    cluster: Cluster,
    /// The `outboard` arguments that run a program as the guest.
    run_arguments: String,
    renewer: RenewerHandle,
    _runtime: Runtime,
}

impl RunningVm {
    fn start(server_count: usize) -> Self {
        let (cluster, runtime) = (Cluster::start(server_count, 1, VM_CONFIG), Runtime::new().unwrap());
        let (claim, identity) = (create_claim(&cluster, 1 << 30), cluster.issue_tenant("vm"));
        claim.acquire_leases().unwrap();
        let renewer = runtime.block_on(async { claim.spawn_renewer() });
        Self { cluster, run_arguments: format!("run --identity {identity} --lease vm"), renewer, _runtime: runtime }
    }

    fn list_lease_nodes(&self) -> Vec<String> {
        self.cluster.list_leases().into_iter().map(|(node, _)| node).collect()
    }
}

#[test]
fn claim_must_match_cluster_file() {
    let mut cluster = Cluster::start(1, 2, "");
    assert!(format!("{:#}", create_claim(&cluster, 1 << 30).acquire_leases().unwrap_err()).contains("has no VM vm"));
    cluster.edit_config(|text| text + VM_CONFIG);
    assert!(format!("{:#}", create_claim(&cluster, 2 << 30).acquire_leases().unwrap_err()).contains("other `gpus`"));
    // The second call replaces the lease, as after a reboot of the host.
    (0..2).for_each(|_| create_claim(&cluster, 1 << 30).acquire_leases().unwrap());
    assert!(matches!(&cluster.list_leases()[..], [(_, lease)] if lease.weight == 2 && lease.memory == 1 << 30));
    create_claim(&cluster, 1 << 30).release_leases().unwrap();
    assert_eq!(cluster.list_leases(), []);
}

#[test]
fn guest_is_limited_to_its_lease() {
    let cluster = Cluster::start(1, 2, VM_CONFIG);
    let guest = format!("--identity {}", cluster.issue_tenant("vm"));
    create_claim(&cluster, 1 << 30).acquire_leases().unwrap();
    cluster.run_cli(&format!("run {guest} --lease vm -- ./hold 64"));
    assert!(run_and_capture(&mut cluster.cli_command(&format!("run {guest} --lease vm -- ./hold 2048"))).is_err());
    cluster.assert_cli_fails(&format!("run {guest} -- ./demo"), "only its own `gpus`");
    cluster.assert_cli_fails(&format!("run {guest} --gpus 1 -- true"), "whose host leases its devices");
    cluster.assert_cli_fails(&format!("gpu release vm {guest}"), "may not renew or release");
}

#[test]
fn drain_migrates_lease_once_idle() {
    let vm = RunningVm::start(2);
    let mut program = vm.cluster.start_program(&vm.run_arguments);
    vm.cluster.assert_cli_fails("gpu drain gpu0 --deadline 3", "still has 1 program and 1 lease");
    assert!(program.can_launch());
    assert_eq!(vm.list_lease_nodes(), ["gpu0"]);
    drop(program);
    vm.cluster.run_cli("gpu drain gpu0");
    assert_eq!(vm.list_lease_nodes(), ["gpu1"]);
    vm.cluster.run_cli(&format!("{} -- ./demo", vm.run_arguments));
}

#[test]
fn drain_suspends_lease_that_cannot_migrate() {
    let vm = RunningVm::start(1);
    vm.cluster.run_cli("gpu drain gpu0");
    assert_eq!(vm.list_lease_nodes(), ["gpu0"]);
    assert!(vm.renewer.last_error().contains("insufficient capacity"));
    vm.cluster.assert_cli_fails(&format!("{} -- ./demo", vm.run_arguments), "is drained");
    vm.cluster.run_cli("gpu undrain gpu0");
    vm.cluster.run_cli(&format!("{} -- ./demo", vm.run_arguments));
    wait_until("the renewal error to clear", || vm.renewer.last_error().is_empty());
}

#[test]
fn host_replaces_released_lease() {
    let vm = RunningVm::start(1);
    let released_id = vm.cluster.list_leases().remove(0).1.id;
    vm.cluster.run_cli("gpu release vm --tenant vm");
    wait_until("a new lease", || matches!(&vm.cluster.list_leases()[..], [(_, lease)] if lease.id != released_id));
}

#[test]
fn cluster_file_sets_swap_and_priority() {
    let vm_config = VM_CONFIG.replace("weight = 2", "swappable = true, priority = 3");
    let cluster = Cluster::start(1, 1, &format!("gpu_swap = '1GiB'\n{vm_config}"));
    GpuClaim { is_swappable: true, ..create_claim(&cluster, 1 << 30) }.acquire_leases().unwrap();
    assert!(matches!(&cluster.list_leases()[..], [(_, lease)] if lease.is_swappable && lease.priority == 3));
}

//! Tenants' limits.

use std::net::TcpListener;
use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use outboard_identity::{Identity, Role};
use outboard_lease::{AcquireOptions, DeviceRequest, Error, GrantedLease, Holder, LeaseClient, Servers};
use outboard_lease_tests::Cluster;
use outboard_protocol::lease::{QuotaTable, Request};
use outboard_test_support::{retry_until_ok, wait_until};

use crate::waiting::Waiter;

fn start_cluster(server_count: usize, gpus_per_server: usize, limits: &str) -> Cluster {
    Cluster::start(server_count, gpus_per_server, &format!("[[tenant]]\nname = 'tenant'\n{limits}\n"))
}

fn acquire_on_server(servers: &Servers, index: usize) -> Result<Vec<GrantedLease>, Error> {
    let server = Servers { addresses: vec![servers.addresses[index].clone()], ..servers.clone() };
    server.acquire(&AcquireOptions::new(Holder::random(), vec![DeviceRequest::Whole]))
}

#[track_caller]
fn assert_server_refuses(servers: &Servers, index: usize, expected_message: &str) {
    // The coordinator may take a few seconds to notice that a server has failed.
    wait_until(expected_message, || {
        acquire_on_server(servers, index).unwrap_err().to_string().contains(expected_message)
    });
}

/// Runs `action` while the servers at `indices` drop every connection. Unlike a refused connection, that does not show
/// that they have stopped, so it has the effect of a partition without the timeouts.
fn run_with_unreachable_servers(cluster: &mut Cluster, indices: &[usize], action: impl FnOnce() + Send) {
    let addresses = cluster.load_servers(Role::Tenant).addresses;
    let replace_daemon = |&index: &usize| {
        cluster.kill_daemon(index);
        let listener = retry_until_ok("the port", || TcpListener::bind(&addresses[index]));
        listener.set_nonblocking(true).unwrap();
        listener
    };
    let listeners: Vec<_> = indices.iter().map(replace_daemon).collect();
    thread::scope(|scope| {
        let thread = scope.spawn(action);
        while !thread.is_finished() {
            listeners.iter().for_each(|listener| drop(listener.accept()));
            thread::sleep(Duration::from_millis(5));
        }
    });
    drop(listeners);
    indices.iter().for_each(|&index| _ = cluster.spawn_daemon(index, |_| {}));
    cluster.wait_for_servers();
}

#[test]
fn racing_requests_get_exactly_the_quota() {
    let cluster = start_cluster(3, 4, "max_gpus = 3");
    let (servers, barrier) = (cluster.load_servers(Role::Tenant), Barrier::new(9));
    let acquire = |index: usize| {
        barrier.wait();
        acquire_on_server(&servers, index % 3)
    };
    let results: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = (0..9).map(|index| scope.spawn(move || acquire(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    let refused_count = results.iter().filter(|result| matches!(result, Err(Error::QuotaExceeded(_)))).count();
    assert_eq!((cluster.list_leases().len(), refused_count), (3, 6), "{results:?}");
}

#[test]
fn memory_quota_spans_servers() {
    let cluster = start_cluster(2, 1, "max_gpu_memory = '100GiB'");
    cluster.run_cli("gpu lease first");
    cluster.assert_cli_fails("gpu lease second --gpu-memory 21GiB", "who holds 1 device with 80GiB");
    cluster.run_cli("gpu lease second --gpu-memory 20GiB");
    cluster.run_cli(&format!("gpu lease other --gpu-memory 60GiB --identity {}", cluster.issue_tenant("ada")));
}

#[test]
fn waiter_starts_when_quota_is_free() {
    let cluster = start_cluster(2, 1, "max_gpus = 1");
    cluster.run_cli("gpu lease first");
    let waiter = Waiter::start(&cluster, "second", "max_gpus = 1");
    cluster.run_cli("gpu release first");
    waiter.wait_for_grant();
}

#[test]
fn request_larger_than_quota_does_not_wait() {
    let cluster = start_cluster(1, 2, "max_gpus = 1");
    cluster.assert_cli_fails("gpu lease job --gpus 2 --wait=120", "exceeds the quota of tenant");
    cluster.run_cli("gpu lease blocker");
    cluster.assert_cli_fails("gpu lease job --gpus 2 --wait=120", "exceeds the quota of tenant");
}

/// One of the servers is the coordinator, and the others are restarted too.
#[test]
fn quota_survives_failure_of_each_server() {
    let mut cluster = start_cluster(3, 2, "max_gpus = 2");
    for index in 0..3 {
        cluster.kill_daemon(index);
        cluster.run_cli("gpu lease first --gpus 2 --skip-unreachable");
        cluster.assert_cli_fails("gpu lease second --skip-unreachable", "would exceed the quota");
        cluster.restart_daemon(index);
        let servers = cluster.load_servers(Role::Tenant);
        (0..3).for_each(|index| _ = acquire_on_server(&servers, index).unwrap_err());
        cluster.run_cli("gpu release first");
    }
}

/// In one round, the server that has the lease is also the coordinator that approved it.
#[test]
fn leases_beyond_partition_still_count() {
    let mut cluster = start_cluster(3, 1, "max_gpus = 1");
    let servers = cluster.load_servers(Role::Tenant);
    for index in 0..3 {
        let leases = acquire_on_server(&servers, index).unwrap();
        let expected_message = format!("including leases on gpu{index}");
        run_with_unreachable_servers(&mut cluster, &[index], || {
            [1, 2].iter().for_each(|offset| assert_server_refuses(&servers, (index + offset) % 3, &expected_message));
        });
        cluster.run_cli(&format!("gpu release {}", leases[0].lease.holder));
    }
}

/// A grant and a release each reach only some replicas directly.
#[test]
fn all_replicas_receive_each_count() {
    let cluster = start_cluster(3, 1, "max_gpus = 1");
    let identity = Identity::load(&cluster.file.keys().node_path(&"gpu0".parse().unwrap())).unwrap();
    let replicas = Servers { tls: identity.client_config().unwrap(), ..cluster.load_servers(Role::Tenant) };
    let count_devices = |mut client: LeaseClient| {
        let request =
            Request::StoreQuotaCounts { tenant: "tenant".into(), table: QuotaTable::new(), returns_differences: true };
        Ok(client.send_request::<QuotaTable>(&request)?.values().map(|count| count.devices).sum::<u64>())
    };
    for (command, expected_count) in [("gpu lease job", 1), ("gpu release job", 0)] {
        cluster.run_cli(command);
        wait_until("the replicas' counts", || {
            replicas.call_all(None, count_devices).into_iter().all(|count| count.ok() == Some(expected_count))
        });
    }
}

#[test]
fn minority_grants_nothing() {
    let mut cluster = start_cluster(3, 1, "max_gpus = 1");
    let servers = cluster.load_servers(Role::Tenant);
    for index in 0..3 {
        let others = [(index + 1) % 3, (index + 2) % 3];
        run_with_unreachable_servers(&mut cluster, &others, || assert_server_refuses(&servers, index, "no majority"));
    }
}

#[test]
fn either_of_two_servers_grants_while_other_is_stopped() {
    let mut cluster = start_cluster(2, 1, "max_gpus = 1");
    for index in 0..2 {
        cluster.kill_daemon(index);
        cluster.run_cli("run --gpus 1 -- true");
        cluster.restart_daemon(index);
    }
}

#[test]
fn lease_ends_at_limit_despite_renewal() {
    let cluster = start_cluster(1, 1, "max_lease_seconds = 2");
    cluster.run_cli("gpu lease job");
    let (servers, holder) = (cluster.load_servers(Role::Tenant), Holder::from_name("job").unwrap());
    wait_until("the end of the lease", || matches!(servers.renew(&holder), Err(Error::NoLease(_))));
}

#[test]
fn limited_tenant_needs_lease() {
    let mut cluster = start_cluster(1, 1, "max_gpus = 1");
    cluster.assert_cli_fails("run -- ./demo", "only under a lease");
    cluster.edit_config(|text| text + "unleased = true\n");
    cluster.run_cli("run -- ./hold 1");
}

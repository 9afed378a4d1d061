//! Concurrent requests for one holder name, and slow servers.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::sys::stat::Mode;
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::{Pid, mkfifo};
use outboard_identity::{Role, any_node_server_name};
use outboard_lease::{AcquireOptions, DeviceRequest, Holder};
use outboard_lease_tests::{Cluster, find_free_address};
use outboard_link::{ConnectOptions, TlsSession, query_cuda_version};
use outboard_protocol::handshake::{ClientHello, OpenRequest};
use outboard_protocol::lease::{AcquireResponse, LeaseRequest, Request, ServerStatus};
use outboard_test_support::{isolated_command, run_expecting_success, wait_until};

/// Requests a whole GPU for `holder` from two threads at once, and runs `action` meanwhile. Asserts that exactly one
/// request is granted.
fn assert_one_grant(cluster: &Cluster, holder: &str, action: impl FnOnce()) {
    let (servers, barrier) = (cluster.load_servers(Role::Tenant), Barrier::new(2));
    let options = AcquireOptions {
        wait_timeout: Duration::from_secs(120),
        ..AcquireOptions::new(Holder::from_name(holder).unwrap(), vec![DeviceRequest::Whole])
    };
    let acquire = || {
        barrier.wait();
        servers.acquire(&options)
    };
    let results = thread::scope(|scope| {
        let threads = [scope.spawn(acquire), scope.spawn(acquire)];
        action();
        threads.map(|thread| thread.join().unwrap())
    });
    let ([Ok(granted), Err(error)] | [Err(error), Ok(granted)]) = &results else { panic!("{results:?}") };
    assert!(error.to_string().contains("holds leases already"), "{error}");
    let leases: Vec<_> = cluster.list_leases().into_iter().map(|(_, lease)| lease).collect();
    assert_eq!(leases, [granted[0].lease.clone()]);
}

#[test]
fn simultaneous_requests_for_one_holder_get_one_grant() {
    let cluster = Cluster::start(2, 1, "");
    for holder in ["first", "second", "third"] {
        assert_one_grant(&cluster, holder, || {});
        cluster.run_cli(&format!("gpu release {holder}"));
    }
}

#[test]
fn waiting_requests_for_one_holder_get_one_grant() {
    let cluster = Cluster::start(2, 1, "");
    cluster.run_cli("gpu lease blocker --gpus 2");
    assert_one_grant(&cluster, "job", || {
        thread::sleep(Duration::from_secs(1));
        cluster.run_cli("gpu release blocker");
    });
}

#[test]
fn partition_does_not_grant_holder_twice() {
    let mut cluster = Cluster::start(2, 1, "");
    cluster.run_cli("gpu lease job");
    let index = usize::from(cluster.list_leases()[0].0 == "gpu1");
    cluster.kill_daemon(index);
    cluster.assert_cli_fails("gpu lease job", "cannot verify that job holds no leases");
    cluster.run_cli("run --gpus 1 -- true");
    cluster.restart_daemon(index);
    assert_eq!(cluster.list_leases().len(), 1);
}

#[test]
fn unreachable_second_address_is_ignored() {
    let cluster = Cluster::start(1, 1, "");
    let mut servers = cluster.load_servers(Role::Tenant);
    servers.addresses.push("127.0.0.1:0".into());
    servers.acquire(&AcquireOptions::new(Holder::from_name("job").unwrap(), vec![DeviceRequest::Whole])).unwrap();
}

#[test]
fn lease_clients_wait_for_slow_server() {
    let mut cluster = Cluster::new(&[find_free_address()], 1, "");
    let daemon_pid = Pid::from_raw(cluster.spawn_daemon(0, |_| {}).cast_signed());
    cluster.wait_for_servers();
    let servers = cluster.load_servers(Role::Tenant);
    let leased_options = ConnectOptions {
        server: &servers.addresses[0],
        tls: servers.tls.clone(),
        server_name: any_node_server_name(),
        request: OpenRequest { assignment_id: Some("lease".into()), ..OpenRequest::default() },
        link: None,
    };
    kill(daemon_pid, Signal::SIGSTOP).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| query_cuda_version(&leased_options).unwrap());
        scope.spawn(|| cluster.run_cli("run --gpus 1 -- true"));
        // Longer than the 5 s timeout of a status query.
        thread::sleep(Duration::from_secs(7));
        kill(daemon_pid, Signal::SIGCONT).unwrap();
    });
    assert_eq!(cluster.list_leases(), []);
}

#[test]
fn blocked_disk_fails_request_without_leaving_lease() {
    let cluster = Cluster::start(1, 1, "");
    // Opening a FIFO blocks until it has a reader.
    let temp_path = cluster.state_directory(0).join("leases.draft");
    mkfifo(&temp_path, Mode::S_IRWXU).unwrap();
    cluster.assert_cli_fails("gpu lease job", "cannot write the lease file within");
    assert_eq!(cluster.list_leases(), []);
    run_expecting_success(isolated_command("cat").arg(&temp_path));
    cluster.run_cli("gpu lease job --wait");
}

#[test]
fn grant_to_disconnected_client_is_cancelled() {
    let mut cluster = Cluster::new(&[find_free_address()], 1, "");
    let daemon_pid = Pid::from_raw(cluster.spawn_daemon(0, |_| {}).cast_signed());
    cluster.wait_for_servers();
    let servers = cluster.load_servers(Role::Tenant);
    let mut session = TlsSession::open(&servers.addresses[0], &servers.tls, &any_node_server_name()).unwrap();
    session.request::<ServerStatus>(&ClientHello::Leases).unwrap();
    kill(daemon_pid, Signal::SIGSTOP).unwrap();
    waitpid(daemon_pid, Some(WaitPidFlag::WUNTRACED)).unwrap();
    let request = LeaseRequest::new(Holder::from_name("job").unwrap(), vec![DeviceRequest::Whole], 3600);
    session.socket().set_read_timeout(Some(Duration::from_millis(10))).unwrap();
    session.request::<AcquireResponse>(&Request::Acquire(request)).unwrap_err();
    drop(session);
    kill(daemon_pid, Signal::SIGCONT).unwrap();
    wait_until("the cancellation", || cluster.read_log().contains("after its client had disconnected"));
    assert_eq!(cluster.list_leases(), []);
}

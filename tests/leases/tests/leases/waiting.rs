//! The queue of `--wait`.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, ChildStderr, Stdio};

use outboard_identity::Role;
use outboard_lease::{DeviceRequest, Holder, LeaseClient};
use outboard_lease_tests::Cluster;
use outboard_protocol::lease::{AcquireResponse, LeaseRequest, Request, Ticket};
use outboard_test_support::wait_until;

/// An `outboard gpu lease --wait` process.
pub struct Waiter {
    process: Child,
    messages: BufReader<ChildStderr>,
}

impl Waiter {
    /// Returns once the process has printed `expected_message`.
    #[track_caller]
    pub fn start(cluster: &Cluster, arguments: &str, expected_message: &str) -> Self {
        let mut command = cluster.cli_command(&format!("gpu lease {arguments} --wait=120"));
        let mut process = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let mut waiter = Self { messages: BufReader::new(process.stderr.take().unwrap()), process };
        waiter.wait_for_message(expected_message);
        waiter
    }

    #[track_caller]
    pub fn wait_for_message(&mut self, expected: &str) {
        let mut lines = (&mut self.messages).lines().map_while(Result::ok);
        assert!(lines.any(|line| line.contains(expected)), "no message has {expected:?}");
    }

    #[track_caller]
    pub fn wait_for_grant(mut self) {
        assert!(self.process.wait().unwrap().success());
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

fn wait_for_queue_len(cluster: &Cluster, expected_len: u32) {
    let servers = cluster.load_servers(Role::Reader);
    let list_lengths = || servers.call_all(None, |client| Ok(client.status.queue_position - 1)).into_iter();
    wait_until("the length of the queue", || list_lengths().all(|len| len.is_ok_and(|len| len == expected_len)));
}

#[test]
fn large_request_is_served_before_later_small_one() {
    let cluster = Cluster::start(2, 1, "");
    ["a", "b"].iter().for_each(|holder| _ = cluster.run_cli(&format!("gpu lease {holder}")));
    let large = Waiter::start(&cluster, "large --gpus 2", "position 1");
    let mut small = Waiter::start(&cluster, "small", "position 2");
    wait_for_queue_len(&cluster, 2);
    cluster.run_cli("gpu release a");
    cluster.assert_cli_fails("gpu lease newcomer", "reserved for an earlier request");
    cluster.assert_cli_fails("run -- ./demo", "no GPU is available without a lease");
    cluster.run_cli("gpu release b");
    large.wait_for_grant();
    small.wait_for_message("position 1");
    cluster.run_cli("gpu release large");
    small.wait_for_grant();
}

#[test]
fn small_request_fills_unreserved_gap() {
    let cluster = Cluster::start(1, 2, "");
    cluster.run_cli("gpu lease a --gpu-memory 70GiB");
    cluster.run_cli("gpu lease b --gpu-memory 40GiB");
    let large = Waiter::start(&cluster, "large", "position 1");
    cluster.assert_cli_fails("gpu lease too-large --gpu-memory 20GiB", "insufficient capacity");
    cluster.run_cli("gpu lease small --gpu-memory 10GiB");
    cluster.run_cli("gpu release b");
    large.wait_for_grant();
}

#[test]
fn killed_waiter_leaves_queue() {
    let cluster = Cluster::start(1, 2, "");
    cluster.run_cli("gpu lease a");
    drop(Waiter::start(&cluster, "large --gpus 2", "position 1"));
    wait_for_queue_len(&cluster, 0);
    cluster.run_cli("gpu lease b");
}

#[test]
fn order_survives_restart() {
    let mut cluster = Cluster::start(1, 1, "");
    cluster.run_cli("gpu lease a");
    let (first, _second) =
        (Waiter::start(&cluster, "first", "position 1"), Waiter::start(&cluster, "second", "position 2"));
    let lease_path = cluster.state_directory(0).join("leases.json");
    wait_until("the stored queue", || fs::read_to_string(&lease_path).unwrap().contains("second"));
    cluster.restart_daemon(0);
    wait_for_queue_len(&cluster, 2);
    cluster.run_cli("gpu release a");
    first.wait_for_grant();
}

#[test]
fn request_for_drained_gpu_blocks_nobody() {
    let cluster = Cluster::start(2, 1, "");
    cluster.run_cli("gpu drain gpu0");
    let large = Waiter::start(&cluster, "large --gpus 2", "drained");
    cluster.run_cli("run --gpus 1 -- true");
    cluster.run_cli("gpu undrain gpu0");
    large.wait_for_grant();
}

/// Queues a request for one GPU on the only server, with a ticket from 1970.
fn join_with_old_ticket(cluster: &Cluster, holder: &str) -> (LeaseClient, LeaseRequest) {
    let servers = cluster.load_servers(Role::Tenant);
    let request = LeaseRequest {
        ticket: Some(Ticket { unix_micros: 1, random_id: 0 }),
        ..LeaseRequest::new(Holder::from_name(holder).unwrap(), vec![DeviceRequest::Whole], 600)
    };
    let mut client = LeaseClient::open(&servers.addresses[0], &servers.tls).unwrap();
    client.status = client.send_request(&Request::Wait(request.clone())).unwrap();
    (client, request)
}

#[test]
fn old_ticket_does_not_advance_request() {
    let cluster = Cluster::start(1, 2, "");
    cluster.run_cli("gpu lease a");
    let _first = Waiter::start(&cluster, "first --gpus 2", "position 1");
    let (mut client, request) = join_with_old_ticket(&cluster, "second");
    assert_eq!((client.status.queue_position, client.status.is_ticket_stale), (2, true));
    assert!(matches!(client.send_request(&Request::Acquire(request)).unwrap(), AcquireResponse::Full(_)));
}

#[test]
fn ticket_serves_only_once() {
    let cluster = Cluster::start(1, 1, "");
    let (mut client, request) = join_with_old_ticket(&cluster, "job");
    client.send_request::<AcquireResponse>(&Request::Acquire(request.clone())).unwrap();
    let _program = cluster.start_program("run --lease job");
    wait_for_queue_len(&cluster, 0);
}

#[test]
fn waiter_with_stale_ticket_is_served() {
    let cluster = Cluster::start(2, 1, "");
    cluster.run_cli("gpu drain gpu0");
    cluster.run_cli("gpu lease a");
    let mut large = Waiter::start(&cluster, "large --gpus 2", "drained");
    // The ticket becomes too old while the request cannot join the queue.
    std::thread::sleep(std::time::Duration::from_secs(6));
    cluster.run_cli("gpu undrain gpu0");
    large.wait_for_message("position 1");
    cluster.run_cli("gpu release a");
    large.wait_for_grant();
}

//! Injects faults into one network path, and checks the client's reaction to each.

use std::{fs, thread, time::Duration};

use nix::sys::signal::{Signal::SIGKILL, kill};

use crate::{
    client::Client,
    fault::Fault,
    files::{DAEMON_LOG, get_fabric_outage_path, read_file},
    server::TestServer,
    suspension::run_during_swap,
};

/// Both the client and the worker log this when the reconnect timeout expires.
const TIMEOUT_MESSAGE: &str = "did not reconnect within";

/// Runs one client at a time, and starts another after each fatal fault.
pub struct FaultInjector<'a> {
    server: &'a TestServer,
    client_index: u8,
    rng: fastrand::Rng,
    /// The logs of the clients that have exited.
    client_logs: String,
}

fn sleep_ms(milliseconds: u64) {
    thread::sleep(Duration::from_millis(milliseconds));
}

impl<'a> FaultInjector<'a> {
    pub fn new(server: &'a TestServer, client_index: u8, rng: fastrand::Rng) -> Self {
        Self { server, client_index, rng, client_logs: String::new() }
    }

    pub fn uses_rdma(&self) -> bool {
        !self.client_index.is_multiple_of(2)
    }

    /// Returns the logs of all clients.
    pub fn run_faults(mut self, faults: &[Fault]) -> String {
        let mut client = self.start_client();
        for &fault in faults {
            println!("client {}, worker {}: {fault:?}", self.client_index, client.worker);
            if fault.is_fatal() {
                self.restore_network(&client);
            }
            client = if self.server.has_swap {
                let (worker, delay) = (client.worker, Duration::from_millis(self.rng.u64(..150)));
                run_during_swap(worker, delay, || self.inject_fault(client, fault))
            } else {
                self.inject_fault(client, fault)
            };
        }
        self.restore_network(&client);
        self.client_logs + &client.finish()
    }

    fn start_client(&mut self) -> Client {
        let (link, is_leased) = (if self.uses_rdma() { "rdma" } else { "tcp" }, self.client_index % 4 >= 2);
        Client::start(self.server, self.client_index, link, is_leased, self.rng.u16(1..))
    }

    fn reset_all_sockets(&self) {
        let path = &mut *self.server.network.lock_path(self.client_index);
        path.reset_ports.append(&mut path.open_ports);
    }

    fn reset_one_socket(&mut self) {
        let path = &mut *self.server.network.lock_path(self.client_index);
        if let Some(&port) = self.rng.choice(&path.open_ports) {
            path.open_ports.remove(&port);
            path.reset_ports.insert(port);
        }
    }

    fn with_packet_loss<T>(&self, percent: u8, action: impl FnOnce() -> T) -> T {
        self.server.network.lock_path(self.client_index).loss_percent = percent;
        let result = action();
        self.server.network.lock_path(self.client_index).loss_percent = 0;
        result
    }

    fn with_fabric_outage<T>(&self, action: impl FnOnce() -> T) -> T {
        fs::write(get_fabric_outage_path(self.client_index), "").unwrap();
        let result = action();
        fs::remove_file(get_fabric_outage_path(self.client_index)).unwrap();
        result
    }

    fn with_outage<T>(&self, action: impl FnOnce() -> T) -> T {
        self.with_packet_loss(100, || self.with_fabric_outage(action))
    }

    /// Returns `client`, or its replacement after a fatal fault.
    fn inject_fault(&mut self, client: Client, fault: Fault) -> Client {
        match fault {
            Fault::ResetAllSockets => self.reset_all_sockets(),
            Fault::ResetOneSocket => self.reset_one_socket(),
            Fault::PacketLoss { percent, duration_ms } => self.with_packet_loss(percent, || sleep_ms(duration_ms)),
            Fault::Outage { duration_ms } => self.with_outage(|| sleep_ms(duration_ms)),
            Fault::ResetDuringOutage { duration_ms } => {
                self.reset_all_sockets();
                self.with_outage(|| sleep_ms(duration_ms));
            }
            Fault::ResetDuringPageFetch => {
                client.prepare_page_fetch();
                self.with_outage(|| {
                    client.start_page_fetch();
                    self.reset_all_sockets();
                });
                client.wait_for_response();
            }
            Fault::FabricOutage { duration_ms } => self.with_fabric_outage(|| sleep_ms(duration_ms)),
            Fault::FabricOutageUntilFallback => self.with_fabric_outage(|| client.assert_progress()),
            Fault::ResetAndRecover => {
                self.reset_all_sockets();
                client.assert_progress();
            }
            Fault::KillDaemon { downtime_ms } => {
                self.reset_all_sockets();
                self.server.restart_daemon(Duration::from_millis(downtime_ms));
            }
            Fault::PermanentOutage | Fault::KillWorker | Fault::KillClient => {
                return self.inject_fatal_fault(client, fault);
            }
        }
        // In the remaining cases, the next fault arrives while the client is reconnecting.
        if self.rng.u8(..3) > 0 || matches!(fault, Fault::Outage { duration_ms: 1000.. }) {
            client.assert_progress();
        }
        sleep_ms(self.rng.u64(..40));
        client
    }

    fn inject_fatal_fault(&mut self, client: Client, fault: Fault) -> Client {
        let worker = client.worker;
        self.client_logs += &match fault {
            Fault::PermanentOutage => self.with_outage(|| client.assert_fails(&["lost the GPU", TIMEOUT_MESSAGE])),
            Fault::KillWorker => {
                kill(worker, SIGKILL).unwrap();
                let log = client.assert_fails(&["lost the GPU"]);
                assert!(!log.contains(TIMEOUT_MESSAGE), "the client waited for a killed worker: {log}");
                log
            }
            _ => {
                kill(client.program, SIGKILL).unwrap();
                client.assert_fails(&[])
            }
        };
        let is_worker_timeout = |line: &str| line.contains(&format!("[{worker}]")) && line.contains(TIMEOUT_MESSAGE);
        let has_timed_out = read_file(DAEMON_LOG).lines().any(is_worker_timeout);
        assert_eq!(
            has_timed_out,
            matches!(fault, Fault::PermanentOutage),
            "timeout of worker {worker} after {fault:?}"
        );
        self.start_client()
    }

    /// Stops resetting idle sockets. An exit is detected immediately only if the liveness socket's FIN gets through.
    fn restore_network(&self, client: &Client) {
        self.server.network.lock_path(self.client_index).reset_ports.clear();
        client.assert_progress();
    }
}

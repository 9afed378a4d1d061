//! Seeded fault injection: programs that check their own results run while links fail and processes are killed.
//!
//! The seed determines each client's sequence of faults, but not their timing relative to the work or to each other.

mod client;
mod fault;
mod files;
mod injector;
mod network;
mod server;
mod suspension;

use std::{collections::BTreeMap, env, thread};

use fault::Fault;
use injector::FaultInjector;
use outboard_test_support::{NamespaceUser, run_in_namespaces_as};
use server::TestServer;

/// The log messages of the client's recovery paths. Each must occur in every run.
const RECOVERY_MESSAGES: [&str; 3] = ["resumed over tcp", "resumed over rdma", "falling back to TCP"];

struct TestPlan<'a> {
    client_count: u8,
    fault_count: usize,
    max_outage_ms: u64,
    lease_seconds: u64,
    /// Each fault then arrives while its client is being swapped out or in.
    has_swap: bool,
    /// The first faults of each client, before the random ones.
    initial_faults: &'a [&'a [Fault]],
}

/// Makes the first panic print the server's log and end the process. Later failures would only obscure it.
fn exit_on_first_panic() {
    let default_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        let log = files::read_file(files::DAEMON_LOG);
        let lines: Vec<_> = log.lines().collect();
        eprintln!("The end of the server's log:\n{}", lines[lines.len().saturating_sub(60)..].join("\n"));
        default_hook(panic);
        std::process::exit(1);
    }));
}

fn run_plan(TestPlan { client_count, fault_count, max_outage_ms, lease_seconds, has_swap, initial_faults }: TestPlan) {
    let seed = env::var("FAULT_SEED").map_or(1, |seed| seed.parse().expect("FAULT_SEED must be a number"));
    exit_on_first_panic();
    let (server, mut rng) =
        (TestServer::start(client_count, seed, lease_seconds, has_swap), fastrand::Rng::with_seed(seed));
    let mut event_counts = BTreeMap::<String, usize>::new();
    let client_logs: String = thread::scope(|scope| {
        let mut threads = Vec::new();
        for index in 0..client_count {
            let injector = FaultInjector::new(&server, index, rng.fork());
            let initial_faults = initial_faults.get(usize::from(index)).copied().unwrap_or_default();
            let mut fault_rng = rng.fork();
            let random_faults = std::iter::repeat_with(|| Fault::generate(&mut fault_rng, max_outage_ms));
            let faults: Vec<_> = (initial_faults.iter().copied().chain(random_faults))
                .filter(|fault| injector.uses_rdma() || !fault.needs_rdma())
                .take(fault_count / usize::from(client_count))
                .collect();
            for fault in &faults {
                *event_counts.entry(format!("{fault:?}").split(' ').take(1).collect()).or_default() += 1;
            }
            let thread = thread::Builder::new().name(format!("client {index}"));
            threads.push(thread.spawn_scoped(scope, move || injector.run_faults(&faults)).unwrap());
        }
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    server.assert_no_leaks();
    event_counts.extend(RECOVERY_MESSAGES.map(|message| (message.into(), client_logs.matches(message).count())));
    println!("seed {seed}, {fault_count} faults on the simulated GPU: {event_counts:#?}");
    assert!(event_counts.values().all(|&count| count > 0), "a recovery path was never taken");
}

#[test]
fn survives_40_faults() {
    let initial_faults: &[&[Fault]] = &[
        &[Fault::KillDaemon { downtime_ms: 200 }],
        &[Fault::FabricOutageUntilFallback, Fault::ResetAndRecover],
        &[Fault::ResetDuringPageFetch, Fault::KillClient],
        &[Fault::ResetDuringPageFetch, Fault::KillWorker],
        &[Fault::Outage { duration_ms: 6000 }],
    ];
    let plan = TestPlan {
        client_count: 5,
        fault_count: 40,
        max_outage_ms: 1000,
        lease_seconds: 10,
        has_swap: false,
        initial_faults,
    };
    run_in_namespaces_as(NamespaceUser::Current, || run_plan(plan));
}

#[test]
#[ignore = "takes minutes; `make test-faults` runs it"]
fn survives_150_faults_while_swapping() {
    let initial_faults: &[&[Fault]] = &[
        &[Fault::KillDaemon { downtime_ms: 200 }, Fault::KillWorker],
        &[Fault::FabricOutageUntilFallback, Fault::ResetAndRecover],
        &[Fault::ResetAndRecover, Fault::ResetAllSockets, Fault::KillClient],
    ];
    let plan = TestPlan {
        client_count: 3,
        fault_count: 150,
        max_outage_ms: 1000,
        lease_seconds: 45,
        has_swap: true,
        initial_faults,
    };
    run_in_namespaces_as(NamespaceUser::Current, || run_plan(plan));
}

#[test]
#[ignore = "takes minutes; `make test-faults` runs it"]
fn survives_500_faults() {
    let (permanent, long): (&[Fault], &[Fault]) = (&[Fault::PermanentOutage], &[Fault::Outage { duration_ms: 29_000 }]);
    let initial_faults = &[permanent, permanent, permanent, long, long, long, long];
    let plan = TestPlan {
        client_count: 10,
        fault_count: 500,
        max_outage_ms: 12_000,
        lease_seconds: 45,
        has_swap: false,
        initial_faults,
    };
    run_in_namespaces_as(NamespaceUser::Current, || run_plan(plan));
}

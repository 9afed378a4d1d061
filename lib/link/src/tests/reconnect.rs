//! Network links whose sockets are reset while they are in use.

use std::{
    sync::atomic::Ordering::SeqCst,
    thread,
    time::{Duration, Instant},
};

use super::fixture::{LinkPair, MockServer, generate_bytes, get_bytes, leak_pages, receive_blocking};
use crate::{Direction, FlushMode, LinkKind};

const LIVENESS_SOCKET_INDEX: usize = 1;
const MIN_RECONNECT_WAIT: Duration = Duration::from_millis(10);
const RECONNECT_COUNT: usize = 25;

/// Calls `workload` with increasing seeds while resetting sockets, until the link has reconnected `RECONNECT_COUNT`
/// times. An RDMA link gets TCP for some of those transports.
fn run_with_resets(server: &MockServer, mut workload: impl FnMut(u64) + Send) {
    let (mut rng, mut timeout) = (fastrand::Rng::with_seed(8), MIN_RECONNECT_WAIT);
    let needs_more_resets = || server.transport_count() <= RECONNECT_COUNT;
    thread::scope(|scope| {
        let workload_thread = scope.spawn(|| (0..).take_while(|_| needs_more_resets()).for_each(&mut workload));
        while !workload_thread.is_finished() && needs_more_resets() {
            let (previous_count, start) = (server.transport_count(), Instant::now());
            server.is_rdma_down.store(rng.u8(..4) == 0, SeqCst);
            let indices = [rng.usize(..), LIVENESS_SOCKET_INDEX];
            indices.into_iter().take(rng.usize(1..=2)).for_each(|index| server.reset_socket(index));
            // The timeout adapts, so that a slow machine can finish reconnecting. It cannot be unlimited, because the
            // link does not notice the reset of an idle socket.
            while server.transport_count() == previous_count && start.elapsed() < timeout {
                thread::sleep(Duration::from_millis(1));
            }
            let has_reconnected = server.transport_count() != previous_count;
            timeout = if has_reconnected { start.elapsed().max(MIN_RECONNECT_WAIT) } else { 2 * timeout };
            thread::sleep(Duration::from_micros(rng.u64(..30_000)));
        }
    });
}

#[test]
fn messages_arrive_exactly_once() {
    for kind in [LinkKind::Tcp, LinkKind::Rdma] {
        let LinkPair { mut client, mut worker, server, .. } = LinkPair::new(kind);
        thread::spawn(move || {
            while let Ok(message) = receive_blocking(&mut worker) {
                let _ = worker.sender.send(&message, &[], FlushMode::Immediate);
            }
        });
        run_with_resets(&server, |seed| {
            let (mut rng, sender) = (fastrand::Rng::with_seed(seed), client.sender.clone());
            let lengths: Vec<_> = (0..200).map(|index| rng.usize(..1 << (index % 20))).collect();
            let messages: Vec<_> = lengths.into_iter().map(|len| generate_bytes(&mut rng, len)).collect();
            thread::scope(|scope| {
                scope.spawn(|| {
                    messages.iter().for_each(|message| sender.send(message, &[], FlushMode::Deferred).unwrap())
                });
                for expected in &messages {
                    assert!(receive_blocking(&mut client).unwrap()[..] == expected[..], "over {kind}");
                }
            });
        });
    }
}

#[test]
fn interrupted_transfers_complete() {
    for kind in [LinkKind::Tcp, LinkKind::Rdma] {
        let (mut pair, block) = (LinkPair::new(kind), leak_pages(9 << 20));
        pair.pin(pair.arena.clone());
        let pinned = pair.pin(block);
        let (server, pair) = (pair.server.clone(), &mut pair);
        run_with_resets(&server, move |seed| {
            let mut expected = generate_bytes(&mut fastrand::Rng::with_seed(seed), pinned.len());
            pair.transfer(Direction::ToWorker, &mut expected, pair.arena.start).unwrap();
            pair.transfer(Direction::ToClient, pinned, pair.arena.start).unwrap();
            assert!(*pinned == expected, "over {kind}");
        });
    }
}

#[test]
fn pinned_blocks_are_registered_again() {
    let (pair, block) = (LinkPair::new(LinkKind::Rdma), leak_pages(1 << 16));
    pair.pin(pair.arena.clone());
    pair.pin(block.clone());
    let upload = || pair.transfer(Direction::ToWorker, get_bytes(block.start, block.len()), pair.arena.start).unwrap();
    upload();
    pair.server.reset_socket(LIVENESS_SOCKET_INDEX);
    while pair.server.transport_count() == 1 {
        let waiter = &pair.client.waiter;
        assert!(waiter.check_connected(Some(MIN_RECONNECT_WAIT)).is_ok(), "{:?}", waiter.close_reason());
    }
    upload();
    let counters = pair.bulk.rdma_counters().unwrap();
    assert_eq!((counters.remote_registrations.get(), counters.direct_bytes.get()), (2, 2 << 16), "{counters}");
}

#[test]
fn link_closes_if_worker_has_exited() {
    for kind in [LinkKind::Tcp, LinkKind::Rdma] {
        let mut pair = LinkPair::new(kind);
        pair.server.has_worker_exited.store(true, SeqCst);
        pair.server.reset_socket(LIVENESS_SOCKET_INDEX);
        assert!(receive_blocking(&mut pair.client).is_err());
        assert!(pair.transfer(Direction::ToClient, &mut [0; 8], pair.arena.start).is_err());
        assert!(pair.client.waiter.close_reason().unwrap().contains("no longer has"));
    }
}

#[test]
fn worker_counts_traffic() {
    for kind in [LinkKind::Tcp, LinkKind::Rdma] {
        let (mut pair, mut buffer) = (LinkPair::new(kind), vec![0; 16 << 20]);
        pair.pin(pair.arena.clone());
        pair.client.sender.send(&[0; 24], &[], FlushMode::Immediate).unwrap();
        receive_blocking(&mut pair.worker).unwrap();
        for direction in [Direction::ToWorker, Direction::ToClient, Direction::ToWorker, Direction::ToWorker] {
            pair.transfer(direction, &mut buffer, pair.arena.start).unwrap();
        }
        // Unpinned memory uses the control channel, so this transfer completes after the traffic report is processed.
        pair.bulk.unpin(pair.arena.clone());
        pair.transfer(Direction::ToClient, &mut [0], pair.arena.start).unwrap();
        assert_eq!(pair.worker.traffic.totals(), ((48 << 20) + 32, (16 << 20) + 1), "over {kind}");
    }
}

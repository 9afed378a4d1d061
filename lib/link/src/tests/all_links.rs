//! Behaviour that every kind of link has.

use std::{
    thread,
    time::{Duration, Instant},
};

use super::fixture::{LinkPair, generate_bytes, get_bytes, receive_blocking};
use crate::{Direction, FlushMode, LinkError, LinkKind, MAX_MESSAGE_BYTES};

/// Messages of all sizes, including the maximum.
fn generate_messages(seed: u64) -> impl Iterator<Item = Vec<u8>> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..600).map(move |index| {
        let len = if index == 300 { MAX_MESSAGE_BYTES } else { rng.usize(..1 << (index % 19)) };
        generate_bytes(&mut rng, len)
    })
}

#[test]
fn duplex_messages_arrive_in_order() {
    for mut pair in LinkPair::create_each_kind() {
        thread::scope(|scope| {
            for (seed, peer_seed, link) in [(1, 2, &mut pair.client), (2, 1, &mut pair.worker)] {
                let sender = link.sender.clone();
                scope.spawn(move || {
                    for (index, message) in generate_messages(seed).enumerate() {
                        let (head, body) = message.split_at(message.len() / 3);
                        let flush_mode = if index % 7 == 4 { FlushMode::Immediate } else { FlushMode::Deferred };
                        sender.send(head, body, flush_mode).unwrap();
                    }
                });
                scope.spawn(move || {
                    for expected in generate_messages(peer_seed) {
                        assert!(receive_blocking(link).unwrap()[..] == expected[..], "over {}", link.kind);
                    }
                });
            }
        });
    }
}

#[test]
fn slow_reader_loses_no_message() {
    for mut pair in LinkPair::create_each_kind() {
        let sender = pair.worker.sender.clone();
        let writer = thread::spawn(move || {
            (0..6000u32).try_for_each(|id| sender.send(&id.to_le_bytes(), &[7; 500], FlushMode::Immediate))
        });
        thread::sleep(Duration::from_millis(100));
        for id in 0..6000u32 {
            assert_eq!(receive_blocking(&mut pair.client).unwrap()[..4], id.to_le_bytes(), "over {}", pair.client.kind);
        }
        writer.join().unwrap().unwrap();
    }
}

#[test]
fn deferred_message_wakes_sleeping_reader() {
    for mut pair in LinkPair::create_each_kind() {
        for _ in 0..3 {
            let start = Instant::now();
            // The first wait may consume a wake-up left by the previous message.
            (0..2).for_each(|_| pair.worker.waiter.wait_for_message(Some(Duration::from_millis(10))));
            assert!(start.elapsed() >= Duration::from_millis(10), "over {}", pair.worker.kind);
            thread::scope(|scope| {
                scope.spawn(|| assert_eq!(&receive_blocking(&mut pair.worker).unwrap()[..], b"late"));
                thread::sleep(Duration::from_millis(20));
                pair.client.sender.send(b"late", b"", FlushMode::Deferred).unwrap();
            });
        }
    }
}

#[test]
fn link_survives_oversized_message() {
    for LinkPair { client, worker, .. } in LinkPair::create_each_kind().as_mut() {
        let result = client.sender.send(b"x", &vec![0; MAX_MESSAGE_BYTES], FlushMode::Immediate);
        assert!(matches!(result, Err(LinkError::Oversized(_))));
        client.sender.send(b"next", b"", FlushMode::Immediate).unwrap();
        assert_eq!(&receive_blocking(worker).unwrap()[..], b"next");
    }
}

#[test]
fn send_fails_after_peer_closes() {
    for LinkPair { client, worker, .. } in LinkPair::create_each_kind() {
        worker.waiter.shutdown();
        drop(worker);
        assert!(client.waiter.check_connected(None).is_err());
        let has_failed = (0..100).any(|_| client.sender.send(&[0; 1 << 16], b"", FlushMode::Immediate).is_err());
        assert!(has_failed, "over {}", client.kind);
    }
}

#[test]
fn bulk_data_round_trips() {
    let mut rng = fastrand::Rng::with_seed(2);
    for pair in LinkPair::create_each_kind() {
        pair.pin(pair.arena.clone());
        for len in [0, 1, 4097, 300_001, (5 << 20) + 5] {
            // The range crosses a boundary between two RDMA registration sections.
            let remote = pair.arena.start + (16 << 20) - len / 3;
            let (mut sent, mut received) = (generate_bytes(&mut rng, len), vec![0; len]);
            pair.transfer(Direction::ToWorker, &mut sent, remote).unwrap();
            pair.transfer(Direction::ToClient, &mut received, remote).unwrap();
            assert!(sent == received && *get_bytes(remote, len) == sent, "over {}", pair.client.kind);
        }
    }
}

/// Over shm the client copies within its own address space, so there is no access to restrict.
#[test]
fn transfer_outside_arena_fails() {
    for pair in [LinkKind::Ivshmem, LinkKind::Rdma, LinkKind::Tcp].map(LinkPair::new) {
        pair.pin(pair.arena.clone());
        let result = pair.transfer(Direction::ToClient, &mut [0; 2], pair.arena.end - 1);
        assert!(result.is_err(), "over {}", pair.client.kind);
    }
}

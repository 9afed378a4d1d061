//! The costs and access checks that are specific to RDMA.

use std::{sync::Arc, thread};

use outboard_verbs::{Access, CompletionQueue, DeviceList, Operation, QueuePair, WorkRequest};

use super::fixture::{LOOPBACK_ROUTE, LinkPair, generate_bytes, get_bytes, leak_pages, receive_blocking};
use crate::{Direction, FlushMode, LinkKind, rdma::route::get_device_and_path, side::Side};

#[test]
fn message_needs_at_most_one_work_request() {
    let LinkPair { mut client, mut worker, bulk, .. } = LinkPair::new(LinkKind::Rdma);
    let counters = bulk.rdma_counters().unwrap();
    let get_counts =
        || [&counters.ring_writes, &counters.ring_arrivals, &counters.ring_reads].map(|counter| counter.get());
    thread::spawn(move || {
        while let Ok(message) = receive_blocking(&mut worker) {
            if message[0] == 1 {
                worker.sender.send(&[0; 32], &[], FlushMode::Immediate).unwrap();
            }
        }
    });
    let sender = client.sender.clone();
    let mut call_blocking = || {
        sender.send(&[1; 64], &[], FlushMode::Immediate).unwrap();
        receive_blocking(&mut client).unwrap();
    };
    (0..300).for_each(|_| call_blocking());
    // The one read is the initial probe.
    assert_eq!(get_counts(), [300, 300, 1]);
    (0..3000).for_each(|_| sender.send(&[0; 200], &[], FlushMode::Deferred).unwrap());
    call_blocking();
    let [writes, arrivals, reads] = get_counts();
    assert!(writes <= 3301 && (arrivals, reads) == (301, 1), "{counters}");
}

#[test]
fn pinned_memory_is_not_copied() {
    let pair = LinkPair::new(LinkKind::Rdma);
    let (arena, local) = (pair.pin(pair.arena.clone()), pair.pin(leak_pages(4 << 20)));
    let expected = generate_bytes(&mut fastrand::Rng::with_seed(1), local.len());
    local.copy_from_slice(&expected);
    pair.transfer(Direction::ToWorker, local, pair.arena.start).unwrap();
    local.fill(0);
    pair.transfer(Direction::ToClient, local, pair.arena.start).unwrap();
    assert!(*local == expected && arena[..expected.len()] == expected);
    let counters = pair.bulk.rdma_counters().unwrap();
    assert_eq!([counters.direct_bytes.get(), counters.copied_bytes.get(), counters.tcp_bytes.get()], [8 << 20, 0, 0]);
    assert_eq!((counters.remote_registrations.get(), counters.bulk_requests.get()), (1, 4));
}

#[test]
fn repinned_block_uses_new_pages() {
    let pair = LinkPair::new(LinkKind::Rdma);
    let (local_block, remote_block) = (leak_pages(1 << 16), pair.arena.start..pair.arena.start + (1 << 16));
    for value in 1..4 {
        let (local, remote) = (pair.pin(local_block.clone()), pair.pin(remote_block.clone()));
        local.fill(value);
        pair.transfer(Direction::ToWorker, local, remote_block.start).unwrap();
        assert!(remote.iter().all(|&byte| byte == value));
        for block in [&local_block, &remote_block] {
            pair.bulk.unpin(block.clone());
            // SAFETY: only this test uses the pages.
            assert_eq!(unsafe { libc::madvise(block.start as _, block.len(), libc::MADV_DONTNEED) }, 0);
        }
    }
    let counters = pair.bulk.rdma_counters().unwrap();
    assert_eq!((counters.remote_registrations.get(), counters.direct_bytes.get()), (3, 3 << 16));
    // Unpinned memory is never registered.
    pair.transfer(Direction::ToWorker, &mut [9; 10], remote_block.start).unwrap();
    assert_eq!((counters.tcp_bytes.get(), get_bytes(remote_block.start, 1)[0]), (10, 9));
}

#[test]
fn remote_key_is_limited_to_its_region() {
    let (device_name, path) = get_device_and_path(&LOOPBACK_ROUTE, Side::Client);
    let [initiator, target, unrelated] = [(); 3].map(|()| DeviceList::load().unwrap().open(device_name).unwrap());
    let memory = leak_pages(4 << 12);
    let get_page = |index: usize| memory.start + (index << 12)..memory.start + ((index + 1) << 12);
    get_bytes(memory.start, 8).fill(1);
    let owners = [
        (&initiator, Access::LocalRead),
        (&target, Access::RemoteWrite),
        (&target, Access::RemoteRead),
        (&unrelated, Access::RemoteWrite),
    ];
    // SAFETY: the pages are never freed, and are accessed only between transfers.
    let regions: Vec<_> = (0..)
        .zip(owners)
        .map(|(index, (device, access))| unsafe { device.register(get_page(index), access) }.unwrap())
        .collect();
    // Returns whether the write completed successfully, and whether it changed the memory.
    let try_write = |remote_address, region_index: usize| {
        let [source, destination] = [&initiator, &target].map(|device| {
            let queue = CompletionQueue::new(device, 4).unwrap();
            QueuePair::new(Arc::clone(&queue), 1, queue, 1).unwrap()
        });
        for (local, peer) in [(&source, &destination), (&destination, &source)] {
            local.bind_to_port(&path, true).and_then(|()| local.connect(&path, peer.number(), 0, 0)).unwrap();
        }
        let request = WorkRequest {
            operation: Operation::Write,
            region: Some(&regions[0]),
            local_range: memory.start..memory.start + 8,
            remote_address,
            remote_key: regions[region_index].remote_key(),
            completion_id: Some(1),
        };
        // SAFETY: the local range is in its region.
        unsafe { source.post_send(request) }.unwrap();
        let mut polls = std::iter::repeat_with(|| source.send_completions.poll(drop));
        let result = polls.find(|result| !matches!(result, Ok(0))).unwrap();
        (result.is_ok(), get_bytes(remote_address + 7, 1)[0] == 1)
    };
    assert_eq!(try_write(get_page(1).start, 1), (true, true));
    for (remote_address, region_index) in [(get_page(1).end - 4, 1), (get_page(2).start, 2), (get_page(3).start, 3)] {
        assert_eq!(try_write(remote_address, region_index), (false, false));
    }
}

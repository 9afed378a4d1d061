//! Tests of both halves of the protocol together, with real page faults.

mod fixture;

use std::{
    fs::File,
    io::{Read, Write},
    os::fd::{AsRawFd, FromRawFd},
    sync::atomic::Ordering::SeqCst,
    thread,
};

use fixture::{Buffer, Fixture, GPU_LOCK, Mode, View};
use nix::{
    sys::{
        signal::Signal,
        wait::{WaitStatus, waitpid},
    },
    unistd::{ForkResult, fork},
};
use outboard_coherence::{
    Contents,
    MemoryKind::{self, Managed, Pinned, Registered},
    Region,
};

const MODES: [Mode; 3] = [Mode::Paged, Mode::PagedWithoutMove, Mode::Compared];
const KINDS: [MemoryKind; 3] = [Pinned, Managed, Registered];

fn for_each_configuration(len: usize, test: impl Fn(&'static Fixture, Buffer)) {
    for (mode, kind) in MODES.into_iter().flat_map(|mode| KINDS.map(|kind| (mode, kind))) {
        println!("{mode:?}, {kind:?}");
        let fixture = Fixture::new(mode);
        test(fixture, fixture.allocate(kind, len));
        fixture.synchronize(true);
    }
}

/// Runs `child` in a forked process, which exits with 0 if it returns true.
fn run_forked(child: impl FnOnce() -> bool) -> WaitStatus {
    // SAFETY: the child only touches memory and exits.
    match unsafe { fork() }.unwrap() {
        // SAFETY: `_exit` only ends the process.
        ForkResult::Child => unsafe { libc::_exit(i32::from(!child())) },
        ForkResult::Parent { child } => waitpid(child, None).unwrap(),
    }
}

/// The oracle is one plain array per buffer. While the GPU runs, it owns the bytes of one parity of `stripe`-byte
/// stripes and the CPU the others, so both write to the same pages without a data race.
#[test]
fn random_programs_match_single_memory() {
    for (seed, mode) in (0..12).zip(MODES.into_iter().cycle()) {
        let (mut rng, fixture) = (fastrand::Rng::with_seed(seed), Fixture::new(mode));
        let lens = [8, 5000, 100_000, 700_000].map(|len| len + rng.usize(..len));
        let buffers: Vec<_> = KINDS.iter().flat_map(|&kind| lens.map(|len| fixture.allocate(kind, len))).collect();
        let mut expected: Vec<_> = buffers.iter().map(|buffer| vec![0u8; buffer.cpu.1]).collect();
        let mut stripe = None;
        for step in 0..400 {
            let index = rng.usize(..buffers.len());
            let (Buffer { cpu, gpu }, expected) = (buffers[index], &mut expected[index]);
            let start = rng.usize(..cpu.1);
            let range = start..start + 1 + (rng.usize(..cpu.1 - start) >> rng.usize(..14));
            let is_gpu = stripe.is_some() && rng.bool();
            let view = if is_gpu { gpu } else { cpu };
            let size = stripe.unwrap_or(usize::MAX / 2);
            let stripes = (range.start / size..range.end.div_ceil(size)).filter(|index| (index % 2 == 1) == is_gpu);
            let owned = stripes.map(|index| range.start.max(index * size)..range.end.min((index + 1) * size)).take(300);
            match rng.usize(..10) {
                0..4 => owned.for_each(|part| {
                    expected[part.clone()].fill(rng.u8(..3));
                    view.write(part.start, &expected[part]);
                }),
                4..7 => owned.for_each(|part| {
                    assert!(view.read(part.clone()) == expected[part.clone()], "seed {seed}, step {step}, {part:?}");
                }),
                7 if stripe.is_some() => {
                    fixture.synchronize(true);
                    stripe = None;
                }
                _ => {
                    fixture.synchronize(false);
                    fixture.launch();
                    stripe = Some([1, 3, 64, 5000, 300_000][rng.usize(..5)]);
                }
            }
        }
        fixture.launch();
        fixture.synchronize(true);
        for (buffer, expected) in buffers.iter().zip(&expected) {
            assert!([buffer.cpu, buffer.gpu].iter().all(|view| view.read(0..view.1) == *expected), "seed {seed}");
        }
    }
}

#[test]
fn concurrent_writes_to_one_word_survive() {
    for_each_configuration(300_000, |fixture, Buffer { cpu, gpu }| {
        fixture.launch();
        let increment = |view: View, offset: usize| {
            for _ in 0..50 {
                view.bytes()[20_000 + offset].fetch_add(1, SeqCst);
                thread::sleep(std::time::Duration::from_micros(100));
            }
        };
        thread::scope(|scope| {
            scope.spawn(|| increment(gpu, 1));
            increment(cpu, 0);
        });
        fixture.launch();
        fixture.synchronize(true);
        assert_eq!([cpu, gpu].map(|view| view.read(20_000..20_002)), [[50, 50], [50, 50]]);
    });
}

/// The two sides take turns with no synchronization call. Each writes a payload, and then the flag before it.
#[test]
fn payload_is_visible_before_flag() {
    for_each_configuration(300_000, |fixture, Buffer { cpu, gpu }| {
        fixture.launch();
        let exchange = |view: View, first_turn: u32| {
            let (flag, payload) = view.words().split_first().unwrap();
            let mut stale_turns = Vec::new();
            for turn in (first_turn..10).step_by(2) {
                while flag.load(SeqCst) != turn {
                    thread::yield_now();
                }
                stale_turns
                    .extend(payload.iter().rev().any(|word| word.load(SeqCst) != turn * 0x0101_0101).then_some(turn));
                payload.iter().for_each(|word| word.store((turn + 1) * 0x0101_0101, SeqCst));
                flag.store(turn + 1, SeqCst);
            }
            assert!(stale_turns.is_empty(), "stale payload in turns {stale_turns:?}");
        };
        thread::scope(|scope| {
            scope.spawn(|| exchange(gpu, 1));
            exchange(cpu, 0);
        });
    });
}

/// The flag looks like any other word of its payload, and lies in the middle of it. The reader checks the last word at once.
#[test]
fn flag_of_any_form_follows_its_payload() {
    let configurations = [(Mode::Paged, Pinned), (Mode::Paged, Managed), (Mode::PagedWithoutMove, Pinned)];
    for (mode, kind) in configurations {
        let fixture = Fixture::new(mode);
        let Buffer { cpu, gpu } = fixture.allocate(kind, 200_000);
        fixture.launch();
        let exchange = |view: View, first_turn: u32| {
            let (words, get_value) = (view.words(), |turn: u32| turn.wrapping_mul(0x9e37_79b9));
            let (flag, last) = (&words[1000], &words[words.len() - 1]);
            let mut stale_turns = Vec::new();
            for turn in (first_turn..12).step_by(2) {
                let payload = loop {
                    let running = (view.0 == gpu.0).then(|| GPU_LOCK.lock());
                    if flag.load(SeqCst) == get_value(turn) {
                        break last.load(SeqCst);
                    }
                    running.into_iter().for_each(parking_lot::MutexGuard::unlock_fair);
                };
                stale_turns.extend((payload != get_value(turn)).then_some(turn));
                for word in words.iter().filter(|&word| !std::ptr::eq(word, flag)).chain([flag]) {
                    let _running = (view.0 == gpu.0).then(|| GPU_LOCK.lock());
                    word.store(get_value(turn + 1), SeqCst);
                }
            }
            assert!(stale_turns.is_empty(), "{mode:?}, {kind:?}: stale payload in turns {stale_turns:?}");
        };
        thread::scope(|scope| {
            scope.spawn(|| exchange(gpu, 1));
            exchange(cpu, 0);
        });
        fixture.synchronize(true);
    }
}

#[test]
fn fetched_flag_refreshes_resident_payload() {
    let fixture = Fixture::new(Mode::Paged);
    let [payload, flag] = [(); 2].map(|()| fixture.allocate(Pinned, 64));
    payload.cpu.write(0, &[1; 64]);
    fixture.launch();
    payload.gpu.write(0, &[2; 64]);
    flag.gpu.write(0, &[1]);
    assert_eq!((flag.cpu.read(0..1), payload.cpu.read(0..64)), (vec![1], vec![2; 64]));
}

#[test]
fn traffic_follows_touched_pages() {
    for kind in [Pinned, Managed] {
        let fixture = Fixture::new(Mode::Paged);
        let Buffer { cpu, gpu } = fixture.allocate(kind, 16 << 30);
        for round in 1..=10 {
            fixture.launch();
            gpu.write(5 << 30, &[round]);
            fixture.synchronize(true);
            assert_eq!(cpu.read(5 << 30..(5 << 30) + 1), [round]);
        }
        assert!(fixture.link_bytes.load(SeqCst) < 200 << 10, "{kind:?}");
    }
}

#[test]
fn large_array_has_no_shadow_copy() {
    const LEN: usize = 80 << 20;
    let fixture = Fixture::new(Mode::Paged);
    let Buffer { cpu, gpu } = fixture.allocate(Managed, LEN);
    let expected: Vec<_> = (0..=250).collect::<Vec<u8>>().repeat(LEN / 251);
    cpu.write(0, &expected);
    assert_eq!(fixture.cache().scan_cost(), 0);
    fixture.launch();
    assert!(gpu.read(0..expected.len()) == expected);
    gpu.write(1, &expected);
    fixture.synchronize(true);
    assert!(cpu.read(1..expected.len() + 1) == expected);
}

#[test]
fn system_calls_use_absent_pages() {
    for_each_configuration(400_000, |fixture, Buffer { cpu, gpu }| {
        fixture.launch();
        gpu.write(10_000, b"kernel");
        fixture.synchronize(true);
        let (mut reader, mut writer) = std::io::pipe().unwrap();
        // SAFETY: both ranges lie in the buffer.
        unsafe {
            writer.write_all(std::slice::from_raw_parts((cpu.0 + 10_000) as _, 6)).unwrap();
            reader.read_exact(std::slice::from_raw_parts_mut((cpu.0 + 300_000) as _, 6)).unwrap();
        }
        fixture.launch();
        assert_eq!(gpu.read(300_000..300_006), b"kernel");
    });
}

/// A buffer that is registered with io_uring is pinned as one for RDMA is, and keeps its physical pages.
#[test]
fn pages_pinned_for_dma_stay_in_place() {
    const IORING_REGISTER_BUFFERS: usize = 0;
    const LEN: usize = 1 << 20;
    let fixture = Fixture::new(Mode::Paged);
    let Buffer { cpu, gpu } = fixture.allocate(Pinned, LEN);
    // SAFETY: the calls take zeroed parameters, and one vector that describes the buffer.
    let _ring = unsafe {
        let descriptor = libc::syscall(libc::SYS_io_uring_setup, 1, [0u64; 15].as_mut_ptr());
        assert!(descriptor >= 0, "the test needs io_uring: {}", std::io::Error::last_os_error());
        let ring = File::from_raw_fd(descriptor.try_into().unwrap());
        let vector = libc::iovec { iov_base: cpu.0 as _, iov_len: LEN };
        assert_eq!(
            libc::syscall(libc::SYS_io_uring_register, ring.as_raw_fd(), IORING_REGISTER_BUFFERS, &vector, 1),
            0
        );
        ring
    };
    for round in 1..100 {
        fixture.launch();
        gpu.write(0, &vec![round; if round < 3 { LEN } else { 100 }]);
        fixture.synchronize(true);
        assert_eq!(fixture.cache().scan_cost(), LEN);
        assert!(cpu.read(0..LEN) == gpu.read(0..LEN));
    }
}

#[test]
fn unshared_region_keeps_its_contents() {
    const LEN: usize = 100_000;
    for mode in MODES {
        let (fixture, flags) = (Fixture::new(mode), libc::MAP_SHARED | libc::MAP_ANONYMOUS);
        // SAFETY: the first call makes a new mapping, and the second duplicates it.
        let [gpu, cpu] = unsafe {
            let home = libc::mmap(std::ptr::null_mut(), 2 * LEN, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0);
            [home, libc::mremap(home, 0, 2 * LEN, libc::MREMAP_MAYMOVE)].map(|start| View(start as usize, LEN))
        };
        cpu.write(LEN - 1, &[1]);
        fixture.launch();
        let region = Region { range: gpu.range(), local: cpu.0, kind: Pinned, is_shared: false, padding: 4096 };
        // SAFETY: both mappings are the test's.
        unsafe { fixture.cache().unshare_region(&region) }.unwrap();
        cpu.write(LEN - 2, &[2]);
        gpu.write(LEN - 3, &[3]);
        fixture.launch();
        fixture.synchronize(true);
        assert_eq!([cpu, gpu].map(|view| view.read(LEN - 3..LEN)), [[3, 2, 1], [3, 2, 1]], "{mode:?}");
    }
}

#[test]
fn forked_child_sees_pinned_memory() {
    let fixture = Fixture::new(Mode::Paged);
    let Buffer { cpu, gpu } = fixture.allocate(Pinned, 1 << 20);
    fixture.launch();
    gpu.write(500_000, &[7]);
    let guard = fixture.cache().prepare_fork();
    assert!(matches!(run_forked(|| cpu.bytes()[500_000].load(SeqCst) == 7), WaitStatus::Exited(_, 0)));
    drop(guard);
    gpu.write(500_000, &[8]);
    fixture.synchronize(true);
    assert_eq!(cpu.read(500_000..500_001), [8]);
}

#[test]
fn unregistering_restores_contents() {
    let fixture = Fixture::new(Mode::Paged);
    let Buffer { cpu, gpu } = fixture.allocate(Registered, 1 << 20);
    fixture.launch();
    gpu.write(0, &vec![9; gpu.1]);
    fixture.synchronize(true);
    fixture.cache().remove_regions(gpu.range(), Contents::InClient).unwrap();
    assert!(cpu.read(0..cpu.1) == vec![9; cpu.1]);
}

#[test]
fn replaced_registered_memory_is_not_evicted() {
    let fixture = Fixture::new(Mode::Paged);
    let Buffer { cpu, .. } = fixture.allocate(Registered, 4 << 20);
    cpu.read(0..cpu.1);
    let pages = outboard_coherence::cover_pages(&cpu.range());
    let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: the pages are the buffer's.
    unsafe { libc::mmap(pages.start as _, pages.len(), libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) };
    cpu.write(0, &vec![3; cpu.1]);
    fixture.launch();
    fixture.synchronize(true);
    assert!(cpu.read(0..cpu.1) == vec![3; cpu.1]);
}

#[test]
fn failed_fetch_never_returns_data() {
    let fixture = Fixture::new(Mode::Paged);
    let Buffer { cpu, .. } = fixture.allocate(Managed, 1 << 20);
    fixture.is_disconnected.store(true, SeqCst);
    let (_reader, writer) = std::io::pipe().unwrap();
    // SAFETY: the kernel checks the address.
    assert_eq!(unsafe { libc::write(writer.as_raw_fd(), cpu.0 as _, 1) }, -1);
    assert!(matches!(run_forked(|| cpu.bytes()[0].load(SeqCst) == 0), WaitStatus::Signaled(_, Signal::SIGSEGV, _)));
}

#[test]
fn atomic_instruction_waits_for_submitted_work() {
    let fixture = Fixture::new(Mode::Paged);
    let Buffer { cpu, gpu } = fixture.allocate(Managed, 4096);
    for round in 0..40 {
        *fixture.pending_work.lock() = Some(Box::new(move || _ = gpu.words()[0].fetch_add(10, SeqCst)));
        fixture.launch();
        assert_eq!(cpu.words()[0].fetch_add(1, SeqCst), 11 * round + 10);
        fixture.synchronize(round % 2 == 0);
    }
    assert!(fixture.conflicts.lock().is_empty());
}

#[test]
fn atomic_instruction_proceeds_beside_endless_work() {
    let fixture = Fixture::new(Mode::Paged);
    let Buffer { cpu, .. } = fixture.allocate(Managed, 4096);
    let (_sender, receiver) = std::sync::mpsc::channel::<()>();
    *fixture.pending_work.lock() = Some(Box::new(move || _ = receiver.recv()));
    for round in 0..100 {
        fixture.launch();
        assert_eq!(cpu.words()[0].fetch_add(1, SeqCst), round);
    }
}

#[test]
fn concurrent_writes_to_one_byte_are_reported() {
    let fixture = Fixture::new(Mode::Compared);
    let Buffer { cpu, gpu } = fixture.allocate(Pinned, 4096);
    // While the GPU counts as idle, no timer can deliver the first write before the second.
    cpu.write(100, &[1, 1]);
    gpu.write(101, &[2, 2]);
    fixture.synchronize(true);
    assert_eq!(*fixture.conflicts.lock(), [gpu.0 + 101]);
}

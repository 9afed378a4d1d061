//! The incoming packets of one queue pair, in a shared memory file that its peer also maps.

use std::{
    fs::{self, File, OpenOptions, Permissions},
    io,
    os::{fd::AsRawFd, unix::fs::PermissionsExt},
    path::PathBuf,
    ptr,
    sync::atomic::{AtomicI32, AtomicU32, AtomicUsize, Ordering::SeqCst},
};

use crossbeam_utils::CachePadded;

use crate::{
    adapter::TimingModel,
    machine_shm::get_machine_shm_path,
    packet::{HEADER_BYTES, MAX_PAYLOAD_BYTES, Packet, PacketKind},
};

/// Small enough to stay in the CPU caches. Packets are not delayed here; only completions are.
const CAPACITY: usize = 512 << 10;
/// Requests leave this much space for responses, so that two busy sides cannot deadlock.
const RESPONSE_RESERVE_BYTES: usize = 64 << 10;

#[repr(C)]
struct SharedState {
    write_position: CachePadded<AtomicUsize>,
    read_position: CachePadded<AtomicUsize>,
    /// A futex word. The owner's adapter thread waits while it is 1.
    is_asleep: CachePadded<AtomicU32>,
    /// The number of the owner's completion queues that are armed. If it is not 0, no thread may be polling.
    armed_count: AtomicI32,
    model: TimingModel,
    /// A packet that starts near `CAPACITY` extends past it instead of wrapping.
    packets: CachePadded<[u8; CAPACITY + HEADER_BYTES + MAX_PAYLOAD_BYTES]>,
}

pub struct PacketRing {
    shared: *mut SharedState,
    pub queue_pair_number: u32,
    /// Open only on the peer's side.
    file: Option<File>,
}

// SAFETY: the positions are atomic, and there is one writer and one reader at a time.
unsafe impl Send for PacketRing {}
// SAFETY: as above.
unsafe impl Sync for PacketRing {}

fn get_path(queue_pair_number: u32) -> PathBuf {
    get_machine_shm_path(&format!("outboard-fabric-{queue_pair_number}"))
}

fn map_file(file: &File) -> io::Result<*mut SharedState> {
    let (len, flags) = (size_of::<SharedState>(), libc::MAP_SHARED | libc::MAP_POPULATE);
    // SAFETY: the mapping replaces no other memory, and the advice does not change its contents.
    unsafe {
        let start = libc::mmap(ptr::null_mut(), len, libc::PROT_READ | libc::PROT_WRITE, flags, file.as_raw_fd(), 0);
        let is_mapped = start != libc::MAP_FAILED && libc::madvise(start, len, libc::MADV_DONTFORK) == 0;
        if is_mapped { Ok(start.cast()) } else { Err(io::Error::last_os_error()) }
    }
}

impl PacketRing {
    /// Creates the ring of a new queue pair, with a random number.
    pub fn create(model: TimingModel) -> io::Result<Self> {
        let queue_pair_number = fastrand::u32(2..1 << 24);
        let file = match OpenOptions::new().read(true).write(true).create_new(true).open(get_path(queue_pair_number)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Self::create(model),
            result => result?,
        };
        // The worker runs as another user.
        file.set_permissions(Permissions::from_mode(0o666))?;
        file.set_len(size_of::<SharedState>() as u64)?;
        // The mapping holds this lock until the owner unmaps it or exits.
        file.lock()?;
        let shared = map_file(&file)?;
        // SAFETY: no other process has the file's name yet.
        unsafe { (*shared).model = model };
        Ok(Self { shared, queue_pair_number, file: None })
    }

    /// Opens the peer's ring.
    pub fn open(queue_pair_number: u32) -> io::Result<Self> {
        let file = OpenOptions::new().read(true).write(true).open(get_path(queue_pair_number))?;
        Ok(Self { shared: map_file(&file)?, queue_pair_number, file: Some(file) })
    }

    /// Removes the file's name. This has an effect only for its owner and root.
    pub fn unlink(&self) {
        let _ = fs::remove_file(get_path(self.queue_pair_number));
    }

    pub fn has_owner_exited(&self) -> bool {
        self.file.as_ref().is_some_and(|file| file.try_lock_shared().is_ok())
    }

    fn shared(&self) -> &SharedState {
        // SAFETY: the mapping lives as long as `self`. `packets` is accessed only through `get_pointer`.
        unsafe { &*self.shared }
    }

    fn get_pointer(&self, position: usize) -> *mut u8 {
        // SAFETY: the offset is inside the array.
        unsafe { (&raw mut (*self.shared).packets).cast::<u8>().add(position % CAPACITY) }
    }

    pub fn model(&self) -> TimingModel {
        self.shared().model
    }

    pub fn armed_count(&self) -> &AtomicI32 {
        &self.shared().armed_count
    }

    pub fn is_empty(&self) -> bool {
        self.shared().write_position.load(SeqCst) == self.shared().read_position.load(SeqCst)
    }

    /// Appends a packet. Returns `false` if there is not enough space.
    ///
    /// # Safety
    /// There is one writer at a time, and `payload` is valid for the packet's length.
    pub unsafe fn push(&self, cached_read_position: &mut usize, packet: Packet, payload: *const u8) -> bool {
        let position = self.shared().write_position.load(SeqCst);
        let is_response = matches!(packet.kind, PacketKind::ReadResponse | PacketKind::Ack);
        let end = position + packet.stored_len() + if is_response { 0 } else { RESPONSE_RESERVE_BYTES };
        if end - *cached_read_position > CAPACITY {
            *cached_read_position = self.shared().read_position.load(SeqCst);
            if end - *cached_read_position > CAPACITY {
                return false;
            }
        }
        self.get_pointer(position).cast::<Packet>().write(packet);
        if packet.stored_len() > HEADER_BYTES {
            self.get_pointer(position).add(HEADER_BYTES).copy_from_nonoverlapping(payload, packet.len as usize);
        }
        self.shared().write_position.store(position + packet.stored_len(), SeqCst);
        true
    }

    /// Passes the next packet and its payload to `handle`. Returns `false` if the ring is empty.
    ///
    /// # Safety
    /// There is one reader at a time.
    pub unsafe fn pop(&self, handle: impl FnOnce(Packet, *const u8)) -> bool {
        if self.is_empty() {
            return false;
        }
        let position = self.shared().read_position.load(SeqCst);
        let packet = self.get_pointer(position).cast::<Packet>().read();
        handle(packet, self.get_pointer(position).add(HEADER_BYTES));
        self.shared().read_position.store(position + packet.stored_len(), SeqCst);
        true
    }

    /// Wakes the owner's adapter thread.
    pub fn wake(&self) {
        let is_asleep = &self.shared().is_asleep;
        if is_asleep.load(SeqCst) == 1 && is_asleep.swap(0, SeqCst) == 1 {
            // SAFETY: the futex word is mapped.
            unsafe { libc::syscall(libc::SYS_futex, is_asleep.as_ptr(), libc::FUTEX_WAKE, 1) };
        }
    }

    /// Sleeps for the nanoseconds that `get_timeout` returns. A [`Self::wake`] during or after that call ends the sleep.
    pub fn sleep(&self, get_timeout: impl FnOnce() -> u64) {
        let is_asleep = &self.shared().is_asleep;
        is_asleep.store(1, SeqCst);
        let timeout = get_timeout().cast_signed();
        if timeout > 0 && self.is_empty() {
            let timeout = libc::timespec { tv_sec: timeout / 1_000_000_000, tv_nsec: timeout % 1_000_000_000 };
            // SAFETY: the futex word is mapped, and the other pointer refers to a local variable.
            unsafe { libc::syscall(libc::SYS_futex, is_asleep.as_ptr(), libc::FUTEX_WAIT, 1, &timeout) };
        }
        is_asleep.store(0, SeqCst);
    }
}

impl Drop for PacketRing {
    fn drop(&mut self) {
        // SAFETY: `self` owns the mapping.
        unsafe { libc::munmap(self.shared.cast(), size_of::<SharedState>()) };
    }
}

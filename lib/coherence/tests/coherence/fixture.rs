//! A cache and its home memory in one process. The test plays the GPU by writing to the home copy.

use std::{
    num::NonZeroUsize,
    ops::Range,
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicUsize, Ordering::SeqCst},
    },
};

use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous};
use outboard_coherence::{
    Contents, Error, Gpu, HomeMemory, MemoryKind, PAGE_BYTES, PageCache, Region, STAGING_BYTES, ScanReason, Scope,
    Staging, Transport, Userfault, wire::Command,
};
use parking_lot::{Mutex, MutexGuard};

const SCOPE: Scope = Scope { context: 1, stream: Some(1) };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Paged,
    /// As on Linux before 6.8.
    PagedWithoutMove,
    Compared,
}

pub fn map_memory(len: usize) -> usize {
    let (protection, flags) =
        (ProtFlags::PROT_READ | ProtFlags::PROT_WRITE, MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE);
    // SAFETY: the mapping is not fixed.
    unsafe { mmap_anonymous(None, NonZeroUsize::new(len).unwrap(), protection, flags) }.unwrap().as_ptr() as usize
}

/// A mock kernel holds this lock during each access that a pause must exclude.
pub static GPU_LOCK: Mutex<()> = Mutex::new(());

#[derive(Default)]
pub struct MockGpu;

impl Gpu for MockGpu {
    type Pause = MutexGuard<'static, ()>;

    fn wait_until_idle(&self) -> bool {
        false
    }

    fn pause(&self) -> Self::Pause {
        GPU_LOCK.lock()
    }
}

#[derive(Default)]
pub struct Fixture {
    home: Mutex<HomeMemory<MockGpu>>,
    cache: OnceLock<PageCache<Loopback>>,
    staging: usize,
    /// How many bytes of commands, data and updates have crossed the link.
    pub link_bytes: AtomicUsize,
    pub is_disconnected: AtomicBool,
    /// Plays the work that is still running when the cache waits for the GPU.
    pub pending_work: Mutex<Option<Box<dyn FnOnce() + Send>>>,
    pub conflicts: Mutex<Vec<usize>>,
}

#[derive(Clone, Copy)]
pub struct Loopback(&'static Fixture);

impl Transport for Loopback {
    fn post(&self, command: &Command, input: &[u8]) -> Result<(), Error> {
        self.0.execute(command, input.as_ptr().cast_mut(), input.len()).map(drop)
    }

    fn call(&self, command: &Command, output: &mut [u8]) -> Result<u64, Error> {
        self.0.execute(command, output.as_mut_ptr(), output.len())
    }

    fn staging(&self) -> Staging {
        Staging { local: self.0.staging, remote: self.0.staging }
    }

    fn upload(&self, offsets: Range<usize>) -> Result<(), Error> {
        self.0.link_bytes.fetch_add(offsets.len(), SeqCst);
        Ok(())
    }

    fn download(&self, offsets: Range<usize>) -> Result<(), Error> {
        self.upload(offsets)
    }

    fn poll(&self) {
        self.0.with_home(|home| home.scan(ScanReason::Timer));
    }

    fn wait_for_downloads(&self) {}

    fn inspect_writes(&self, _bytes: &[u8]) {}

    fn may_be_polled(&self, _address: usize) -> bool {
        true
    }

    fn wait_for_gpu(&self, _address: usize) {
        let work = self.0.pending_work.lock().take();
        work.into_iter().for_each(|work| work());
        self.0.with_home(|home| home.scan(ScanReason::Synchronization));
    }

    fn report_conflict(&self, address: usize) {
        self.0.conflicts.lock().push(address);
    }
}

impl Fixture {
    pub fn new(mode: Mode) -> &'static Self {
        let fixture = &*Box::leak(Box::new(Self { staging: map_memory(STAGING_BYTES), ..Self::default() }));
        let userfault = (mode != Mode::Compared).then(|| {
            let mut userfault = Userfault::open().expect("the test needs root, or access to /dev/userfaultfd");
            userfault.can_move &= mode == Mode::Paged;
            userfault
        });
        fixture.cache.get_or_init(|| PageCache::new(Loopback(fixture))).start(userfault).unwrap();
        fixture
    }

    pub fn cache(&self) -> &PageCache<Loopback> {
        self.cache.get().unwrap()
    }

    fn with_home<R>(&self, operation: impl FnOnce(&mut HomeMemory<MockGpu>) -> R) -> R {
        let mut home = self.home.lock();
        let result = operation(&mut home);
        for message in home.take_messages() {
            self.link_bytes.fetch_add(message.len(), SeqCst);
            self.cache().receive_update(&message);
        }
        result
    }

    fn execute(&self, command: &Command, data: *mut u8, len: usize) -> Result<u64, Error> {
        if self.is_disconnected.load(SeqCst) {
            return Err(Error::Disconnected);
        }
        self.link_bytes.fetch_add(size_of::<Command>() + len, SeqCst);
        // SAFETY: the fixture never unmaps home memory.
        Ok(self.with_home(|home| unsafe { home.execute(command, data) }))
    }

    /// Adds a region of zeros. A registered one starts and ends inside a page.
    pub fn allocate(&self, kind: MemoryKind, len: usize) -> Buffer {
        let offset = if kind == MemoryKind::Registered { 40 } else { 0 };
        let [cpu, gpu] = [(); 2].map(|()| map_memory(len + 2 * PAGE_BYTES) + offset);
        let len = if kind == MemoryKind::Managed { len.next_multiple_of(PAGE_BYTES) } else { len };
        let region = Region { range: gpu..gpu + len, local: cpu, kind, is_shared: false, padding: 0 };
        let contents = if kind == MemoryKind::Registered { Contents::InClient } else { Contents::Empty };
        // SAFETY: both mappings are new.
        unsafe { self.cache().add_region(&region, contents) }.unwrap();
        Buffer { cpu: View(cpu, len), gpu: View(gpu, len) }
    }

    pub fn launch(&self) {
        self.cache().start_submission();
        self.cache().release().unwrap();
        self.cache().finish_submission(SCOPE);
    }

    /// With `is_complete`, the wait covers all work, and the GPU is idle afterwards.
    pub fn synchronize(&self, is_complete: bool) {
        let checkpoint = self.cache().take_checkpoint();
        self.with_home(|home| home.scan(ScanReason::Synchronization));
        self.cache().acquire(is_complete.then_some((checkpoint, SCOPE))).unwrap();
    }
}

#[derive(Clone, Copy)]
pub struct Buffer {
    pub cpu: View,
    pub gpu: View,
}

/// An address and a length.
#[derive(Clone, Copy)]
pub struct View(pub usize, pub usize);

impl View {
    pub fn range(self) -> Range<usize> {
        self.0..self.0 + self.1
    }

    pub fn bytes(self) -> &'static [AtomicU8] {
        // SAFETY: the memory stays mapped.
        unsafe { std::slice::from_raw_parts(self.0 as _, self.1) }
    }

    pub fn words(self) -> &'static [AtomicU32] {
        // SAFETY: the memory stays mapped, and is aligned.
        unsafe { std::slice::from_raw_parts(self.0 as _, self.1 / 4) }
    }

    pub fn write(self, offset: usize, bytes: &[u8]) {
        // SAFETY: slicing checks the bounds.
        unsafe { bytes.as_ptr().copy_to(self.bytes()[offset..][..bytes.len()].as_ptr() as _, bytes.len()) };
    }

    pub fn read(self, offsets: Range<usize>) -> Vec<u8> {
        // SAFETY: slicing checks the bounds.
        unsafe { std::slice::from_raw_parts(self.bytes()[offsets.clone()].as_ptr().cast(), offsets.len()) }.to_vec()
    }
}

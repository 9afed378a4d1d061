//! Checks the CUDA semantics on which the product's tests rely, without the product. Each test has its own context.

use std::ffi::CStr;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use crate::abi::{Address, CStrPtr, Handle, In, Out};
use crate::cuda::{capture::*, context::*, copy::*, event::*, function::*, graph::*, graph_exec::*, graph_nodes::*};
use crate::cuda::{init::*, launch::*, managed::*, memory::*, memset::*, module::*, pool::*, stream::*};
use crate::cuda::{stream_operations::*, virtual_memory::*};
use crate::error::*;
use crate::queue::QUEUE_DEPTH;
use crate::state::*;

const CAPTURE_MODE_THREAD_LOCAL: u32 = 1;
const CAPTURE_MODE_RELAXED: u32 = 2;
const GPU: Location = Location::from_device(0);

/// Returns the output of a call that must succeed.
fn get_output<T: Copy + Default>(call: impl FnOnce(Out<T>) -> Status) -> T {
    let mut value = T::default();
    call(Out::new(&mut value)).unwrap();
    value
}

fn get_address<T>(value: &T) -> Address {
    std::ptr::from_ref(value) as Address
}

fn load_library(image: Address) -> Result<Handle> {
    let mut library = 0;
    cuLibraryLoadData(Out::new(&mut library), image, 0, 0, 0, 0, 0, 0).and(Ok(library))
}

fn read_word(address: Address) -> u32 {
    let mut value = 0u32;
    cuMemcpyDtoH_v2(&raw mut value as Address, address, 4).unwrap();
    value
}

/// Returns the state after the `advance` kernel has run with each of `salts`.
fn compute_state(salts: impl IntoIterator<Item = u32>) -> u32 {
    salts.into_iter().fold(0, |state, salt| state.wrapping_mul(1_664_525).wrapping_add(salt))
}

struct Fixture {
    context: Handle,
    library: Handle,
    /// A word of device memory, which the `advance` kernel updates.
    state: Address,
    /// A word of pinned memory, on which blocked streams wait.
    flag: Box<AtomicU32>,
}

impl Fixture {
    fn new() -> Self {
        cuInit(0).unwrap();
        let context = get_output(|out| cuCtxCreate_v4(out, None, 0, 0));
        let flag = Box::new(AtomicU32::new(0));
        cuMemHostRegister_v2(get_address(&*flag), 4, 0).unwrap();
        let library = load_library(c".version 9.0".as_ptr() as Address).unwrap();
        Self { context, library, state: get_output(|out| cuMemAlloc_v2(out, 4)), flag }
    }

    fn get_kernel(&self, name: &'static CStr) -> Handle {
        get_output(|out| cuLibraryGetKernel(out, self.library, CStrPtr::new(name)))
    }

    fn launch_advance(&self, stream: Handle, block_size: u32, shared_bytes: u32, salt: u32) -> Status {
        let (kernel, pointers) = (self.get_kernel(c"update_state"), [get_address(&self.state), get_address(&salt)]);
        cuLaunchKernel(kernel, 1, 1, 1, block_size, 1, 1, shared_bytes, stream, get_address(&pointers), 0)
    }

    fn add_advance_node(&self, graph: Handle, salt: u32) -> Handle {
        let pointers = [get_address(&self.state), get_address(&salt)];
        let (function, argument_pointers) = (self.get_kernel(c"update_state"), get_address(&pointers));
        let launch =
            KernelParametersV1 { function, grid: [1; 3], block: [1; 3], argument_pointers, ..Default::default() };
        get_output(|out| cuGraphAddKernelNode(out, graph, In::NULL, 0, In::new(&[launch])))
    }

    fn create_blocked_stream(&self, flags: u32) -> Handle {
        let stream = get_output(|out| cuStreamCreate(out, flags));
        cuStreamWaitValue32_v2(stream, get_address(&*self.flag), 1, 0).unwrap();
        stream
    }

    fn unblock_streams(&self) {
        self.flag.store(1, SeqCst);
    }

    fn read_state(&self) -> u32 {
        read_word(self.state)
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        self.unblock_streams();
        cuCtxDestroy_v2(self.context).unwrap();
    }
}

#[test]
fn full_queue_blocks_submission() {
    let fixture = Fixture::new();
    let stream = fixture.create_blocked_stream(0);
    let returned_count = AtomicU64::new(0);
    thread::scope(|scope| {
        scope.spawn(|| {
            for salt in 0..2000 {
                fixture.launch_advance(stream, 1, 0, salt).unwrap();
                returned_count.fetch_add(1, SeqCst);
            }
        });
        // The wait operation occupies one queue entry.
        while returned_count.load(SeqCst) < QUEUE_DEPTH - 1 {
            thread::yield_now();
        }
        thread::sleep(Duration::from_millis(50));
        let count_while_blocked = returned_count.load(SeqCst);
        fixture.unblock_streams();
        assert_eq!(count_while_blocked, QUEUE_DEPTH - 1);
    });
    assert_eq!(fixture.read_state(), compute_state(0..2000));
}

#[test]
fn legacy_stream_ignores_non_blocking_streams() {
    let fixture = Fixture::new();
    fixture.create_blocked_stream(NON_BLOCKING);
    cuMemsetD32_v2(fixture.state, 7, 1).unwrap();
    assert_eq!(fixture.read_state(), 7);
}

#[test]
fn legacy_stream_waits_for_blocking_streams() {
    let fixture = Fixture::new();
    fixture.create_blocked_stream(0);
    let event = get_output(|out| cuEventCreate(out, 0));
    cuEventRecord(event, 0).unwrap();
    thread::sleep(Duration::from_millis(20));
    assert_eq!(cuEventQuery(event), Err(NOT_READY));
    fixture.unblock_streams();
    assert_eq!(cuEventSynchronize(event), Ok(()));
}

#[test]
fn only_pageable_sources_are_read_immediately() {
    for (is_pinned, expected) in [(false, 1), (true, 2)] {
        let source = AtomicU32::new(1);
        let fixture = Fixture::new();
        if is_pinned {
            cuMemHostRegister_v2(get_address(&source), 4, 0).unwrap();
        }
        cuMemcpyHtoDAsync_v2(fixture.state, get_address(&source), 4, fixture.create_blocked_stream(0)).unwrap();
        source.store(2, SeqCst);
        fixture.unblock_streams();
        assert_eq!(fixture.read_state(), expected);
    }
}

#[test]
fn invalid_arguments_are_recoverable() {
    let fixture = Fixture::new();
    assert_eq!(fixture.launch_advance(0, 1025, 0, 1), Err(INVALID_VALUE));
    assert_eq!(fixture.launch_advance(0, 1, 50_000, 1), Err(INVALID_VALUE));
    assert_eq!(cuMemcpyHtoD_v2(fixture.state, get_address(&0u64), 8), Err(INVALID_VALUE));
    cuKernelSetAttribute(MAX_DYNAMIC_SHARED_BYTES, 50_000, fixture.get_kernel(c"update_state"), 0).unwrap();
    fixture.launch_advance(0, 1, 50_000, 5).unwrap();
    assert_eq!(fixture.read_state(), 5);
}

#[test]
fn trap_is_sticky() {
    let fixture = Fixture::new();
    cuLaunchKernel(fixture.get_kernel(c"raise_trap"), 1, 1, 1, 1, 1, 1, 0, 0, 0, 0).unwrap();
    assert_eq!(cuCtxSynchronize(), Err(LAUNCH_FAILED));
    assert_eq!(fixture.launch_advance(0, 1, 0, 1), Err(LAUNCH_FAILED));
}

#[test]
fn parameter_offsets_match_the_signature() {
    let fixture = Fixture::new();
    let kernel = fixture.get_kernel(c"sum_arguments");
    let offsets = [0, 1, 2, 3, 4].map(|index| get_output(|out| cuKernelGetParamInfo(kernel, index, out, Out::NULL)));
    assert_eq!(offsets, [0, 8, 344, 352, 360]);
    assert_eq!(cuKernelGetParamInfo(kernel, 5, Out::new(&mut 0), Out::NULL), Err(INVALID_VALUE));
}

#[test]
fn kernel_handles_differ_from_function_handles() {
    let fixture = Fixture::new();
    let kernel = fixture.get_kernel(c"sum_arguments");
    let function = get_output(|out| cuKernelGetFunction(out, kernel));
    assert_eq!(get_output(|out| cuFuncGetParamInfo(function, 1, out, Out::NULL)), 8);
    assert_eq!(cuFuncGetParamInfo(kernel, 0, Out::new(&mut 0), Out::NULL), Err(INVALID_HANDLE));
    assert_eq!(cuKernelGetParamInfo(function, 0, Out::new(&mut 0), Out::NULL), Err(INVALID_HANDLE));
}

#[test]
fn truncated_fatbin_is_rejected() {
    cuInit(0).unwrap();
    let header = [0x0010_0001_ba55_ed50_usize, 24];
    let load_wrapped =
        |fatbin: &[usize]| load_library(get_address(&[0x1_4662_43b1, fatbin.as_ptr() as Address, 0])).map(drop);
    assert_eq!(load_wrapped(&[header, [0x10_0101_0002, 8], [0, 0]].concat()), Ok(()));
    assert_eq!(load_wrapped(&[header, [0, 0], [0, 0]].concat()), Err(INVALID_IMAGE));
    assert_eq!(load_wrapped(&[0, 0]), Err(INVALID_IMAGE));
}

#[test]
fn captured_work_runs_at_graph_launch() {
    let fixture = Fixture::new();
    let stream = get_output(|out| cuStreamCreate(out, 0));
    cuStreamBeginCapture_v2(stream, CAPTURE_MODE_THREAD_LOCAL).unwrap();
    fixture.launch_advance(stream, 1, 0, 1).unwrap();
    let graph = get_output(|out| cuStreamEndCapture(stream, out));
    assert_eq!(fixture.read_state(), 0);
    let executable = get_output(|out| cuGraphInstantiateWithFlags(out, graph, 0));
    cuGraphLaunch(executable, stream).and(cuGraphLaunch(executable, stream)).unwrap();
    assert_eq!(fixture.read_state(), compute_state([1, 1]));
}

#[test]
fn capture_is_bound_to_its_thread() {
    let _fixture = Fixture::new();
    let stream = get_output(|out| cuStreamCreate(out, 0));
    let end_on_other_thread = |mode| {
        cuStreamBeginCapture_v2(stream, mode).unwrap();
        thread::spawn(move || cuStreamEndCapture(stream, Out::NULL)).join().unwrap()
    };
    assert_eq!(end_on_other_thread(CAPTURE_MODE_THREAD_LOCAL), Err(STREAM_CAPTURE_WRONG_THREAD));
    assert_eq!(end_on_other_thread(CAPTURE_MODE_RELAXED), Ok(()));
}

#[test]
fn synchronize_invalidates_capture() {
    let _fixture = Fixture::new();
    let stream = get_output(|out| cuStreamCreate(out, 0));
    cuStreamBeginCapture_v2(stream, CAPTURE_MODE_THREAD_LOCAL).unwrap();
    assert_eq!(cuStreamSynchronize(stream), Err(STREAM_CAPTURE_UNSUPPORTED));
    assert_eq!(cuStreamEndCapture(stream, Out::NULL), Err(STREAM_CAPTURE_INVALIDATED));
}

#[test]
fn graph_runs_in_dependency_order() {
    let fixture = Fixture::new();
    let graph = get_output(|out| cuGraphCreate(out, 0));
    let [third, first, second] = [3, 1, 2].map(|salt| fixture.add_advance_node(graph, salt));
    cuGraphAddDependencies(graph, In::new(&[first, second]), In::new(&[second, third]), 2).unwrap();
    cuGraphLaunch(get_output(|out| cuGraphInstantiateWithFlags(out, graph, 0)), 0).unwrap();
    assert_eq!(fixture.read_state(), compute_state([1, 2, 3]));
}

#[test]
fn cyclic_graph_cannot_be_instantiated() {
    let fixture = Fixture::new();
    let graph = get_output(|out| cuGraphCreate(out, 0));
    let [first, second] = [1, 2].map(|salt| fixture.add_advance_node(graph, salt));
    cuGraphAddDependencies(graph, In::new(&[first, second]), In::new(&[second, first]), 2).unwrap();
    assert_eq!(cuGraphInstantiateWithFlags(Out::new(&mut 0), graph, 0), Err(INVALID_VALUE));
}

#[test]
fn async_free_waits_for_earlier_work() {
    let fixture = Fixture::new();
    let stream = fixture.create_blocked_stream(0);
    let buffer = get_output(|out| cuMemAllocAsync(out, 4, stream));
    cuMemsetD32Async(buffer, 9, 1, stream).unwrap();
    cuMemcpyDtoDAsync_v2(fixture.state, buffer, 4, stream).unwrap();
    cuMemFreeAsync(buffer, stream).unwrap();
    fixture.unblock_streams();
    assert_eq!(fixture.read_state(), 9);
}

#[test]
fn range_attribute_requires_all_pages() {
    let _fixture = Fixture::new();
    let start = get_output(|out| cuMemAllocManaged(out, 3 << 12, 1));
    let is_read_mostly =
        |offset, bytes| get_output(|out| cuMemRangeGetAttribute(out, 4, 1, start + offset, bytes)) == 1;
    cuMemAdvise_v2(start, 3 << 12, 1, GPU).and(cuMemAdvise_v2(start + 5000, 1, 2, GPU)).unwrap();
    assert!(is_read_mostly(0, 1 << 12) && is_read_mostly(2 << 12, 1 << 12));
    assert!(!is_read_mostly(0, 3 << 12) && !is_read_mostly(1 << 12, 1));
}

#[test]
fn pool_keeps_memory_up_to_its_threshold() {
    let _fixture = Fixture::new();
    for location in [GPU, Location { kind: Location::HOST_NUMA, id: 0 }] {
        let properties = PoolProperties { allocation_type: ALLOCATION_TYPE_PINNED, location, ..Default::default() };
        let pool = get_output(|out| cuMemPoolCreate(out, In::new(&[properties])));
        let get_usage = || {
            [USED_CURRENT, RESERVED_CURRENT].map(|attribute| {
                let mut bytes = 0usize;
                cuMemPoolGetAttribute(pool, attribute, &raw mut bytes as Address).unwrap();
                bytes
            })
        };
        cuMemPoolSetAttribute(pool, RELEASE_THRESHOLD, get_address(&3000usize)).unwrap();
        let buffer = get_output(|out| cuMemAllocFromPoolAsync(out, 5000, pool, 0));
        assert_eq!(get_usage(), [5000, 5000]);
        cuMemFreeAsync(buffer, 0).and(cuCtxSynchronize()).unwrap();
        assert_eq!(get_usage(), [0, 3000]);
        cuMemPoolTrimTo(pool, 0).unwrap();
        assert_eq!(get_usage(), [0, 0]);
    }
}

/// Maps new physical memory at `location` twice in a row, without access. Returns the first address.
fn map_twice(location: Location) -> Address {
    let properties = AllocationProperties { allocation_type: ALLOCATION_TYPE_PINNED, location, ..Default::default() };
    let memory = get_output(|out| cuMemCreate(out, GRANULARITY, In::new(&[properties]), 0));
    let start = get_output(|out| cuMemAddressReserve(out, 2 * GRANULARITY, 0, 0, 0));
    for address in [start, start + GRANULARITY] {
        cuMemMap(address, GRANULARITY, 0, memory, 0).unwrap();
    }
    cuMemRelease(memory).unwrap();
    start
}

fn grant_access(start: Address, bytes: usize, location: Location) -> Status {
    cuMemSetAccess(start, bytes, In::new(&[AccessDescriptor { location, flags: ACCESS_READ_WRITE }]), 1)
}

#[test]
fn mapping_requires_access() {
    let _fixture = Fixture::new();
    let start = map_twice(GPU);
    grant_access(start, GRANULARITY, GPU).unwrap();
    assert_eq!(cuMemsetD32_v2(start + GRANULARITY - 4, 1, 1), Ok(()));
    assert_eq!(cuMemsetD32_v2(start + GRANULARITY - 4, 1, 2), Err(INVALID_VALUE));
}

#[test]
fn host_mappings_alias() {
    let _fixture = Fixture::new();
    let host = Location { kind: Location::HOST, id: 0 };
    let start = map_twice(host);
    grant_access(start, 2 * GRANULARITY, GPU).and(grant_access(start, 2 * GRANULARITY, host)).unwrap();
    cuMemsetD32_v2(start + GRANULARITY, 7, 1).unwrap();
    assert_eq!(In::<u32>::from_address(start).read(), Ok(7));
}

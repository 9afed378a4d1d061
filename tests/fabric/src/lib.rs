//! The modelled fabric: a mock `libibverbs.so.1` with one InfiniBand port, for processes on one machine.
//!
//! The product loads it exactly as it loads the real library. The two sides share none of their own memory: data is
//! copied through rings in `/dev/shm`, keys and bounds are checked as on a real adapter, and completions are delayed
//! according to a timing model. `docs/development/testing.md` lists the variables that configure it.

// The exported functions have the safety requirements in libibverbs' manual pages.
#![allow(clippy::missing_safety_doc, unsafe_op_in_unsafe_fn)]

mod adapter;
mod clock;
mod completion_queue;
#[path = "../../sim/src/machine/machine_shm.rs"]
mod machine_shm;
mod packet;
mod packet_ring;
mod queue_pair;
mod regions;
mod work_completion;

use std::{
    ffi::{c_char, c_int, c_void},
    os::fd::AsRawFd,
    ptr,
    sync::Arc,
};

use ibverbs_sys::{ibv_wc_status::*, *};

use crate::{adapter::Adapter, completion_queue::CompletionQueue, queue_pair::QueuePairHandle};

/// The C structure that the caller sees, followed by the mock's private state.
#[repr(C)]
struct Object<Public, State>(Public, State);

fn create_object<Public, State>(public: Public, state: State) -> *mut Public {
    Box::into_raw(Box::new(Object(public, state))).cast()
}

/// A C structure that is allocated as an [`Object`].
trait HasState: Sized {
    type State;
}

/// Declares each structure's private state, and exports the function that destroys it.
macro_rules! declare_objects {
    ($($public:ty: $state:ty, $destroy:ident;)*) => {$(
        impl HasState for $public {
            type State = $state;
        }

        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $destroy(object: *mut $public) -> c_int {
            drop(Box::from_raw(object.cast::<Object<$public, $state>>()));
            0
        }
    )*};
}

declare_objects! {
    ibv_context: Arc<Adapter>, ibv_close_device;
    ibv_pd: (), ibv_dealloc_pd;
    ibv_comp_channel: Arc<CompletionQueue>, ibv_destroy_comp_channel;
    ibv_cq: Arc<CompletionQueue>, ibv_destroy_cq;
    ibv_mr: regions::Registration, ibv_dereg_mr;
    ibv_qp: QueuePairHandle, ibv_destroy_qp;
}

unsafe fn get_state<'a, Public: HasState + 'a>(object: *mut Public) -> &'a Public::State {
    &(*object.cast::<Object<Public, Public::State>>()).1
}

/// Converts an error to a null pointer and `errno`.
fn to_c_result<T>(result: std::io::Result<*mut T>) -> *mut T {
    result.unwrap_or_else(|error| {
        // SAFETY: `errno` is thread-local.
        unsafe { *libc::__errno_location() = error.raw_os_error().unwrap_or(libc::EINVAL) };
        ptr::null_mut()
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_get_device_list(count: Option<&mut c_int>) -> *mut *mut ibv_device {
    count.into_iter().for_each(|count| *count = 1);
    Box::into_raw(Box::new([Box::into_raw(Box::<ibv_device>::default()), ptr::null_mut()])).cast()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_free_device_list(list: *mut *mut ibv_device) {
    drop(Box::from_raw(Box::from_raw(list.cast::<[*mut ibv_device; 2]>())[0]));
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_get_device_name(_: *mut ibv_device) -> *const c_char {
    c"modelled".as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_open_device(_: *mut ibv_device) -> *mut ibv_context {
    let ops = ibv_context_ops {
        poll_cq: Some(poll_cq),
        req_notify_cq: Some(req_notify_cq),
        post_send: Some(post_send),
        post_recv: Some(post_recv),
        ..Default::default()
    };
    to_c_result(
        Adapter::from_env()
            .map(|adapter| create_object(ibv_context { ops, cmd_fd: -1, ..Default::default() }, Arc::new(adapter))),
    )
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_fork_init() -> c_int {
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_is_fork_initialized() -> u32 {
    IBV_FORK_UNNEEDED
}

#[unsafe(no_mangle)]
pub extern "C" fn _ibv_query_gid_table(
    _: *mut ibv_context,
    first_entry: &mut ibv_gid_entry,
    _: usize,
    _: u32,
    _: usize,
) -> isize {
    let gid = ibv_gid { raw: (0xfe80_u128 << 112 | 1).to_be_bytes() };
    *first_entry = ibv_gid_entry { gid, gid_index: 0, port_num: 1, gid_type: IBV_GID_TYPE_IB, ndev_ifindex: 0 };
    1
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_query_port(_: *mut ibv_context, _: u8, port: &mut ibv_port_attr) -> c_int {
    let active_mtu = if std::env::var_os("FABRIC_SMALL_MTU").is_some() { IBV_MTU_1024 } else { IBV_MTU_4096 };
    (port.state, port.link_layer) =
        (ibv_port_state::IBV_PORT_ACTIVE, IBV_LINK_LAYER_INFINIBAND.try_into().unwrap_or(0));
    (port.active_mtu, port.lid, port.pkey_tbl_len) = (active_mtu, 1, 1);
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_query_pkey(_: *mut ibv_context, _: u8, _: c_int, key: &mut u16) -> c_int {
    *key = 0xffff;
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    create_object(ibv_pd { context, handle: 0 }, ())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_reg_mr_iova2(
    pd: *mut ibv_pd,
    addr: usize,
    length: usize,
    iova: usize,
    access: u32,
) -> *mut ibv_mr {
    // On a real adapter the wrong ordering only lowers the bandwidth or reorders rarely, so the mock rejects it.
    let is_relaxed = access & ibv_access_flags::IBV_ACCESS_RELAXED_ORDERING.0 != 0;
    if iova != addr || is_relaxed != (length >= outboard_link::rdma::MIN_RELAXED_REGION_BYTES) {
        return to_c_result(Err(std::io::ErrorKind::InvalidInput.into()));
    }
    let access = access & !ibv_access_flags::IBV_ACCESS_RELAXED_ORDERING.0;
    let context = (*pd).context;
    to_c_result(get_state(context).regions.register(addr..addr + length, access).map(|registration| {
        let key = registration.key;
        create_object(ibv_mr { context, pd, addr: addr as _, length, handle: 0, lkey: key, rkey: key }, registration)
    }))
}

/// Each channel serves one queue, and each queue one queue pair.
#[unsafe(no_mangle)]
pub extern "C" fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel {
    to_c_result(CompletionQueue::new().map(|queue| {
        create_object(ibv_comp_channel { context, fd: queue.event_file.as_raw_fd(), refcnt: 0 }, Arc::new(queue))
    }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_cq(
    context: *mut ibv_context,
    _: c_int,
    _: *mut c_void,
    channel: *mut ibv_comp_channel,
    _: c_int,
) -> *mut ibv_cq {
    create_object(ibv_cq { context, ..Default::default() }, get_state(channel).clone())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_get_cq_event(
    channel: *mut ibv_comp_channel,
    _: *mut *mut ibv_cq,
    _: *mut *mut c_void,
) -> c_int {
    if get_state(channel).take_event() { 0 } else { -1 }
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_ack_cq_events(_: *mut ibv_cq, _: u32) {}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_qp(pd: *mut ibv_pd, attributes: &ibv_qp_init_attr) -> *mut ibv_qp {
    let context = (*pd).context;
    let handle = QueuePairHandle::start(
        get_state(context),
        get_state(attributes.send_cq),
        get_state(attributes.recv_cq),
        attributes.cap,
    );
    to_c_result(handle.map(|handle| {
        create_object(ibv_qp { context, qp_num: handle.queue_pair.number(), ..Default::default() }, handle)
    }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_modify_qp(queue_pair: *mut ibv_qp, attributes: &ibv_qp_attr, _: u32) -> c_int {
    get_state(queue_pair).queue_pair.modify(attributes)
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_wc_status_str(status: u32) -> *const c_char {
    match status {
        IBV_WC_LOC_PROT_ERR => c"local protection error",
        IBV_WC_REM_ACCESS_ERR => c"remote access error",
        IBV_WC_RETRY_EXC_ERR => c"transport retry counter exceeded",
        _ => c"work request flushed error",
    }
    .as_ptr()
}

unsafe extern "C" fn poll_cq(queue: *mut ibv_cq, capacity: c_int, entries: *mut ibv_wc) -> c_int {
    let entries = std::slice::from_raw_parts_mut(entries, capacity.try_into().unwrap_or(0));
    get_state(queue).poll(entries).try_into().unwrap_or(-1)
}

unsafe extern "C" fn req_notify_cq(queue: *mut ibv_cq, _: c_int) -> c_int {
    get_state(queue).arm();
    0
}

unsafe extern "C" fn post_send(queue_pair: *mut ibv_qp, request: *mut ibv_send_wr, _: *mut *mut ibv_send_wr) -> c_int {
    match &*request {
        request if request.next.is_null() && request.num_sge == 1 => {
            get_state(queue_pair).queue_pair.post_send(request, &*request.sg_list)
        }
        _ => libc::EOPNOTSUPP,
    }
}

unsafe extern "C" fn post_recv(queue_pair: *mut ibv_qp, first: *mut ibv_recv_wr, _: *mut *mut ibv_recv_wr) -> c_int {
    get_state(queue_pair)
        .queue_pair
        .post_receives(std::iter::successors(first.as_ref(), |request| request.next.as_ref()).count())
}

//! Calls that the worker implements itself. No library exports them, and their handlers are the worker's.

use super::prelude::*;

crate::call::calls! { internal_calls:
    // Returns the worker's substitutes for the client's callbacks.
    1 blocking outboardAttach @0 (trampolines: Out<Trampolines>) [UNORDERED] => session::get_trampolines;
    // Replies once the thread's earlier requests have finished.
    2 blocking outboardFence @0 () [UNORDERED] => session::complete_fence;
    3 blocking outboardGetKernelInfo @0 (function: Function, description: Out<KernelInfo>, capacity: usize, parameters: Out<Parameter> = capacity) [UNORDERED] => introspection::get_kernel_info;
    // These two copy bytes within the worker. Either the source or the destination can be part of the message.
    4 blocking outboardRead @0 (to: Raw<u8>, from: usize, len: usize) [UNORDERED] => host_memory::read_memory;
    5 posted outboardWrite @0 (to: usize, len: usize, from: In<u8> = len) => host_memory::write_memory;
    6 blocking outboardGetStringLength @0 (text: usize, len: Out<usize>) [UNORDERED] => introspection::get_string_length;
    // Calls a function in one of the driver's undocumented export tables.
    7 blocking outboardExportCall @0 (table: In<[u8; 16]>, slot: usize, first: Raw<u8>, second: Raw<u8>, third: Raw<u8>) [UNORDERED] => introspection::call_export_table;
    // `staging` is 1 for the client's own staging buffers. The range takes over the charge of the one at `replaced`.
    8 blocking outboardPin @0 (address: usize, len: usize, flags: u32, staging: u32, replaced: usize) [UNORDERED] => host_memory::pin_pages;
    // Frees the whole pages in a range of the arena, or of registered memory.
    9 blocking outboardDiscard @0 (address: usize, len: usize) [UNORDERED] => host_memory::discard_pages;
    // Reports the range as download `id` once the stream reaches this point, at which the GPU writes `value` to `flag`.
    10 posted outboardNotifyDownload @0 (stream: Stream, id: usize, flag: usize, value: u32, address: usize, len: usize) => host_memory::notify_download;
    // These two execute a command of the coherence protocol.
    11 posted outboardPostCoherenceCommand @0 (command: In<CoherenceCommand>, len: usize, input: In<u8> = len) => host_memory::post_coherence_command;
    12 blocking outboardRunCoherenceCommand @0 (command: In<CoherenceCommand>, sequence: Out<u64>, output: Raw<u8>) [UNORDERED] => host_memory::run_coherence_command;
    // Maps pages at the addresses of the client's registered memory. Fails if the worker uses any of them.
    13 blocking outboardMapPages @0 (address: usize, len: usize) [UNORDERED] => host_memory::map_registered_pages;
    // Unblocks a stream after its callback has returned.
    14 posted outboardResume @0 (token: usize) => session::resume_stream;
    // Releases the reference with which a spare worker kept a primary context initialized.
    15 blocking outboardReleaseSpare @0 () [UNORDERED] => session::release_spare_context;
    // Writes up to `capacity` bytes of a graph's DOT description to the arena, and returns its full length.
    16 blocking outboardPrintGraph @0 (graph: Handle, flags: u32, to: usize, capacity: usize, len: Out<usize>) [UNORDERED] => introspection::print_graph;
    // Moves a descriptor to the daemon, from which the tenant's workers can import it until its key is revoked.
    17 blocking outboardExportFd @0 (key: In<BrokerKey>, file: i32) [UNORDERED] => broker::export_fd;
    18 blocking outboardImportFd @0 (key: In<BrokerKey>, file: Out<i32>) [UNORDERED] => broker::import_fd;
    19 blocking outboardRevokeFd @0 (key: In<BrokerKey>) [UNORDERED] => broker::revoke_fd;
    20 blocking outboardCloseFd @0 (file: i32) [UNORDERED] => broker::close_fd;
    // These two copy a code image between the arena and the daemon's per-tenant cache.
    21 blocking outboardLoadCachedImage @0 (digest: In<BrokerKey>, to: usize, len: usize) [UNORDERED] => broker::load_image;
    22 blocking outboardCacheImage @0 (digest: In<BrokerKey>, from: usize, len: usize) [UNORDERED] => broker::store_image;
    // Tells the worker which process it serves.
    23 blocking outboardSetClientProcess @0 (process: In<ClientProcess>) [UNORDERED] => session::set_client_process;
    // Lists the tenant's workers on an NVML device. Unused entries are zero.
    24 blocking outboardListWorkers @0 (device: Handle, workers: Out<WorkerProcess> = capacity, capacity: usize) [UNORDERED] => session::list_workers;
    // Loads the CUPTI library whose file is in the arena, and subscribes to its callbacks.
    25 blocking outboardLoadCupti @0 (image: usize, len: usize, subscriber: Out<usize>, result: Out<u32>) => profiling::load_cupti;
    26 blocking outboardCallCupti @0 (name: CStrPtr, result: Out<u32>, first: Raw<u8>, second: Raw<u8>, third: Raw<u8>, fourth: Raw<u8>) => profiling::call_cupti;
    // Returns the address and length of the activity records that were completed since the previous call.
    27 blocking outboardTakeActivity @0 (records: Out<[usize; 2]>) => profiling::take_activity;
    // Returns the oldest graph events that requests of the client's `thread` have caused. Unused entries are zero.
    28 blocking outboardTakeGraphEvents @0 (thread: u32, events: Out<GraphEvent> = capacity, capacity: usize) [UNORDERED] => profiling::take_graph_events;
    // Writes the name of each callback ID of an API domain, from 0, with its terminator. An unused ID has an empty name.
    29 blocking outboardListCallbackNames @0 (domain: u32, names: Out<u8> = capacity, capacity: usize) [UNORDERED] => profiling::list_callback_names;
}

//! Streams, events and stream capture.

use super::prelude::*;

crate::call::calls! { stream_calls:
    700 blocking cuStreamCreate @2000 (created: Out<Stream>, flags: u32) [UNORDERED] => stream::create;
    701 blocking cuStreamCreateWithPriority @5050 (created: Out<Stream>, flags: u32, priority: i32) [UNORDERED] => stream::create_with_priority;
    702 posted cuStreamDestroy_v2 @4000 | cuStreamDestroy @2000 (stream: Stream) => stream::destroy;
    703 blocking cuStreamSynchronize @2000 | cuStreamSynchronize_ptsz @7000 (stream: Stream) [SYNC] => stream::synchronize;
    704 blocking cuStreamQuery @2000 | cuStreamQuery_ptsz @7000 (stream: Stream) [SYNC];
    705 posted cuStreamWaitEvent @3020 | cuStreamWaitEvent_ptsz @7000 (stream: Stream, event: Event, flags: u32) => stream::wait_event;
    706 cached cuStreamGetId @12000 | cuStreamGetId_ptsz @12000 (stream: Stream, id: Out<u64>);
    707 cached cuStreamGetPriority @5050 | cuStreamGetPriority_ptsz @7000 (stream: Stream, priority: Out<i32>);
    708 cached cuStreamGetFlags @5050 | cuStreamGetFlags_ptsz @7000 (stream: Stream, flags: Out<u32>);
    709 cached cuStreamGetCtx @9020 | cuStreamGetCtx_ptsz @9020 (stream: Stream, context: Out<Context>);
    710 cached cuStreamGetCtx_v2 @12050 | cuStreamGetCtx_v2_ptsz @12050 (stream: Stream, context: Out<Context>, green: Out<Handle>);
    711 cached cuStreamGetGreenCtx @12040 (stream: Stream, green: Out<Handle>);
    712 cached cuStreamGetDevice @12080 | cuStreamGetDevice_ptsz @12080 (stream: Stream, device: Out<Device>) => stream::get_device;
    713 blocking cuStreamCopyAttributes @11000 | cuStreamCopyAttributes_ptsz @11000 (to: Stream, from: Stream) [INVALIDATES_CACHE];
    714 blocking cuStreamGetAttribute @11000 | cuStreamGetAttribute_ptsz @11000 (stream: Stream, attribute: Enum, value: InOut<sys::CUlaunchAttributeValue>);
    715 blocking cuStreamSetAttribute @11000 | cuStreamSetAttribute_ptsz @11000 (stream: Stream, attribute: Enum, value: In<sys::CUlaunchAttributeValue>) [INVALIDATES_CACHE];
    716 posted cuLaunchHostFunc @10000 | cuLaunchHostFunc_ptsz @10000 (stream: Stream, function: HostFn, data: usize) => callback::launch_host_function;
    717 posted cuStreamAddCallback @5000 | cuStreamAddCallback_ptsz @7000 (stream: Stream, function: StreamCallback, data: usize, flags: u32) => callback::add_stream_callback;
    718 blocking cuStreamWaitValue32_v2 @11070 | cuStreamWaitValue32_v2_ptsz @11070 (stream: Stream, address: Address, value: u32, flags: u32) => stream::wait_value;
    719 blocking cuStreamWaitValue64_v2 @11070 | cuStreamWaitValue64_v2_ptsz @11070 (stream: Stream, address: Address, value: u64, flags: u32) => stream::wait_value;
    720 posted cuStreamWriteValue32_v2 @11070 | cuStreamWriteValue32_v2_ptsz @11070 (stream: Stream, address: Address, value: u32, flags: u32) => stream::write_value;
    721 blocking cuStreamWriteValue64_v2 @11070 | cuStreamWriteValue64_v2_ptsz @11070 (stream: Stream, address: Address, value: u64, flags: u32);
    722 blocking cuStreamBatchMemOp_v2 @11070 | cuStreamBatchMemOp_v2_ptsz @11070 (stream: Stream, count: u32, operations: In<sys::CUstreamBatchMemOpParams> = count, flags: u32) => stream::wait_value;
    // The driver disables these version 1 calls unless the operator enables them.
    723 blocking cuStreamWaitValue32 @8000 | cuStreamWaitValue32_ptsz @8000 (stream: Stream, address: Address, value: u32, flags: u32) => stream::wait_value;
    724 blocking cuStreamWaitValue64 @9000 | cuStreamWaitValue64_ptsz @9000 (stream: Stream, address: Address, value: u64, flags: u32) => stream::wait_value;
    725 blocking cuStreamWriteValue32 @8000 | cuStreamWriteValue32_ptsz @8000 (stream: Stream, address: Address, value: u32, flags: u32);
    726 blocking cuStreamWriteValue64 @9000 | cuStreamWriteValue64_ptsz @9000 (stream: Stream, address: Address, value: u64, flags: u32);
    727 blocking cuStreamBatchMemOp @8000 | cuStreamBatchMemOp_ptsz @8000 (stream: Stream, count: u32, operations: In<sys::CUstreamBatchMemOpParams> = count, flags: u32) => stream::wait_value;

    730 blocking cuEventCreate @2000 (created: Out<Event>, flags: u32) [UNORDERED] => event::create;
    731 posted cuEventDestroy_v2 @4000 | cuEventDestroy @2000 (event: Event) => event::destroy;
    732 posted cuEventRecord @2000 | cuEventRecord_ptsz @7000 (event: Event, stream: Stream) [CAPTURABLE] => event::record;
    733 posted cuEventRecordWithFlags @11010 | cuEventRecordWithFlags_ptsz @11010 (event: Event, stream: Stream, flags: u32) [CAPTURABLE] => event::record_with_flags;
    734 blocking cuEventQuery @2000 (event: Event) [SYNC] => event::query;
    735 blocking cuEventSynchronize @2000 (event: Event) [SYNC] => event::synchronize;
    736 blocking cuEventElapsedTime @2000 (milliseconds: Out<f32>, start: Handle, end: Handle) [SYNC] => event::get_elapsed_time;
    737 blocking cuEventElapsedTime_v2 @12080 (milliseconds: Out<f32>, start: Handle, end: Handle) [SYNC] => event::get_elapsed_time_v2;
    738 blocking cuIpcGetEventHandle @4010 (handle: Out<IpcHandle>, event: Event);
    739 blocking cuIpcOpenEventHandle @4010 (opened: Out<Event>, handle: IpcHandle) [UNORDERED] => event::open_ipc_handle;

    750 local cuThreadExchangeStreamCaptureMode @10010 (mode: InOut<Enum>) => capture::exchange_mode;
    751 blocking cuStreamBeginCapture @10000 | cuStreamBeginCapture_ptsz @10000 (stream: Stream) => capture::begin_v1;
    752 blocking cuStreamBeginCapture_v2 @10010 | cuStreamBeginCapture_v2_ptsz @10010 (stream: Stream, mode: Enum) => capture::begin;
    753 blocking cuStreamBeginCaptureToGraph @12030 | cuStreamBeginCaptureToGraph_ptsz @12030 (stream: Stream, graph: Handle, after: In<Handle> = count, edges: In<u64> = count, count: usize, mode: Enum) [MODIFIES_GRAPH] => capture::begin;
    754 blocking cuStreamEndCapture @10000 | cuStreamEndCapture_ptsz @10000 (stream: Stream, graph: InOut<Handle>) [MODIFIES_GRAPH] => capture::end;
    755 local cuStreamIsCapturing @10000 | cuStreamIsCapturing_ptsz @10000 (stream: Stream, state: Out<Enum>) => capture::get_status;
    756 local cuStreamGetCaptureInfo @10010 | cuStreamGetCaptureInfo_ptsz @10010 (stream: Stream, state: Out<Enum>, id: Out<u64>) => capture::get_info_v1;
    757 local cuStreamGetCaptureInfo_v2 @11030 | cuStreamGetCaptureInfo_v2_ptsz @11030 (stream: Stream, state: Out<Enum>, id: Out<u64>, graph: Out<Handle>, after: Out<usize>, count: Out<usize>) => capture::get_info_v2;
    758 local cuStreamGetCaptureInfo_v3 @12030 | cuStreamGetCaptureInfo_v3_ptsz @12030 (stream: Stream, state: Out<Enum>, id: Out<u64>, graph: Out<Handle>, after: Out<usize>, edges: Out<usize>, count: Out<usize>) => capture::get_info;
    759 blocking cuStreamUpdateCaptureDependencies @11030 | cuStreamUpdateCaptureDependencies_ptsz @11030 (stream: Stream, after: In<Handle> = count, count: usize, flags: u32);
    760 blocking cuStreamUpdateCaptureDependencies_v2 @12030 | cuStreamUpdateCaptureDependencies_v2_ptsz @12030 (stream: Stream, after: In<Handle> = count, edges: In<u64> = count, count: usize, flags: u32);
    761 cached cuStreamGetDevResource @13010 | cuStreamGetDevResource_ptsz @13010 (stream: Stream, resource: Out<sys::CUdevResource>, kind: Enum);
    762 posted cuLaunchHostFunc_v2 @13010 | cuLaunchHostFunc_v2_ptsz @13010 (stream: Stream, function: HostFn, data: usize, wait_mode: u32) => callback::launch_host_function_v2;
}

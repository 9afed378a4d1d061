//! Symbols of the driver that the client exports but does not support.

crate::call::unsupported_calls! { unsupported_symbols:
    "graphics interop needs the GPU in the same machine":
        cuDestroyExternalMemory @10000 cuDestroyExternalSemaphore @10000 cuDeviceGetNvSciSyncAttributes @10020
        cuEGLApiInit @0 cuEGLStreamConsumerAcquireFrame @7000 cuEGLStreamConsumerConnect @7000
        cuEGLStreamConsumerConnectWithFlags @8000 cuEGLStreamConsumerDisconnect @7000
        cuEGLStreamConsumerReleaseFrame @7000 cuEGLStreamProducerConnect @7000 cuEGLStreamProducerDisconnect @7000
        cuEGLStreamProducerPresentFrame @7000 cuEGLStreamProducerReturnFrame @7000
        cuExternalMemoryGetMappedBuffer @10000 cuExternalMemoryGetMappedMipmappedArray @10000 cuGLCtxCreate @2000
        cuGLCtxCreate_v2 @3020 cuGLGetDevices @4010 cuGLGetDevices_v2 @6050 cuGLInit @2000 cuGLMapBufferObject @2000
        cuGLMapBufferObjectAsync @2030 cuGLMapBufferObjectAsync_v2 @3020 cuGLMapBufferObjectAsync_v2_ptsz @7000
        cuGLMapBufferObject_v2 @3020 cuGLMapBufferObject_v2_ptds @7000 cuGLRegisterBufferObject @2000
        cuGLSetBufferObjectMapFlags @2030 cuGLUnmapBufferObject @2000 cuGLUnmapBufferObjectAsync @2030
        cuGLUnregisterBufferObject @2000 cuGraphAddExternalSemaphoresSignalNode @11020
        cuGraphAddExternalSemaphoresWaitNode @11020 cuGraphExecExternalSemaphoresSignalNodeSetParams @11020
        cuGraphExecExternalSemaphoresWaitNodeSetParams @11020 cuGraphExternalSemaphoresSignalNodeGetParams @11020
        cuGraphExternalSemaphoresSignalNodeSetParams @11020 cuGraphExternalSemaphoresWaitNodeGetParams @11020
        cuGraphExternalSemaphoresWaitNodeSetParams @11020 cuGraphicsEGLRegisterImage @7000
        cuGraphicsGLRegisterBuffer @3000 cuGraphicsGLRegisterImage @3000 cuGraphicsMapResources @3000
        cuGraphicsMapResources_ptsz @7000 cuGraphicsResourceGetMappedEglFrame @7000
        cuGraphicsResourceGetMappedMipmappedArray @5000 cuGraphicsResourceGetMappedPointer @3000
        cuGraphicsResourceGetMappedPointer_v2 @3020 cuGraphicsResourceSetMapFlags @3000
        cuGraphicsResourceSetMapFlags_v2 @6050 cuGraphicsSubResourceGetMappedArray @3000
        cuGraphicsUnmapResources @3000 cuGraphicsUnmapResources_ptsz @7000 cuGraphicsUnregisterResource @3000
        cuGraphicsVDPAURegisterOutputSurface @3010 cuGraphicsVDPAURegisterVideoSurface @3010
        cuImportExternalMemory @10000 cuImportExternalSemaphore @10000 cuSignalExternalSemaphoresAsync @10000
        cuSignalExternalSemaphoresAsync_ptsz @10000 cuVDPAUCtxCreate @3010 cuVDPAUCtxCreate_v2 @3020
        cuVDPAUGetDevice @3010 cuWaitExternalSemaphoresAsync @10000 cuWaitExternalSemaphoresAsync_ptsz @10000
        cuStreamBeginCaptureToCig @13010 cuStreamBeginCaptureToCig_ptsz @13010 cuStreamEndCaptureToCig @13010
        cuStreamEndCaptureToCig_ptsz @13010;
    "debuggers and core dumps need the GPU in the same machine":
        cuCoredumpGetAttribute @12010 cuCoredumpGetAttributeGlobal @12010 cuCoredumpSetAttribute @12010
        cuCoredumpSetAttributeGlobal @12010 cudbgApiAttach @0 cudbgApiDetach @0 cudbgApiInit @0 cudbgGetAPI @0
        cudbgGetAPIVersion @0 cudbgMain @0 cudbgReportDriverApiError @0 cudbgReportDriverInternalError @0
        cuProfilerInitialize @4000 cuCoredumpRegisterStartCallback @13020 cuCoredumpRegisterCompleteCallback @13020
        cuCoredumpDeregisterStartCallback @13020 cuCoredumpDeregisterCompleteCallback @13020;
    "checkpoints need the GPU in the same machine":
        cuCheckpointProcessCheckpoint @12080 cuCheckpointProcessGetRestoreThreadId @12080
        cuCheckpointProcessGetState @12080 cuCheckpointProcessLock @12080 cuCheckpointProcessRestore @12080
        cuCheckpointProcessUnlock @12080 cuCheckpointOperationComplete @13040;
    "multicast is not implemented":
        cuMulticastAddDevice @12010 cuMulticastBindAddr @12010 cuMulticastBindMem @12010 cuMulticastCreate @12010
        cuMulticastGetGranularity @12010 cuMulticastUnbind @12010 cuMulticastBindAddr_v2 @13010
        cuMulticastBindMem_v2 @13010;
    "fabric endpoints are not implemented":
        cuFabricCpyBatchAsync @13050 cuFabricCpyBatchAsync_ptsz @13050 cuLogicalEndpointAddDevice @13030
        cuLogicalEndpointBindAddr @13030 cuLogicalEndpointBindMem @13030 cuLogicalEndpointCreate @13030
        cuLogicalEndpointDestroy @13030 cuLogicalEndpointExport @13030 cuLogicalEndpointGetLimits @13030
        cuLogicalEndpointIdRelease @13030 cuLogicalEndpointIdReserve @13030 cuLogicalEndpointImport @13030
        cuLogicalEndpointQuery @13030 cuLogicalEndpointUnbind @13030;
    "a recapture would compare the nodes that the client adds to a graph":
        cuStreamBeginRecaptureToGraph @13030 cuStreamBeginRecaptureToGraph_ptsz @13030;
    "a dma-buf is usable only in the GPU's machine":
        cuMemGetHandleForAddressRange @11070;
    "a 32-bit context crashes NVIDIA's driver 580":
        cuCtxCreate @2000;
    "NVIDIA's driver also returns this error":
        cuMemGetAttribute @0 cuMemGetAttribute_v2 @0;
}

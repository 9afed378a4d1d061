// Memory and events that two processes share. The child is forked before either starts CUDA.
#include "support.h"

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

// One end of a channel. The processes run one after the other, so that the transcript is deterministic.
struct Peer {
    int socket;

    // Sends a value and a file descriptor, or receives both.
    template <typename T> void exchange(bool is_sender, T &value, int &descriptor) {
        alignas(cmsghdr) char control[CMSG_SPACE(sizeof descriptor)];
        iovec bytes = {&value, sizeof value};
        msghdr message = {.msg_iov = &bytes, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
        cmsghdr *header = CMSG_FIRSTHDR(&message);
        *header = {CMSG_LEN(sizeof descriptor), SOL_SOCKET, SCM_RIGHTS};
        memcpy(CMSG_DATA(header), &descriptor, sizeof descriptor);
        if ((is_sender ? sendmsg(socket, &message, 0) : recvmsg(socket, &message, 0)) <= 0) _exit(1);
        memcpy(&descriptor, CMSG_DATA(header), sizeof descriptor);
    }
    // Sends `value` and `descriptor`, and waits for the other process to exit.
    template <typename T> void send_and_wait(T value, int descriptor = 0) {
        int status;
        exchange(true, value, descriptor);
        wait(&status);
        PRINT(status);
    }
    template <typename T> T receive(int &descriptor) {
        T value;
        exchange(false, value, descriptor);
        return value;
    }
};

static void run_in_two_processes(void (*parent)(Peer), void (*child)(Peer)) {
    int sockets[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets)) _exit(1);
    bool is_child = fork() == 0;
    close(sockets[!is_child]);
    (is_child ? child : parent)({sockets[is_child]});
    if (is_child) exit(0);
}

CASE(sharing_by_ipc_handle) {
    struct Handles {
        CUipcMemHandle memory;
        CUipcEventHandle event;
    };
    run_in_two_processes(
        [](Peer peer) {
            Fixture fixture;
            Handles handles;
            CUevent event;
            CUdeviceptr own_mapping;
            REQUIRE(cuIpcGetMemHandle, &handles.memory, fixture.device);
            RECORD(cuIpcOpenMemHandle_v2, &own_mapping, handles.memory, 1);
            REQUIRE(cuEventCreate, &event, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING);
            REQUIRE(cuIpcGetEventHandle, &handles.event, event);
            REQUIRE(cuMemsetD8Async, fixture.device, 1, 4096, fixture.stream);
            REQUIRE(cuEventRecord, event, fixture.stream);
            peer.send_and_wait(handles);
            fixture.print_buffers();
        },
        [](Peer peer) {
            int descriptor = 0;
            Handles handles = peer.receive<Handles>(descriptor);
            Fixture fixture;
            CUevent event;
            CUdeviceptr imported;
            if (!REQUIRE(cuIpcOpenEventHandle, &event, handles.event)) REQUIRE(cuEventSynchronize, event);
            if (!REQUIRE(cuIpcOpenMemHandle, &imported, handles.memory, 1)) {
                print_device_hash(imported, 8192);
                REQUIRE(cuIpcCloseMemHandle, imported);
            }
            if (REQUIRE(cuIpcOpenMemHandle_v2, &imported, handles.memory, 1)) return;
            REQUIRE(cuMemsetD8_v2, imported + 100, 2, 100);
            REQUIRE(cuCtxSynchronize);
            REQUIRE(cuIpcCloseMemHandle, imported);
        });
}

constexpr auto FD_HANDLE_TYPE = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
constexpr size_t ALLOCATION_BYTES = 2 << 20;

static CUdeviceptr map_allocation(CUmemGenericAllocationHandle handle) {
    CUdeviceptr address;
    REQUIRE(cuMemAddressReserve, &address, ALLOCATION_BYTES, 0, 0, 0);
    REQUIRE(cuMemMap, address, ALLOCATION_BYTES, 0, handle, 0);
    REQUIRE(cuMemSetAccess, address, ALLOCATION_BYTES, &GPU_ACCESS, 1);
    REQUIRE(cuMemRelease, handle);
    return address;
}

CASE(sharing_by_descriptor) {
    run_in_two_processes(
        [](Peer peer) {
            Fixture fixture;
            CUmemAllocationProp properties = {CU_MEM_ALLOCATION_TYPE_PINNED, FD_HANDLE_TYPE, GPU};
            CUmemGenericAllocationHandle handle;
            int descriptor = 0, supported;
            REQUIRE(cuDeviceGetAttribute, &supported, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
                    0);
            PRINT(supported);
            REQUIRE(cuMemCreate, &handle, ALLOCATION_BYTES, &properties, 0);
            REQUIRE(cuMemExportToShareableHandle, &descriptor, handle, FD_HANDLE_TYPE, 0);
            CUdeviceptr address = map_allocation(handle);
            REQUIRE(cuMemsetD8_v2, address, 1, ALLOCATION_BYTES);
            REQUIRE(cuCtxSynchronize);
            peer.send_and_wait(0, descriptor);
            print_device_hash(address, ALLOCATION_BYTES);
        },
        [](Peer peer) {
            int descriptor = 0;
            peer.receive<int>(descriptor);
            Fixture fixture;
            CUmemGenericAllocationHandle handle;
            RECORD(cuMemImportFromShareableHandle, &handle, (void *)(intptr_t)peer.socket, FD_HANDLE_TYPE);
            if (REQUIRE(cuMemImportFromShareableHandle, &handle, (void *)(intptr_t)descriptor, FD_HANDLE_TYPE)) return;
            REQUIRE(cuMemsetD8_v2, map_allocation(handle) + 100, 2, 100);
            REQUIRE(cuCtxSynchronize);
        });
}

CASE(sharing_a_pool) {
    run_in_two_processes(
        [](Peer peer) {
            Fixture fixture;
            CUmemPoolProps properties = {CU_MEM_ALLOCATION_TYPE_PINNED, FD_HANDLE_TYPE, GPU};
            CUmemoryPool pool;
            CUmemPoolPtrExportData exported;
            CUdeviceptr address;
            int descriptor = 0;
            REQUIRE(cuMemPoolCreate, &pool, &properties);
            REQUIRE(cuMemPoolExportToShareableHandle, &descriptor, pool, FD_HANDLE_TYPE, 0);
            REQUIRE(cuMemAllocFromPoolAsync, &address, 4096, pool, nullptr);
            REQUIRE(cuMemsetD8_v2, address, 1, 4096);
            REQUIRE(cuCtxSynchronize);
            REQUIRE(cuMemPoolExportPointer, &exported, address);
            peer.send_and_wait(exported, descriptor);
            print_device_hash(address, 4096);
        },
        [](Peer peer) {
            int descriptor = 0;
            auto exported = peer.receive<CUmemPoolPtrExportData>(descriptor);
            Fixture fixture;
            CUmemoryPool pool;
            CUdeviceptr address;
            if (REQUIRE(cuMemPoolImportFromShareableHandle, &pool, (void *)(intptr_t)descriptor, FD_HANDLE_TYPE, 0))
                return;
            if (REQUIRE(cuMemPoolImportPointer, &address, pool, &exported)) return;
            REQUIRE(cuMemsetD8_v2, address + 100, 2, 100);
            print_device_hash(address, 4096);
            REQUIRE(cuMemFree_v2, address);
        });
}

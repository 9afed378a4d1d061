// Memory and events that two processes share.
#include "host_memory.h"
#include "virtual_memory.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>

namespace {

constexpr auto FD_HANDLE = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

// One end of a socket between the two processes. Every message has a value and a file descriptor.
class Channel {
  public:
    explicit Channel(int socket) : socket(socket) {}

    template <typename T> void send(T value, int fd = STDERR_FILENO) { transfer(true, &value, sizeof value, &fd); }

    template <typename T> T receive(int *fd = nullptr) {
        T value;
        int received_fd = -1;
        transfer(false, &value, sizeof value, &received_fd);
        if (fd) *fd = received_fd;
        else close(received_fd);
        return value;
    }

    void signal() { send(true); }
    void wait() { receive<bool>(); }

  private:
    void transfer(bool is_sending, void *value, size_t bytes, int *fd) {
        alignas(cmsghdr) char control[CMSG_SPACE(sizeof *fd)] = {};
        iovec buffer = {value, bytes};
        msghdr message = {nullptr, 0, &buffer, 1, control, sizeof control, 0};
        cmsghdr *header = CMSG_FIRSTHDR(&message);
        header->cmsg_len = CMSG_LEN(sizeof *fd), header->cmsg_level = SOL_SOCKET, header->cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(header), fd, sizeof *fd);
        EXPECT_EQ(is_sending ? sendmsg(socket, &message, 0) : recvmsg(socket, &message, 0), bytes);
        memcpy(fd, CMSG_DATA(header), sizeof *fd);
    }

    int socket;
};

// Forks before either process initializes CUDA, and waits for the importer.
void run_two_processes(void (*exporter)(Channel), void (*importer)(Channel)) {
    int sockets[2], status;
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets), 0);
    pid_t child = fork();
    EXPECT(child >= 0);
    close(sockets[child == 0 ? 0 : 1]);
    if (child == 0) {
        importer(Channel(sockets[1]));
        exit(0);
    }
    exporter(Channel(sockets[0]));
    EXPECT_EQ(waitpid(child, &status, 0), child);
    EXPECT_EQ(status, 0);
}

void write_exported_words(uint32_t *words) {
    LAUNCH(fill_sequence, MULTI_BLOCK, 0, words, SMALL_COUNT, 10);
    OK(cudaDeviceSynchronize());
}

void increment_imported_words(uint32_t *words) {
    LAUNCH(add_words, MULTI_BLOCK, 0, words, words, SMALL_COUNT, 1);
    OK(cudaDeviceSynchronize());
}

void expect_incremented_words(uint32_t *words) { EXPECT_ON_DEVICE(words, SMALL_COUNT, i + 11); }

} // namespace

CASE(ipc_memory_handle) {
    auto exporter = [](Channel channel) {
        Buffer<> words(MemoryKind::device, 2 * MIB);
        cudaIpcMemHandle_t handle;
        write_exported_words(words);
        OK(cudaIpcGetMemHandle(&handle, words));
        channel.send(handle);
        channel.wait();
        expect_incremented_words(words);
    };
    run_two_processes(exporter, [](Channel channel) {
        uint32_t *words;
        OK(cudaIpcOpenMemHandle((void **)&words, channel.receive<cudaIpcMemHandle_t>(), cudaIpcMemLazyEnablePeerAccess));
        increment_imported_words(words);
        OK(cudaIpcCloseMemHandle(words));
        channel.signal();
    });
}

// cudaEventRecord takes effect for the other process as soon as it returns.
CASE(ipc_event_orders_processes) {
    auto exporter = [](Channel channel) {
        Buffer<> state(MemoryKind::device, 2 * MIB);
        Event event(cudaEventInterprocess | cudaEventDisableTiming);
        Stream stream;
        cudaIpcMemHandle_t memory_handle;
        cudaIpcEventHandle_t event_handle;
        OK(cudaIpcGetMemHandle(&memory_handle, state));
        OK(cudaIpcGetEventHandle(&event_handle, event));
        channel.send(memory_handle);
        channel.send(event_handle);
        StreamBarrier barrier;
        channel.wait();

        barrier.block(stream);
        LAUNCH(update_state, SINGLE_THREAD, stream, state, 0);
        LAUNCH(update_state, SINGLE_THREAD, stream, state, 1);
        OK(cudaEventRecord(event, stream));
        channel.signal();
        channel.wait();
        barrier.release();
        channel.wait();
        EXPECT_EQ(read_word(state, stream), compute_state(3));
    };
    run_two_processes(exporter, [](Channel channel) {
        uint32_t *state;
        cudaEvent_t event;
        OK(cudaIpcOpenMemHandle((void **)&state, channel.receive<cudaIpcMemHandle_t>(), cudaIpcMemLazyEnablePeerAccess));
        OK(cudaIpcOpenEventHandle(&event, channel.receive<cudaIpcEventHandle_t>()));
        Stream stream;
        load_kernels();
        channel.signal();

        channel.wait();
        EXPECT_STATUS(cudaEventQuery(event), cudaErrorNotReady);
        OK(cudaStreamWaitEvent(stream, event, 0));
        LAUNCH(update_state, SINGLE_THREAD, stream, state, 2);
        channel.signal();
        stream.sync();
        OK(cudaEventQuery(event));
        OK(cudaEventDestroy(event));
        OK(cudaIpcCloseMemHandle(state));
        channel.signal();
    });
}

CASE(ipc_physical_memory_by_descriptor) {
    auto exporter = [](Channel channel) {
        size_t bytes = get_granularity();
        CUmemGenericAllocationHandle handle = create_physical_memory(bytes, FD_HANDLE);
        uint32_t *words = map_read_write(reserve_addresses(bytes), bytes, handle);
        int fd;
        write_exported_words(words);
        OK(DRIVER(cuMemExportToShareableHandle)(&fd, handle, FD_HANDLE, 0));
        channel.send(true, fd);
        // The importer's copy of the descriptor keeps the export valid.
        close(fd);
        channel.wait();
        expect_incremented_words(words);
    };
    run_two_processes(exporter, [](Channel channel) {
        size_t bytes = get_granularity();
        CUmemGenericAllocationHandle handle;
        int fd;
        channel.receive<bool>(&fd);
        OK(DRIVER(cuMemImportFromShareableHandle)(&handle, (void *)(intptr_t)fd, FD_HANDLE));
        close(fd);
        increment_imported_words(map_read_write(reserve_addresses(bytes), bytes, handle));
        channel.signal();
    });
}

CASE(ipc_pool_by_descriptor) {
    auto exporter = [](Channel channel) {
        cudaMemPool_t pool;
        cudaMemPoolProps properties = {};
        properties.allocType = cudaMemAllocationTypePinned;
        properties.handleTypes = cudaMemHandleTypePosixFileDescriptor;
        properties.location = {cudaMemLocationTypeDevice, 0};
        OK(cudaMemPoolCreate(&pool, &properties));
        uint32_t *words;
        OK(cudaMallocFromPoolAsync((void **)&words, PAGE_BYTES, pool, 0));
        write_exported_words(words);
        int fd;
        cudaMemPoolPtrExportData export_data;
        OK(cudaMemPoolExportToShareableHandle(&fd, pool, cudaMemHandleTypePosixFileDescriptor, 0));
        OK(cudaMemPoolExportPointer(&export_data, words));
        channel.send(export_data, fd);
        channel.wait();
        expect_incremented_words(words);
    };
    run_two_processes(exporter, [](Channel channel) {
        int fd;
        auto export_data = channel.receive<cudaMemPoolPtrExportData>(&fd);
        cudaMemPool_t pool;
        uint32_t *words;
        OK(cudaFree(nullptr));
        OK(cudaMemPoolImportFromShareableHandle(&pool, (void *)(intptr_t)fd, cudaMemHandleTypePosixFileDescriptor, 0));
        OK(cudaMemPoolImportPointer((void **)&words, pool, &export_data));
        increment_imported_words(words);
        OK(cudaFree(words));
        channel.signal();
    });
}

// NCCL's ranks on different servers communicate like this.
CASE(ipc_registered_shared_memory) {
    constexpr uint32_t count = 20'000, message_count = 5;
    constexpr size_t bytes = 2 * (1 + count) * sizeof(uint32_t);
    static uint32_t *request, *reply;
    static auto map_and_register = [](int fd) {
        request = (uint32_t *)mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
        reply = request + 1 + count;
        uint32_t *device;
        OK(cudaHostRegister(request, bytes, cudaHostRegisterMapped));
        OK(cudaHostGetDevicePointer((void **)&device, request, 0));
        return device;
    };
    auto requester = [](Channel channel) {
        int fd = memfd_create("mailboxes", 0);
        EXPECT(ftruncate(fd, bytes) == 0);
        channel.send(true, fd);
        uint32_t *device = map_and_register(fd);
        for (uint32_t sequence = 1; sequence <= message_count; sequence++) {
            LAUNCH(fill_sequence, MULTI_BLOCK, 0, device + 1, count, sequence * 0x01010101);
            LAUNCH(fill_sequence, SINGLE_THREAD, 0, device, 1, sequence);
            wait_for_flag(reply, sequence);
            EXPECT_EACH(reply + 1, count, sequence * 0x01010101 + i + 1);
        }
        channel.wait();
    };
    run_two_processes(requester, [](Channel channel) {
        int fd;
        channel.receive<bool>(&fd);
        uint32_t *device = map_and_register(fd), *device_reply = device + 1 + count;
        LAUNCH(echo_messages, SINGLE_THREAD, 0, Mailbox{device, device + 1}, Mailbox{device_reply, device_reply + 1},
               count, message_count);
        OK(cudaDeviceSynchronize());
        channel.signal();
    });
}

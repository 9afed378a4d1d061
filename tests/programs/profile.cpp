// Profiles itself as PyTorch and JAX do, and checks that each kernel is attributed to its call, thread and operator.
#include "cases/support.h"

#include <cupti.h>
#include <sys/syscall.h>
#include <x86intrin.h>

#include <atomic>
#include <map>
#include <mutex>
#include <string>
#include <thread>

#define CUPTI_OK(call) EXPECT_EQ(call, CUPTI_SUCCESS)

constexpr uint64_t LAUNCHES_PER_THREAD = 3000;
constexpr auto OPERATOR_KIND = CUPTI_EXTERNAL_CORRELATION_KIND_CUSTOM0;

// The maps are by correlation ID.
static std::map<uint32_t, uint64_t> operators;
static std::map<uint32_t, CUpti_ActivityAPI> launch_calls;
static std::map<uint32_t, CUpti_ActivityKernel10> kernels;
static std::map<uint32_t, std::string> callback_kernel_names;
static std::mutex mutex;
static std::atomic<int> held_buffer_count;

static void request_buffer(uint8_t **buffer, size_t *bytes, size_t *max_records) {
    *buffer = (uint8_t *)malloc(*bytes = 100000);
    *max_records = 0;
    held_buffer_count++;
}

static void complete_buffer(CUcontext, uint32_t, uint8_t *buffer, size_t, size_t valid_bytes) {
    std::lock_guard lock(mutex);
    for (CUpti_Activity *record = nullptr; cuptiActivityGetNextRecord(buffer, valid_bytes, &record) == CUPTI_SUCCESS;) {
        auto correlation = (CUpti_ActivityExternalCorrelation *)record;
        auto call = (CUpti_ActivityAPI *)record;
        auto kernel = (CUpti_ActivityKernel10 *)record;
        if (record->kind == CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION)
            operators[correlation->correlationId] = correlation->externalId;
        if (record->kind == CUPTI_ACTIVITY_KIND_RUNTIME && call->cbid == CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_v7000)
            launch_calls[call->correlationId] = *call;
        if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)
            EXPECT(kernels.emplace(+kernel->correlationId, *kernel).second);
    }
    free(buffer);
    held_buffer_count--;
}

static void on_launch(void *, CUpti_CallbackDomain, CUpti_CallbackId, const void *data) {
    auto call = (const CUpti_CallbackData *)data;
    std::lock_guard lock(mutex);
    EXPECT_EQ(((const cuLaunchKernel_params *)call->functionParams)->gridDimX, 1);
    if (call->callbackSite == CUPTI_API_EXIT) callback_kernel_names[call->correlationId] = call->symbolName;
}

// The operator's ID is the thread's.
static void launch_kernels() {
    CUPTI_OK(cuptiActivityPushExternalCorrelationId(OPERATOR_KIND, syscall(SYS_gettid)));
    for (uint64_t index = 0; index < LAUNCHES_PER_THREAD; index++) LAUNCH(no_op, SINGLE_THREAD, 0);
    uint64_t operator_id;
    CUPTI_OK(cuptiActivityPopExternalCorrelationId(OPERATOR_KIND, &operator_id));
    EXPECT_EQ(operator_id, syscall(SYS_gettid));
}

// Runs when PyTorch's static objects, which its callback uses, would have been destroyed.
static void expect_no_callback_at_exit() {
    callback_kernel_names.clear();
    LAUNCH(no_op, SINGLE_THREAD, 0);
    if (!callback_kernel_names.empty()) abort();
}

int main() {
    LAUNCH(no_op, SINGLE_THREAD, 0);
    OK(cudaDeviceSynchronize());
    // NVIDIA does not document when its own callbacks end.
    if (getenv("OUTBOARD_LINK")) atexit(expect_no_callback_at_exit);
    CUpti_SubscriberHandle subscriber;
    CUPTI_OK(cuptiSubscribe(&subscriber, on_launch, nullptr));
    CUPTI_OK(cuptiEnableCallback(1, subscriber, CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel));
    CUPTI_OK(cuptiSetThreadIdType(CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM));
    CUPTI_OK(cuptiActivityRegisterTimestampCallback([]() -> uint64_t { return __rdtsc(); }));
    CUPTI_OK(cuptiActivityRegisterCallbacks(request_buffer, complete_buffer));
    auto kinds = {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_RUNTIME,
                  CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION};
    for (auto kind : kinds) CUPTI_OK(cuptiActivityEnable(kind));

    // This function of the runtime has no status to report.
    EXPECT(cudaGetErrorString(cudaSuccess));
    // PyTorch does not flush otherwise.
    EXPECT(held_buffer_count > 0);
    uint64_t start = __rdtsc();
    std::thread other(launch_kernels);
    launch_kernels();
    other.join();
    OK(cudaDeviceSynchronize());
    uint64_t end = __rdtsc();
    for (auto kind : kinds) CUPTI_OK(cuptiActivityDisable(kind));
    LAUNCH(no_op, SINGLE_THREAD, 0);
    OK(cudaDeviceSynchronize());
    CUPTI_OK(cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED));

    // On busy cores, comparing two clocks is only as exact as a time slice.
    constexpr uint64_t CLOCK_TOLERANCE_TICKS = 300000000;
    EXPECT_EQ(kernels.size(), 2 * LAUNCHES_PER_THREAD);
    for (auto &[id, kernel] : kernels) {
        EXPECT(launch_calls.count(id) && kernel.name == std::string("no_op") && callback_kernel_names[id] == "no_op");
        auto &call = launch_calls[id];
        EXPECT_EQ(call.processId, getpid());
        EXPECT_EQ(call.threadId, operators[id]);
        EXPECT(kernel.start < kernel.end);
        for (uint64_t time : {call.start, kernel.start})
            EXPECT(start - CLOCK_TOLERANCE_TICKS < time && time < end + CLOCK_TOLERANCE_TICKS);
    }
    puts("PASS");
}

// A mock of libcupti.so.13 for the simulated GPU. It records each launch as a kernel that starts at once and takes 1 µs.
// As with NVIDIA's library, its functions fail in a process that has only Outboard's client, unless that redirects them.
#include <cupti.h>
#include <dlfcn.h>
#include <pthread.h>
#include <string.h>
#include <time.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static CUpti_CallbackFunc callback;
static void *callback_data;
static CUpti_BuffersCallbackRequestFunc request_buffer;
static CUpti_BuffersCallbackCompleteFunc complete_buffer;
static bool records_kernels, reports_calls;
static uint8_t *buffer;
static size_t buffer_bytes, valid_bytes;
// Differs from the client's IDs, which start at 1.
static uint32_t last_correlation_id = 1 << 20;

static void flush_buffer() {
    if (buffer) complete_buffer(nullptr, 0, buffer, buffer_bytes, valid_bytes);
    buffer = nullptr;
    valid_bytes = 0;
}

static void record_launch(const char *name) {
    pthread_mutex_lock(&mutex);
    CUpti_CallbackData call = {};
    call.correlationId = ++last_correlation_id;
    if (reports_calls) callback(callback_data, CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel, &call);
    if (records_kernels) {
        CUpti_ActivityKernel10 record = {};
        record.kind = CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
        cuptiGetTimestamp(&record.start);
        record.end = record.start + 1000;
        record.correlationId = call.correlationId;
        record.name = name;
        size_t max_records;
        if (valid_bytes + sizeof record > buffer_bytes) flush_buffer();
        if (!buffer) request_buffer(&buffer, &buffer_bytes, &max_records);
        memcpy(buffer + valid_bytes, &record, sizeof record);
        valid_bytes += sizeof record;
    }
    pthread_mutex_unlock(&mutex);
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle *, CUpti_CallbackFunc function, void *data) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    auto set_observer = (void (*)(void (*)(const char *)))dlsym(driver, "simSetLaunchObserver");
    if (!set_observer) return CUPTI_ERROR_NOT_INITIALIZED;
    callback = function;
    callback_data = data;
    set_observer(record_launch);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request,
                                           CUpti_BuffersCallbackCompleteFunc complete) {
    request_buffer = request;
    complete_buffer = complete;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableDomain(uint32_t is_enabled, CUpti_SubscriberHandle, CUpti_CallbackDomain) {
    reports_calls = is_enabled;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
    records_kernels |= kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
    records_kernels &= kind != CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityFlushAll(uint32_t) {
    pthread_mutex_lock(&mutex);
    flush_buffer();
    pthread_mutex_unlock(&mutex);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t *records, size_t bytes, CUpti_Activity **record) {
    uint8_t *next = *record ? (uint8_t *)*record + sizeof(CUpti_ActivityKernel10) : records;
    if (next >= records + bytes) return CUPTI_ERROR_MAX_LIMIT_REACHED;
    *record = (CUpti_Activity *)next;
    return CUPTI_SUCCESS;
}

// A clock of its own, as on another machine.
CUptiResult cuptiGetTimestamp(uint64_t *timestamp) {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *timestamp = (now.tv_sec + 1000000) * 1000000000 + now.tv_nsec;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t id, const char **name) {
    *name = "cuLaunchKernel";
    bool is_known = domain == CUPTI_CB_DOMAIN_DRIVER_API && id == CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel;
    return is_known ? CUPTI_SUCCESS : CUPTI_ERROR_INVALID_PARAMETER;
}

// Only the application calls these.
CUptiResult cuptiEnableCallback(uint32_t, CUpti_SubscriberHandle, CUpti_CallbackDomain, CUpti_CallbackId) {
    return CUPTI_ERROR_NOT_INITIALIZED;
}
CUptiResult cuptiActivityPushExternalCorrelationId(CUpti_ExternalCorrelationKind, uint64_t) {
    return CUPTI_ERROR_NOT_INITIALIZED;
}
CUptiResult cuptiActivityPopExternalCorrelationId(CUpti_ExternalCorrelationKind, uint64_t *) {
    return CUPTI_ERROR_NOT_INITIALIZED;
}
CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc) { return CUPTI_ERROR_NOT_INITIALIZED; }
CUptiResult cuptiSetThreadIdType(CUpti_ActivityThreadIdType) { return CUPTI_ERROR_NOT_INITIALIZED; }

// A mock libcuda.so.1 with one GPU that uses host memory. It tests the calls that reach the driver through
// NVIDIA's real bindings, not the behavior of a GPU. Copies are queued until the stream is synchronized.

#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

constexpr int INVALID_VALUE = 1, INVALID_CONTEXT = 201, NOT_SUPPORTED = 801;
static int context_depth;
static std::set<void*> host_blocks, device_blocks;
static std::vector<std::function<void()>> pending_copies;

static int allocate_block(std::set<void*>& pool, void** pointer, size_t size) {
    if (!context_depth) return INVALID_CONTEXT;
    pool.insert(*pointer = aligned_alloc(256, (size + 255) / 256 * 256));
    return 0;
}

static int free_block(std::set<void*>& pool, void* pointer) {
    if (!context_depth || !pool.erase(pointer)) return INVALID_VALUE;
    free(pointer);
    return 0;
}

static int enqueue_copy(void* destination, void* source, size_t size, bool is_valid) {
    if (!context_depth || !is_valid) return INVALID_VALUE;
    pending_copies.push_back([=] { memcpy(destination, source, size); });
    return 0;
}

extern "C" {
void (*launch_hook)(const char* kernel, unsigned blocks, unsigned threads, void* stream, void* job);
int count_allocations() { return host_blocks.size() + device_blocks.size(); }

int cuInit(unsigned) { return 0; }
int cuGetExportTable(void**, void*) { return NOT_SUPPORTED; }  // NVRTC asks, for its cache
int cuDriverGetVersion(int* version) { return *version = 13020, 0; }
int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceGetName(char* name, int size, int) { return strncpy(name, "Mock GPU", size), 0; }
int cuDeviceGetAttribute(int* value, int attribute, int) { return *value = attribute == 75 ? 8 : 7, 0; }
int cuDeviceTotalMem_v2(size_t* bytes, int) { return *bytes = size_t(8) << 30, 0; }
int cuDevicePrimaryCtxRetain(void** context, int) { return *context = &context_depth, 0; }
int cuCtxPushCurrent(void* context) { return ++context_depth, context == &context_depth ? 0 : INVALID_CONTEXT; }
int cuCtxPopCurrent(void**) { return --context_depth, 0; }
int cuCtxGetDevice(int* device) { return *device = 0, context_depth ? 0 : INVALID_CONTEXT; }
int cuStreamCreate(void** stream, unsigned) { return *stream = &pending_copies, 0; }
int cuStreamDestroy(void*) { return 0; }
int cuMemAllocHost(void** pointer, size_t size) { return allocate_block(host_blocks, pointer, size); }
int cuMemAlloc(void** pointer, size_t size) { return allocate_block(device_blocks, pointer, size); }
int cuMemFreeHost(void* pointer) { return free_block(host_blocks, pointer); }
int cuMemFree(void* pointer) { return free_block(device_blocks, pointer); }
int cuMemcpyHtoDAsync(void* destination, void* source, size_t size, void* stream) {
    bool is_valid = device_blocks.count(destination) && host_blocks.count(source) && stream == &pending_copies;
    return enqueue_copy(destination, source, size, is_valid);
}
int cuMemcpyDtoHAsync(void* destination, void* source, size_t size, void* stream) {
    bool is_valid = host_blocks.count(destination) && device_blocks.count(source) && stream == &pending_copies;
    return enqueue_copy(destination, source, size, is_valid);
}
int cuStreamSynchronize(void* stream) {
    if (stream != &pending_copies) return INVALID_VALUE;
    for (auto& run_copy : pending_copies) run_copy();
    return pending_copies.clear(), 0;
}
int cuModuleLoadData(void** module, const char* image) {
    return *module = &context_depth, memcmp(image, "\177ELF", 4);
}
int cuModuleGetFunction(void** function, void*, const char* name) { return *function = strdup(name), 0; }
int cuLaunchKernel(const char* kernel, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                   unsigned, void* stream, void** arguments, void**) {
    return launch_hook(kernel, blocks, threads, stream, arguments[0]), context_depth ? 0 : INVALID_CONTEXT;
}

static int report_unsupported() { return NOT_SUPPORTED; }

int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long, int* status) {
#define ENTRY(f) {#f, (void*)f}
    static const std::map<std::string, void*> entry_points = {
        ENTRY(cuInit), ENTRY(cuDriverGetVersion), ENTRY(cuDeviceGet), ENTRY(cuDevicePrimaryCtxRetain),
        ENTRY(cuCtxPushCurrent), ENTRY(cuCtxPopCurrent), ENTRY(cuCtxGetDevice), ENTRY(cuStreamCreate),
        ENTRY(cuStreamDestroy), ENTRY(cuStreamSynchronize), ENTRY(cuMemAllocHost), ENTRY(cuMemAlloc),
        ENTRY(cuMemFreeHost), ENTRY(cuMemFree), ENTRY(cuMemcpyHtoDAsync), ENTRY(cuMemcpyDtoHAsync),
        ENTRY(cuModuleLoadData), ENTRY(cuModuleGetFunction), ENTRY(cuLaunchKernel)};
    if (status) *status = 0;
    *function = entry_points.count(name) ? entry_points.at(name) : (void*)report_unsupported;
    return 0;
}
}

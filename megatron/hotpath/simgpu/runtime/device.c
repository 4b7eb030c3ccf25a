// The device, which has the dimensions of a B200 unless told otherwise, and the settings.
#include "simgpu.h"
#include <dlfcn.h>

enum { GPUS = 8, WARP = 32, THREADS = 1024, REGISTERS = 65536 };
#define CAPABILITY ((int)setting("SIMGPU_CAPABILITY", 100))
#define MAJOR (CAPABILITY / 10)
#define MINOR (CAPABILITY % 10)
#define SMS (MAJOR == 8 ? 108 : MAJOR == 9 ? 132 : 148)
#define SHARED (MAJOR == 8 ? 166912 : 232448)

int simgpu_values;
double simgpu_kernel_us;
pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
__thread int current_device;

double setting(const char *name, double unset) { return getenv(name) ? atof(getenv(name)) : unset; }

int simgpu_not_simulated(const char *what) {
    fprintf(stderr, "simulated GPU: %s is not simulated\n", what);
    return cudaErrorNotSupported;
}

// A child may be forked while another thread holds the lock.
static void unlock_in_child(void) { pthread_mutex_init(&lock, NULL); }
__attribute__((constructor)) static void start(void) { pthread_atfork(NULL, NULL, unlock_in_child); }

int cudaGetDeviceCount(int *n) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    *n = !visible ? GPUS : *visible != 0;
    for (; visible && *visible; visible++) *n += *visible == ',';
    return *n ? 0 : cudaErrorNoDevice;
}
int cudaGetDevice(int *device) { *device = current_device; return 0; }
static _Atomic unsigned contexts; /* a bit for each device that a thread has chosen */
int cudaSetDevice(int device) { contexts |= 1u << device; current_device = device; return 0; }
int cuCtxGetDevice(int *device) { return cudaGetDevice(device); }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    *flags = 0;
    *active = (contexts ? contexts : 1) >> device & 1; /* device 0 needs no choosing */
    return 0;
}
int cudaDriverGetVersion(int *version) { *version = RUNTIME_VERSION; return 0; }
int cudaRuntimeGetVersion(int *version) { *version = RUNTIME_VERSION; return 0; }
int cuDriverGetVersion(int *version) { *version = RUNTIME_VERSION; return 0; }

int cudaGetDeviceProperties(struct cudaDeviceProp *p) {
    *p = (struct cudaDeviceProp){
        .name = "simulated GPU", .major = MAJOR, .minor = MINOR,
        .totalGlobalMem = device_bytes(), .l2CacheSize = 1 << 26,
        .multiProcessorCount = SMS, .warpSize = WARP, .maxBlocksPerMultiProcessor = 32,
        .maxThreadsPerBlock = THREADS, .maxThreadsPerMultiProcessor = 2 * THREADS,
        .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = SHARED, .sharedMemPerMultiprocessor = SHARED,
        .regsPerBlock = REGISTERS, .regsPerMultiprocessor = REGISTERS,
        .maxThreadsDim = {THREADS, THREADS, 64}, .maxGridSize = {2147483647, 65535, 65535}};
    return 0;
}
int cudaDeviceGetAttribute(int *value, int attribute) {
    switch (attribute) {
        case cudaDevAttrComputeCapabilityMajor: *value = MAJOR; break;
        case cudaDevAttrComputeCapabilityMinor: *value = MINOR; break;
        case cudaDevAttrMultiProcessorCount: *value = SMS; break;
        case cudaDevAttrWarpSize: *value = WARP; break;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin:
        case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = SHARED; break;
        default: *value = THREADS;  // the rest are limits that only size a launch
    }
    return 0;
}
int cuDeviceGetAttribute(int *value, int attribute) { return cudaDeviceGetAttribute(value, attribute); }

int cudaFuncGetAttributes(struct cudaFuncAttributes *a) {
    *a = (struct cudaFuncAttributes){.maxThreadsPerBlock = THREADS, .ptxVersion = CAPABILITY, .binaryVersion = CAPABILITY};
    return 0;
}
int cuFuncGetAttribute(int *value, int attribute) {
    enum { MAX_THREADS = 0, NUM_REGISTERS = 4 };
    *value = attribute == MAX_THREADS ? THREADS : attribute == NUM_REGISTERS ? 32 : 0;
    return 0;
}
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { *blocks = 2; return 0; }
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks) { *blocks = 2; return 0; }

// This library is the driver too.
int cudaGetDriverEntryPointByVersion(char *name, void **function, int version, long flags, int *status) {
    *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
    if (status) *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return 0;
}
int cudaGetDriverEntryPoint(char *name, void **function, long flags, int *status) {
    return cudaGetDriverEntryPointByVersion(name, function, RUNTIME_VERSION, flags, status);
}
int cuGetErrorString(int error, const char **text) { *text = "the simulated GPU refused"; return 0; }
int cuGetErrorName(int error, const char **text) { return cuGetErrorString(error, text); }

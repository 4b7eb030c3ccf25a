// Device memory is the host's. Without values nothing touches it, so its size costs nothing.
#include "simgpu.h"
#include <limits.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MAX_BLOCKS = 1 << 16, UPLOADS = 16, UPLOAD_BYTES = 4096, GRANULE = 2 << 20 };
static const double HOST_COPY_US = 2;

static struct Block { char *start; size_t size, charged; int type; } blocks[MAX_BLOCKS];
static int n_blocks;
static size_t used;

size_t device_bytes(void) { return setting("SIMGPU_MEMORY_GIB", 179) * (1 << 30); }
int cudaMemGetInfo(size_t *free, size_t *total) { *total = device_bytes(); *free = *total - used; return 0; }

static int charge(size_t size) {
    int fits;
    LOCKED(if ((fits = used + size <= device_bytes())) used += size);
    return fits;
}
// A rank that runs alone never has values, so its memory needs only addresses. These are beyond any
// that Linux hands out, and count against no `ulimit -v`.
static int alone(void) { return !simgpu_values && getenv("SIMGPU_WORLD_SIZE"); }
static const size_t UNMAPPED = 1UL << 56;
static size_t next_unmapped = 1UL << 60;

static int allocate(void **p, size_t size, size_t charged, int type) {
    size = size ?: 1;
    if (n_blocks == MAX_BLOCKS || !charge(charged)) return cudaErrorMemoryAllocation;
    if (alone() && type == cudaMemoryTypeDevice)
        LOCKED(*p = (void *)(next_unmapped -= (size + GRANULE - 1) / GRANULE * GRANULE));
    else
        *p = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*p == MAP_FAILED) { perror("simulated GPU: mmap (is `ulimit -v` set?)"); abort(); }
    LOCKED(blocks[n_blocks++] = (struct Block){*p, size, charged, type});
    return 0;
}
int cudaMalloc(void **p, size_t size) { return allocate(p, size, size, cudaMemoryTypeDevice); }
int cudaMallocHost(void **p, size_t size) { return allocate(p, size, 0, cudaMemoryTypeHost); }
int cudaHostAlloc(void **p, size_t size) { return cudaMallocHost(p, size); }
int cudaFree(void *p) {
    LOCKED(for (struct Block *b = blocks; b < blocks + n_blocks; b++) if (b->start == p) {
        if ((size_t)p < UNMAPPED) munmap(p, b->size);
        used -= b->charged;
        *b = blocks[--n_blocks];
    });
    return 0;
}
int cudaFreeHost(void *p) { return cudaFree(p); }

// Expandable segments reserve addresses first, and add memory piece by piece. A piece's handle is its size.
int cuMemAddressReserve(void **p, size_t size) { return allocate(p, size, 0, cudaMemoryTypeDevice); }
int cuMemAddressFree(void *p) { return cudaFree(p); }
int cuMemCreate(size_t *handle, size_t size) { *handle = size; return charge(size) ? 0 : cudaErrorMemoryAllocation; }
int cuMemRelease(size_t handle) { LOCKED(used -= handle); return 0; }
int cuMemGetAllocationGranularity(size_t *size) { *size = GRANULE; return 0; }

static int type_of(const char *p) {
    int type = cudaMemoryTypeUnregistered;
    LOCKED(for (struct Block *b = blocks; b < blocks + n_blocks; b++)
        if (p >= b->start && p < b->start + b->size) type = b->type);
    return type;
}
int cudaPointerGetAttributes(struct cudaPointerAttributes *a, void *p) {
    *a = (struct cudaPointerAttributes){type_of(p), current_device, p, p};
    return 0;
}
// Triton asks for the device's address of each argument.
int cuPointerGetAttribute(void **address, int attribute, void *p) { *address = p; return 0; }

// Another process gets a copy of a block as it was when shared, which is enough to save a checkpoint.
typedef struct { char name[48]; size_t size, unused; } Shared;

static FILE *copy_of(Shared *shared, const char *mode) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", getenv("SIMGPU_MAIL"), shared->name);
    return fopen(path, mode);
}
int cudaIpcGetMemHandle(Shared *shared, char *p) {
    static int count;
    if (alone()) return simgpu_not_simulated("sharing memory from a rank that runs alone");
    *shared = (Shared){};
    LOCKED(snprintf(shared->name, sizeof shared->name, "shared-%d-%d", getpid(), count++);
        for (struct Block *b = blocks; b < blocks + n_blocks; b++) if (b->start == p) shared->size = b->size);
    FILE *file = copy_of(shared, "w");
    return file && fwrite(p, shared->size, 1, file) && !fclose(file) ? 0 : cudaErrorInvalidValue;
}
int cudaIpcOpenMemHandle(void **p, Shared shared) {
    FILE *file = copy_of(&shared, "r");
    int read = file && !allocate(p, shared.size, 0, cudaMemoryTypeDevice) && fread(*p, shared.size, 1, file);
    return read && !fclose(file) ? 0 : cudaErrorInvalidValue;
}
int cudaIpcCloseMemHandle(void *p) { return cudaFree(p); }

// Without values a read gives zeros, except for small uploads with no kernel since. That is how
// Megatron's flags and sizes travel: upload, collective, read.
static struct Upload { const char *to; size_t size; char bytes[UPLOAD_BYTES]; } uploads[UPLOADS];
static int n_uploads;

void forget_uploads(void) { n_uploads = 0; }

static void copy_without_values(char *to, const char *from, size_t size, int kind) {
    if (kind == cudaMemcpyHostToDevice && size <= UPLOAD_BYTES) {
        struct Upload *u = &uploads[n_uploads++ % UPLOADS];
        u->to = to, u->size = size;
        memcpy(u->bytes, from, size);
    } else if (kind == cudaMemcpyDeviceToHost) {
        // A large copy is a tensor put away, not numbers to read, and would fill the host's memory.
        if (size < GRANULE || !alone()) memset(to, 0, size);
        for (int i = n_uploads > UPLOADS ? n_uploads - UPLOADS : 0; i < n_uploads; i++) {
            struct Upload *u = &uploads[i % UPLOADS];
            if (from >= u->to && from + size <= u->to + u->size) memcpy(to, u->bytes + (from - u->to), size);
        }
    }
}

int cudaMemcpyAsync(void *to, void *from, size_t size, int kind, void *stream) {
    int on_device = kind == cudaMemcpyDeviceToDevice;
    int error = enqueue(stream, on_device ? simgpu_kernel_us : HOST_COPY_US);
    if (is_capturing(stream)) return error;
    if (kind == cudaMemcpyDeviceToHost && type_of(to) == cudaMemoryTypeUnregistered) drain(stream);
    if (!simgpu_values) LOCKED(copy_without_values(to, from, size, kind));
    // An operation's scratch tensors hold garbage, which must not land on what Python will read.
    else if (!(on_device && computed_in_python)) memmove(to, from, size);
    return 0;
}
int cudaMemcpy(void *to, void *from, size_t size, int kind) {
    if (any_capture()) return spoil_capture(cudaErrorStreamCaptureImplicit);
    return cudaMemcpyAsync(to, from, size, kind, NULL) ?: cudaStreamSynchronize(NULL);
}
int cudaMemsetAsync(void *p, int byte, size_t size, void *stream) {
    if (simgpu_values && !computed_in_python && !is_capturing(stream)) memset(p, byte, size);
    return launch(stream, simgpu_kernel_us);
}
int cudaMemset(void *p, int byte, size_t size) { return cudaMemsetAsync(p, byte, size, NULL); }

// Preloaded in front of the CUDA runtime, real or simulated, this counts the calls that block the
// host, on every thread. It sees Transformer Engine's and the allocator's too, which torch does
// not report. tools/step_probe.py reads the counts.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>

enum { DEVICE_TO_HOST = 2, UNREGISTERED = 0 };

_Atomic long runtime_waits;
// A copy to memory that is not pinned blocks too. torch often waits again right after one, so
// these are counted apart.
_Atomic long pageable_reads;

#define REAL(name) ({                                 \
    static typeof(name) *real;                        \
    if (!real) real = dlsym(RTLD_NEXT, #name);        \
    real;                                             \
})
#define WAIT(name, parameters, arguments) \
    int name parameters { runtime_waits++; return REAL(name) arguments; }

WAIT(cudaDeviceSynchronize, (void), ())
WAIT(cudaStreamSynchronize, (void *stream), (stream))
WAIT(cudaEventSynchronize, (void *event), (event))
WAIT(cudaFree, (void *memory), (memory))
WAIT(cudaMemcpy, (void *to, void *from, size_t size, int kind), (to, from, size, kind))

int cudaPointerGetAttributes(void *attributes, void *memory);

int cudaMemcpyAsync(void *to, void *from, size_t size, int kind, void *stream) {
    if (kind == DEVICE_TO_HOST) {
        struct { int type; long rest[31]; } attributes;
        REAL(cudaPointerGetAttributes)(&attributes, to);
        pageable_reads += attributes.type == UNREGISTERED;
    }
    return REAL(cudaMemcpyAsync)(to, from, size, kind, stream);
}

// Kernels, whether from nvcc, Triton, NVRTC or cuBLAS. Each takes time on its stream and does nothing.
#include "simgpu.h"
#include <vector_types.h>

static const double CYCLES_PER_US = 2000;

long simgpu_launches;
__thread int computed_in_python;
static __thread int last_error;

void simgpu_computed_in_python(int change) { computed_in_python += change; }

int launch(void *stream, double us) {
    simgpu_launches++;
    forget_uploads();
    return enqueue(stream, us);
}

// With values, a kernel that nobody computes would leave garbage that looks like a result.
int simgpu_kernel(void *stream) {
    int error = simgpu_values && !computed_in_python
        ? simgpu_not_simulated("the result of this kernel") : launch(stream, simgpu_kernel_us);
    last_error = error ?: last_error;  // the <<<>>> syntax has no other way to report
    return error;
}
int cudaPeekAtLastError(void) { return last_error; }
int cudaGetLastError(void) { int error = last_error; last_error = 0; return error; }

// What nvcc generates.
static const void *sleep_kernel;  // torch.cuda._sleep(cycles): the one whose length is known
static __thread struct { dim3 grid, block; size_t shared; void *stream; } call;

void *__cudaRegisterFatBinary(void *binary) { return binary; }
void __cudaRegisterFunction(void *binary, void *kernel, char *name) {
    if (strstr(name, "spin_kernel")) sleep_kernel = kernel;
}
int __cudaGetKernel(void **handle, void *kernel) { *handle = kernel; return 0; }
int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) {
    call = (typeof(call)){grid, block, shared, stream};
    return 0;
}
int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
    *grid = call.grid, *block = call.block, *shared = call.shared, *stream = call.stream;
    return 0;
}
int cudaLaunchKernel(void *kernel, dim3 grid, dim3 block, long **args, size_t shared, void *stream) {
    return kernel == sleep_kernel ? launch(stream, *args[0] / CYCLES_PER_US) : simgpu_kernel(stream);
}
int __cudaLaunchKernel(void *kernel, dim3 grid, dim3 block, long **args, size_t shared, void *stream) {
    return cudaLaunchKernel(kernel, grid, block, args, shared, stream);
}
int cudaLaunchKernelExC(cudaLaunchConfig_t *config) { return simgpu_kernel(config->stream); }

// The driver's side. A handle only has to differ from NULL.
typedef struct { unsigned sizes[7]; void *stream; } DriverLaunch;
static int any_handle(void **handle) { *handle = &simgpu_launches; return 0; }

int cuModuleLoad(void **module) { return any_handle(module); }
int cuModuleLoadData(void **module) { return any_handle(module); }
int cuModuleLoadDataEx(void **module) { return any_handle(module); }
int cuModuleGetFunction(void **kernel) { return any_handle(kernel); }
int cuCtxGetCurrent(void **context) { return any_handle(context); }
int cuStreamGetCtx(void *stream, void **context) { return any_handle(context); }
int cuDevicePrimaryCtxRetain(void **context) { return any_handle(context); }
int cuLaunchKernel(void *kernel, int gx, int gy, int gz, int bx, int by, int bz, int shared, void *stream) {
    return simgpu_kernel(stream);
}
int cuLaunchCooperativeKernel(void *kernel, int gx, int gy, int gz, int bx, int by, int bz, int shared, void *stream) {
    return simgpu_kernel(stream);
}
int cuLaunchKernelEx(DriverLaunch *config) { return simgpu_kernel(config->stream); }

// NVRTC, with which Transformer Engine compiles kernels as it runs.
int nvrtcCreateProgram(void **program) { return any_handle(program); }
int nvrtcGetLoweredName(void *program, char *expression, char **name) { *name = "kernel"; return 0; }
int nvrtcGetCUBINSize(void *program, size_t *size) { *size = 8; return 0; }
int nvrtcGetPTXSize(void *program, size_t *size) { *size = 8; return 0; }

// cuBLAS. build.py points its many products at simgpu_product.
static __thread void *blas_stream;

int cublasCreate_v2(void **handle) { *handle = malloc(1); return 0; }  // torch tells them apart
int cublasSetStream_v2(void *handle, void *stream) { blas_stream = stream; return 0; }
int simgpu_product(void) { return simgpu_kernel(blas_stream); }
int cublasLtMatmul(void *handle, void *operation, void *alpha, void *a, void *a_layout, void *b,
                   void *b_layout, void *beta, void *c, void *c_layout, void *d, void *d_layout,
                   void *algorithm, void *workspace, size_t size, void *stream) {
    return simgpu_kernel(stream);
}
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *found) {
    *found = 1;
    return 0;
}

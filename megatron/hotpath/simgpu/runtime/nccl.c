// NCCL. A call takes one kernel's time. With values it also moves its data, as files in
// SIMGPU_MAIL, and blocks until the other ranks' have come. Each file also says when its sender's
// stream will be done, and the receiver's is done no sooner.
#include "simgpu.h"
#include <limits.h>
#include <unistd.h>

enum { MAX_RANKS = 8, INVALID_USAGE = 5 };
// NCCL's numbering of types and reductions.
enum { INT8, UINT8, INT32, UINT32, INT64, UINT64, HALF, FLOAT, DOUBLE, BFLOAT16 };
enum { SUM, PRODUCT, MAX, MIN, AVERAGE };
static const int WIDTH[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};

typedef struct { char text[128]; } Id;
typedef struct { Id id; int size, rank; long sent[MAX_RANKS], received[MAX_RANKS]; } Comm;
typedef struct Call {
    void (*perform)(struct Call *);
    Comm *comm;
    void *stream;
    char *from, *to;
    size_t count;
    int type, reduction, peer;
} Call;

static size_t bytes(Call *c) { return c->count * WIDTH[c->type]; }
static void fail(const char *why) { fprintf(stderr, "simulated GPU: %s\n", why); abort(); }

static void address(char *path, Comm *comm, int from, int to, long number) {
    snprintf(path, PATH_MAX, "%s/%s-%d-%d-%ld", getenv("SIMGPU_MAIL"), comm->id.text, from, to, number);
}
static void post(Call *c, int to, const void *data, size_t size) {
    Comm *comm = c->comm;
    double ready = done_at(c->stream);
    char path[PATH_MAX], draft[PATH_MAX + 1];
    address(path, comm, comm->rank, to, comm->sent[to]++);
    sprintf(draft, "%s~", path);
    FILE *file = fopen(draft, "w");
    if (!file || !fwrite(&ready, sizeof ready, 1, file) || fwrite(data, 1, size, file) != size ||
        fclose(file) || rename(draft, path))
        fail("cannot write to SIMGPU_MAIL");
}
static void collect(Call *c, int from, void *data, size_t size) {
    Comm *comm = c->comm;
    double ready;
    char path[PATH_MAX];
    FILE *file;
    address(path, comm, from, comm->rank, comm->received[from]++);
    while (!(file = fopen(path, "r"))) usleep(200);
    if (!fread(&ready, sizeof ready, 1, file) || fread(data, 1, size, file) != size || fgetc(file) != EOF)
        fail("the ranks' collectives differ in size");
    hold_until(c->stream, ready);
    fclose(file);
    unlink(path);
}

// Rank r is sent the piece at `from + r * stride`, and what it sends becomes piece r of `to`.
static void exchange(Call *c, size_t stride, char *to) {
    for (int r = 0; r < c->comm->size; r++) post(c, r, c->from + r * stride, bytes(c));
    for (int r = 0; r < c->comm->size; r++) collect(c, r, to + r * bytes(c), bytes(c));
}

static float from_bfloat16(unsigned short half) {
    union { unsigned bits; float value; } u = {(unsigned)half << 16};
    return u.value;
}
static unsigned short to_bfloat16(float value) {  // to the nearest, and ties to even
    union { float value; unsigned bits; } u = {value};
    return value != value ? 0x7fc0 : (u.bits + 0x7fff + (u.bits >> 16 & 1)) >> 16;
}
#define FOLD(Stored, Wide, widen, narrow)                                           \
    for (size_t i = 0; i < c->count; i++) {                                         \
        Wide a = widen(((Stored *)pieces)[i]);                                      \
        for (int r = 1; r < c->comm->size; r++) {                                   \
            Wide b = widen(((Stored *)pieces)[r * c->count + i]);                   \
            a = c->reduction == PRODUCT ? a * b                                     \
              : c->reduction == MAX     ? (b > a ? b : a)                           \
              : c->reduction == MIN     ? (b < a ? b : a) : a + b;                  \
        }                                                                           \
        ((Stored *)c->to)[i] = narrow(c->reduction == AVERAGE ? a / c->comm->size : a); \
    }
static void reduce(Call *c, size_t stride) {
    char *pieces = malloc(c->comm->size * bytes(c));
    exchange(c, stride, pieces);
    switch (c->type) {
        case INT8: FOLD(signed char, long, , ) break;
        case UINT8: FOLD(unsigned char, long, , ) break;
        case INT32: FOLD(int, long, , ) break;
        case INT64: FOLD(long, long, , ) break;
#ifdef __FLT16_MAX__
        case HALF: FOLD(_Float16, float, , ) break;
#endif
        case FLOAT: FOLD(float, float, , ) break;
        case DOUBLE: FOLD(double, double, , ) break;
        case BFLOAT16: FOLD(unsigned short, float, from_bfloat16, to_bfloat16) break;
        default: fail("a reduction of this type is not simulated");
    }
    free(pieces);
}

static void all_reduce(Call *c) { reduce(c, 0); }
static void reduce_scatter(Call *c) { reduce(c, bytes(c)); }
static void all_gather(Call *c) { exchange(c, 0, c->to); }
static void all_to_all(Call *c) { exchange(c, bytes(c), c->to); }
static void send_to_peer(Call *c) { post(c, c->peer, c->from, bytes(c)); }
static void receive(Call *c) { collect(c, c->peer, c->to, bytes(c)); }
static void broadcast(Call *c) {
    if (c->comm->rank == c->peer)
        for (int r = 0; r < c->comm->size; r++) post(c, r, c->from, bytes(c));
    receive(c);
}

// Calls made under capture. Python repeats them at each replay, in their place among its operations.
static Call *captured;
long simgpu_captured_calls;
void simgpu_repeat_call(long index) { captured[index].perform(&captured[index]); }

static void carry_out(Call *c) {
    if (!is_capturing(c->stream)) return c->perform(c);
    captured = realloc(captured, (simgpu_captured_calls + 1) * sizeof *captured);
    captured[simgpu_captured_calls++] = *c;
}

// A group's receives wait for its end, or two ranks that both receive first would never send.
static __thread Call *receives;
static __thread int n_receives, depth;

int ncclGroupStart(void) { depth++; return 0; }
int ncclGroupEnd(void) {
    if (--depth) return 0;
    for (int i = 0; i < n_receives; i++) carry_out(&receives[i]);
    n_receives = 0;
    return 0;
}
static int submit(Call c) {
    if (enqueue(c.stream, simgpu_kernel_us)) return INVALID_USAGE;
    if (!simgpu_values) return 0;
    if (c.perform != receive || !depth) return carry_out(&c), 0;
    receives = realloc(receives, (n_receives + 1) * sizeof c);
    receives[n_receives++] = c;
    return 0;
}

int ncclAllReduce(void *from, void *to, size_t n, int type, int reduction, Comm *comm, void *stream) {
    return submit((Call){all_reduce, comm, stream, from, to, n, type, reduction});
}
int ncclReduceScatter(void *from, void *to, size_t n, int type, int reduction, Comm *comm, void *stream) {
    return submit((Call){reduce_scatter, comm, stream, from, to, n, type, reduction});
}
int ncclAllGather(void *from, void *to, size_t n, int type, Comm *comm, void *stream) {
    return submit((Call){all_gather, comm, stream, from, to, n, type});
}
int ncclAlltoAll(void *from, void *to, size_t n, int type, Comm *comm, void *stream) {
    return submit((Call){all_to_all, comm, stream, from, to, n, type});
}
int ncclBroadcast(void *from, void *to, size_t n, int type, int root, Comm *comm, void *stream) {
    return submit((Call){broadcast, comm, stream, from, to, n, type, .peer = root});
}
int ncclBcast(void *data, size_t n, int type, int root, Comm *comm, void *stream) {
    return ncclBroadcast(data, data, n, type, root, comm, stream);
}
int ncclSend(void *from, size_t n, int type, int peer, Comm *comm, void *stream) {
    return submit((Call){send_to_peer, comm, stream, from, NULL, n, type, .peer = peer});
}
int ncclRecv(void *to, size_t n, int type, int peer, Comm *comm, void *stream) {
    return submit((Call){receive, comm, stream, NULL, to, n, type, .peer = peer});
}

int ncclRedOpCreatePreMulSum(int *reduction) { *reduction = SUM; return simgpu_values ? simgpu_not_simulated(__func__) : 0; }
int ncclRedOpDestroy(void) { return 0; }

int ncclGetUniqueId(Id *id) {
    static int made;
    *id = (Id){};
    sprintf(id->text, "%d.%lx.%d", getpid(), (long)time(NULL), made++);
    return 0;
}
long simgpu_communicators;  // of more than one rank: a real one has buffers on the GPU
int ncclCommInitRankConfig(Comm **comm, int size, Id id, int rank) {
    LOCKED(simgpu_communicators += size > 1);
    if (simgpu_values && size > MAX_RANKS) fail("values for more than 8 ranks are not simulated");
    *comm = calloc(1, sizeof **comm);
    **comm = (Comm){id, size, rank};
    return 0;
}
int ncclCommInitRank(Comm **comm, int size, Id id, int rank) { return ncclCommInitRankConfig(comm, size, id, rank); }
int ncclCommGetAsyncError(Comm *comm, int *error) { *error = 0; return 0; }
int ncclCommCount(Comm *comm, int *size) { *size = comm->size; return 0; }
int ncclCommUserRank(Comm *comm, int *rank) { *rank = comm->rank; return 0; }

// Streams, events and graphs. A stream is the time at which its queued work will be done, and
// whoever waits for it really waits until then.
#include "simgpu.h"
#include <time.h>

enum { QUEUE = 1024 };  // launches that a stream holds before the host has to wait for room
static const double EVENT_US = 1;  // with none, a span behind a long kernel would measure zero

typedef struct { double us; long nodes, id; int spoilt; } Graph;
typedef struct Stream {
    double done_at, ends[QUEUE];
    long queued;
    Graph *graph;  // that it is being captured into
    struct Stream *next;
} Stream;
typedef struct { double at; Graph *graph; } Event;

static Stream default_stream;  // and the head of the list of all
static Graph *capture;
long simgpu_busy_ns;  // of work given to the default stream

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1e6 + t.tv_nsec / 1e3;
}
static double later(double a, double b) { return a > b ? a : b; }
static void wait_until(double t) { while (now() < t) {} }  // CUDA spins too, and a sleep overshoots

// The handles 0, 1 and 2 are CUDA's three names for a default stream.
static Stream *of(void *handle) { return (size_t)handle <= 2 ? &default_stream : handle; }

int is_capturing(void *stream) { return of(stream)->graph != NULL; }
int any_capture(void) { return capture != NULL; }
int spoil_capture(int error) { capture->spoilt = 1; return error; }
void drain(void *stream) { wait_until(of(stream)->done_at); }
double done_at(void *stream) { return of(stream)->done_at; }
void hold_until(void *stream, double t) { LOCKED(of(stream)->done_at = later(done_at(stream), t)); }

int enqueue(void *stream, double us) {
    Stream *s = of(stream);
    if (s->graph) {
        s->graph->us += us;
        s->graph->nodes++;
        return s->graph->spoilt ? cudaErrorStreamCaptureInvalidated : 0;
    }
    wait_until(s->ends[s->queued % QUEUE]);
    if (s == &default_stream) LOCKED(simgpu_busy_ns += us * 1e3);
    LOCKED(s->ends[s->queued++ % QUEUE] = s->done_at = later(s->done_at, now()) + us);
    return 0;
}

int cudaStreamCreate(Stream **s) {
    *s = calloc(1, sizeof **s);
    LOCKED((*s)->next = default_stream.next; default_stream.next = *s);
    return 0;
}
int cudaStreamCreateWithFlags(Stream **s) { return cudaStreamCreate(s); }
int cudaStreamCreateWithPriority(Stream **s) { return cudaStreamCreate(s); }
int cudaStreamGetPriority(void *s, int *priority) { *priority = 0; return 0; }
int cudaDeviceGetStreamPriorityRange(int *low, int *high) { *low = 0; *high = -5; return 0; }

int cudaStreamQuery(void *s) {
    if (is_capturing(s)) return spoil_capture(cudaErrorStreamCaptureUnsupported);
    return of(s)->done_at > now() ? cudaErrorNotReady : 0;
}
int cudaStreamSynchronize(void *s) {
    if (is_capturing(s)) return spoil_capture(cudaErrorStreamCaptureUnsupported);
    drain(s);
    return 0;
}
int cudaDeviceSynchronize(void) {
    if (capture) return spoil_capture(cudaErrorStreamCaptureUnsupported);
    for (Stream *s = &default_stream; s; s = s->next) drain(s);
    return 0;
}

int cudaEventCreate(Event **e) { *e = calloc(1, sizeof **e); return 0; }
int cudaEventCreateWithFlags(Event **e) { return cudaEventCreate(e); }
// Shared memory is copied at once, so another process has nothing to wait for.
int cudaIpcGetEventHandle(void) { return 0; }
int cudaIpcOpenEventHandle(Event **e) { return cudaEventCreate(e); }
int cudaEventDestroy(Event *e) { free(e); return 0; }
int cudaEventRecord(Event *e, void *stream) {
    Stream *s = of(stream);
    LOCKED(*e = (Event){s->done_at = later(s->done_at, now()) + EVENT_US, s->graph});
    return 0;
}
int cudaEventRecordWithFlags(Event *e, void *stream, int external) {
    cudaEventRecord(e, stream);
    if (external) e->graph = NULL;
    return 0;
}
// An event that was recorded under capture marks a place in the graph, and no time.
static int refuse_captured(Event *e) {
    return e->graph == capture ? spoil_capture(cudaErrorCapturedEvent) : cudaErrorCapturedEvent;
}
int cudaEventQuery(Event *e) {
    return e->graph ? refuse_captured(e) : e->at > now() ? cudaErrorNotReady : 0;
}
int cudaEventSynchronize(Event *e) {
    if (e->graph) return refuse_captured(e);
    wait_until(e->at);
    return 0;
}
int cudaEventElapsedTime(float *ms, Event *start, Event *end) {
    *ms = (end->at - start->at) / 1e3;
    return cudaEventQuery(start) ?: cudaEventQuery(end);
}
int cudaStreamWaitEvent(void *s, Event *e) {
    if (e->graph && e->graph == capture) of(s)->graph = capture;  // the stream joins the capture
    else LOCKED(of(s)->done_at = later(of(s)->done_at, e->at));
    return 0;
}

int cudaStreamBeginCapture(void *s) {
    static long captures;
    if (capture) return simgpu_not_simulated("a capture inside another");
    of(s)->graph = capture = calloc(1, sizeof *capture);
    capture->id = ++captures;
    return 0;
}
int cudaStreamEndCapture(void *stream, Graph **graph) {
    for (Stream *s = &default_stream; s; s = s->next) s->graph = NULL;
    *graph = capture->spoilt ? NULL : capture;
    capture = NULL;
    return *graph ? 0 : cudaErrorStreamCaptureInvalidated;
}
int cudaStreamIsCapturing(void *s, int *status) {
    Graph *graph = of(s)->graph;
    *status = !graph        ? cudaStreamCaptureStatusNone
            : graph->spoilt ? cudaStreamCaptureStatusInvalidated
                            : cudaStreamCaptureStatusActive;
    return 0;
}
int cudaStreamGetCaptureInfo(void *s, int *status, long *id, Graph **graph) {
    if (id) *id = is_capturing(s) ? of(s)->graph->id : 0;
    if (graph) *graph = of(s)->graph;
    return cudaStreamIsCapturing(s, status);
}
int cudaGraphGetNodes(Graph *graph, void *nodes, size_t *n) { *n = graph->nodes; return 0; }
int cudaGraphInstantiateWithFlags(Graph **ready, Graph *graph) { *ready = graph; return 0; }
int cudaGraphLaunch(Graph *graph, void *s) { return launch(s, graph->us); }

/* An NVTX tool, loaded through NVTX_INJECTION64_PATH as Nsight is. It appends a line per push
 * ("THREAD + NAME") and pop ("THREAD -") to the file nvtx-RANK in the working directory. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { CALLBACKS_TABLE = 1, CORE_MODULE = 1, PUSH_ASCII = 9, POP = 11 };

struct callbacks {
    size_t size;
    int (*slots_of)(int module, void ****slots, unsigned *count);
};

static int out = -1;

static int push(const char *name) { return dprintf(out, "%d + %s\n", gettid(), name), 0; }
static int pop(void) { return dprintf(out, "%d -\n", gettid()), 0; }

/* Called once by each library that has its own copy of NVTX. */
int InitializeInjectionNvtx2(const void *(*table)(unsigned id)) {
    const struct callbacks *callbacks = table(CALLBACKS_TABLE);
    void ***slots;
    unsigned count;
    char path[64];

    if (!callbacks->slots_of(CORE_MODULE, &slots, &count) || count <= POP) return 0;
    snprintf(path, sizeof path, "nvtx-%s", getenv("RANK"));
    if (out < 0) out = open(path, O_WRONLY | O_CREAT | O_APPEND, 0644);
    *slots[PUSH_ASCII] = push;
    *slots[POP] = pop;
    return 1;
}

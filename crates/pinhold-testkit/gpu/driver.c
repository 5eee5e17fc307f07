/* Starting the driver, its devices and contexts, and its table of ranges. */
#include "fake.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { DEVICES = 2, MAX_DEPTH = 8, MAX_RANGES = 4096 };

struct knobs *knobs;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pid_t user;
/* A context is the address of its count of references. */
static __thread long *stack[MAX_DEPTH];
static __thread int depth, capture_mode;
/* A context that was reset does not work until it is retained again. */
static int is_reset[DEVICES];
static struct range ranges[MAX_RANGES], *ranges_end = ranges;

__attribute__((constructor)) static void load(void) {
    knobs = mmap(0, sizeof *knobs, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
#define SET(name, first) \
    knobs->name = getenv("FAKE_CUDA_" #name) ? atol(getenv("FAKE_CUDA_" #name)) : (first);
    KNOBS(SET)
}

long *fake_cuda(const char *name) {
#define FIND(known, first) \
    if (!strcmp(name, #known)) return &knobs->known;
    KNOBS(FIND)
    abort();
}

int enter(int needs_context) {
    if (user != getpid()) {
        if (user) knobs->CALLS_IN_CHILDREN++;
        return NOT_INITIALIZED;
    }
    if (knobs->SHUT_DOWN) return DEINITIALIZED;
    if (needs_context && !(depth && *stack[depth - 1])) return INVALID_CONTEXT;
    if (needs_context && is_reset[current_device()]) return CONTEXT_IS_DESTROYED;
    return pthread_mutex_lock(&mutex);
}

void leave(int *refusal) {
    if (!*refusal) pthread_mutex_unlock(&mutex);
}

int current_device(void) { return stack[depth - 1] == &knobs->CONTEXTS_1; }

struct range *add_range(enum kind kind, uintptr_t start, size_t len) {
    static uint64_t last_id;
    struct range *it = ranges;
    while (it < ranges_end && it->kind != UNUSED) it++;
    if (it == ranges_end && ++ranges_end > ranges + MAX_RANGES) abort();
    *it = (struct range){.kind = kind, .start = start, .len = len, .id = ++last_id};
    it->device = depth ? current_device() : 0;
    return it;
}

struct range *find_range(int kinds, uintptr_t start, size_t len) {
    struct range *lowest = NULL;
    for (struct range *it = ranges; it < ranges_end; it++) {
        int overlaps = it->start < start + len && start < it->start + it->len;
        if (kinds >> it->kind & 1 && overlaps && (!lowest || it->start < lowest->start)) lowest = it;
    }
    return lowest;
}

int cuInit(unsigned flags) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    knobs->STARTED = 1;
    if (visible && !*visible) return NO_DEVICE;
    __sync_val_compare_and_swap(&user, 0, getpid());
    ENTER(0);
    return flags ? INVALID_VALUE : 0;
}

int cuDriverGetVersion(int *version) { return *version = 13020, 0; }

int cuGetErrorName(int error, const char **name) {
    *name = error == INVALID_VALUE   ? "CUDA_ERROR_INVALID_VALUE"
            : error == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY"
                                     : NULL;
    return *name ? 0 : INVALID_VALUE;
}

int cuDeviceGetCount(int *count) {
    ENTER(0);
    return *count = DEVICES, 0;
}

#define ENTER_FOR(device) \
    ENTER(0);             \
    if ((unsigned)(device) >= DEVICES) return INVALID_DEVICE

int cuDeviceGet(int *device, int ordinal) {
    ENTER_FOR(ordinal);
    return *device = ordinal, 0;
}

int cuDeviceGetName(char *name, int len, int device) {
    ENTER_FOR(device);
    return snprintf(name, len, "Simulated GPU %d", device), 0;
}

int cuDeviceTotalMem_v2(size_t *bytes, int device) {
    ENTER_FOR(device);
    return *bytes = 1 << 30, 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    ENTER_FOR(device);
    switch (attribute) {
    case 113: return *value = knobs->READ_ONLY, 0;
    case 116: return *value = knobs->GPU_DIRECT, 0;
    case 124: return *value = knobs->DMA_BUF, 0;
    default: return INVALID_VALUE;
    }
}

static long *context_of(int device) { return device ? &knobs->CONTEXTS_1 : &knobs->CONTEXTS_0; }

int cuDevicePrimaryCtxRetain(long **context, int device) {
    ENTER_FOR(device);
    *context = context_of(device), is_reset[device] = 0;
    return ++**context, 0;
}

/* What a context has made ends with it. */
static void end_context(int device) {
    for (struct range *it = ranges; it < ranges_end; it++) {
        if (it->device != device) continue;
        knobs->REGISTERED -= it->kind == REGISTERED;
        it->kind = UNUSED;
    }
}

int cuDevicePrimaryCtxRelease_v2(int device) {
    ENTER_FOR(device);
    if (!*context_of(device)) return INVALID_CONTEXT;
    if (!--*context_of(device)) end_context(device);
    return 0;
}

int cuDevicePrimaryCtxReset_v2(int device) {
    ENTER_FOR(device);
    return end_context(device), is_reset[device] = 1, 0;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    ENTER_FOR(device);
    return *flags = 0, *is_active = *context_of(device) > 0, 0;
}

int cuCtxPushCurrent_v2(long *context) {
    ENTER(0);
    if (!context || !*context || depth == MAX_DEPTH) return INVALID_CONTEXT;
    return stack[depth++] = context, 0;
}

int cuCtxPopCurrent_v2(long **context) {
    ENTER(0);
    if (!depth) return INVALID_CONTEXT;
    depth--;
    if (context) *context = stack[depth];
    return 0;
}

int cuCtxGetCurrent(long **context) {
    ENTER(0);
    return *context = depth ? stack[depth - 1] : NULL, 0;
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
    ENTER(0);
    int before = capture_mode;
    return capture_mode = *mode, *mode = before, 0;
}

/* Without `_v2`, these names are an older interface. */
#define OUTDATED(name) \
    int name(void) { abort(); }
OUTDATED(cuMemHostRegister)
OUTDATED(cuMemGetAddressRange)
OUTDATED(cuCtxPushCurrent)
OUTDATED(cuCtxPopCurrent)
OUTDATED(cuDevicePrimaryCtxRelease)
OUTDATED(cuDeviceTotalMem)
OUTDATED(cuMemcpyHtoDAsync)

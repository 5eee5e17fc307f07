/* Copies and streams. A copy from pinned memory reads it only when somebody waits for its stream.
 * Other memory is read at once, as a real driver stages it. */
#include "fake.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_WAITING = 4096 };

static struct copy {
    void *stream;
    struct range pinned;
    char *host, *device;
    size_t len;
} waiting[MAX_WAITING];
static size_t waiting_count;

static void finish(void *stream, int is_any) {
    size_t kept = 0;
    for (struct copy *it = waiting; it < waiting + waiting_count; it++) {
        if (is_any || it->stream == stream) move_pinned(&it->pinned, it->host, it->device, it->len, 0);
        else waiting[kept++] = *it;
    }
    waiting_count = kept;
}

void finish_copies(void) { finish(NULL, 1); }

static int covers(const struct range *it, uintptr_t start, size_t len) {
    return it->start <= start && start + len <= it->start + it->len;
}

static int copy(char *host, uintptr_t device, size_t len, int to_host, int is_late, void *stream) {
    ENTER(1);
    struct range *pinned = find_range(ON_HOST, (uintptr_t)host, len);
    struct range *memory = find_range(ON_DEVICE, device, 1);
    if (!memory || !covers(memory, device, len)) return INVALID_VALUE;
    if (pinned && (!covers(pinned, (uintptr_t)host, len) || (to_host && pinned->is_read_only)))
        return INVALID_VALUE;
    char *bytes = memory->bytes + (device - memory->start);
    *(pinned ? &knobs->PINNED_BYTES_COPIED : &knobs->PAGEABLE_BYTES_COPIED) += len;
    if (pinned && is_late && waiting_count < MAX_WAITING) {
        waiting[waiting_count++] = (struct copy){stream, *pinned, host, bytes, len};
        return 0;
    }
    /* A copy of pageable memory overtakes the others, which real streams would not allow. Tests
     * must not aim two waiting copies at the same bytes. */
    if (!is_late) finish(stream, 0);
    return move_pinned(pinned ? pinned : &(struct range){0}, host, bytes, len, to_host), 0;
}

int cuMemcpyHtoD_v2(uintptr_t to, char *from, size_t len) { return copy(from, to, len, 0, 0, NULL); }

int cuMemcpyDtoH_v2(char *to, uintptr_t from, size_t len) { return copy(to, from, len, 1, 0, NULL); }

int cuMemcpyHtoDAsync_v2(uintptr_t to, char *from, size_t len, void *stream) {
    return copy(from, to, len, 0, 1, stream);
}

/* Every stream is as if it were made with CU_STREAM_NON_BLOCKING. */
int cuStreamCreate(uintptr_t *stream, unsigned flags) {
    static uintptr_t last = 2;
    ENTER(1);
    return flags == 1 ? (*stream = ++last, 0) : INVALID_VALUE;
}

int cuStreamSynchronize(void *stream) {
    ENTER(1);
    return finish(stream, 0), 0;
}

int cuCtxSynchronize(void) {
    ENTER(1);
    return finish_copies(), 0;
}

/* Device memory. Its addresses cannot be read or written, so host code that tries is killed. */
#include "fake.h"

#include <sys/mman.h>
#include <unistd.h>

#define ADDRESSES ((size_t)8 << 30)
#define GRANULE ((size_t)2 << 20)

/* The lowest free addresses, so that a freed one is soon given out again. */
static uintptr_t place(size_t len, size_t align) {
    static uintptr_t base;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    if (!base) base = (uintptr_t)mmap(0, ADDRESSES, PROT_NONE, flags, -1, 0);
    for (uintptr_t start = base;;) {
        start = (start + align - 1) / align * align;
        if (start + len > base + ADDRESSES) return 0;
        struct range *taken = find_range(ON_DEVICE | 1 << RESERVED, start, len);
        if (!taken) return start;
        start = taken->start + taken->len;
    }
}

/* These bytes are never freed, so a stale registration goes on reading the old ones. */
static char *new_bytes(size_t len) {
    return mmap(0, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

/* Small allocations share pages. */
static int allocate(enum kind kind, uintptr_t *start, size_t len) {
    ENTER(1);
    if (!len) return INVALID_VALUE;
    if (!(*start = place(len, len < GRANULE ? 512 : GRANULE))) return OUT_OF_MEMORY;
    return add_range(kind, *start, len)->bytes = new_bytes(len), 0;
}

int cuMemAlloc_v2(uintptr_t *start, size_t len) { return allocate(DEVICE, start, len); }

int cuMemAllocManaged(uintptr_t *start, size_t len, unsigned flags) {
    return flags ? allocate(MANAGED, start, len) : INVALID_VALUE;
}

static int end(int kinds, uintptr_t start) {
    struct range *it = find_range(kinds, start, 1);
    if (!it || it->start != start) return INVALID_VALUE;
    finish_copies();
    return it->kind = UNUSED, 0;
}

int cuMemFree_v2(uintptr_t start) {
    ENTER(1);
    return end(KINDS(DEVICE, MANAGED), start);
}

/* Virtual memory management. A handle is the address of its bytes. Properties are not read: the
 * memory is on the current context's device. */

int cuMemGetAllocationGranularity(size_t *len, const void *properties, int option) {
    (void)properties, (void)option;
    return *len = GRANULE, 0;
}

int cuMemAddressReserve(uintptr_t *start, size_t len, size_t align, uintptr_t hint, uint64_t flags) {
    ENTER(0);
    if (len % GRANULE || align > GRANULE || hint || flags) return INVALID_VALUE;
    if (!(*start = place(len, GRANULE))) return OUT_OF_MEMORY;
    return add_range(RESERVED, *start, len), 0;
}

int cuMemCreate(char **handle, size_t len, const void *properties, uint64_t flags) {
    (void)properties;
    return len % GRANULE || flags ? INVALID_VALUE : (*handle = new_bytes(len), 0);
}

int cuMemRelease(char *handle) { return handle ? 0 : INVALID_VALUE; }

int cuMemMap(uintptr_t start, size_t len, size_t offset, char *handle, uint64_t flags) {
    ENTER(0);
    if (offset || flags || !find_range(1 << RESERVED, start, 1) || find_range(ON_DEVICE, start, len))
        return INVALID_VALUE;
    return add_range(MAPPED, start, len)->bytes = handle, 0;
}

int cuMemSetAccess(uintptr_t start, size_t len, const void *rights, size_t count) {
    ENTER(0);
    return rights && count && find_range(1 << MAPPED, start, len) ? 0 : INVALID_VALUE;
}

int cuMemUnmap(uintptr_t start, size_t len) {
    ENTER(0);
    return len % GRANULE ? INVALID_VALUE : end(1 << MAPPED, start);
}

int cuMemGetAddressRange_v2(uintptr_t *start, size_t *len, uintptr_t address) {
    ENTER(1);
    struct range *it = find_range(ON_HOST | ON_DEVICE, address, 1);
    return it ? (*start = it->start, *len = it->len, 0) : NOT_FOUND;
}

/* An address that the driver does not know gives zeroes. Under virtual memory management, the
 * range is the whole reservation. */
static int get_attributes(unsigned count, const int *names, void **values, uintptr_t address) {
    ENTER(0);
    struct range *found = find_range(ON_HOST | ON_DEVICE, address, 1);
    struct range *reserved = find_range(1 << RESERVED, address, 1);
    struct range it = found ? *found : (struct range){0}, whole = reserved ? *reserved : it;
    for (unsigned i = 0; i < count; i++) {
        switch (names[i]) {
        case 2: *(unsigned *)values[i] = !found ? 0 : ON_HOST >> it.kind & 1 ? 1 : 2; break;
        case 6: *(unsigned *)values[i] = it.syncs; break;
        case 7: *(uint64_t *)values[i] = it.id; break;
        case 8: *(unsigned *)values[i] = it.kind == MANAGED; break;
        case 9: *(int *)values[i] = it.device; break;
        case 11: *(uintptr_t *)values[i] = whole.start; break;
        case 12: *(size_t *)values[i] = whole.len; break;
        default: return INVALID_VALUE;
        }
    }
    return 0;
}

/* If STALL is 1, the next call makes it 2, and keeps its answer back until it changes again. */
int cuPointerGetAttributes(unsigned count, const int *names, void **values, uintptr_t address) {
    int answer = get_attributes(count, names, values, address);
    if (__sync_bool_compare_and_swap(&knobs->STALL, 1, 2))
        while (__atomic_load_n(&knobs->STALL, __ATOMIC_SEQ_CST) == 2) usleep(100);
    return answer;
}

int cuPointerSetAttribute(const unsigned *value, int name, uintptr_t address) {
    ENTER(0);
    struct range *it = find_range(ON_DEVICE, address, 1);
    if (!it || name != 6) return INVALID_VALUE;
    return it->kind == MAPPED ? NOT_SUPPORTED : (it->syncs = *value, 0);
}

/* The descriptor is of a file that lists the allocations that the range has now, after a range
 * that says what was asked. */
int cuMemGetHandleForAddressRange(int *fd, uintptr_t start, size_t len, int type, uint64_t flags) {
    ENTER(1);
    size_t page = getpagesize();
    if (!knobs->DMA_BUF) return NOT_SUPPORTED;
    if (type != 1 || flags || start % page || len % page) return INVALID_VALUE;
    for (size_t at = 0; at < len; at += page)
        if (!find_range(KINDS(DEVICE, MAPPED), start + at, page)) return INVALID_VALUE;
    struct range *it = &(struct range){.start = start, .len = len};
    *fd = memfd_create("fake-dma-buf", MFD_CLOEXEC);
    for (uintptr_t at = start; it;) {
        if (write(*fd, it, sizeof *it) != sizeof *it) return OUT_OF_MEMORY;
        it = at < start + len ? find_range(KINDS(DEVICE, MAPPED), at, start + len - at) : NULL;
        if (it) at = it->start + it->len;
    }
    return 0;
}

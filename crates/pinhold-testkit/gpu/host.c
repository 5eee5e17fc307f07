/* Pinned host memory.
 *
 * A real driver holds the pages that a range had when it was registered. After
 * `fake_cuda_hold_pages`, this one does too, as fixed buffers of an io_uring. That is not the
 * default, since those count against the memlock limit, and containers refuse them. */
#include "fake.h"

#include <linux/io_uring.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum { FLAG_READ_ONLY = 8, SLOTS = 1024 };

static struct {
    int fd, file;
    struct io_uring_params params;
    char *queues, is_taken[SLOTS];
    struct io_uring_sqe *request;
} ring;

/* Returns whether this machine allows it. */
int fake_cuda_hold_pages(void) {
    struct io_uring_rsrc_register table = {.nr = SLOTS};
    static struct iovec empty[SLOTS];
    table.data = (uintptr_t)empty;
    ring.fd = syscall(SYS_io_uring_setup, 1, &ring.params);
    if (syscall(SYS_io_uring_register, ring.fd, IORING_REGISTER_BUFFERS2, &table, sizeof table))
        return 0;
    ring.file = memfd_create("fake-cuda", MFD_CLOEXEC);
    ring.queues = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring.fd, IORING_OFF_SQ_RING);
    ring.request = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring.fd, IORING_OFF_SQES);
    return 1;
}

static int set_slot(int slot, struct iovec range) {
    struct io_uring_rsrc_update2 update = {.offset = slot, .data = (uintptr_t)&range, .nr = 1};
    int opcode = IORING_REGISTER_BUFFERS_UPDATE;
    ring.is_taken[slot] = syscall(SYS_io_uring_register, ring.fd, opcode, &update, sizeof update) > 0
                          && range.iov_len;
    return ring.is_taken[slot];
}

static void through_ring(int opcode, int slot, char *host, size_t len) {
    unsigned *head = (unsigned *)(ring.queues + ring.params.cq_off.head);
    struct io_uring_cqe *results = (void *)(ring.queues + ring.params.cq_off.cqes);
    *ring.request = (struct io_uring_sqe){
        .opcode = opcode, .fd = ring.file, .addr = (uintptr_t)host, .len = len, .buf_index = slot};
    ++*(unsigned *)(ring.queues + ring.params.sq_off.tail);
    if (syscall(SYS_io_uring_enter, ring.fd, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0) != 1) abort();
    if (results[(*head)++ % ring.params.cq_entries].res != (int)len) abort();
}

void move_pinned(const struct range *pinned, char *host, char *other, size_t len, int to_host) {
    if (!pinned->slot) {
        memcpy(to_host ? host : other, to_host ? other : host, len);
    } else if (to_host) {
        if (pwrite(ring.file, other, len, 0) != (ssize_t)len) abort();
        through_ring(IORING_OP_READ_FIXED, pinned->slot - 1, host, len);
    } else {
        through_ring(IORING_OP_WRITE_FIXED, pinned->slot - 1, host, len);
        if (pread(ring.file, other, len, 0) != (ssize_t)len) abort();
    }
}

/* Faults the pages in, which fails unless they are mapped with those rights. */
static int populate(uintptr_t start, size_t len, int writes) {
    size_t before = start % getpagesize();
    int advice = writes ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
    return !madvise((void *)(start - before), before + len, advice);
}

int cuMemHostRegister_v2(void *host, size_t len, unsigned flags) {
    ENTER(1);
    uintptr_t start = (uintptr_t)host;
    if (!len || len > (size_t)knobs->MAX_LEN || flags & ~0xbu) return INVALID_VALUE;
    if (flags & FLAG_READ_ONLY && !knobs->READ_ONLY) return NOT_SUPPORTED;
    if (find_range(ON_HOST, start, len)) return ALREADY_REGISTERED;
    if (len > (size_t)knobs->ROOM) return OUT_OF_MEMORY;
    if (!populate(start, len, !(flags & FLAG_READ_ONLY))) return INVALID_VALUE;
    struct range *it = add_range(REGISTERED, start, len);
    it->is_read_only = flags & FLAG_READ_ONLY;
    if (ring.request) {
        int slot = (char *)memchr(ring.is_taken, 0, SLOTS) - ring.is_taken;
        /* A ring takes no read-only memory and, on some kernels, no shared files. */
        it->slot = set_slot(slot, (struct iovec){host, len}) ? slot + 1 : 0;
    }
    knobs->ROOM -= len, knobs->REGISTERED++, knobs->REGISTRATIONS++;
    return 0;
}

int cuMemHostUnregister(void *host) {
    ENTER(1);
    struct range *it = find_range(1 << REGISTERED, (uintptr_t)host, 1);
    if (!it || it->start != (uintptr_t)host) return NOT_REGISTERED;
    finish_copies();
    if (it->slot) set_slot(it->slot - 1, (struct iovec){0});
    knobs->ROOM += it->len, knobs->REGISTERED--;
    return it->kind = UNUSED, 0;
}

int cuMemHostAlloc(void **host, size_t len, unsigned flags) {
    ENTER(1);
    (void)flags;
    *host = mmap(0, len, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (*host == MAP_FAILED) return OUT_OF_MEMORY;
    return add_range(HOST_ALLOC, (uintptr_t)*host, len), 0;
}

int cuMemFreeHost(void *host) {
    ENTER(1);
    struct range *it = find_range(1 << HOST_ALLOC, (uintptr_t)host, 1);
    if (!it) return INVALID_VALUE;
    finish_copies();
    munmap(host, it->len);
    return it->kind = UNUSED, 0;
}

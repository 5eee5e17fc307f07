/* A simulated RDMA card that reaches the simulated GPUs, since Soft-RoCE cannot. A region keeps the
 * memory that it began with, whatever comes to its addresses later. */
#include "fake.h"

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#undef ibv_get_device_list
#undef ibv_reg_mr

enum { MAX_PIECES = 16 };

struct region {
    struct ibv_mr mr;
    /* The address of the first byte in the GPU, and what work requests call it. */
    uintptr_t start, iova;
    struct range pieces[MAX_PIECES];
};

static struct ibv_device card, *cards[] = {&card, NULL};
static struct ibv_context context = {.device = &card};
static struct ibv_pd pd = {.context = &context};

struct ibv_device **ibv_get_device_list(int *count) { return *count = 1, cards; }
void ibv_free_device_list(struct ibv_device **list) { (void)list; }
const char *ibv_get_device_name(struct ibv_device *it) { return it ? "simulated0" : NULL; }
struct ibv_context *ibv_open_device(struct ibv_device *it) { return it ? &context : NULL; }
int ibv_close_device(struct ibv_context *it) { return it != &context; }
struct ibv_pd *ibv_alloc_pd(struct ibv_context *it) { return it ? &pd : NULL; }
int ibv_dealloc_pd(struct ibv_pd *it) { return it != &pd; }

int ibv_query_device(struct ibv_context *it, struct ibv_device_attr *attributes) {
    return *attributes = (struct ibv_device_attr){0}, it != &context;
}

static struct ibv_mr *refuse(int error) { return errno = error, NULL; }

static struct ibv_mr *keep(struct region *made) {
    static uint32_t last_key;
    if (__sync_fetch_and_sub(&knobs->CARD_ROOM, 1) <= 0)
        return __sync_fetch_and_add(&knobs->CARD_ROOM, 1), refuse(ENOMEM);
    made->mr.lkey = made->mr.rkey = __sync_add_and_fetch(&last_key, 1);
    return memcpy(malloc(sizeof *made), made, sizeof *made);
}

int ibv_dereg_mr(struct ibv_mr *mr) {
    __sync_fetch_and_add(&knobs->CARD_ROOM, 1);
    return free(mr), 0;
}

static int find_pieces(struct region *made) {
    ENTER(0);
    struct range *piece = made->pieces;
    for (uintptr_t at = made->start; at < made->start + made->mr.length; piece++) {
        struct range *found = find_range(KINDS(DEVICE, MAPPED), at, 1);
        if (!found || piece == made->pieces + MAX_PIECES) return INVALID_VALUE;
        *piece = *found, at = found->start + found->len;
    }
    return 0;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *in, void *start, size_t len, int access) {
    struct region made = {.mr = {.pd = in, .addr = start, .length = len, .handle = access}};
    made.start = made.iova = (uintptr_t)start;
    return knobs->PEERMEM && !find_pieces(&made) ? keep(&made) : refuse(EFAULT);
}

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *in, uint64_t offset, size_t len, uint64_t iova,
                                 int fd, int access) {
    /* libibverbs puts the offset in `addr`. */
    struct region made = {.mr = {.pd = in, .addr = (void *)offset, .length = len, .handle = access}};
    struct range exported;
    if (!knobs->CARD_DMA_BUF) return refuse(EOPNOTSUPP);
    if (pread(fd, &exported, sizeof exported, 0) <= 0) return refuse(EBADF);
    if (offset + len > exported.len || (iova - offset) % getpagesize()) return refuse(EINVAL);
    if (pread(fd, made.pieces, sizeof made.pieces, sizeof exported) <= 0) return refuse(EINVAL);
    made.start = exported.start + offset, made.iova = iova;
    return keep(&made);
}

/* Returns 0 if the region has all the bytes. */
int fake_card_read(struct region *region, uintptr_t address, char *bytes, size_t len) {
    size_t offset = address - region->iova;
    if (offset > region->mr.length || len > region->mr.length - offset) return 1;
    uintptr_t at = region->start + offset;
    for (struct range *it = region->pieces; len && it < region->pieces + MAX_PIECES; it++) {
        if (at < it->start || at >= it->start + it->len) continue;
        size_t part = len < it->start + it->len - at ? len : it->start + it->len - at;
        memcpy(bytes, it->bytes + (at - it->start), part);
        at += part, bytes += part, len -= part;
    }
    return len != 0;
}

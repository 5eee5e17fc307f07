/* A real device for the tests: an io_uring that writes fixed buffers into a file in memory. */
#ifndef RING_H
#define RING_H

#include <liburing.h>

#include "support.h"

static struct io_uring ring;
static int ring_file;

/* Makes the ring and its file, and returns a domain on the ring. */
static inline pinhold_domain *ring_domain(uint32_t slots, size_t budget) {
    pinhold_domain_options options = {.struct_size = sizeof options, .budget = budget};
    pinhold_domain *domain;
    CHECK(io_uring_queue_init(4, &ring, 0) == 0 && (ring_file = memfd_create("sink", 0)) >= 0);
    OK(pinhold_domain_uring(ring.ring_fd, 0, slots, &options, &domain));
    return domain;
}

/* Fills `seen` with the bytes that the ring finds at `start` through `key`. Only one thread at a
 * time may call this. */
static inline void ring_read(const void *start, size_t len, const pinhold_key *key, void *seen) {
    struct io_uring_cqe *done;
    io_uring_prep_write_fixed(io_uring_get_sqe(&ring), ring_file, start, len, 0, key->index);
    CHECK(io_uring_submit(&ring) == 1);
    while (io_uring_wait_cqe(&ring, &done) != 0) continue;
    CHECK(done->res == (int)len && pread(ring_file, seen, len, 0) == (ssize_t)len);
    io_uring_cqe_seen(&ring, done);
}

#endif

/* Two endpoints of one process that are connected through libfabric or UCX. The tests of pinhold's
 * registrars, in Rust and in C, move bytes through them. No network but the loopback interface and
 * the guest's Soft-RoCE device is used. */
#ifndef LOOP_H
#define LOOP_H

#include <stddef.h>
#include <stdint.h>

enum {
    LOOP_VERBS = 1,     /* Use the RDMA device, and not TCP. */
    LOOP_CACHED = 2,    /* Leave the library's own registration cache on. */
    LOOP_ONE_THREAD = 4 /* Ask for an object that is not thread-safe. */
};

struct loop {
    void *object; /* The fid_domain or the ucp_context. */
    void *info;   /* The fi_info. */
};

/* What a peer is told about some bytes. */
struct loop_remote {
    uint64_t address;
    const void *key; /* A uint64_t, or a packed key. */
};

/* The first call sets the environment, so the process must have no other thread that reads it. */
struct loop *loop_open(unsigned flags);
/* Does a remote write or read, and waits until it is over. `handle` is the descriptor or the memory
 * handle for `local`. Returns 0 on success. A failure leaves the loop usable. */
int loop_move(struct loop *loop, int writes, void *local, size_t len, void *handle,
              struct loop_remote remote);
void loop_close(struct loop *loop);

/* For the steps of a loop itself, which return 0 on success. */
#define LOOP_MUST(step)                                                       \
    do {                                                                      \
        long status_ = (step);                                                \
        if (status_ == 0) break;                                              \
        fprintf(stderr, "%s:%d: %s: %ld\n", __FILE__, __LINE__, #step, status_); \
        abort();                                                              \
    } while (0)

#endif

/* What the driver needs from a library that has a registration cache of its own. */
#ifndef HOST_H
#define HOST_H

#include <stdio.h>
#include <unistd.h>

struct host {
    void (*start)(void);
    /* Copies through the RDMA device, and leaves both buffers in the library's cache. */
    void (*copy)(void *into, void *from, size_t len);
    void (*stop)(void);
};

extern const struct host host;

static inline void must(long status, const char *call) {
    if (status == 0) return;
    fprintf(stderr, "%s gave %ld\n", call, status);
    _exit(1);
}

/* For the calls of all these libraries, which return 0 when they succeed. */
#define MUST(call) must(call, #call)

#endif

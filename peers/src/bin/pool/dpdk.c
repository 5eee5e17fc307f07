// DPDK's mempool with the largest cache for each core, called as its users call it.

#include <rte_eal.h>
#include <rte_errno.h>
#include <rte_lcore.h>
#include <rte_mempool.h>
#include <rte_version.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

#define BURST 64

static struct rte_mempool *made;

const char *version(void) { return rte_version(); }

// Returns why it failed, or NULL. The runtime uses no huge page and no device.
const char *prepare(size_t size) {
    cpu_set_t allowed;
    char cores[32];
    snprintf(cores, sizeof cores, "--lcores=0@%d", sched_getcpu());
    char *arguments[] = {"peers",          cores, "--no-huge", "--no-pci",         "--no-shconf",
                         "--no-telemetry", "-m",  "64",        "--log-level=error"};
    // The runtime binds the calling thread to one CPU.
    sched_getaffinity(0, sizeof allowed, &allowed);
    if (rte_eal_init(RTE_DIM(arguments), arguments) >= 0)
        made = rte_mempool_create("buffers", 4095, size, RTE_MEMPOOL_CACHE_MAX_SIZE, 0, NULL, NULL,
                                  NULL, NULL, SOCKET_ID_ANY, 0);
    sched_setaffinity(0, sizeof allowed, &allowed);
    return made ? NULL : rte_strerror(rte_errno);
}

// Gives the calling thread a core's number, without which it would have no cache.
void enter(void) {
    if (rte_lcore_id() == LCORE_ID_ANY && rte_thread_register() != 0) abort();
}

static inline void *get(struct rte_mempool *pool) {
    void *buffer;
    if (rte_mempool_get(pool, &buffer) != 0) abort();
    OPAQUE(buffer);
    return buffer;
}

size_t singly(size_t count) {
    struct rte_mempool *pool = made;
    for (size_t done = 0; done < count; done++) {
        // The other side's size is opaque too, which keeps a put and the next get apart.
        OPAQUE(pool);
        rte_mempool_put(pool, get(pool));
    }
    return count;
}

size_t bursts(size_t count) {
    struct rte_mempool *pool = made;
    void *held[BURST];
    size_t done = 0;
    for (; done < count; done += BURST) {
        for (size_t index = 0; index < BURST; index++) held[index] = get(pool);
        for (size_t index = 0; index < BURST; index++) rte_mempool_put(pool, held[index]);
    }
    return done;
}

size_t bulk(size_t count) {
    struct rte_mempool *pool = made;
    void *held[BURST];
    size_t done = 0;
    for (; done < count; done += BURST) {
        if (rte_mempool_get_bulk(pool, held, BURST) != 0) abort();
        for (size_t index = 0; index < BURST; index++) {
            void *buffer = held[index];
            OPAQUE(buffer);
        }
        rte_mempool_put_bulk(pool, held, BURST);
    }
    return done;
}

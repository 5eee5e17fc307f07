// UCX's registration cache, with a registrar that does nothing.

#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include <ucm/api/ucm.h>
#include <ucs/memory/rcache.h>
#include <uct/api/version.h>

// Between 1.13 and 1.22, the alignment moved from the cache's parameters to each call, regions
// gained a merge callback, and the lock around the LRU list became optional.
#define NEWER (UCT_VERNO_MINOR > 13)

struct region {
    ucs_rcache_region_t super;
    unsigned key;
};

struct span {
    void *start;
    size_t len;
};

static atomic_size_t registered;
static size_t page;

static ucs_status_t on_register(void *context, ucs_rcache_t *cache, void *arg,
                                ucs_rcache_region_t *region, uint16_t flags) {
    // Relaxed: the count orders nothing else.
    ((struct region *)region)->key = atomic_fetch_add_explicit(&registered, 1, memory_order_relaxed);
    return UCS_OK;
}

static void on_deregister(void *context, ucs_rcache_t *cache, ucs_rcache_region_t *region) {}

static void on_dump(void *context, ucs_rcache_t *cache, ucs_rcache_region_t *region, char *text,
                    size_t room) {
    if (room > 0) text[0] = '\0';
}

#if NEWER
static void on_merge(void *context, ucs_rcache_t *cache, void *arg, ucs_rcache_region_t *region) {}
#endif

const char *version(void) { return UCT_VERNO_STRING; }

size_t registrations(void) { return registered; }

ucs_rcache_t *create(size_t max_regions, size_t max_bytes, size_t threads) {
    static ucs_rcache_ops_t callbacks = {
        .mem_reg = on_register,
        .mem_dereg = on_deregister,
        .dump_region = on_dump,
    };
    ucs_rcache_params_t params = {
        .region_struct_size = sizeof(struct region),
        .ucm_events = UCM_EVENT_VM_UNMAPPED,
        .ucm_event_priority = 1000,
        .ops = &callbacks,
        .max_regions = max_regions,
        .max_size = max_bytes,
        .max_unreleased = SIZE_MAX,
    };
    page = sysconf(_SC_PAGESIZE);
#if NEWER
    callbacks.merge = on_merge;
    // One thread is spared the lock, so that UCX is timed at its best.
    params.flags = threads > 1 ? UCS_RCACHE_FLAG_NEED_LRU_LOCK : 0;
#else
    params.alignment = params.max_alignment = page;
#endif
    ucs_rcache_t *cache;
    return ucs_rcache_create(&params, "peers", NULL, &cache) == UCS_OK ? cache : NULL;
}

void visit(ucs_rcache_t *cache, const struct span *spans, size_t count) {
    for (const struct span *span = spans; span != spans + count; ++span) {
        ucs_rcache_region_t *region;
#if NEWER
        ucs_status_t status =
            ucs_rcache_get(cache, span->start, span->len, page, PROT_READ, NULL, &region);
#else
        ucs_status_t status = ucs_rcache_get(cache, span->start, span->len, PROT_READ, NULL, &region);
#endif
        if (status != UCS_OK) abort();
        size_t key = ((struct region *)region)->key;
        OPAQUE(key);
        ucs_rcache_region_put(cache, region);
    }
}

// pinhold as a C program calls it: through the installed header and the shared library.

#include <dlfcn.h>
#include <pinhold.h>
#include <stdbool.h>
#include <stdlib.h>

struct span {
    void *start;
    size_t len;
};

static pinhold_domain *domain;
static pinhold_pool *pool;
static pinhold_cache *cache;

static int on_register(void *context, uint32_t access, pinhold_key *key) { return 0; }

static int on_deregister(void *context, const pinhold_key *key) { return 0; }

// Returns the error, if there is one.
const char *create(size_t max_regions, size_t max_bytes) {
    pinhold_registrar idle = {sizeof idle, NULL, on_register, on_deregister};
    pinhold_domain_options budget = {sizeof budget, 2 * max_bytes};
    pinhold_cache_options limits = {sizeof limits, max_regions, max_bytes};
    int failed = pinhold_domain_callbacks(&idle, &budget, &domain) ||
                 pinhold_pool_create(domain, NULL, &pool) ||
                 pinhold_cache_create(domain, &limits, &cache);
    return failed ? pinhold_last_error() : NULL;
}

size_t registrations(void) {
    pinhold_domain_stats stats = {sizeof stats};
    if (pinhold_domain_get_stats(domain, &stats)) abort();
    return stats.registrations;
}

size_t tracked_hits(void) {
    pinhold_cache_stats stats = {sizeof stats};
    if (pinhold_cache_get_stats(cache, &stats)) abort();
    return stats.tracked_hits;
}

void visit(const struct span *spans, size_t count, bool remote) {
    uint32_t access = remote ? PINHOLD_REMOTE_READ : PINHOLD_LOCAL_READ;
    for (const struct span *span = spans; span != spans + count; ++span) {
        pinhold_hold hold;
        if (pinhold_cache_get(cache, span->start, span->len, access, &hold)) abort();
        size_t key = hold.key->lkey;
        OPAQUE(key);
        pinhold_hold_release(&hold);
    }
}

size_t get_and_put(size_t size, size_t count) {
    for (size_t i = 0; i < count; ++i) {
        pinhold_buffer buffer;
        if (pinhold_pool_get(pool, size, &buffer)) abort();
        void *address = buffer.data;
        OPAQUE(address);
        pinhold_buffer_put(&buffer);
    }
    return count;
}

// The process's malloc and free, which are the hooks', and then the C library's own.
static struct {
    void *(*allocate)(size_t);
    void (*release)(void *);
} heaps[2];

__attribute__((constructor)) static void find_heaps(void) {
    void *sources[] = {RTLD_DEFAULT, dlopen("libc.so.6", RTLD_LAZY | RTLD_NOLOAD)};
    for (int heap = 0; heap < 2; ++heap) {
        heaps[heap].allocate = dlsym(sources[heap], "malloc");
        heaps[heap].release = dlsym(sources[heap], "free");
    }
}

size_t allocate_and_free(size_t heap, size_t size, size_t count) {
    for (size_t i = 0; i < count; ++i) {
        void *block = heaps[heap].allocate(size);
        OPAQUE(block);
        heaps[heap].release(block);
    }
    return count;
}

/* What the C tests share: mappings, threads, statistics by value, and a registrar that counts. */
#ifndef SUPPORT_H
#define SUPPORT_H

#include <pthread.h>
#include <sys/mman.h>

#include "check.h"

#define RW (PROT_READ | PROT_WRITE)
#define PRIVATE (MAP_PRIVATE | MAP_ANONYMOUS)

/* Maps readable and writable pages, which must succeed. */
static inline char *map(void *start, size_t len, int flags) {
    char *mapped = mmap(start, len, RW, flags, -1, 0);
    CHECK(mapped != MAP_FAILED);
    return mapped;
}

/* Runs `work` on `count` threads, each of which gets its number, and waits for them all. */
static inline void in_threads(void *(*work)(void *), size_t count) {
    pthread_t threads[count];
    for (size_t i = 0; i < count; i++) CHECK(!pthread_create(&threads[i], NULL, work, (void *)i));
    for (size_t i = 0; i < count; i++) CHECK(!pthread_join(threads[i], NULL));
}

static inline pinhold_cache_stats cache_stats(const pinhold_cache *cache) {
    pinhold_cache_stats stats = {.struct_size = sizeof stats};
    OK(pinhold_cache_get_stats(cache, &stats));
    return stats;
}

static inline pinhold_domain_stats domain_stats(const pinhold_domain *domain) {
    pinhold_domain_stats stats = {.struct_size = sizeof stats};
    OK(pinhold_domain_get_stats(domain, &stats));
    return stats;
}

struct counts {
    int registered, deregistered, released;
    int refusal; /* The errno to answer with. */
    uint32_t access;
};

#define LOAD(field) __atomic_load_n(&(field), __ATOMIC_SEQ_CST)
#define BUMP(field) __atomic_add_fetch(&(field), 1, __ATOMIC_SEQ_CST)

static inline int count_register(void *context, uint32_t access, pinhold_key *key) {
    struct counts *counts = context;
    if (counts->refusal) return counts->refusal;
    __atomic_store_n(&counts->access, access, __ATOMIC_SEQ_CST);
    key->lkey = (uint32_t)BUMP(counts->registered);
    /* Large enough for the hooks to see a registrar that allocates and frees. */
    key->handle = malloc(8 * KIB);
    return 0;
}

static inline int count_deregister(void *context, const pinhold_key *key) {
    free(key->handle);
    BUMP(((struct counts *)context)->deregistered);
    return 0;
}

static inline void count_release(void *context) {
    BUMP(((struct counts *)context)->released);
}

static inline pinhold_registrar counting(struct counts *counts) {
    return (pinhold_registrar){
        .struct_size = sizeof(pinhold_registrar),
        .context = counts,
        .register_region = count_register,
        .deregister_region = count_deregister,
        .release = count_release,
        .name = "the counter",
        .flags = PINHOLD_REGISTRAR_NO_MEMLOCK,
    };
}

static inline pinhold_domain *counting_domain(struct counts *counts, size_t budget) {
    pinhold_registrar registrar = counting(counts);
    pinhold_domain_options options = {.struct_size = sizeof options, .budget = budget};
    pinhold_domain *domain;
    OK(pinhold_domain_callbacks(&registrar, &options, &domain));
    return domain;
}

/* Gets a hold and releases it. Returns the number of the registration that served the request. */
static inline uint32_t use(pinhold_cache *cache, const void *start, size_t len) {
    pinhold_hold hold;
    OK(pinhold_cache_get(cache, start, len, PINHOLD_LOCAL_READ, &hold));
    uint32_t number = hold.key->lkey;
    OK(pinhold_hold_release(&hold));
    return number;
}

#endif

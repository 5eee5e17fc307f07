/* Domains, pools, caches and settings, through the header alone. */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <sys/mman.h>

#include "support.h"

static struct counts counts;

static pinhold_pool_stats pool_stats(const pinhold_pool *pool, size_t len) {
    pinhold_pool_stats stats = {.struct_size = sizeof stats};
    OK(pinhold_pool_get_stats(pool, len, &stats));
    return stats;
}

static pinhold_pool *pool_with(pinhold_domain *domain, pinhold_pool_options options) {
    pinhold_pool *pool;
    options.struct_size = sizeof options;
    OK(pinhold_pool_create(domain, &options, &pool));
    return pool;
}

static void a_buffer_outlives_its_pool_and_its_domain(void) {
    pinhold_domain *domain = counting_domain(&counts, 0);
    pinhold_pool *pool = pool_with(domain, (pinhold_pool_options){.access = PINHOLD_REMOTE_WRITE});
    pinhold_buffer buffer;
    OK(pinhold_pool_get(pool, 5000, &buffer));
    CHECK(buffer.len == 5000 && buffer.key->lkey == 1);
    CHECK(counts.access == (PINHOLD_LOCAL_WRITE | PINHOLD_REMOTE_WRITE));
    CHECK((size_t)((char *)buffer.data - (char *)buffer.key->start) + 5000 <= buffer.key->len);
    pinhold_pool_destroy(pool);
    pinhold_domain_destroy(domain);
    memset(buffer.data, 1, buffer.len);
    CHECK(counts.deregistered == 0 && counts.released == 0);
    OK(pinhold_buffer_put(&buffer));
    CHECK(counts.deregistered == 1 && counts.released == 1 && !buffer.data && !buffer.key);
    FAILS(pinhold_buffer_put(&buffer), PINHOLD_INVALID_INPUT, "ended already");
}

static void *put_later(void *buffer) {
    usleep(20000);
    OK(pinhold_buffer_put(buffer));
    return NULL;
}

static void a_pool_keeps_to_its_classes(void) {
    pinhold_domain *domain = counting_domain(&counts, 4 * MIB);
    pinhold_class classes[] = {{1024, 1, 1}, {64 * KIB, 0, 0}};
    pinhold_pool *pool = pool_with(domain, (pinhold_pool_options){
        .flags = PINHOLD_POOL_NO_TEMPORARY, .classes = classes, .class_count = COUNT(classes)});
    pinhold_buffer first, second;
    FAILS(pinhold_pool_try_get(pool, 2000, &first), PINHOLD_WOULD_BLOCK, "");
    OK(pinhold_pool_try_get(pool, 1000, &first));
    memset(&second, 0xff, sizeof second);
    CHECK(pinhold_pool_get(pool, 1000, &second) == PINHOLD_EXHAUSTED && !second.data);
    CHECK(pinhold_pool_get_timeout(pool, 1000, 5, &second) == PINHOLD_TIMED_OUT);
    pinhold_pool_stats small = pool_stats(pool, 1000), all = pool_stats(pool, PINHOLD_ALL_CLASSES);
    CHECK(small.size == 1024 && small.used == 1 && small.free == 0 && small.peak == 1);
    CHECK(small.failures == 2 && all.size == 0 && all.used == 1 && all.slabs == 1);
    CHECK(all.pinned_bytes == domain_stats(domain).pinned_bytes && all.pinned_bytes > 0);

    pthread_t putter;
    pinhold_buffer moved = first;
    CHECK(pthread_create(&putter, NULL, put_later, &moved) == 0);
    OK(pinhold_pool_get_timeout(pool, 1000, 60000, &second));
    CHECK(pthread_join(putter, NULL) == 0 && second.data == first.data);
    OK(pinhold_buffer_put(&second));
    OK(pinhold_pool_trim(pool));
    CHECK(domain_stats(domain).pinned_bytes == 0);
    pinhold_pool_destroy(pool);
    pinhold_domain_destroy(domain);
}

static void a_pool_works_by_address_and_checks_it(void) {
    pinhold_domain *domain;
    OK(pinhold_domain_mlock(NULL, &domain));
    pinhold_pool *pool = pool_with(domain, (pinhold_pool_options){.flags = PINHOLD_POOL_CHECKED});
    void *data;
    pinhold_hold hold;
    OK(pinhold_pool_alloc(pool, 4096, &data));
    OK(pinhold_domain_lookup(domain, (char *)data + 7, 100, PINHOLD_LOCAL_WRITE, &hold));
    OK(pinhold_hold_release(&hold));
    FAILS(pinhold_domain_lookup(domain, data, 1, PINHOLD_REMOTE_READ, &hold), PINHOLD_NOT_FOUND,
          "no region");
    FAILS(pinhold_pool_free(pool, (char *)data + 1), PINHOLD_INVALID_INPUT, "foreign pointer");
    OK(pinhold_pool_free(pool, data));
    FAILS(pinhold_pool_free(pool, data), PINHOLD_CORRUPT, "double free");
    OK(pinhold_pool_check(pool));
    *(char *)data = 0;
    CHECK(pinhold_pool_check(pool) == PINHOLD_CORRUPT);
    pinhold_pool_destroy(pool);
    pinhold_domain_destroy(domain);
}

static void each_set_of_remote_rights_hits_its_own_region(void) {
    pinhold_domain *domain = counting_domain(&counts, 0);
    pinhold_cache *cache;
    OK(pinhold_cache_create(domain, NULL, &cache));
    char *memory = map(NULL, MIB, PRIVATE);
    pinhold_range range;
    OK(pinhold_track(memory, MIB, &range));
    const uint32_t writes = PINHOLD_REMOTE_WRITE | PINHOLD_REMOTE_ATOMIC;
    uint32_t rights_of[33] = {0};
    for (int round = 0; round < 3; round++) {
        for (uint32_t access = 0; access < 32; access++) {
            if (!(access & (PINHOLD_REMOTE_READ | writes))) continue;
            pinhold_hold hold;
            OK(pinhold_cache_get(cache, memory, 100, access, &hold));
            if (!rights_of[hold.key->lkey]) rights_of[hold.key->lkey] = counts.access;
            uint32_t implied = access & writes ? PINHOLD_LOCAL_WRITE : 0;
            CHECK(rights_of[hold.key->lkey] == (access | implied));
            OK(pinhold_hold_release(&hold));
        }
        CHECK(counts.registered == 16);
    }
    pinhold_cache_destroy(cache);
    OK(pinhold_untrack(&range));
    pinhold_domain_destroy(domain);
}

static void a_tracked_range_hits_until_it_is_untracked(void) {
    pinhold_domain *domain = counting_domain(&counts, 0);
    pinhold_cache_options options = {.struct_size = sizeof options, .max_regions = 1};
    pinhold_cache *cache;
    OK(pinhold_cache_create(domain, &options, &cache));
    char *shared = map(NULL, MIB, MAP_SHARED | MAP_ANONYMOUS);
    CHECK(use(cache, shared, 100) == 1 && use(cache, shared, 100) == 2);

    pinhold_range range;
    FAILS(pinhold_track(shared, 100, &range), PINHOLD_INVALID_INPUT, "4 KiB");
    OK(pinhold_track(shared, MIB, &range));
    CHECK(use(cache, shared, 100) == 3 && use(cache, shared + 5, 50) == 3);
    CHECK(use(cache, shared + MIB / 2, 100) == 4);
    OK(pinhold_cache_invalidate(cache, shared, MIB));
    CHECK(use(cache, shared + MIB / 2, 100) == 5);
    pinhold_cache_stats stats = cache_stats(cache);
    CHECK(stats.uncached == 2 && stats.tracked_hits == 1 && stats.misses == 3);
    CHECK(stats.evictions == 1 && stats.invalidations == 1 && stats.regions == 1);
    CHECK(stats.pinned_bytes == (size_t)getpagesize());

    pinhold_hold hold;
    OK(pinhold_cache_get(cache, shared + 1, 99, PINHOLD_REMOTE_READ, &hold));
    CHECK(hold.key->start == shared + 1 && hold.key->len == 99);
    FAILS(pinhold_cache_revoke(cache, shared, MIB), PINHOLD_BUSY, "peers can still reach");
    OK(pinhold_hold_release(&hold));
    OK(pinhold_cache_revoke(cache, shared, MIB));
    use(cache, shared, 100);
    OK(pinhold_cache_flush(cache));
    CHECK(cache_stats(cache).regions == 0);
    use(cache, shared, 100);
    OK(pinhold_untrack(&range));
    EVENTUALLY(LOAD(counts.deregistered) == LOAD(counts.registered));
    pinhold_cache_destroy(cache);
    pinhold_domain_destroy(domain);
}

static void registered_and_adopted_memory_has_its_key(void) {
    static char memory[2][64 * KIB];
    pinhold_domain *domain = counting_domain(&counts, 0);
    pinhold_cache *cache;
    pinhold_registration *own, *adopted;
    pinhold_hold hold;
    OK(pinhold_cache_create(domain, NULL, &cache));
    OK(pinhold_domain_register(domain, memory[0], 64 * KIB, PINHOLD_LOCAL_WRITE, &own));
    pinhold_key key = {memory[1], 64 * KIB, &counts, 70, 71, 0};
    OK(pinhold_domain_adopt(domain, &key, PINHOLD_LOCAL_READ, &adopted));
    CHECK(use(cache, memory[0] + 9, 9) == 1 && cache_stats(cache).owned_hits == 1);
    OK(pinhold_domain_lookup(domain, memory[1], 9, 0, &hold));
    CHECK(hold.key->handle == &counts && hold.key->lkey == 70 && hold.key->rkey == 71);
    FAILS(pinhold_registration_end(adopted), PINHOLD_BUSY, "still held");
    OK(pinhold_hold_release(&hold));
    OK(pinhold_registration_end(own));
    pinhold_domain_stats stats = domain_stats(domain);
    CHECK(stats.registrations == 1 && stats.deregistrations == 1 && counts.deregistered == 1);
    pinhold_cache_destroy(cache);
    pinhold_domain_destroy(domain);
}

static void *maintain(void *domain) {
    CHECK(pinhold_domain_maintain(domain) == PINHOLD_WRONG_THREAD);
    return NULL;
}

static void a_registrars_limits_and_failures_count(void) {
    static char memory[64 * KIB];
    pinhold_domain *first = counting_domain(&counts, MIB), *domain;
    pinhold_registrar registrar = counting(&counts);
    registrar.max_region_len = 1;
    FAILS(pinhold_domain_callbacks(&registrar, NULL, &domain), PINHOLD_INVALID_INPUT, "counter");
    CHECK(!domain && counts.released == 0);

    registrar.max_region_len = 0;
    registrar.flags = PINHOLD_REGISTRAR_ONE_THREAD;
    pinhold_domain_options options = {.struct_size = sizeof options, .share_budget_with = first};
    OK(pinhold_domain_callbacks(&registrar, &options, &domain));
    CHECK(domain_stats(domain).budget == MIB);
    pinhold_registration *none;
    counts.refusal = EIO;
    CHECK(pinhold_domain_register(domain, memory, 1, 0, &none) == PINHOLD_REGISTRAR_FAILED);
    CHECK(pinhold_last_errno() == EIO && domain_stats(domain).failures == 1);
    counts.refusal = -ENOMEM;
    CHECK(pinhold_domain_register(domain, memory, 1, 0, &none) == PINHOLD_EXHAUSTED);

    pthread_t other;
    CHECK(pthread_create(&other, NULL, maintain, domain) == 0 && pthread_join(other, NULL) == 0);
    CHECK(pinhold_last_errno() == ENOMEM);
    OK(pinhold_domain_maintain(domain));
    pid_t child = fork();
    if (child == 0) _exit(pinhold_domain_maintain(domain) != PINHOLD_FORKED);
    CHECK(succeeded(child));
    pinhold_domain_destroy(domain);
    pinhold_domain_destroy(first);
    CHECK(counts.released == 2);
}

static void settings_override_the_program(void) {
    setenv("PINHOLD_BUDGET", "256M", 1);
    setenv("PINHOLD_CHECKED", "on", 1);
    setenv("PINHOLD_HUGE_PAGES", "never", 1);
    setenv("PINHOLD_CACHE_MAX_REGIONS", "2", 1);
    setenv("PINHOLD_CACHE_MAX_BYTES", "512K", 1);
    pinhold_domain *domain = counting_domain(&counts, MIB);
    CHECK(domain_stats(domain).budget == 256 * MIB);
    pinhold_pool_options huge = {.flags = PINHOLD_POOL_HUGE_PAGES};
    pinhold_pool *pool = pool_with(domain, huge);
    pinhold_buffer buffer;
    OK(pinhold_pool_get(pool, MIB, &buffer));
    CHECK(pool_stats(pool, MIB).huge_bytes == 0);
    OK(pinhold_buffer_put(&buffer));
    OK(pinhold_pool_check(pool));

    static char memory[MIB];
    pinhold_cache *cache;
    pinhold_range range;
    OK(pinhold_cache_create(domain, NULL, &cache));
    OK(pinhold_track(memory, MIB, &range));
    for (size_t i = 0; i < 4; i++) use(cache, memory + i * 256 * KIB, 1);
    CHECK(cache_stats(cache).regions <= 2 && cache_stats(cache).uncached == 0);
    use(cache, memory, MIB);
    CHECK(cache_stats(cache).uncached == 1);
    pinhold_cache_destroy(cache);
    pinhold_pool_destroy(pool);
    pinhold_domain_destroy(domain);
}

/* Whether a process with this setting says these words when it leaves a buffer out. */
static int says(const char *name, const char *value, const char *words) {
    int ends[2];
    CHECK(pipe(ends) == 0);
    pid_t child = fork();
    if (child == 0) {
        pinhold_buffer buffer;
        dup2(ends[1], STDERR_FILENO);
        setenv(name, value, 1);
        pinhold_pool *pool = pool_with(counting_domain(&counts, 0), (pinhold_pool_options){0});
        OK(pinhold_pool_get(pool, 1, &buffer));
        pinhold_pool_destroy(pool);
        _exit(0);
    }
    char said[8192] = "";
    close(ends[1]);
    CHECK(succeeded(child) && read(ends[0], said, sizeof said - 1) >= 0);
    return strstr(said, words) != NULL;
}

static void mistakes_in_settings_are_reported(void) {
    CHECK(says("PINHOLD_BUGDET", "1G", "Did you mean PINHOLD_BUDGET?"));
    CHECK(says("PINHOLD_LOG", "", "pinhold: warn: "));
    CHECK(!says("PINHOLD_LOG", "off", "pinhold"));
    pinhold_domain *domain;
    setenv("PINHOLD_BUDGET", "lots", 1);
    FAILS(pinhold_domain_mlock(NULL, &domain), PINHOLD_INVALID_INPUT, "PINHOLD_BUDGET");
}

int main(void) {
    static const struct test_case cases[] = {
        CASE(a_buffer_outlives_its_pool_and_its_domain),
        CASE(a_pool_keeps_to_its_classes),
        CASE(a_pool_works_by_address_and_checks_it),
        CASE(each_set_of_remote_rights_hits_its_own_region),
        CASE(a_tracked_range_hits_until_it_is_untracked),
        CASE(registered_and_adopted_memory_has_its_key),
        CASE(a_registrars_limits_and_failures_count),
        CASE(settings_override_the_program),
        CASE(mistakes_in_settings_are_reported),
    };
    return run_cases(cases, COUNT(cases));
}

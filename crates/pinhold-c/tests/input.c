/* Bad arguments, and callers that were built for other releases. */
#define _GNU_SOURCE
#include <pthread.h>

#include "support.h"

#define NO(call, name) FAILS(call, PINHOLD_INVALID_INPUT, name "` is NULL")
#define BAD(call, words) FAILS(call, PINHOLD_INVALID_INPUT, words)

static struct counts counts;
static char memory[8 * KIB];

static pinhold_domain *domain;
static pinhold_pool *pool;
static pinhold_cache *cache;
static pinhold_arena *arena;

static pinhold_buffer buffer;
static pinhold_hold hold;
static pinhold_range range;
static pinhold_block block;
static pinhold_view view;
static pinhold_handle handle;
static pinhold_registration *registration;
static pinhold_attachment *attachment;
static pinhold_device_bytes bytes;
static void *address;

static void set_up(void) {
    pinhold_arena_options options = {.struct_size = sizeof options, .size = MIB};
    domain = counting_domain(&counts, 0);
    OK(pinhold_pool_create(domain, NULL, &pool));
    OK(pinhold_cache_create(domain, NULL, &cache));
    OK(pinhold_arena_open(NULL, &options, &arena));
}

static void tear_down(void) {
    pinhold_arena_destroy(arena);
    pinhold_cache_destroy(cache);
    pinhold_pool_destroy(pool);
    pinhold_domain_destroy(domain);
    CHECK(counts.released == 1);
}

static void a_null_object_is_an_error(void) {
    size_t offset;
    int fd;
    CHECK(!strcmp(pinhold_last_error(), "") && pinhold_last_errno() == 0);
    CHECK(strchr(pinhold_version(), '.'));
    NO(pinhold_domain_verbs(NULL, NULL, &domain), "pd");
    NO(pinhold_domain_callbacks(NULL, NULL, &domain), "registrar");
    NO(pinhold_domain_lookup(NULL, memory, 1, 0, &hold), "domain");
    NO(pinhold_domain_maintain(NULL), "domain");
    NO(pinhold_domain_register(NULL, memory, 1, 0, &registration), "domain");
    NO(pinhold_domain_adopt(NULL, NULL, 0, &registration), "domain");
    NO(pinhold_domain_get_stats(NULL, NULL), "domain");
    NO(pinhold_registration_end(NULL), "registration");
    NO(pinhold_hold_release(NULL), "hold");
    NO(pinhold_pool_create(NULL, NULL, &pool), "domain");
    NO(pinhold_pool_get(NULL, 1, &buffer), "pool");
    NO(pinhold_pool_try_get(NULL, 1, &buffer), "pool");
    NO(pinhold_pool_get_timeout(NULL, 1, 1, &buffer), "pool");
    NO(pinhold_pool_alloc(NULL, 1, &address), "pool");
    NO(pinhold_pool_free(NULL, memory), "pool");
    NO(pinhold_pool_trim(NULL), "pool");
    NO(pinhold_pool_check(NULL), "pool");
    NO(pinhold_pool_get_stats(NULL, 1, NULL), "pool");
    NO(pinhold_buffer_put(NULL), "buffer");
    NO(pinhold_cache_create(NULL, NULL, &cache), "domain");
    NO(pinhold_cache_get(NULL, memory, 1, 0, &hold), "cache");
    NO(pinhold_cache_revoke(NULL, memory, 1), "cache");
    NO(pinhold_cache_invalidate(NULL, memory, 1), "cache");
    NO(pinhold_cache_flush(NULL), "cache");
    NO(pinhold_cache_get_stats(NULL, NULL), "cache");
    NO(pinhold_track(NULL, MIB, &range), "start");
    NO(pinhold_untrack(NULL), "range");
    NO(pinhold_arena_remove(NULL, NULL), "name");
    NO(pinhold_arena_fd(NULL, &fd), "arena");
    NO(pinhold_arena_offset_of(NULL, memory, &offset), "arena");
    NO(pinhold_arena_address_of(NULL, 0, &address), "arena");
    NO(pinhold_arena_alloc(NULL, 1, 0, &block), "arena");
    NO(pinhold_arena_claim(NULL, &handle, &block), "arena");
    NO(pinhold_arena_view(NULL, &handle, &view), "arena");
    NO(pinhold_arena_put(NULL, "k", 1, "v", 1, 0), "arena");
    NO(pinhold_arena_publish(NULL, "k", 1, &block, 0), "arena");
    NO(pinhold_arena_get(NULL, "k", 1, &view), "arena");
    NO(pinhold_arena_remove_key(NULL, "k", 1), "arena");
    NO(pinhold_arena_clear(NULL), "arena");
    NO(pinhold_arena_reclaim(NULL), "arena");
    NO(pinhold_arena_get_stats(NULL, NULL), "arena");
    NO(pinhold_arena_get_counters(NULL, NULL), "arena");
    NO(pinhold_arena_flush(NULL), "arena");
    NO(pinhold_arena_compact(NULL), "arena");
    NO(pinhold_arena_get_disk_stats(NULL, NULL), "arena");
    NO(pinhold_block_free(NULL), "block");
    NO(pinhold_block_export(NULL, &handle), "block");
    NO(pinhold_block_freeze(NULL, &view, &handle), "block");
    NO(pinhold_view_release(NULL), "view");
    NO(pinhold_arena_attach(NULL, NULL, 0, &attachment), "arena");
    NO(pinhold_attachment_hold(NULL, memory, 1, &bytes), "attachment");
    NO(pinhold_device_bytes_release(NULL), "bytes");
    pinhold_attachment_destroy(NULL);
    pinhold_domain_destroy(NULL);
    pinhold_pool_destroy(NULL);
    pinhold_cache_destroy(NULL);
    pinhold_arena_destroy(NULL);
}

static void any_other_null_is_an_error_and_loses_nothing(void) {
    set_up();
    NO(pinhold_domain_mlock(NULL, NULL), "domain");
    NO(pinhold_domain_lookup(domain, NULL, 1, 0, &hold), "start");
    NO(pinhold_domain_register(domain, memory, 1, 0, NULL), "registration");
    NO(pinhold_domain_adopt(domain, NULL, 0, &registration), "key");
    NO(pinhold_domain_adopt(domain, &(pinhold_key){.len = 1}, 0, &registration), "start");
    NO(pinhold_domain_get_stats(domain, NULL), "stats");
    NO(pinhold_pool_get(pool, 1, NULL), "buffer");
    NO(pinhold_pool_alloc(pool, 1, NULL), "data");
    NO(pinhold_pool_free(pool, NULL), "data");
    NO(pinhold_cache_get(cache, memory, 1, 0, NULL), "hold");
    BAD(pinhold_cache_get(cache, NULL, 1, 0, &hold), "Check the pointer");
    NO(pinhold_track(memory, sizeof memory, NULL), "range");
    NO(pinhold_arena_open("a", NULL, NULL), "arena");
    NO(pinhold_arena_claim(arena, NULL, &block), "handle");
    NO(pinhold_arena_put(arena, NULL, 1, "v", 1, 0), "key");
    NO(pinhold_arena_put(arena, "k", 1, NULL, 1, 0), "value");
    NO(pinhold_arena_each_key(arena, NULL, NULL), "visit");
    CHECK(counts.registered == 0);

    OK(pinhold_arena_alloc(arena, 1, 0, &block));
    NO(pinhold_block_export(&block, NULL), "handle");
    NO(pinhold_block_freeze(&block, NULL, &handle), "view");
    NO(pinhold_block_freeze(&block, &view, NULL), "handle");
    NO(pinhold_arena_publish(arena, NULL, 1, &block, 0), "key");
    OK(pinhold_block_free(&block));
    tear_down();
}

static void impossible_values_are_errors(void) {
    pinhold_domain *no_domain;
    pinhold_pool *no_pool;
    pinhold_arena *no_arena;
    set_up();
    BAD(pinhold_domain_uring(-1, 0, 8, NULL, &no_domain), "not an open descriptor");
    BAD(pinhold_domain_uring(STDERR_FILENO, 0, 1 << 16, NULL, &no_domain), "slots");
    BAD(pinhold_domain_uring(STDERR_FILENO, 0, 8, NULL, &no_domain), "io_uring");
    BAD(pinhold_arena_open_fd(-1, NULL, &no_arena), "not an open descriptor");
    BAD(pinhold_arena_open(NULL, NULL, &no_arena), "size");
    pinhold_arena_options deep = {.struct_size = sizeof deep, .folder = memory};
    memset(memory, 'a', 3000);
    CHECK(pinhold_arena_open("absent", &deep, &no_arena) && strlen(pinhold_last_error()) == 2047);
    BAD(pinhold_cache_get(cache, memory, SIZE_MAX, 0, &hold), "Check the length");
    BAD(pinhold_cache_get(cache, memory, 1, 32, &hold), "flags");
    BAD(pinhold_cache_invalidate(cache, memory, SIZE_MAX), "ends before");
    BAD(pinhold_domain_register(domain, memory, 0, 0, &registration), "0 bytes");
    BAD(pinhold_arena_put(arena, "k", 1, "v", SIZE_MAX, 0), "Check the length");
    BAD(pinhold_arena_put(arena, "k", 1, "v", 1, 2), "flags");
    BAD(pinhold_arena_alloc(arena, 1, 3, &block), "power of two");
    CHECK(pinhold_pool_get(pool, SIZE_MAX, &buffer) != PINHOLD_OK);
    CHECK(pinhold_arena_alloc(arena, SIZE_MAX, 0, &block) != PINHOLD_OK);
    CHECK(pinhold_arena_claim(arena, &handle, &block) != PINHOLD_OK);
    OK(pinhold_pool_get_timeout(pool, 1, UINT64_MAX, &buffer));
    OK(pinhold_buffer_put(&buffer));
    memset(&hold, 0xab, sizeof hold);
    BAD(pinhold_hold_release(&hold), "is empty");

    pinhold_registrar registrar = counting(&counts);
    registrar.deregister_region = NULL;
    NO(pinhold_domain_callbacks(&registrar, NULL, &no_domain), "deregister_region");
    pinhold_domain_options both = {sizeof both, MIB, domain};
    BAD(pinhold_domain_mlock(&both, &no_domain), "only one");
    pinhold_pool_options options = {.struct_size = sizeof options, .class_count = 1};
    NO(pinhold_pool_create(domain, &options, &no_pool), "classes");
    options = (pinhold_pool_options){.struct_size = sizeof options, .node = 9999};
    BAD(pinhold_pool_create(domain, &options, &no_pool), "PINHOLD_POOL_ON_NODE");
    options.flags = PINHOLD_POOL_ON_NODE;
    BAD(pinhold_pool_create(domain, &options, &no_pool), "no NUMA node 9999");
    options.flags = 1 << 20;
    BAD(pinhold_pool_create(domain, &options, &no_pool), "flags");
    tear_down();
}

static void structs_of_other_releases_work(void) {
    struct {
        pinhold_domain_options known;
        uint64_t newer;
    } options = {{0, MIB, NULL}, 1};
    BAD(pinhold_domain_mlock(&options.known, &domain), "struct_size");
    options.known.struct_size = sizeof &options;
    BAD(pinhold_domain_mlock(&options.known, &domain), "not a pointer's");
    options.known.struct_size = sizeof options;
    FAILS(pinhold_domain_mlock(&options.known, &domain), PINHOLD_UNSUPPORTED, "newer libpinhold");
    options.newer = 0;
    OK(pinhold_domain_mlock(&options.known, &domain));
    pinhold_domain_destroy(domain);
    /* An older caller's struct ends before this. */
    options.known.share_budget_with = (const void *)memory;
    options.known.struct_size = offsetof(pinhold_domain_options, share_budget_with);
    OK(pinhold_domain_mlock(&options.known, &domain));

    struct {
        pinhold_domain_stats known;
        uint64_t newer;
    } stats = {{.struct_size = offsetof(pinhold_domain_stats, regions), .regions = 7}, 7};
    OK(pinhold_domain_get_stats(domain, &stats.known));
    CHECK(stats.known.budget == MIB && stats.known.regions == 7);
    stats.known.struct_size = sizeof stats;
    OK(pinhold_domain_get_stats(domain, &stats.known));
    CHECK(stats.known.regions == 0 && stats.newer == 0);
}

/* Programs have these sizes compiled in. A failure empties all of the library's idea of one. */
#define HAS_WORDS(type, words, failing_call)                                            \
    do {                                                                                \
        struct {                                                                        \
            type value;                                                                 \
            unsigned char after;                                                        \
        } it;                                                                           \
        memset(&it, 1, sizeof it);                                                      \
        CHECK(failing_call != PINHOLD_OK && sizeof(type) == 8 * words);                 \
        CHECK(it.value.opaque[COUNT(it.value.opaque) - 1] == 0 && it.after == 1);       \
    } while (0)

static void the_callers_structs_keep_their_sizes(void) {
    HAS_WORDS(pinhold_hold, 4, pinhold_cache_get(NULL, memory, 1, 0, &it.value));
    HAS_WORDS(pinhold_buffer, 8, pinhold_pool_get(NULL, 1, &it.value));
    HAS_WORDS(pinhold_range, 4, pinhold_track(NULL, 1, &it.value));
    HAS_WORDS(pinhold_block, 12, pinhold_arena_alloc(NULL, 1, 0, &it.value));
    HAS_WORDS(pinhold_device_bytes, 8, pinhold_attachment_hold(NULL, memory, 1, &it.value));
    HAS_WORDS(pinhold_view, 16, pinhold_arena_get(NULL, "k", 1, &it.value));
}

static int overwrite_key(void *context, uint32_t access, pinhold_key *key) {
    (void)context, (void)access;
    *key = (pinhold_key){.lkey = 7};
    return 0;
}

static void a_registrar_cannot_lose_its_regions_place(void) {
    pinhold_registrar registrar = counting(&counts);
    registrar.register_region = overwrite_key;
    OK(pinhold_domain_callbacks(&registrar, NULL, &domain));
    OK(pinhold_domain_register(domain, memory, 100, 0, &registration));
    OK(pinhold_domain_lookup(domain, memory, 1, 0, &hold));
    CHECK(hold.key->lkey == 7 && hold.key->start == memory && hold.key->len == 100);
    OK(pinhold_hold_release(&hold));
    OK(pinhold_registration_end(registration));
    pinhold_domain_destroy(domain);
}

static void a_child_cannot_export_its_parents_block(void) {
    set_up();
    OK(pinhold_arena_alloc(arena, 1, 0, &block));
    pid_t child = fork();
    if (child == 0) {
        FAILS(pinhold_block_export(&block, &handle), PINHOLD_FORKED, "still the parent's");
        _exit(0);
    }
    CHECK(succeeded(child));
    OK(pinhold_block_free(&block));
    tear_down();
}

static void fail(void) {
    NO(pinhold_pool_trim(NULL), "pool");
}

static void fail_in_destructor(void *unused) {
    (void)unused;
    fail();
}

static void *fail_now_and_at_the_end(void *key) {
    fail();
    CHECK(pthread_setspecific(*(pthread_key_t *)key, key) == 0);
    return NULL;
}

static void a_failure_has_its_message_while_a_thread_or_the_program_ends(void) {
    pthread_key_t key;
    pthread_t thread;
    fail();
    CHECK(pthread_key_create(&key, fail_in_destructor) == 0 && atexit(fail) == 0);
    CHECK(pthread_create(&thread, NULL, fail_now_and_at_the_end, &key) == 0);
    CHECK(pthread_join(thread, NULL) == 0);
}

int main(void) {
    static const struct test_case cases[] = {
        CASE(a_null_object_is_an_error),
        CASE(any_other_null_is_an_error_and_loses_nothing),
        CASE(impossible_values_are_errors),
        CASE(structs_of_other_releases_work),
        CASE(the_callers_structs_keep_their_sizes),
        CASE(a_registrar_cannot_lose_its_regions_place),
        CASE(a_child_cannot_export_its_parents_block),
        CASE(a_failure_has_its_message_while_a_thread_or_the_program_ends),
    };
    return run_cases(cases, COUNT(cases));
}

/* What every registrar must do, through the C interface, on libfabric with -DFABRIC and otherwise
 * on UCX. With the argument `verbs` it uses the guest's RDMA device, and otherwise TCP. */
#define _GNU_SOURCE
#include "loop.h"
#include "support.h"

#define OPEN_TO_PEERS (PINHOLD_REMOTE_READ | PINHOLD_REMOTE_WRITE)
#define PAGE ((size_t)sysconf(_SC_PAGESIZE))
#define LONGEST (200 * KIB)

static unsigned transport;
static struct loop *loop;
static pinhold_domain *domain;

#ifdef FABRIC
#include <rdma/fi_domain.h>
#define CHECKS_KEYS 1
#define FIX "FI_MR_CACHE_MAX_COUNT=0"

static pinhold_status adopt(uint32_t flags) {
    return pinhold_domain_fabric(loop->object, loop->info, flags, NULL, &domain);
}

static void *handle_of(const pinhold_key *key) {
    const pinhold_fabric_key *own = key->handle;
    CHECK(own->desc == fi_mr_desc(own->mr) && own->key == fi_mr_key(own->mr));
    return own->desc;
}

static struct loop_remote offer(const pinhold_key *key, const char *at) {
    const pinhold_fabric_key *own = key->handle;
    return (struct loop_remote){own->remote_start + (uint64_t)(at - (char *)key->start), &own->key};
}
#else
/* Over TCP, UCX has no keys, and serves any address. */
#define CHECKS_KEYS (transport == LOOP_VERBS)
#define FIX "UCX_RCACHE_ENABLE=n"

static pinhold_status adopt(uint32_t flags) {
    return pinhold_domain_ucx(loop->object, flags, NULL, &domain);
}

static void *handle_of(const pinhold_key *key) {
    const pinhold_ucx_key *own = key->handle;
    CHECK(!own->packed_rkey == !own->packed_rkey_len);
    return own->memh;
}

static struct loop_remote offer(const pinhold_key *key, const char *at) {
    return (struct loop_remote){(uintptr_t)at, ((const pinhold_ucx_key *)key->handle)->packed_rkey};
}
#endif

/* The other end of every transfer. Under this lock, threads take turns with it and the loop. */
static pinhold_buffer far;
static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;

struct region {
    char *start;
    size_t len;
    uint32_t access;
    pinhold_registration *registration;
    pinhold_hold hold;
};

static struct region pin(char *start, size_t len, uint32_t access) {
    struct region region = {.start = start, .len = len, .access = access};
    OK(pinhold_domain_register(domain, start, len, access, &region.registration));
    OK(pinhold_domain_lookup(domain, start, len, access, &region.hold));
    return region;
}

static void end(struct region *region) {
    OK(pinhold_hold_release(&region->hold));
    OK(pinhold_registration_end(region->registration));
}

static int as_peer(int writes, const struct region *region, const char *at, size_t len) {
    return loop_move(loop, writes, far.data, len, handle_of(far.key), offer(region->hold.key, at));
}

static void scribble(char *start, size_t len) {
    static uint32_t state = 1;
    for (size_t at = 0; at < len; at++) start[at] = (char)((state = state * 69069 + 1) >> 24);
}

/* Moves new bytes in every way that the region's rights allow. */
static void reach(const struct region *region) {
    enum { SEND, RECEIVE, PEER_READS, PEER_WRITES };
    const uint32_t allowed[] = {1, region->access & (PINHOLD_LOCAL_WRITE | PINHOLD_REMOTE_WRITE),
                                region->access & PINHOLD_REMOTE_READ,
                                region->access & PINHOLD_REMOTE_WRITE};
    pthread_mutex_lock(&turn);
    for (int way = SEND; way <= PEER_WRITES; way++) {
        if (!allowed[way]) continue;
        char *start = region->start, *source = way % 2 ? far.data : start;
        scribble(source, region->len);
        void *handle = handle_of(region->hold.key);
        if (way >= PEER_READS) CHECK(!as_peer(way == PEER_WRITES, region, start, region->len));
        else CHECK(!loop_move(loop, !way, start, region->len, handle, offer(far.key, far.data)));
        CHECK(!memcmp(start, far.data, region->len));
    }
    pthread_mutex_unlock(&turn);
}

static void pin_reach_and_end(char *start, size_t len, uint32_t access) {
    struct region region = pin(start, len, access);
    reach(&region);
    end(&region);
}

static void moves_bytes_at_any_alignment_and_with_every_access(char *memory) {
    const size_t spans[][2] = {{0, 1}, {0, PAGE}, {PAGE - 1, 2}, {7, LONGEST - 7}};
    for (size_t i = 0; i < COUNT(spans); i++)
        pin_reach_and_end(memory + spans[i][0], spans[i][1], OPEN_TO_PEERS);
    for (uint32_t access = 0; access <= PINHOLD_RELAXED_ORDERING; access += access ? access : 1)
        pin_reach_and_end(memory, PAGE, access);
}

static void a_key_covers_its_region_and_no_more(char *memory) {
    struct region region = pin(memory + 100, 100, PINHOLD_REMOTE_READ);
    scribble(region.start, region.len);
    CHECK(!CHECKS_KEYS || as_peer(0, &region, memory + 99, 10));
    CHECK(!CHECKS_KEYS || as_peer(0, &region, memory + 191, 10));
    CHECK(!as_peer(0, &region, memory + 190, 10) && !memcmp(far.data, memory + 190, 10));
    end(&region);
}

static void overlapping_regions_end_apart(char *memory) {
    struct region first = pin(memory, 2 * PAGE, OPEN_TO_PEERS);
    struct region shifted = pin(memory + PAGE, 2 * PAGE, OPEN_TO_PEERS);
    end(&first);
    reach(&shifted);
    end(&shifted);
}

static void replaced_pages_get_a_new_region(char *memory) {
    pinhold_cache *cache;
    OK(pinhold_cache_create(domain, NULL, &cache));
    for (int round = 0; round < 3; round++) {
        struct region region = {.start = memory, .len = 2 * PAGE, .access = OPEN_TO_PEERS};
        OK(pinhold_cache_get(cache, memory, region.len, region.access, &region.hold));
        reach(&region);
        OK(pinhold_hold_release(&region.hold));
        map(memory, region.len, PRIVATE | MAP_FIXED);
    }
    pinhold_cache_destroy(cache);
}

static void *register_again_and_again(void *number) {
    (void)number;
    char *memory = map(NULL, PAGE, PRIVATE);
    for (int round = 0; round < 5; round++) pin_reach_and_end(memory, 1000, OPEN_TO_PEERS);
    return NULL;
}

static void a_child_cannot_harm_the_parent(char *memory) {
    struct region region = pin(memory, PAGE, OPEN_TO_PEERS);
    pid_t child = fork();
    if (child == 0) {
        pinhold_registration *other;
        pinhold_hold_release(&region.hold);
        pinhold_registration_end(region.registration);
        _exit(pinhold_domain_register(domain, memory, 1, 0, &other) != PINHOLD_FORKED);
    }
    CHECK(succeeded(child));
    reach(&region);
    end(&region);
}

/* A library takes long to start, so these share one case. */
static void conforms(void) {
    pinhold_pool *pool;
    pinhold_pool_options open = {.struct_size = sizeof open, .access = OPEN_TO_PEERS};
    char *memory = map(NULL, LONGEST, PRIVATE);
    loop = loop_open(transport);
    OK(adopt(0));
    OK(pinhold_pool_create(domain, &open, &pool));
    OK(pinhold_pool_get(pool, LONGEST, &far));
    moves_bytes_at_any_alignment_and_with_every_access(memory);
    a_key_covers_its_region_and_no_more(memory);
    overlapping_regions_end_apart(memory);
    replaced_pages_get_a_new_region(memory);
    in_threads(register_again_and_again, 4);
    a_child_cannot_harm_the_parent(memory);
    OK(pinhold_buffer_put(&far));
    pinhold_pool_destroy(pool);
    CHECK(domain_stats(domain).regions == 0 && domain_stats(domain).failures == 0);
    pinhold_domain_destroy(domain);
    loop_close(loop);
}

static void count_warning(void *warnings, int level, const char *message) {
    *(int *)warnings += level == PINHOLD_LOG_WARN && strstr(message, FIX);
}

static void the_librarys_cache_is_refused_where_it_keeps_regions(void) {
    int warnings = 0;
    loop = loop_open(transport | LOOP_CACHED);
    OK(pinhold_set_log(PINHOLD_LOG_WARN, count_warning, &warnings));
    if (transport == LOOP_VERBS) FAILS(adopt(0), PINHOLD_INVALID_INPUT, FIX);
    OK(adopt(transport == LOOP_VERBS ? PINHOLD_ACCEPT_OWN_CACHE : 0));
    CHECK(warnings == (transport == LOOP_VERBS));
}

#ifdef FABRIC
static uint64_t key_of(const struct region *region) {
    return ((const pinhold_fabric_key *)region->hold.key->handle)->key;
}

static void the_providers_modes_are_followed_or_refused(void) {
    loop = loop_open(0);
    struct fi_domain_attr *terms = ((struct fi_info *)loop->info)->domain_attr;
    terms->mr_mode = FI_MR_ENDPOINT;
    FAILS(adopt(0), PINHOLD_UNSUPPORTED, "FI_MR_ENDPOINT");
    terms->mr_mode = FI_MR_RAW;
    FAILS(adopt(0), PINHOLD_UNSUPPORTED, "FI_MR_RAW");
    terms->mr_mode = 0;
    terms->mr_key_size = 1;
    OK(adopt(0));

    /* Keys of one byte soon come round again. One that is in use is skipped. */
    char *memory = map(NULL, PAGE, PRIVATE);
    struct region kept = pin(memory, 1, PINHOLD_REMOTE_READ);
    for (int round = 0; round < 300; round++) {
        struct region region = pin(memory + 1, 1, PINHOLD_REMOTE_READ);
        CHECK(key_of(&region) >> 7 == 1 && key_of(&region) != key_of(&kept));
        end(&region);
    }
}
#endif

int main(int count, char **arguments) {
    static const struct test_case cases[] = {
        CASE(conforms),
        CASE(the_librarys_cache_is_refused_where_it_keeps_regions),
#ifdef FABRIC
        CASE(the_providers_modes_are_followed_or_refused),
#endif
    };
    transport = count > 1 && !strcmp(arguments[1], "verbs") ? LOOP_VERBS : 0;
    return run_cases(cases, transport == LOOP_VERBS ? 2 : COUNT(cases));
}

/* What a transport needs: several registrars, scatter lists, slices, tokens and diagnostics. With
 * the argument `verbs`, it tests the opening of the guest's RDMA device instead. */
#define _GNU_SOURCE
#include <errno.h>
#include <sys/uio.h>

#include "support.h"

#define BAD(call, words) FAILS(call, PINHOLD_INVALID_INPUT, words)
#define PAGE ((size_t)sysconf(_SC_PAGESIZE))

static struct counts counts;
static pinhold_domain *domain;
static pinhold_pool *pool;
static pinhold_cache *cache;

static void set_up(uint64_t cache_flags) {
    pinhold_cache_options options = {.struct_size = sizeof options, .flags = cache_flags};
    domain = counting_domain(&counts, 0);
    OK(pinhold_pool_create(domain, NULL, &pool));
    OK(pinhold_cache_create(domain, &options, &cache));
}

static void tear_down(void) {
    pinhold_cache_destroy(cache);
    pinhold_pool_destroy(pool);
    pinhold_domain_destroy(domain);
    CHECK(counts.released == 1 && counts.registered == counts.deregistered);
}

static uint64_t buffers_out(void) {
    pinhold_pool_stats stats = {.struct_size = sizeof stats};
    OK(pinhold_pool_get_stats(pool, PINHOLD_ALL_CLASSES, &stats));
    return stats.used;
}

static size_t thrice(void *context, const void *start, size_t len) {
    (void)context, (void)start;
    return 3 * len;
}

static void several_registrars_register_together_and_add_their_costs(void) {
    struct counts cards[2] = {{.registered = 100}, {.registered = 200}};
    pinhold_registrar dear = counting(&cards[1]);
    dear.region_cost = thrice;
    pinhold_domain *members[3] = {counting_domain(&cards[0], 0)};
    OK(pinhold_domain_callbacks(&dear, NULL, &members[1]));
    OK(pinhold_domain_mlock(NULL, &members[2]));
    pinhold_domain_options fixed = {.struct_size = sizeof fixed, .budget = MIB};
    OK(pinhold_domain_several(members, 3, NULL, NULL, &fixed, &domain));
    for (size_t i = 0; i < 3; i++) pinhold_domain_destroy(members[i]);

    char *memory = map(NULL, PAGE, PRIVATE);
    pinhold_registration *registration;
    pinhold_hold hold;
    size_t expected, cost;
    OK(pinhold_domain_cost(domain, memory, PAGE, &expected));
    OK(pinhold_domain_register(domain, memory, PAGE, PINHOLD_LOCAL_WRITE, &registration));
    OK(pinhold_domain_lookup(domain, memory, 1, 0, &hold));
    OK(pinhold_hold_cost(&hold, &cost));
    CHECK(cost == 5 * PAGE && expected == cost && domain_stats(domain).pinned_bytes == cost);
    const pinhold_key *const *keys = hold.key->handle;
    CHECK(keys[0]->lkey == 101 && keys[1]->lkey == 201 && keys[2]->start == memory);
    OK(pinhold_hold_release(&hold));
    OK(pinhold_registration_end(registration));

    cards[1].refusal = EIO;
    CHECK(pinhold_domain_register(domain, memory, 1, 0, &registration) == PINHOLD_REGISTRAR_FAILED);
    CHECK(cards[0].deregistered == 2 && cards[1].deregistered == 1 && cards[0].released == 0);
    pinhold_domain_destroy(domain);
    CHECK(cards[0].released == 1 && cards[1].released == 1);
}

static uint64_t as_told(void *mask, const void *start, size_t len) {
    (void)start, (void)len;
    return *(uint64_t *)mask;
}

static void a_region_may_use_only_some_members(void) {
    struct counts cards[2] = {{0}};
    pinhold_domain *members[65] = {counting_domain(&cards[0], 0), counting_domain(&cards[1], 0)};
    uint64_t mask = 2;
    pinhold_buffer buffer;
    BAD(pinhold_domain_several(members, 0, NULL, NULL, NULL, &domain), "at least one");
    BAD(pinhold_domain_several(members, 3, NULL, NULL, NULL, &domain), "members[i]` is NULL");
    BAD(pinhold_domain_several(members, 65, as_told, &mask, NULL, &domain), "only 64");
    OK(pinhold_domain_several(members, 2, as_told, &mask, NULL, &domain));
    OK(pinhold_pool_create(domain, NULL, &pool));
    OK(pinhold_pool_get(pool, 100, &buffer));
    const pinhold_key *const *keys = buffer.key->handle;
    CHECK(!keys[0] && keys[1]->lkey == 1 && cards[0].registered == 0);
    CHECK(domain_stats(domain).pinned_bytes == buffer.key->len);
    OK(pinhold_buffer_put(&buffer));
    mask = 5;
    FAILS(pinhold_pool_get(pool, MIB, &buffer), PINHOLD_REGISTRAR_FAILED, "Choose some of 0..2");

    pid_t child = fork();
    if (child == 0)
        _exit(pinhold_domain_several(members, 2, NULL, NULL, NULL, &domain) != PINHOLD_FORKED);
    CHECK(succeeded(child));
    pinhold_pool_destroy(pool);
    pinhold_domain_destroy(domain);
    for (size_t i = 0; i < 2; i++) pinhold_domain_destroy(members[i]);
}

static void a_buffer_can_be_aligned_or_start_empty(void) {
    set_up(0);
    pinhold_buffer buffers[3], buffer;
    int has_free = 7;
    size_t capacity;
    OK(pinhold_pool_has_free(pool, 100, &has_free));
    CHECK(has_free == 0);
    for (size_t i = 0; i < COUNT(buffers); i++) {
        OK(pinhold_pool_get_aligned(pool, 100, 2048, &buffers[i]));
        CHECK((uintptr_t)buffers[i].data % 2048 == 0 && buffers[i].len == 100);
    }
    for (size_t i = 0; i < COUNT(buffers); i++) OK(pinhold_buffer_put(&buffers[i]));
    BAD(pinhold_pool_get_aligned(pool, 100, 3, &buffer), "power of two");

    OK(pinhold_pool_with_capacity(pool, 100, &buffer));
    OK(pinhold_pool_has_free(pool, 100, &has_free));
    OK(pinhold_buffer_capacity(&buffer, &capacity));
    CHECK(has_free == 1 && buffer.len == 0 && capacity >= 100);
    OK(pinhold_buffer_append(&buffer, "ab", 2));
    OK(pinhold_buffer_append(&buffer, buffer.data, 2));
    BAD(pinhold_buffer_append(&buffer, buffer.data, capacity - 3), "capacity");
    BAD(pinhold_buffer_append(&buffer, NULL, 1), "`bytes` is NULL");
    CHECK(buffer.len == 4 && !memcmp(buffer.data, "abab", 4));
    OK(pinhold_buffer_put(&buffer));
    BAD(pinhold_buffer_append(&buffer, "a", 1), "is empty");
    tear_down();
}

static void slices_share_one_buffer(void) {
    set_up(0);
    pinhold_buffer buffer;
    pinhold_slice whole, part, last;
    OK(pinhold_pool_get(pool, 10, &buffer));
    const char *start = buffer.data;
    const pinhold_key *key = buffer.key;
    BAD(pinhold_buffer_freeze(&buffer, NULL), "`slice` is NULL");
    OK(pinhold_buffer_freeze(&buffer, &whole));
    CHECK(!buffer.data && whole.data == start && whole.len == 10);
    BAD(pinhold_slice_cut(&whole, 4, 7, &part), "Stay within 0..10");
    BAD(pinhold_slice_cut(&whole, 4, SIZE_MAX, &part), "Stay within");
    BAD(pinhold_slice_cut(&whole, 0, 1, &whole), "another struct");
    OK(pinhold_slice_cut(&whole, 4, 6, &part));
    OK(pinhold_slice_release(&whole));
    OK(pinhold_slice_cut(&part, 5, 1, &last));
    OK(pinhold_slice_release(&part));
    CHECK(last.data == start + 9 && last.len == 1 && last.key == key && buffers_out() == 1);
    OK(pinhold_slice_release(&last));
    CHECK(buffers_out() == 0);
    BAD(pinhold_slice_cut(&last, 0, 0, &part), "is empty");
    tear_down();
}

static void tokens_keep_memory_from_reuse(void) {
    set_up(0);
    pinhold_buffer buffer;
    pinhold_slice slice, part;
    uint64_t first, second;
    OK(pinhold_pool_get(pool, 10, &buffer));
    void *start = buffer.data;
    BAD(pinhold_buffer_in_flight(&buffer, NULL), "`token` is NULL");
    OK(pinhold_buffer_in_flight(&buffer, &first));
    OK(pinhold_buffer_in_flight(&buffer, &second));
    FAILS(pinhold_buffer_freeze(&buffer, &slice), PINHOLD_BUSY, "in flight");
    FAILS(pinhold_buffer_append(&buffer, "a", 1), PINHOLD_BUSY, "in flight");
    CHECK(buffer.data == start && buffer.len == 10);
    OK(pinhold_in_flight_complete(second));
    OK(pinhold_buffer_put(&buffer));
    BAD(pinhold_buffer_put(&buffer), "is empty");
    CHECK(!buffer.data && buffers_out() == 1);
    OK(pinhold_in_flight_complete(first));
    CHECK(buffers_out() == 0);
    BAD(pinhold_buffer_in_flight(&buffer, &first), "is empty");
    BAD(pinhold_in_flight_complete(first), "0 is no token");

    /* After its completion, a buffer is its owner's alone again. */
    OK(pinhold_pool_get(pool, 10, &buffer));
    OK(pinhold_buffer_in_flight(&buffer, &first));
    OK(pinhold_in_flight_complete(first));
    OK(pinhold_buffer_freeze(&buffer, &slice));
    OK(pinhold_slice_in_flight(&slice, &first));
    OK(pinhold_slice_cut(&slice, 0, 1, &part));
    OK(pinhold_slice_release(&slice));
    OK(pinhold_slice_release(&part));
    CHECK(buffers_out() == 1);
    OK(pinhold_in_flight_complete(first));
    CHECK(buffers_out() == 0);

    pinhold_hold hold;
    OK(pinhold_cache_get(cache, map(NULL, PAGE, PRIVATE), PAGE, 0, &hold));
    OK(pinhold_hold_in_flight(&hold, &first));
    OK(pinhold_hold_release(&hold));
    OK(pinhold_cache_flush(cache));
    CHECK(counts.deregistered == 0);
    OK(pinhold_in_flight_complete(first));
    CHECK(counts.deregistered == 1);
    tear_down();
}

static void a_range_is_cut_at_the_borders_of_its_regions(void) {
    set_up(0);
    char *memory = map(NULL, 4 * PAGE, PRIVATE), *at = memory + 10;
    pinhold_registration *registrations[2];
    pinhold_segment segment;
    OK(pinhold_domain_register(domain, memory, PAGE, 0, &registrations[0]));
    OK(pinhold_domain_register(domain, memory + PAGE, 2 * PAGE, 0, &registrations[1]));
    for (uint32_t number = 1; number <= 2; number++) {
        OK(pinhold_domain_first_segment(domain, at, memory + 4 * PAGE - at, 0, &segment));
        CHECK(segment.data == at && segment.key->lkey == number);
        at += segment.len;
        CHECK(at == memory + (2 * number - 1) * PAGE);
        OK(pinhold_segment_release(&segment));
    }
    CHECK(pinhold_domain_first_segment(domain, at, 1, 0, &segment) == PINHOLD_NOT_FOUND);
    BAD(pinhold_domain_first_segment(domain, memory, 0, 0, &segment), "0 bytes");
    for (size_t i = 0; i < 2; i++) OK(pinhold_registration_end(registrations[i]));
    tear_down();
}

static void a_scatter_list_gets_all_its_holds_or_none(void) {
    set_up(0);
    char *memory = map(NULL, 8 * PAGE, PRIVATE);
    struct iovec ranges[] = {{memory, 10}, {memory + 3 * PAGE, PAGE}, {memory + 6 * PAGE, 1}};
    pinhold_hold holds[3];
    pinhold_range tracked;
    OK(pinhold_track(memory, 8 * PAGE, &tracked));
    CHECK(pinhold_cache_try_get(cache, memory, 10, 0, &holds[0]) == PINHOLD_WOULD_BLOCK);
    CHECK(counts.registered == 0);
    OK(pinhold_cache_get_many(cache, NULL, 0, 0, NULL));
    OK(pinhold_cache_get_many(cache, ranges, 2, 0, holds));
    OK(pinhold_cache_try_get(cache, memory, 10, 0, &holds[2]));
    CHECK(holds[1].key->start == ranges[1].iov_base && holds[2].key == holds[0].key);
    for (size_t i = 0; i < 3; i++) OK(pinhold_hold_release(&holds[i]));

    counts.refusal = EIO;
    CHECK(pinhold_cache_get_many(cache, ranges, 3, 0, holds) == PINHOLD_REGISTRAR_FAILED);
    for (size_t i = 0; i < 3; i++) BAD(pinhold_hold_release(&holds[i]), "is empty");
    BAD(pinhold_cache_get_many(cache, NULL, 1, 0, holds), "`ranges` is NULL");
    BAD(pinhold_cache_get_many(cache, ranges, 1, 0, NULL), "`holds` is NULL");
    tear_down();
}

static void whole_blocks_are_registered_as_the_flags_say(void) {
    for (uint64_t flags = 0; flags < 4; flags++) {
        counts = (struct counts){0};
        set_up(flags);
        char *memory = map(NULL, 64 * PAGE, PRIVATE);
        pinhold_range tracked;
        pinhold_hold local, remote;
        OK(pinhold_track(memory, 64 * PAGE, &tracked));
        OK(pinhold_cache_get(cache, memory, PAGE, PINHOLD_LOCAL_WRITE, &local));
        OK(pinhold_cache_get(cache, memory, PAGE, PINHOLD_REMOTE_READ, &remote));
        CHECK(local.key->len == (flags & PINHOLD_CACHE_WHOLE_BLOCKS ? 64 : 1) * PAGE);
        CHECK(remote.key->len == (flags & PINHOLD_CACHE_WHOLE_BLOCKS_REMOTE ? 64 : 1) * PAGE);
        OK(pinhold_hold_release(&local));
        OK(pinhold_hold_release(&remote));
        tear_down();
        OK(pinhold_untrack(&tracked));
    }
}

static void an_uncached_request_says_why(void) {
    set_up(0);
    pinhold_buffer buffer;
    pinhold_hold hold;
    const char *advice = "", *overall = "";
    int why = -1;
    OK(pinhold_pool_get(pool, 10, &buffer));
    OK(pinhold_cache_get(cache, buffer.data, 10, 0, &hold));
    OK(pinhold_hold_uncached(&hold, &why, &advice));
    OK(pinhold_cache_advice(cache, &overall));
    CHECK(why == PINHOLD_CACHED && !advice && !overall);
    OK(pinhold_hold_release(&hold));
    OK(pinhold_buffer_put(&buffer));

    OK(pinhold_cache_get(cache, map(NULL, PAGE, MAP_SHARED | MAP_ANONYMOUS), 10, 0, &hold));
    OK(pinhold_hold_uncached(&hold, &why, NULL));
    OK(pinhold_hold_uncached(&hold, &why, &advice));
    OK(pinhold_cache_advice(cache, &overall));
    pinhold_cache_stats stats = cache_stats(cache);
    CHECK(why == PINHOLD_UNCACHED_NOT_PRIVATE ? stats.uncached_not_private == 1
          : why == PINHOLD_UNCACHED_NO_USERFAULTFD && stats.uncached_no_userfaultfd == 1);
    CHECK(strstr(advice, "pinhold_track") && overall == advice && stats.uncached == 1);
    OK(pinhold_hold_release(&hold));

    pinhold_cache *small;
    pinhold_cache_options one_page = {.struct_size = sizeof one_page, .max_bytes = PAGE};
    pinhold_range tracked;
    char *memory = map(NULL, 2 * PAGE, PRIVATE);
    OK(pinhold_track(memory, 2 * PAGE, &tracked));
    OK(pinhold_cache_create(domain, &one_page, &small));
    OK(pinhold_cache_get(small, memory, 2 * PAGE, 0, &hold));
    OK(pinhold_hold_uncached(&hold, &why, &advice));
    CHECK(why == PINHOLD_UNCACHED_FULL && cache_stats(small).uncached_full == 1);
    CHECK(strstr(advice, "max_bytes"));
    OK(pinhold_hold_release(&hold));
    pinhold_cache_destroy(small);
    tear_down();
}

/* Counts the lines on registrations by their level, and uses the library meanwhile. */
static void count_line(void *lines, int level, const char *message) {
    if (strstr(message, "registered") && strstr(message, "the counter")) ((int *)lines)[level]++;
    CHECK(domain_stats(domain).budget > 0);
}

static void register_once(void) {
    pinhold_registration *registration;
    OK(pinhold_domain_register(domain, &counts, 1, 0, &registration));
    OK(pinhold_registration_end(registration));
}

static void the_log_goes_to_a_function(void) {
    int lines[PINHOLD_LOG_TRACE + 1] = {0};
    unsetenv("PINHOLD_LOG");
    set_up(0);
    BAD(pinhold_set_log(6, count_line, lines), "no level");
    OK(pinhold_set_log(PINHOLD_LOG_INFO, count_line, lines));
    register_once();
    CHECK(lines[PINHOLD_LOG_DEBUG] == 0);
    OK(pinhold_set_log(PINHOLD_LOG_DEBUG, count_line, lines));
    register_once();
    CHECK(lines[PINHOLD_LOG_DEBUG] == 2);

    char said[200] = "";
    int ends[2];
    CHECK(pipe(ends) == 0);
    int standard_error = dup(2);
    OK(pinhold_set_log(PINHOLD_LOG_DEBUG, NULL, NULL));
    dup2(ends[1], 2);
    register_once();
    dup2(standard_error, 2);
    CHECK(read(ends[0], said, sizeof said - 1) > 0 && strstr(said, "pinhold: debug: registered"));
    CHECK(lines[PINHOLD_LOG_DEBUG] == 2);
    tear_down();
}

static void the_operators_level_overrides_the_programs(void) {
    int lines[PINHOLD_LOG_TRACE + 1] = {0};
    setenv("PINHOLD_LOG", "Debug", 1);
    set_up(0);
    OK(pinhold_set_log(PINHOLD_LOG_OFF, count_line, lines));
    register_once();
    CHECK(lines[PINHOLD_LOG_DEBUG] == 2);
    tear_down();
}

static void null_and_other_kinds_of_domain_are_refused(void) {
    set_up(0);
    pinhold_domain *none;
    struct ibv_pd *pd;
    void *any = &counts;
    BAD(pinhold_domain_verbs_pd(domain, &pd), "not one of verbs");
    BAD(pinhold_domain_verbs_node(NULL, &(int){0}), "`domain` is NULL");
    BAD(pinhold_verbs_each_device(NULL, NULL), "`visit` is NULL");
    BAD(pinhold_domain_fabric(NULL, any, 0, NULL, &none), "`fabric_domain` is NULL");
    BAD(pinhold_domain_fabric(any, NULL, 0, NULL, &none), "`info` is NULL");
    BAD(pinhold_domain_ucx(NULL, 0, NULL, &none), "`context` is NULL");
    BAD(pinhold_domain_ucx(any, 2, NULL, &none), "flags");
    FAILS(pinhold_domain_ucx(any, 0, NULL, &none), PINHOLD_UNSUPPORTED, "libucp.so.0");
    BAD(pinhold_domain_cost(domain, any, 1, NULL), "`cost` is NULL");
    BAD(pinhold_hold_cost(NULL, &(size_t){0}), "`hold` is NULL");
    BAD(pinhold_hold_uncached(&(pinhold_hold){0}, &(int){0}, NULL), "is empty");
    tear_down();
}

static int open_device(void *opened, const char *name, int node) {
    CHECK(!strcmp(name, "rxe0") && node == -1);
    OK(pinhold_domain_verbs_open(name, NULL, opened));
    return 0;
}

static void a_device_is_opened_by_name(void) {
    pinhold_domain *first, *missing;
    struct ibv_pd *pd;
    pinhold_buffer buffer;
    int node = 7;
    FAILS(pinhold_domain_verbs_open("mlx5_9", NULL, &missing), PINHOLD_NOT_FOUND, "rxe0");
    OK(pinhold_domain_verbs_open(NULL, NULL, &first));
    OK(pinhold_verbs_each_device(open_device, &domain));
    OK(pinhold_domain_verbs_pd(domain, &pd));
    OK(pinhold_domain_verbs_node(first, &node));
    OK(pinhold_pool_create(domain, NULL, &pool));
    OK(pinhold_pool_get(pool, 10, &buffer));
    /* An ibv_mr begins with its context and its protection domain. */
    CHECK(((void **)buffer.key->handle)[1] == pd && node == -1);
}

int main(int count, char **arguments) {
    static const struct test_case in_the_guest[] = {CASE(a_device_is_opened_by_name)};
    static const struct test_case cases[] = {
        CASE(several_registrars_register_together_and_add_their_costs),
        CASE(a_region_may_use_only_some_members),
        CASE(a_buffer_can_be_aligned_or_start_empty),
        CASE(slices_share_one_buffer),
        CASE(tokens_keep_memory_from_reuse),
        CASE(a_range_is_cut_at_the_borders_of_its_regions),
        CASE(a_scatter_list_gets_all_its_holds_or_none),
        CASE(whole_blocks_are_registered_as_the_flags_say),
        CASE(an_uncached_request_says_why),
        CASE(the_log_goes_to_a_function),
        CASE(the_operators_level_overrides_the_programs),
        CASE(null_and_other_kinds_of_domain_are_refused),
    };
    if (count > 1 && !strcmp(arguments[1], "verbs")) return run_cases(in_the_guest, 1);
    return run_cases(cases, COUNT(cases));
}

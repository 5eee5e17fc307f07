/* pinhold on CUDA's driver, beside a program that calls that driver itself. */
#include "cuda_support.h"

static pinhold_domain *cuda_domain(uint32_t flags) {
    pinhold_domain *domain;
    OK(pinhold_domain_cuda(0, flags, NULL, &domain));
    return domain;
}

static pinhold_cache *cache_in(pinhold_domain *domain) {
    pinhold_cache *cache;
    OK(pinhold_cache_create(domain, NULL, &cache));
    return cache;
}

static void what_is_missing_or_wrong_is_named(void) {
    pinhold_domain *domain;
    pid_t child = fork();
    if (child == 0) {
        setenv("CUDA_VISIBLE_DEVICES", "", 1);
        FAILS(pinhold_domain_cuda(0, 0, NULL, &domain), PINHOLD_UNSUPPORTED, "finds no GPU");
        _exit(0);
    }
    CHECK(succeeded(child));
    FAILS(pinhold_domain_cuda(UINT32_MAX, 0, NULL, &domain), PINHOLD_NOT_FOUND, "there is no GPU");
    FAILS(pinhold_domain_cuda(0, 2, NULL, &domain), PINHOLD_INVALID_INPUT, "flags");
}

static void a_pools_buffers_are_pinned_and_the_threads_context_is_left_alone(void) {
    pinhold_pool *pool;
    pinhold_buffer buffers[3];
    CUcontext current;
    OK(pinhold_pool_create(cuda_domain(0), NULL, &pool));
    for (size_t i = 0; i < COUNT(buffers); i++) OK(pinhold_pool_get(pool, 70 << 8 * i, buffers + i));
    CU(cuCtxGetCurrent(&current));
    CHECK(!current);
    start_cuda();
    for (pinhold_buffer *it = buffers; it < buffers + COUNT(buffers); it++) {
        fill(it->data, it->len);
        CHECK(is_pinned(it->data) && arrives(it->data, it->len));
    }
}

static void an_arena_is_one_registration_and_children_still_have_it(void) {
    start_cuda();
    pinhold_arena_options options = {.struct_size = sizeof options, .size = 160 * MIB};
    pinhold_arena *arena;
    pinhold_attachment *attachment;
    pinhold_block block;
    OK(pinhold_arena_open(NULL, &options, &arena));
    OK(pinhold_arena_attach(arena, cuda_domain(0), PINHOLD_LOCAL_WRITE, &attachment));
    OK(pinhold_arena_alloc(arena, 70 * MIB, 64, &block));
    pid_t child = fork();
    if (child == 0) fill(block.data, block.len), _exit(0);
    CHECK(succeeded(child) && memcmp(block.data, (char[64]){0}, 64));
    CHECK(is_pinned(block.data) && arrives(block.data, block.len));
    pinhold_attachment_destroy(attachment);
    CHECK(!is_pinned(block.data));
}

static void the_programs_pinned_memory_is_used_as_it_is(void) {
    start_cuda();
    pinhold_cache *cache = cache_in(cuda_domain(0));
    char *registered = map(NULL, 2 * MIB, PRIVATE) + 100, *allocated;
    CU(cuMemHostRegister(registered, MIB, 0));
    CU(cuMemHostAlloc((void **)&allocated, MIB, 0));
    use(cache, registered + 1, MIB - 1);
    use(cache, allocated + 1, MIB - 1);
    CU(cuMemHostUnregister(registered));
    CHECK(is_pinned(allocated));
    CU(cuMemFreeHost(allocated));
}

static void a_cache_pins_only_while_it_is_held(void) {
    start_cuda();
    pinhold_cache *cache = cache_in(cuda_domain(0));
    char *bytes = map(NULL, MIB, PRIVATE);
    pinhold_hold hold;
    int why;
    fill(bytes, MIB);
    OK(pinhold_cache_get(cache, bytes, 50000, PINHOLD_LOCAL_READ, &hold));
    OK(pinhold_hold_uncached(&hold, &why, NULL));
    CHECK(why == PINHOLD_UNCACHED_NOT_ALLOWED && cache_stats(cache).uncached_not_allowed == 1);
    CHECK(is_pinned(bytes) && arrives(bytes, 50000) && arrives(bytes + 50000, 50000));
    OK(pinhold_hold_release(&hold));
    CHECK(arrives(bytes, MIB));
    CU(cuMemHostRegister(bytes, MIB, 0));
}

static void a_cache_that_may_keep_entries_is_not_stale(void) {
    start_cuda();
    pinhold_cache *cache = cache_in(cuda_domain(PINHOLD_CUDA_ALLOW_CACHING));
    char *bytes = map(NULL, MIB, PRIVATE);
    for (uint64_t round = 1; round < 4; round++) {
        pinhold_range range;
        pinhold_hold hold;
        fill(map(bytes, MIB, PRIVATE | MAP_FIXED), MIB);
        OK(pinhold_track(bytes, MIB, &range));
        use(cache, bytes, 100);
        OK(pinhold_cache_get(cache, bytes, MIB, PINHOLD_LOCAL_READ, &hold));
        CHECK(arrives(bytes, MIB) && cache_stats(cache).misses == round);
        OK(pinhold_hold_release(&hold));
        OK(pinhold_untrack(&range));
    }
}

static void device_memory_is_registered_again_after_a_free(void) {
    pinhold_domain *card, *domain;
    pinhold_hold hold;
    CUdeviceptr managed;
    start_cuda();
    FAILS(pinhold_domain_gpu_direct(NULL, 0, NULL, &domain), PINHOLD_INVALID_INPUT, "verbs");
    FAILS(pinhold_domain_gpu_direct(cuda_domain(0), 0, NULL, &domain), PINHOLD_INVALID_INPUT,
          "not one of verbs");
    if (pinhold_domain_verbs_open(NULL, NULL, &card) ||
        pinhold_domain_gpu_direct(card, 0, NULL, &domain))
        return (void)printf("SKIPPED device memory: %s\n", pinhold_last_error());
    pinhold_cache *cache = cache_in(domain);
    for (uint64_t round = 1; round < 4; round++) {
        char *device = (char *)(uintptr_t)on_device(4 * MIB);
        CHECK(use(cache, device + 100, MIB) == use(cache, device + 200, 100));
        CHECK(cache_stats(cache).misses == round);
        CU(cuMemFree(ADDRESS(device)));
    }
    OK(pinhold_domain_maintain(domain));
    CHECK(domain_stats(domain).regions == 0 && domain_stats(card).registrations == 0);
    CU(cuMemAllocManaged(&managed, MIB, CU_MEM_ATTACH_GLOBAL));
    FAILS(pinhold_cache_get(cache, (void *)(uintptr_t)managed, MIB, 0, &hold), PINHOLD_INVALID_INPUT,
          "managed memory");
}

int main(void) {
    static const struct test_case cases[] = {
        CASE(what_is_missing_or_wrong_is_named),
        CASE(a_pools_buffers_are_pinned_and_the_threads_context_is_left_alone),
        CASE(an_arena_is_one_registration_and_children_still_have_it),
        CASE(the_programs_pinned_memory_is_used_as_it_is),
        CASE(a_cache_pins_only_while_it_is_held),
        CASE(a_cache_that_may_keep_entries_is_not_stale),
        CASE(device_memory_is_registered_again_after_a_free),
    };
    return run_cases(cases, COUNT(cases));
}

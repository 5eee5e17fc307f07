/* Under ThreadSanitizer, correct programs are clean and a race of the program's own is still found.
 * Threads here order themselves only through the library: their own atomics are relaxed. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "support.h"

#define THREADS 4
#define TURNS 1500
#define PEEK(word) __atomic_load_n(&(word), __ATOMIC_RELAXED)
#define SWAP(word, value) __atomic_exchange_n(&(word), value, __ATOMIC_RELAXED)

static int reports;

void __tsan_on_report(void *report) {
    (void)report;
    __atomic_add_fetch(&reports, 1, __ATOMIC_RELAXED);
}

static pinhold_domain *domain;
static pinhold_pool *pool;
static pinhold_cache *cache;
static pinhold_arena *arena;
static pinhold_attachment *attachment;

/* A key's handle is the registrar's own object, which holders read and its end writes. */
static int make_handle(void *context, uint32_t access, pinhold_key *key) {
    (void)access;
    key->handle = malloc(sizeof(size_t));
    *(size_t *)key->handle = key->len + *(size_t *)context;
    return 0;
}

static int end_handle(void *context, const pinhold_key *key) {
    *(size_t *)key->handle = *(size_t *)context;
    free(key->handle);
    return 0;
}

static void check_key(const pinhold_key *key) {
    CHECK(!key->handle || *(size_t *)key->handle == key->len);
}

static void set_up(int with_callbacks) {
    pinhold_registrar registrar = {.struct_size = sizeof registrar, .release = free};
    registrar.context = calloc(1, sizeof(size_t));
    registrar.register_region = make_handle;
    registrar.deregister_region = end_handle;
    pinhold_domain_options budget = {.struct_size = sizeof budget, .budget = MIB};
    pinhold_cache_options few = {.struct_size = sizeof few, .max_regions = 3};
    pinhold_arena_options small = {.struct_size = sizeof small, .size = 2 * MIB};
    small.flags = PINHOLD_ARENA_EVICT;
    OK(with_callbacks ? pinhold_domain_callbacks(&registrar, &budget, &domain)
                      : pinhold_domain_mlock(&budget, &domain));
    OK(pinhold_pool_create(domain, NULL, &pool));
    OK(pinhold_cache_create(domain, &few, &cache));
    OK(pinhold_arena_open(NULL, &small, &arena));
    OK(pinhold_arena_attach(arena, domain, PINHOLD_LOCAL_WRITE, &attachment));
}

static size_t some_length(unsigned *seed) {
    return (size_t)64 << rand_r(seed) % 11;
}

static void *use_buffers(void *number) {
    unsigned seed = (size_t)number;
    for (int turn = 0; turn < TURNS; turn++) {
        pinhold_buffer buffer;
        void *data;
        OK(pinhold_pool_get_timeout(pool, some_length(&seed), 60000, &buffer));
        memset(buffer.data, turn, buffer.len);
        check_key(buffer.key);
        OK(pinhold_buffer_put(&buffer));
        if (pinhold_pool_get(pool, 64, &buffer) == PINHOLD_OK) {
            memset(buffer.data, turn, 64);
            OK(pinhold_buffer_put(&buffer));
        }
        if (pinhold_pool_alloc(pool, 64, &data) == PINHOLD_OK) {
            OK(pinhold_pool_free(pool, memset(data, turn, 64)));
        }
        if (turn % 64 == 0) OK(pinhold_pool_trim(pool));
    }
    return NULL;
}

/* The owner and another thread, which has the token, let go of each buffer in either order. */
static void *use_tokens(void *number) {
    static uint64_t mailbox;
    for (int turn = 0; turn < TURNS; turn++) {
        pinhold_buffer buffer;
        pinhold_slice slice;
        uint64_t token;
        OK(pinhold_pool_get_timeout(pool, 64, 60000, &buffer));
        memset(buffer.data, turn, buffer.len);
        if (turn % 2) OK(pinhold_buffer_freeze(&buffer, &slice));
        OK(turn % 2 ? pinhold_slice_in_flight(&slice, &token)
                    : pinhold_buffer_in_flight(&buffer, &token));
        /* A real queue orders the token's making before its use, as the library needs. */
        token = __atomic_exchange_n(&mailbox, token, __ATOMIC_ACQ_REL);
        if (token) OK(pinhold_in_flight_complete(token));
        CHECK(*(const char *)(turn % 2 ? slice.data : buffer.data) == (char)turn);
        OK(turn % 2 ? pinhold_slice_release(&slice) : pinhold_buffer_put(&buffer));
    }
    uint64_t last = __atomic_exchange_n(&mailbox, 0, __ATOMIC_ACQ_REL);
    if (last) OK(pinhold_in_flight_complete(last));
    return number;
}

static void *use_keys(void *number) {
    static char common[8][8 * KIB];
    unsigned seed = (size_t)number;
    for (int turn = 0; turn < TURNS; turn++) {
        pinhold_hold hold;
        pinhold_range range;
        char *own = map(NULL, 16 * KIB, PRIVATE);
        if (turn % 2) OK(pinhold_track(own, 16 * KIB, &range));
        char *both[] = {memset(own, turn, 16 * KIB), common[rand_r(&seed) % 8]};
        for (int i = 0; i < 4; i++) {
            OK(pinhold_cache_get(cache, both[i % 2], 8 * KIB, PINHOLD_LOCAL_READ, &hold));
            check_key(hold.key);
            OK(pinhold_hold_release(&hold));
        }
        if (pinhold_domain_lookup(domain, common[0], 1, 0, &hold) == PINHOLD_OK) {
            check_key(hold.key);
            OK(pinhold_hold_release(&hold));
        }
        if (turn % 2) OK(pinhold_untrack(&range));
        munmap(own, 16 * KIB);
        if (turn % 64 == 0) OK(pinhold_cache_flush(cache));
    }
    return NULL;
}

/* A heap object goes from thread to thread, with nothing but the arena to order its uses. */
static int *parcel(void) {
    int *object = malloc(sizeof *object);
    *object = 7;
    return object;
}

static int count_key(void *count, const void *key, size_t len) {
    *(size_t *)count += len + *(const char *)key;
    return 0;
}

static pinhold_status make_value(void *context, pinhold_block *value) {
    (void)context;
    pinhold_status status = pinhold_arena_alloc(arena, sizeof(int *), 0, value);
    if (status != PINHOLD_OK) return status;
    *(int **)value->data = parcel();
    return PINHOLD_OK;
}

static void *use_arena(void *number) {
    static uint64_t mailbox[THREADS][2];
    unsigned seed = (size_t)number;
    for (int turn = 0; turn < TURNS; turn++) {
        pinhold_block block;
        pinhold_view view;
        pinhold_handle handle;
        pinhold_device_bytes bytes;
        uint64_t words[2], *own = mailbox[(size_t)number];
        uint64_t *other = mailbox[rand_r(&seed) % THREADS];
        int *object = parcel();
        char key = 'a' + rand_r(&seed) % 20;
        if (pinhold_arena_alloc(arena, some_length(&seed), 0, &block) != PINHOLD_OK) continue;
        memcpy(memset(block.data, turn, block.len), &object, sizeof object);
        if (pinhold_attachment_hold(attachment, block.data, block.len, &bytes) == PINHOLD_OK) {
            check_key(bytes.key);
            OK(pinhold_device_bytes_release(&bytes));
        }
        if (turn % 4 == 0) {
            pinhold_arena_put(arena, &key, 1, &object, sizeof object, 0);
        } else if (turn % 4 == 1) {
            pinhold_arena_publish(arena, &key, 1, &block, 0);
        } else if (turn % 4 == 2 && PEEK(own[0]) == 0) {
            OK(pinhold_block_export(&block, &handle));
            memcpy(words, &handle, sizeof words);
            SWAP(own[1], words[1]);
            SWAP(own[0], words[0]);
        }
        pinhold_block_free(&block);

        words[1] = PEEK(other[1]);
        words[0] = SWAP(other[0], 0);
        memcpy(&handle, words, sizeof words);
        if (pinhold_arena_claim(arena, &handle, &block) == PINHOLD_OK) {
            ++**(int **)block.data;
            OK(pinhold_block_freeze(&block, &view, &handle));
            OK(pinhold_view_release(&view));
        }
        key = 'a' + rand_r(&seed) % 20;
        if (pinhold_arena_get(arena, &key, 1, &view) == PINHOLD_OK) {
            CHECK(**(int *const *)view.data == 7);
            OK(pinhold_view_release(&view));
        }
        key = 'a' + rand_r(&seed) % 20;
        if (pinhold_arena_get_or_put(arena, &key, 1, make_value, NULL, &view) == PINHOLD_OK) {
            CHECK(**(int *const *)view.data == 7);
            OK(pinhold_view_release(&view));
        }
        size_t count = 0;
        if (turn % 32 == 0) OK(pinhold_arena_each_key(arena, count_key, &count));
        if (turn % 32 == 1) pinhold_arena_remove_key(arena, &key, 1);
        if (turn % 32 == 2) OK(pinhold_arena_reclaim(arena));
    }
    return NULL;
}

/* The registrar's context is freed by whichever thread comes last. */
static void *destroy_one(void *number) {
    if ((size_t)number == 0) pinhold_pool_destroy(pool);
    if ((size_t)number == 1) pinhold_cache_destroy(cache);
    if ((size_t)number == 2) pinhold_attachment_destroy(attachment), pinhold_arena_destroy(arena);
    if ((size_t)number == 3) pinhold_domain_destroy(domain);
    return NULL;
}

static void is_clean(void *(*work)(void *)) {
    for (int with_callbacks = 0; with_callbacks < 2; with_callbacks++) {
        set_up(with_callbacks);
        in_threads(work, THREADS);
        in_threads(destroy_one, THREADS);
    }
    CHECK(PEEK(reports) == 0);
}

static void buffers_are_clean(void) {
    is_clean(use_buffers);
}

static void tokens_are_clean(void) {
    is_clean(use_tokens);
}

static void keys_are_clean(void) {
    is_clean(use_keys);
}

static void arenas_are_clean(void) {
    is_clean(use_arena);
}

/* The program's writes before a call come before the callbacks that other threads make for it. */
static int read_slowly(void *context, uint32_t access, pinhold_key *key) {
    (void)context, (void)access;
    key->lkey = *(uint32_t *)key->start;
    return usleep(1000);
}

static int end_nothing(void *context, const pinhold_key *key) {
    (void)context, (void)key;
    return 0;
}

static void several_registrars_are_clean(void) {
    pinhold_registrar slow = {.struct_size = sizeof slow, .register_region = read_slowly};
    slow.deregister_region = end_nothing;
    pinhold_domain *members[3];
    for (size_t i = 0; i < 3; i++) OK(pinhold_domain_callbacks(&slow, NULL, &members[i]));
    OK(pinhold_domain_several(members, 3, NULL, NULL, NULL, &domain));
    OK(pinhold_cache_create(domain, NULL, &cache));
    for (uint32_t turn = 0; turn < 10; turn++) {
        pinhold_hold hold;
        uint32_t *word = (uint32_t *)map(NULL, 4 * KIB, PRIVATE);
        *word = turn;
        OK(pinhold_cache_get(cache, word, sizeof *word, 0, &hold));
        CHECK(((const pinhold_key *const *)hold.key->handle)[2]->lkey == turn);
        *word = 0;
        OK(pinhold_hold_release(&hold));
    }
    CHECK(PEEK(reports) == 0);
}

static void *race_between_calls(void *number) {
    static int turn, arrived;
    static volatile int unguarded;
    static char common[8 * KIB];
    pinhold_buffer buffers[2];
    pinhold_hold hold;
    char key = (char)(size_t)number;
    OK(pinhold_pool_get(pool, 64, &buffers[0]));
    OK(pinhold_cache_get(cache, common, sizeof common, 0, &hold));
    __atomic_add_fetch(&arrived, 1, __ATOMIC_RELAXED);
    while (PEEK(arrived) < THREADS || PEEK(turn) != key) usleep(100);
    OK(pinhold_pool_get(pool, 64, &buffers[1]));
    unguarded = 1;
    OK(pinhold_hold_release(&hold));
    OK(pinhold_arena_put(arena, &key, 1, "value", 5, 0));
    SWAP(turn, key + 1);
    return (void *)(size_t)unguarded;
}

static void a_race_of_the_programs_own_is_found(void) {
    CHECK(freopen("/dev/null", "w", stderr));
    set_up(1);
    in_threads(race_between_calls, THREADS);
    /* The sanitizer would turn the status of any other way out into its own. */
    syscall(SYS_exit_group, PEEK(reports) == 0);
}

int main(void) {
    static const struct test_case cases[] = {
        CASE(buffers_are_clean),
        CASE(tokens_are_clean),
        CASE(keys_are_clean),
        CASE(arenas_are_clean),
        CASE(several_registrars_are_clean),
        CASE(a_race_of_the_programs_own_is_found),
    };
    return run_cases(cases, COUNT(cases));
}

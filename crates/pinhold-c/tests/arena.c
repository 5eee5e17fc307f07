/* Arenas and their keys, between real processes. */
#define _GNU_SOURCE
#include <ftw.h>
#include <signal.h>
#include <sys/stat.h>

#include "support.h"

static pinhold_arena *anonymous(size_t size, uint64_t flags) {
    pinhold_arena_options options = {.struct_size = sizeof options, .size = size, .flags = flags};
    pinhold_arena *arena;
    OK(pinhold_arena_open(NULL, &options, &arena));
    return arena;
}

static pinhold_arena_stats stats_of(const pinhold_arena *arena) {
    pinhold_arena_stats stats = {.struct_size = sizeof stats};
    OK(pinhold_arena_get_stats(arena, &stats));
    return stats;
}

static void a_name_is_created_opened_and_removed(void) {
    char folder[] = "/dev/shm/pinhold-test-XXXXXX";
    pinhold_arena_options options = {.struct_size = sizeof options, .folder = mkdtemp(folder)};
    pinhold_arena *first, *second, *none;
    FAILS(pinhold_arena_open("a", &options, &none), PINHOLD_NOT_FOUND, "no arena");
    options.size = 4 * MIB;
    options.mode = 0640;
    FAILS(pinhold_arena_open("a/b", &options, &none), PINHOLD_INVALID_INPUT, "`/`");
    FAILS(pinhold_arena_open("\xff", &options, &none), PINHOLD_INVALID_INPUT, "UTF-8");
    OK(pinhold_arena_open("a", &options, &first));
    OK(pinhold_arena_open("a", &options, &second));
    options.flags = PINHOLD_ARENA_EXCLUSIVE;
    CHECK(pinhold_arena_open("a", &options, &none) == PINHOLD_ALREADY_EXISTS && !none);
    pinhold_arena_stats stats = stats_of(first);
    CHECK(stats.id == stats_of(second).id && stats.size == 4 * MIB && stats.clients == 2);
    CHECK(stats.capacity < stats.size && stats.free_bytes == stats.capacity);
    int fd;
    struct stat file;
    OK(pinhold_arena_fd(first, &fd));
    CHECK(fstat(fd, &file) == 0 && (file.st_mode & 0777) == 0640);
    OK(pinhold_arena_remove("a", &options));
    CHECK(rmdir(folder) == 0);
    pinhold_arena_destroy(first);
    pinhold_arena_destroy(second);
}

static void an_export_outlives_a_killed_sender_and_the_rest_comes_back(void) {
    pinhold_arena *arena = anonymous(8 * MIB, 0);
    pinhold_handle handle;
    pinhold_block block, again;
    int fd, ends[2];
    OK(pinhold_arena_fd(arena, &fd));
    CHECK(pipe(ends) == 0);
    pid_t child = fork();
    if (child == 0) {
        OK(pinhold_arena_open_fd(fd, NULL, &arena));
        OK(pinhold_arena_alloc(arena, 6 * MIB, 0, &again));
        OK(pinhold_arena_alloc(arena, 6, 64 * KIB, &block));
        strcpy(block.data, "batch");
        OK(pinhold_block_export(&block, &handle));
        CHECK(!block.data && write(ends[1], &handle, sizeof handle) == sizeof handle);
        raise(SIGKILL);
    }
    close(ends[1]);
    CHECK(!succeeded(child) && read(ends[0], &handle, sizeof handle) == sizeof handle);
    CHECK(stats_of(arena).exported_bytes > 0);
    OK(pinhold_arena_claim(arena, &handle, &block));
    CHECK(block.len == 6 && !strcmp(block.data, "batch"));
    CHECK((uintptr_t)block.data % (64 * KIB) == 0);
    CHECK(pinhold_arena_claim(arena, &handle, &again) == PINHOLD_STALE_HANDLE);

    size_t offset;
    void *address;
    OK(pinhold_arena_offset_of(arena, block.data, &offset));
    OK(pinhold_arena_address_of(arena, offset, &address));
    CHECK(address == block.data);
    FAILS(pinhold_arena_offset_of(arena, &offset, &offset), PINHOLD_NOT_FOUND, "outside");
    OK(pinhold_block_free(&block));
    OK(pinhold_arena_reclaim(arena));
    CHECK(stats_of(arena).free_bytes == stats_of(arena).capacity);
    pinhold_arena_destroy(arena);
}

static void a_frozen_block_lasts_as_long_as_its_views(void) {
    pinhold_arena *arena = anonymous(2 * MIB, 0);
    pinhold_block block;
    pinhold_view first, second;
    pinhold_handle handle;
    OK(pinhold_arena_alloc(arena, 4, 0, &block));
    strcpy(block.data, "ice");
    OK(pinhold_block_freeze(&block, &first, &handle));
    OK(pinhold_arena_view(arena, &handle, &second));
    CHECK(!block.data && stats_of(arena).frozen_bytes > 0);
    OK(pinhold_view_release(&first));
    pinhold_arena_destroy(arena);
    CHECK(second.len == 4 && !strcmp(second.data, "ice"));
    OK(pinhold_view_release(&second));
}

static int add_length(void *sum, const void *key, size_t len) {
    CHECK(memcmp(key, "sample", len) == 0);
    *(size_t *)sum += len;
    return 0;
}

static int stop(void *calls, const void *key, size_t len) {
    (void)key, (void)len;
    return ++*(int *)calls;
}

static void keys_have_values(void) {
    pinhold_arena *arena = anonymous(2 * MIB, 0), *other = anonymous(MIB, 0);
    pinhold_view view;
    pinhold_block block;
    FAILS(pinhold_arena_get(arena, "sample", 6, &view), PINHOLD_NOT_FOUND, "no value");
    OK(pinhold_arena_put(arena, "sample", 6, "old", 4, 0));
    OK(pinhold_arena_put(arena, "sam", 3, NULL, 0, PINHOLD_IF_ABSENT));
    CHECK(pinhold_arena_put(arena, "sam", 3, "x", 1, PINHOLD_IF_ABSENT) == PINHOLD_ALREADY_EXISTS);
    OK(pinhold_arena_get(arena, "sample", 6, &view));

    OK(pinhold_arena_alloc(arena, 4, 0, &block));
    strcpy(block.data, "new");
    CHECK(pinhold_arena_publish(other, "sample", 6, &block, 0) == PINHOLD_INVALID_INPUT);
    CHECK(!strcmp(block.data, "new"));
    OK(pinhold_arena_publish(arena, "sample", 6, &block, 0));
    CHECK(!block.data && !strcmp(view.data, "old"));
    OK(pinhold_view_release(&view));
    OK(pinhold_arena_get(arena, "sample", 6, &view));
    CHECK(!strcmp(view.data, "new"));
    OK(pinhold_view_release(&view));

    size_t sum = 0;
    int calls = 0;
    OK(pinhold_arena_each_key(arena, add_length, &sum));
    OK(pinhold_arena_each_key(arena, stop, &calls));
    pinhold_arena_stats stats = stats_of(arena);
    CHECK(sum == 9 && calls == 1 && stats.keys == 2 && stats.hits == 2 && stats.misses == 1);
    pinhold_arena_counters counters = {.struct_size = sizeof counters};
    OK(pinhold_arena_get_counters(arena, &counters));
    CHECK(counters.keys == 2 && counters.hits == 2 && counters.misses == 1 && !counters.evictions);
    OK(pinhold_arena_remove_key(arena, "sam", 3));
    CHECK(pinhold_arena_remove_key(arena, "sam", 3) == PINHOLD_NOT_FOUND);
    OK(pinhold_arena_clear(arena));
    CHECK(stats_of(arena).keys == 0);
    pinhold_arena_destroy(arena);
    pinhold_arena_destroy(other);
}

static void many_keys_are_looked_up_at_once(void) {
    pinhold_arena *arena = anonymous(2 * MIB, 0);
    const void *keys[] = {"one", "none", NULL};
    size_t lens[] = {3, 4, 0};
    pinhold_view views[3];
    OK(pinhold_arena_put(arena, "one", 3, "1", 2, 0));
    OK(pinhold_arena_put(arena, NULL, 0, NULL, 0, 0));
    OK(pinhold_arena_get_many(arena, NULL, NULL, 0, NULL));
    OK(pinhold_arena_get_many(arena, keys, lens, 3, views));
    CHECK(!strcmp(views[0].data, "1") && !views[1].data && views[2].data && views[2].len == 0);
    OK(pinhold_view_release(&views[0]));
    OK(pinhold_view_release(&views[2]));
    lens[2] = 1;
    memset(views, 0xff, sizeof views);
    FAILS(pinhold_arena_get_many(arena, keys, lens, 3, views), PINHOLD_INVALID_INPUT, "keys[i]");
    CHECK(!views[0].data && !views[2].data);
    FAILS(pinhold_arena_get_many(arena, keys, lens, 2, NULL), PINHOLD_INVALID_INPUT, "views");
    pinhold_arena_destroy(arena);
}

struct recipe {
    pinhold_arena *arena;
    size_t len;
    pinhold_status result;
    int signal, calls;
};

static pinhold_status make(void *context, pinhold_block *value) {
    struct recipe *recipe = context;
    recipe->calls++;
    if (recipe->len == 0) return recipe->result;
    pinhold_status status = pinhold_arena_alloc(recipe->arena, recipe->len, 0, value);
    if (status != PINHOLD_OK) return status;
    if (recipe->signal) raise(recipe->signal);
    strcpy(value->data, "made");
    return recipe->result;
}

static void a_missing_value_is_made_once(void) {
    pinhold_arena *arena = anonymous(2 * MIB, 0);
    struct recipe recipe = {.arena = arena, .len = MIB, .signal = SIGKILL};
    pinhold_view view;
    pid_t child = fork();
    if (child == 0) _exit(pinhold_arena_get_or_put(arena, "key", 3, make, &recipe, &view));
    CHECK(!succeeded(child));
    recipe = (struct recipe){.arena = arena, .len = MIB, .result = -77};
    CHECK(pinhold_arena_get_or_put(arena, "key", 3, make, &recipe, &view) == -77 && !view.data);
    recipe = (struct recipe){.arena = arena, .len = 4 * MIB};
    FAILS(pinhold_arena_get_or_put(arena, "key", 3, make, &recipe, &view), PINHOLD_EXHAUSTED,
          "cannot allocate 4 MiB");
    FAILS(pinhold_arena_get_or_put(arena, "key", 3, NULL, NULL, &view), PINHOLD_INVALID_INPUT,
          "make");
    FAILS(pinhold_arena_get_or_put(arena, "key", 3, make, &recipe, NULL), PINHOLD_INVALID_INPUT,
          "view");
    recipe.len = 0;
    FAILS(pinhold_arena_get_or_put(arena, "key", 3, make, &recipe, &view), PINHOLD_INVALID_INPUT,
          "left `value` empty");
    recipe = (struct recipe){.arena = arena, .len = MIB};
    for (int turn = 0; turn < 2; turn++) {
        OK(pinhold_arena_get_or_put(arena, "key", 3, make, &recipe, &view));
        CHECK(recipe.calls == 1 && view.len == MIB && !strcmp(view.data, "made"));
        OK(pinhold_view_release(&view));
    }
    pinhold_arena_destroy(arena);
}

static void a_full_arena_refuses_or_evicts(void) {
    static char value[100 * KIB];
    for (int evicts = 0; evicts < 2; evicts++) {
        pinhold_arena *arena = anonymous(2 * MIB, evicts ? PINHOLD_ARENA_EVICT : 0);
        pinhold_status status = PINHOLD_OK;
        for (int key = 0; key < 40 && status == PINHOLD_OK; key++)
            status = pinhold_arena_put(arena, &key, sizeof key, value, sizeof value, 0);
        CHECK(status == (evicts ? PINHOLD_OK : PINHOLD_EXHAUSTED));
        CHECK((stats_of(arena).evictions > 0) == evicts);
        pinhold_arena_destroy(arena);
    }
}

static int remove_file(const char *path, const struct stat *file, int kind, struct FTW *place) {
    (void)file, (void)kind, (void)place;
    return remove(path);
}

static void a_disk_has_more_than_memory_and_outlasts_its_arena(void) {
    static int value[25000];
    char folder[] = "/tmp/pinhold-test-XXXXXX";
    pinhold_arena_options options = {
        .struct_size = sizeof options, .size = MIB, .disk = mkdtemp(folder)};
    pinhold_disk_stats disk = {.struct_size = sizeof disk};
    pinhold_arena *arena = anonymous(MIB, 0);
    FAILS(pinhold_arena_get_disk_stats(arena, &disk), PINHOLD_NOT_FOUND, "no disk");
    pinhold_arena_destroy(arena);
    FAILS(pinhold_arena_open(NULL, &options, &arena), PINHOLD_INVALID_INPUT, "disk_size");
    options.disk_size = 16 * MIB;
    OK(pinhold_arena_open(NULL, &options, &arena));
    int key;
    for (key = 40; key >= 0; key--) {
        value[COUNT(value) - 1] = key;
        OK(pinhold_arena_put(arena, &key, sizeof key, value, sizeof value, 0));
    }
    key = 40;
    OK(pinhold_arena_remove_key(arena, &key, sizeof key));
    OK(pinhold_arena_compact(arena));
    OK(pinhold_arena_flush(arena));
    pinhold_arena_destroy(arena);

    OK(pinhold_arena_open(NULL, &options, &arena));
    for (key = 0; key < 40; key++) {
        pinhold_view view;
        OK(pinhold_arena_get(arena, &key, sizeof key, &view));
        CHECK(view.len == sizeof value && ((const int *)view.data)[COUNT(value) - 1] == key);
        OK(pinhold_view_release(&view));
    }
    OK(pinhold_arena_get_disk_stats(arena, &disk));
    CHECK(disk.size == 16 * MIB && disk.keys == 40 && disk.reads == 40 && disk.damaged == 0);
    CHECK(disk.live_bytes > 40 * sizeof value && disk.keys_in_memory < 11);
    pinhold_arena_destroy(arena);
    CHECK(nftw(folder, remove_file, 2, FTW_DEPTH | FTW_PHYS) == 0);
}

static void an_arena_larger_than_the_budget_has_keys(void) {
    static struct counts counts;
    pinhold_arena *arena = anonymous(16 * MIB, 0);
    pinhold_domain *domain = counting_domain(&counts, 4 * MIB);
    pinhold_attachment *attachment;
    pinhold_device_bytes bytes;
    pinhold_block block;
    pinhold_view view;
    pinhold_handle handle;
    OK(pinhold_arena_attach(arena, domain, PINHOLD_REMOTE_READ, &attachment));
    OK(pinhold_arena_alloc(arena, 12 * MIB, 0, &block));
    char *writable = block.data;
    OK(pinhold_block_freeze(&block, &view, &handle));
    for (size_t at = 0; at < view.len; at += MIB) {
        OK(pinhold_attachment_hold(attachment, (const char *)view.data + at, MIB, &bytes));
        size_t offset = (size_t)((char *)bytes.data - (char *)bytes.key->start);
        CHECK(bytes.data == writable + at && offset + MIB <= bytes.key->len);
        OK(pinhold_device_bytes_release(&bytes));
    }
    CHECK(counts.access & PINHOLD_REMOTE_READ);
    FAILS(pinhold_attachment_hold(attachment, &counts, 1, &bytes), PINHOLD_INVALID_INPUT, "not in");
    OK(pinhold_view_release(&view));
    pinhold_arena_destroy(arena);
    pinhold_domain_destroy(domain);
    pinhold_attachment_destroy(attachment);
    CHECK(counts.deregistered == counts.registered && counts.released == 1);
}

int main(void) {
    static const struct test_case cases[] = {
        CASE(a_name_is_created_opened_and_removed),
        CASE(an_export_outlives_a_killed_sender_and_the_rest_comes_back),
        CASE(a_frozen_block_lasts_as_long_as_its_views),
        CASE(keys_have_values),
        CASE(many_keys_are_looked_up_at_once),
        CASE(a_missing_value_is_made_once),
        CASE(a_full_arena_refuses_or_evicts),
        CASE(a_disk_has_more_than_memory_and_outlasts_its_arena),
        CASE(an_arena_larger_than_the_budget_has_keys),
    };
    return run_cases(cases, COUNT(cases));
}

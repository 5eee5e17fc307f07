/* Names, metrics, and the list of a pool's buffers that are out. */
#define _GNU_SOURCE
#include <glob.h>
#include <signal.h>

#include "support.h"

static struct counts counts;
static pinhold_pool *pool;

static pinhold_pool_stats pool_stats(size_t len) {
    pinhold_pool_stats stats = {.struct_size = sizeof stats};
    OK(pinhold_pool_get_stats(pool, len, &stats));
    return stats;
}

struct listing {
    size_t count, most;
    pinhold_outstanding buffers[2];
    char names[2][16];
};

static int note(void *context, const pinhold_outstanding *buffer) {
    struct listing *listing = context;
    CHECK(buffer->struct_size == sizeof *buffer && listing->count < 2);
    OK(pinhold_pool_trim(pool)); /* This takes the pool's lock. */
    if (buffer->thread_name) strcpy(listing->names[listing->count], buffer->thread_name);
    listing->buffers[listing->count] = *buffer;
    return ++listing->count == listing->most;
}

static void what_is_out_is_listed(void) {
    CHECK(!pthread_setname_np(pthread_self(), "taker"));
    for (int checked = 0; checked < 2; checked++) {
        pinhold_pool_options options = {.struct_size = sizeof options};
        options.flags = checked ? PINHOLD_POOL_CHECKED : 0;
        pinhold_domain *domain = counting_domain(&counts, 64 * MIB);
        OK(pinhold_pool_create(domain, &options, &pool));
        pinhold_buffer small, oversize;
        OK(pinhold_pool_get(pool, 100, &small));
        usleep(2000);
        OK(pinhold_pool_get(pool, 5 * MIB, &oversize));
        CHECK(pool_stats(PINHOLD_ALL_CLASSES).used_bytes == 5 * MIB + 512);
        CHECK(pool_stats(100).used_bytes == 512 && pool_stats(5 * MIB).used_bytes == 5 * MIB);

        struct listing all = {0}, one = {.most = 1};
        OK(pinhold_pool_each_outstanding(pool, note, &all));
        OK(pinhold_pool_each_outstanding(pool, note, &one));
        CHECK(all.count == 2 && one.count == 1);
        int at = !checked && (uintptr_t)oversize.data < (uintptr_t)small.data;
        pinhold_outstanding first = all.buffers[at], second = all.buffers[!at];
        CHECK(first.data == small.data && first.capacity == 512 && !first.is_temporary);
        CHECK(second.data == oversize.data && second.capacity == 5 * MIB && second.is_temporary);
        if (checked) {
            CHECK(first.age_ns >= second.age_ns + 2000000 && !strcmp(all.names[0], "taker"));
            CHECK((pid_t)first.thread_id == getpid());
        } else {
            CHECK(!first.age_ns && !first.thread_name && !first.thread_id);
        }
        FAILS(pinhold_pool_each_outstanding(NULL, note, &all), PINHOLD_INVALID_INPUT, "pool");
        FAILS(pinhold_pool_each_outstanding(pool, NULL, &all), PINHOLD_INVALID_INPUT, "visit");
        OK(pinhold_buffer_put(&small));
        OK(pinhold_buffer_put(&oversize));
        pinhold_pool_destroy(pool);
        pinhold_domain_destroy(domain);
    }
}

static void *wait_for_one(void *unused) {
    pinhold_buffer buffer;
    OK(pinhold_pool_get_timeout(pool, MIB, 60000, &buffer));
    OK(pinhold_buffer_put(&buffer));
    return unused;
}

static void waiters_are_counted(void) {
    pinhold_domain *domain = counting_domain(&counts, MIB);
    pinhold_buffer buffer;
    pthread_t waiter;
    OK(pinhold_pool_create(domain, NULL, &pool));
    OK(pinhold_pool_get(pool, MIB, &buffer));
    CHECK(!pthread_create(&waiter, NULL, wait_for_one, NULL));
    EVENTUALLY(pool_stats(PINHOLD_ALL_CLASSES).waiters == 1);
    CHECK(pool_stats(MIB).waiters == 1 && pool_stats(1).waiters == 0);
    OK(pinhold_buffer_put(&buffer));
    CHECK(!pthread_join(waiter, NULL) && pool_stats(MIB).waiters == 0);
    pinhold_pool_destroy(pool);
    pinhold_domain_destroy(domain);
}

static char folder[] = "/dev/shm/pinhold-test-XXXXXX";

/* Whether `grep` finds the name in a file of the folder. This process must not open its own. */
static int is_shown(const char *name) {
    char command[128];
    snprintf(command, sizeof command, "grep -qr '%s' %s", name, folder);
    return system(command) == 0;
}

static void names_are_checked_copied_and_shown(void) {
    CHECK(mkdtemp(folder) && !setenv("PINHOLD_DIR", folder, 1));
    pinhold_domain *domain = counting_domain(&counts, MIB);
    pinhold_cache *cache;
    pinhold_pool_options options = {.struct_size = sizeof options, .flags = PINHOLD_POOL_METRICS};
    pinhold_cache_options more = {.struct_size = sizeof more, .flags = PINHOLD_CACHE_METRICS};
    const char *bad[][2] = {{"", "1 to 200"}, {"\xff", "UTF-8"}};
    for (size_t i = 0; i < COUNT(bad); i++) {
        options.name = more.name = bad[i][0];
        FAILS(pinhold_pool_create(domain, &options, &pool), PINHOLD_INVALID_INPUT, bad[i][1]);
        FAILS(pinhold_cache_create(domain, &more, &cache), PINHOLD_INVALID_INPUT, bad[i][1]);
    }
    char name[] = "name-1";
    options.name = more.name = name;
    OK(pinhold_pool_create(domain, &options, &pool));
    name[5] = '2';
    OK(pinhold_cache_create(domain, &more, &cache));
    name[5] = '3';
    EVENTUALLY(is_shown("name-2"));
    CHECK(is_shown("name-1") && !is_shown("name-3"));
    pinhold_cache_destroy(cache);
    pinhold_pool_destroy(pool);
    pinhold_domain_destroy(domain);
    CHECK(rmdir(folder) == 0);
}

/* glibc keeps the main thread's destructors after pthread_exit, which a leak checker would report. */
static void end_before_the_leak_check(void) {
    _exit(0);
}

static void the_thread_for_metrics_does_not_outlive_the_programs(void) {
    CHECK(mkdtemp(folder) && !setenv("PINHOLD_DIR", folder, 1));
    pid_t child = fork();
    if (child == 0) {
        CHECK(!setenv("PINHOLD_METRICS", "1", 1) && !atexit(end_before_the_leak_check));
        pinhold_domain *domain = counting_domain(&counts, MIB);
        OK(pinhold_pool_create(domain, NULL, &pool));
        pinhold_domain_destroy(domain);
        pthread_exit(NULL);
    }
    int status = -1;
    for (int turn = 0; turn < 600 && waitpid(child, &status, WNOHANG) == 0; turn++) usleep(50000);
    if (status == -1) kill(child, SIGKILL);
    glob_t left;
    CHECK(!chdir(folder) && !glob("*", 0, NULL, &left) && !unlink(left.gl_pathv[0]));
    globfree(&left);
    CHECK(!rmdir(folder) && status == 0);
}

int main(void) {
    static const struct test_case cases[] = {
        CASE(what_is_out_is_listed),
        CASE(waiters_are_counted),
        CASE(names_are_checked_copied_and_shown),
        CASE(the_thread_for_metrics_does_not_outlive_the_programs),
    };
    return run_cases(cases, COUNT(cases));
}

/* Three libraries and a program that is not position-independent, in one file. The program links
 * the outer library, the hooks, and the inner library, which the outer needs. It opens the plugin. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sys/mman.h>

#include "support.h"

extern int is_ready;
int is_tracked(void);
void ask_for_the_next(const char *name);

#if defined INNER
int is_ready;

int is_tracked(void) {
    static struct counts counts;
    pinhold_cache *cache;
    OK(pinhold_cache_create(counting_domain(&counts, 0), NULL, &cache));
    char *block = calloc(1, 64 * KIB);
    use(cache, block, 64 * KIB);
    use(cache, block, 64 * KIB);
    return cache_stats(cache).tracked_hits == 1;
}

void ask_for_the_next(const char *name) {
    CHECK(dlsym(RTLD_NEXT, name));
}

__attribute__((constructor)) static void get_ready(void) {
    is_ready = is_tracked();
}
#elif defined PLUGIN
/* The hooks pass no call on to this one, so its callers go round them. */
int posix_madvise(void *start, size_t len, int advice) {
    int (*next)(void *, size_t, int) = dlsym(RTLD_NEXT, "posix_madvise");
    return next(start, len, advice);
}
#elif defined OUTER
/* Looking at the objects in front of the hooks must not start this early. */
__attribute__((constructor)) static void come_after_the_inner_one(void) {
    CHECK(is_ready);
}
#else
static void a_library_that_gets_a_way_round_the_hooks_ends_the_tracking(void) {
    const char *names[] = {"mmap", "munmap", "free", "realloc", "syscall", "posix_madvise"};
    for (size_t i = 0; i < COUNT(names); i++) {
        pid_t child = fork();
        if (child == 0) {
            ask_for_the_next("malloc");
            CHECK(is_tracked());
            ask_for_the_next(names[i]);
            _exit(is_tracked());
        }
        CHECK(succeeded(child));
    }
}

static const char *plugin;

static void so_does_a_wrapper_that_is_not_in_line(void) {
    int (*advise)(void *, size_t, int) = dlsym(dlopen(plugin, RTLD_NOW), "posix_madvise");
    CHECK(is_tracked() && advise(NULL, 0, POSIX_MADV_NORMAL) == 0 && !is_tracked());
}

static void a_lock_that_realloc_moves_is_found(void) {
    pinhold_domain *domain;
    pinhold_cache *cache;
    OK(pinhold_domain_mlock(NULL, &domain));
    OK(pinhold_cache_create(domain, NULL, &cache));
    for (int turn = 0; turn < 20; turn++) {
        char *block = calloc(1, 256 * KIB);
        use(cache, block, 256 * KIB);
        block = realloc(block, 1024 * KIB);
        OK(pinhold_cache_flush(cache));
        char *page = block - (uintptr_t)block % (size_t)getpagesize();
        /* The kernel refuses this for locked pages. */
        CHECK(msync(page, 1024 * KIB, MS_INVALIDATE) == 0);
    }
}

int main(int count, char **arguments) {
    static const struct test_case cases[] = {
        CASE(a_library_that_gets_a_way_round_the_hooks_ends_the_tracking),
        CASE(so_does_a_wrapper_that_is_not_in_line),
        CASE(a_lock_that_realloc_moves_is_found),
    };
    /* This makes a stub that is named `munmap`. */
    int (*volatile stub)(void *, size_t) = munmap;
    stub(NULL, 0);
    plugin = arguments[count - 1];
    return run_cases(cases, COUNT(cases));
}
#endif

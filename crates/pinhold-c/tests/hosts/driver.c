/* pinhold's cache and a host library's cache serve the same buffers, which are given back and come
 * again at the same addresses. Each side's device must see the new bytes.
 *
 *     driver FIRST WITNESS [LIBRARY]
 *
 * FIRST is `pinhold` or `host`: whose cache has entries before the other starts. WITNESS is
 * `tracked`, `watched` or `none`: what pinhold's hits must be once both run. LIBRARY is opened to
 * find `host`, if that is not linked in. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <malloc.h>
#include <sys/mman.h>

#include "../ring.h"
#include "host.h"

#pragma weak host

#define LEN (64 * KIB)
/* How often each kind of buffer must come back at the address that it had, with new pages. */
#define REUSES 5

static const struct host *other;
static pinhold_cache *cache;
static char seen[LEN];

static void start_pinhold(void) {
    OK(pinhold_cache_create(ring_domain(64, 16 * MIB), NULL, &cache));
}

static void start_host(const char *library) {
    void *opened = library ? dlopen(library, RTLD_NOW | RTLD_LOCAL) : NULL;
    if (library && !opened) fprintf(stderr, "%s\n", dlerror());
    CHECK(other = opened ? dlsym(opened, "host") : &host);
    other->start();
}

/* Writes bytes that no memory had before. */
static void stamp(char *buffer) {
    static uint64_t serial;
    serial++;
    for (size_t at = 0; at < LEN; at += 512) memcpy(buffer + at, &serial, sizeof serial);
}

static int is_stamped(const char *buffer) {
    return *(const volatile uint64_t *)(buffer + LEN / 2) != 0;
}

static int arrives_by_pinhold(char *buffer) {
    pinhold_hold hold;
    stamp(buffer);
    OK(pinhold_cache_get(cache, buffer, LEN, PINHOLD_LOCAL_READ, &hold));
    ring_read(buffer, LEN, hold.key, seen);
    OK(pinhold_hold_release(&hold));
    return memcmp(seen, buffer, LEN) == 0;
}

static int arrives_by_host(char *buffer) {
    static char copied[LEN];
    stamp(buffer);
    other->copy(copied, buffer, LEN);
    return memcmp(copied, buffer, LEN) == 0;
}

/* Says what kind of hit a buffer gets that pinhold has just served. */
static const char *witness_of(char *buffer) {
    pinhold_cache_stats before = cache_stats(cache);
    use(cache, buffer, LEN);
    pinhold_cache_stats after = cache_stats(cache);
    if (after.tracked_hits > before.tracked_hits) return "tracked";
    return after.watched_hits > before.watched_hits ? "watched" : "none";
}

/* No hole in the heap is so large, so glibc maps and unmaps it, with calls that use no symbol. */
static char *new_block(char *old) {
    free(old);
    return malloc(MIB);
}

static char *new_mapping(char *old) {
    CHECK(!old || munmap(old, LEN) == 0);
    return mmap(old, LEN, RW, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

struct kind {
    const char *name;
    char *(*renew)(char *old);
    char *buffer;
};

static int survives_reuse(struct kind *kind, int pinhold_first, const char *witness) {
    int rounds = 0, reuses = 0, host_wrong = 0, pinhold_wrong = 0, other_witness = 0;
    for (; reuses < REUSES; rounds++) {
        CHECK(rounds < 20 * REUSES);
        uintptr_t old = (uintptr_t)kind->buffer;
        kind->buffer = kind->renew(kind->buffer);
        reuses += (uintptr_t)kind->buffer == old && !is_stamped(kind->buffer);
        if (pinhold_first) pinhold_wrong += !arrives_by_pinhold(kind->buffer);
        host_wrong += !arrives_by_host(kind->buffer);
        pinhold_wrong += !arrives_by_pinhold(kind->buffer);
        other_witness += strcmp(witness_of(kind->buffer), witness) != 0;
    }
    if (!host_wrong && !pinhold_wrong && !other_witness) return 1;
    printf("%s, %d rounds: wrong bytes %d times by the host and %d by pinhold; %d not %s (%s)\n",
           kind->name, rounds, host_wrong, pinhold_wrong, other_witness, witness,
           witness_of(kind->buffer));
    return 0;
}

/* No cache hears that a file is cut short. If the host's copy is right even so, it keeps no
 * registrations, and its other copies have shown nothing. */
static int host_has_a_cache(void) {
    int shared = memfd_create("cut", 0);
    CHECK(ftruncate(shared, LEN) == 0);
    char *buffer = mmap(NULL, LEN, RW, MAP_SHARED, shared, 0);
    CHECK(arrives_by_host(buffer));
    CHECK(ftruncate(shared, 0) == 0 && ftruncate(shared, LEN) == 0);
    /* This fills the hole with no page fault, which a userfaultfd of the host's would catch. */
    CHECK(pwrite(shared, seen, LEN, 0) == LEN);
    return !arrives_by_host(buffer);
}

int main(int count, char **arguments) {
    struct kind kinds[] = {{"malloc", new_block, NULL}, {"mmap", new_mapping, NULL}};
    CHECK(count == 3 || count == 4);
    int pinhold_first = strcmp(arguments[1], "pinhold") == 0, right = 1;
    setvbuf(stdout, NULL, _IONBF, 0);
    alarm(100);
    CHECK(mallopt(M_MMAP_THRESHOLD, 128 * KIB));

    pinhold_first ? start_pinhold() : start_host(arguments[3]);
    for (size_t i = 0; i < COUNT(kinds); i++) {
        kinds[i].buffer = kinds[i].renew(NULL);
        CHECK((pinhold_first ? arrives_by_pinhold : arrives_by_host)(kinds[i].buffer));
    }
    CHECK(!pinhold_first || cache_stats(cache).regions > 0);
    pinhold_first ? start_host(arguments[3]) : start_pinhold();

    for (size_t i = 0; i < COUNT(kinds); i++)
        right &= survives_reuse(&kinds[i], pinhold_first, arguments[2]);
    CHECK(host_has_a_cache());
    other->stop();
    return !right;
}

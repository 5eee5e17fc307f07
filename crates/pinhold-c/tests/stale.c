/* The device must see the new bytes after every way of replacing pages. The bytes really move,
 * through io_uring's fixed buffers, and userfaultfd is refused, so only the hooks can tell.
 *
 * The argument says whether the hooks should be at work: `hooked` or `unhooked`. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/shm.h>
#include <sys/syscall.h>

#include "ring.h"

#define LEN (256 * KIB)
#define PART (64 * KIB)

static int hooked;
static pthread_mutex_t ring_lock = PTHREAD_MUTEX_INITIALIZER;
static pinhold_domain *domain;
static pinhold_cache *cache;

static void set_up(void) {
    domain = ring_domain(256, 4 * MIB);
    OK(pinhold_cache_create(domain, NULL, &cache));
}

/* Writes bytes that no memory had before, and says whether the device sees them. */
static int arrives(void *start, size_t len) {
    static uint64_t serial;
    static char seen[LEN];
    uint64_t stamp = BUMP(serial);
    for (size_t at = 0; at + sizeof stamp <= len; at += 512) memcpy((char *)start + at, &stamp, 8);
    pinhold_hold hold;
    OK(pinhold_cache_get(cache, start, len, PINHOLD_LOCAL_READ, &hold));

    pthread_mutex_lock(&ring_lock);
    ring_read(start, len, hold.key, seen);
    int same = memcmp(seen, start, len) == 0;
    pthread_mutex_unlock(&ring_lock);
    OK(pinhold_hold_release(&hold));
    return same;
}

/* Moves the bytes twice, and says whether the second time was a hit through the hooks. */
static int is_cached(void *start, size_t len) {
    CHECK(arrives(start, len));
    uint64_t before = cache_stats(cache).tracked_hits;
    CHECK(arrives(start, len));
    return cache_stats(cache).tracked_hits > before;
}

/* The C library's own function, as its malloc and its thread stacks call it. */
static void *unhooked(const char *name) {
    return dlsym(dlopen("libc.so.6", RTLD_LAZY | RTLD_NOLOAD), name);
}

static void map_unseen(char *at) {
    void *(*own_mmap)(void *, size_t, int, int, int, off_t) = unhooked("mmap");
    CHECK(own_mmap(at, PART, RW, PRIVATE | MAP_FIXED, -1, 0) == at);
}

/* Each of these gives PART bytes new pages. */
static void by_munmap(char *at) {
    CHECK(munmap(at, PART) == 0);
    map_unseen(at);
}
static void by_raw_munmap(char *at) {
    CHECK(syscall(SYS_munmap, at, PART) == 0);
    map_unseen(at);
}
static void by_map_fixed(char *at) {
    map(at, PART, PRIVATE | MAP_FIXED);
}
static void by_shared_map_fixed(char *at) {
    CHECK(mmap64(at, PART, RW, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == at);
}
static void by_raw_map_fixed(char *at) {
    CHECK(syscall(SYS_mmap, at, PART, RW, PRIVATE | MAP_FIXED, -1, 0L) == (long)at);
}
static void by_mremap_onto(char *at) {
    CHECK(mremap(map(NULL, PART, PRIVATE), PART, PART, MREMAP_MAYMOVE | MREMAP_FIXED, at) == at);
}
static void by_mremap_from(char *at) {
    char *away = map(NULL, PART, PRIVATE);
    CHECK(mremap(at, PART, PART, MREMAP_MAYMOVE | MREMAP_FIXED, away) == away);
    map_unseen(at);
}
static void by_mremap_dontunmap(char *at) {
    CHECK(mremap(at, PART, PART, MREMAP_MAYMOVE | MREMAP_DONTUNMAP, NULL) != MAP_FAILED);
}
static void by_dontneed(char *at) {
    CHECK(madvise(at, PART, MADV_DONTNEED) == 0);
}
static void by_raw_dontneed(char *at) {
    CHECK(syscall(SYS_madvise, at, PART, MADV_DONTNEED) == 0);
}
static void by_shmat(char *at) {
    int id = shmget(IPC_PRIVATE, PART, 0600);
    CHECK(shmat(id, at, SHM_REMAP) == at && shmctl(id, IPC_RMID, NULL) == 0);
}
/* Older kernels refuse these, and then leave the pages. */
static void by_dontneed_locked(char *at) {
    posix_madvise(at, PART, 24);
}
static void by_guards(char *at) {
    if (madvise(at, PART, 102) == 0) CHECK(madvise(at, PART, 103) == 0);
}
static void by_process_madvise(char *at) {
    struct iovec part = {at, PART};
    syscall(SYS_process_madvise, syscall(SYS_pidfd_open, getpid(), 0), &part, 1L, MADV_DONTNEED, 0);
}

static void every_way_on_any_part_of_a_mapping_or_a_block(void) {
    static void (*const ways[])(char *) = {
        by_munmap,      by_raw_munmap,  by_map_fixed,        by_shared_map_fixed, by_raw_map_fixed,
        by_mremap_onto, by_mremap_from, by_mremap_dontunmap, by_dontneed,         by_raw_dontneed,
        by_shmat,       by_guards,      by_dontneed_locked,  by_process_madvise,
    };
    set_up();
    for (size_t way = 0; way < COUNT(ways); way++) {
        for (size_t offset = 0; offset < LEN; offset += PART) {
            char *memories[] = {map(NULL, LEN, PRIVATE), aligned_alloc(PART, LEN)};
            for (size_t i = 0; i < COUNT(memories); i++) {
                CHECK(is_cached(memories[i], LEN) == hooked);
                ways[way](memories[i] + offset);
                CHECK(arrives(memories[i] + offset, PART) && arrives(memories[i], LEN));
                map(memories[i], LEN, PRIVATE | MAP_FIXED);
            }
            munmap(memories[0], LEN);
            free(memories[1]);
        }
    }
}

/* It shows that these tests can fail, and is the limit that the manual states. */
static void a_call_that_goes_round_the_hooks_is_missed(void) {
    set_up();
    char *memory = map(NULL, LEN, PRIVATE);
    CHECK(arrives(memory, LEN));
    map_unseen(memory);
    CHECK(arrives(memory, LEN) == !hooked);
    OK(pinhold_cache_invalidate(cache, memory, PART));
    CHECK(arrives(memory, LEN));
}

/* It gets what it would without the hooks, since it may patch that. So it may also call it. */
static void ask_dlsym(void *handle) {
    set_up();
    char *memory = map(NULL, LEN, PRIVATE), *block = malloc(LEN);
    CHECK(dlsym(RTLD_NEXT, "free") == dlsym(RTLD_DEFAULT, "free") && !dlsym(handle, "mmapped"));
    CHECK(strstr(dlerror(), "mmapped") && arrives(memory, LEN) && is_cached(block, LEN) == hooked);
    void *(*found)(void *, size_t, int, int, int, off_t) = dlsym(handle, "mmap");
    CHECK(!dlerror() && (!hooked || found == unhooked("mmap")));
    CHECK(found(memory, PART, RW, PRIVATE | MAP_FIXED, -1, 0) == memory);
    CHECK(arrives(memory, LEN) && !is_cached(block, LEN));
}

static void a_stranger_that_asks_dlsym_for_mmap_ends_the_tracking(void) {
    void *handles[] = {RTLD_DEFAULT, RTLD_NEXT, dlopen(NULL, RTLD_LAZY)};
    for (size_t i = 0; i < COUNT(handles); i++) {
        pid_t child = fork();
        if (child == 0) ask_dlsym(handles[i]), _exit(0);
        CHECK(succeeded(child));
    }
}

/* The filter turns a madvise of this length, which nobody else uses, into a signal. */
#define TRAPPED (PART - 1)
static char *straddled;

static void register_then_discard(int signal_number) {
    int (*own_madvise)(void *, size_t, int) = unhooked("madvise");
    CHECK(signal_number == SIGSYS && arrives(straddled, LEN));
    CHECK(own_madvise(straddled + PART, PART, MADV_DONTNEED) == 0);
}

/* As when another thread's miss widens over the pages, after the hook began and before they go. */
static void a_registration_made_during_a_madvise_is_not_kept(void) {
    set_up();
    straddled = aligned_alloc(PART, LEN);
    signal(SIGSYS, register_then_discard);
    madvise(straddled + PART, TRAPPED, MADV_DONTNEED);
    CHECK(domain_stats(domain).registrations == 1 && arrives(straddled, LEN));
}

static void what_is_left_of_a_mapping_stays_tracked(void) {
    set_up();
    char *memory = map(NULL, LEN, PRIVATE);
    by_munmap(memory + PART);
    CHECK(is_cached(memory, PART) == hooked && is_cached(memory + 2 * PART, 2 * PART) == hooked);
    CHECK(!is_cached(memory + PART, PART) && !is_cached(memory, LEN));
    by_dontneed(memory);
    CHECK(is_cached(memory, PART) == hooked);
    char *grown = mremap(memory, PART, LEN, MREMAP_MAYMOVE);
    CHECK(is_cached(grown, LEN) == hooked);
    CHECK(!is_cached(map(NULL, LEN, MAP_SHARED | MAP_ANONYMOUS), LEN));
}

static void *allocate(unsigned way, size_t len) {
    void *block = NULL;
    switch (way % 7) {
    case 0: return malloc(len);
    case 1: return calloc(len / 8, 8);
    case 2: return aligned_alloc(8, len);
    case 3: return memalign(256, len);
    case 4: return valloc(len);
    case 5: return reallocarray(malloc(1), len / 8, 8);
    default: return posix_memalign(&block, 64, len) == 0 ? block : NULL;
    }
}

static void blocks_are_freed_and_resized(void) {
    static const size_t lengths[] = {LEN, 64, 4096, 5000, 100 * KIB, 2000};
    /* glibc gives pages back whenever it can. */
    mallopt(M_MMAP_THRESHOLD, 64 * KIB), mallopt(M_TRIM_THRESHOLD, 0), mallopt(M_TOP_PAD, 0);
    set_up();
    for (unsigned turn = 0; turn < 7 * 6 * 4; turn++) {
        size_t len = lengths[turn % COUNT(lengths)], next = lengths[turn / 7 % COUNT(lengths)];
        char *block = allocate(turn, len);
        CHECK(is_cached(block, len) == hooked || len < 4096);
        if (turn % 4 == 0) {
            block = realloc(block, next);
            CHECK(is_cached(block, next) == hooked || next < 4096);
        }
        free(block);
    }
}

static void freed_memory_is_unpinned_with_no_further_call(void) {
    set_up();
    char *block = malloc(LEN), *mapping = map(NULL, LEN, PRIVATE);
    CHECK(arrives(block, LEN) && arrives(mapping, LEN));
    CHECK(domain_stats(domain).regions == (hooked ? 2 : 0));
    free(block);
    munmap(mapping, LEN);
    EVENTUALLY(domain_stats(domain).pinned_bytes == 0);
}

/* jemalloc has ways to free that the hooks do not see. Its pages still go through them. */
static void a_block_that_is_freed_unseen_is_not_stale(void) {
    void (*own_free)(void *, int) = dlsym(RTLD_DEFAULT, "dallocx");
    set_up();
    for (size_t turn = 0; turn < 200; turn++) {
        size_t len = LEN >> turn % 5;
        char *block = malloc(len * (1 + turn % 3));
        CHECK(arrives(block, len));
        own_free && turn % 2 ? own_free(block, 0) : free(block);
    }
}

/* Another thread uses the library, which so allocates outside the data segment. The reaper frees
 * at any time, and would otherwise meet the heap while its top is cut off. */
static void *shrink_under(void *start) {
    static char above[MIB];
    static int way;
    char *tail = start, *end = sbrk(0);
    if (!cache) set_up();
    CHECK(is_cached(tail, LEN) == hooked);
    /* Only glibc has its blocks there. What lies above this one is put back. */
    size_t cut = (uintptr_t)end - (uintptr_t)tail;
    if (cut > sizeof above) return NULL;
    memcpy(above, tail, cut);
    CHECK(way++ ? brk(tail) == 0 : sbrk(-(intptr_t)cut) == end);
    CHECK(brk(end) == 0);
    memcpy(tail, above, cut);
    CHECK(arrives(tail, LEN));
    return NULL;
}

static void the_data_segment_shrinks_under_a_block(void) {
    mallopt(M_MMAP_THRESHOLD, 16 * MIB);
    for (int way = 0; way < 2; way++) {
        pthread_t thread;
        char *block = malloc(8 * MIB);
        CHECK(!pthread_create(&thread, NULL, shrink_under, block + 8 * MIB - LEN));
        CHECK(!pthread_join(thread, NULL));
    }
}

static void *send_from_the_stack(void *unused) {
    char bytes[LEN];
    CHECK(!is_cached(bytes, sizeof bytes));
    return unused;
}

static void a_threads_stack_is_used_again(void) {
    set_up();
    for (int turn = 0; turn < 4; turn++) in_threads(send_from_the_stack, 1);
}

static void *reuse_addresses(void *number) {
    for (unsigned turn = 0; turn < 600; turn++) {
        int mapped = (turn + (size_t)number) % 2;
        char *memory = mapped ? map(NULL, PART, PRIVATE) : malloc(PART - 64);
        CHECK(arrives(memory, PART - 64));
        mapped ? (void)munmap(memory, PART) : free(memory);
    }
    return NULL;
}

static void threads_take_each_others_addresses(void) {
    mallopt(M_MMAP_THRESHOLD, 32 * KIB);
    set_up();
    in_threads(reuse_addresses, 4);
}

static char *whole;

static void *cut_holes(void *number) {
    void *(*own_mmap)(void *, size_t, int, int, int, off_t) = unhooked("mmap");
    for (size_t part = (size_t)number; part < 4096; part += 2) {
        char *at = whole + part * PART;
        CHECK(syscall(SYS_mmap, at, PART, PROT_NONE, PRIVATE | MAP_FIXED, -1, 0L) == (long)at);
        CHECK(own_mmap(at, PART, RW, PRIVATE | MAP_FIXED, -1, 0) == at);
    }
    return NULL;
}

static void threads_cut_one_mapping_at_once(void) {
    set_up();
    whole = map(NULL, 4096 * PART, PRIVATE | MAP_NORESERVE);
    in_threads(cut_holes, 2);
    for (size_t part = 0; part < 4096; part++) use(cache, whole + part * PART, 1);
    CHECK(cache_stats(cache).uncached == 4096);
}

static int started, stopping;

static void *churn(void *unused) {
    BUMP(started);
    while (!LOAD(stopping)) munmap(map(NULL, 64 * MIB, PRIVATE | MAP_NORESERVE), 64 * MIB);
    return unused;
}

static void parent_and_child_each_see_their_own_bytes(void) {
    set_up();
    char *block = malloc(LEN), *withheld = map(NULL, PART, PRIVATE);
    CHECK(madvise(withheld, PART, MADV_DONTFORK) == 0);
    pthread_t other;
    CHECK(!pthread_create(&other, NULL, churn, NULL));
    /* A thread that is still starting holds the sanitizer's locks, which a child would inherit. */
    while (!LOAD(started)) usleep(1000);
    for (int turn = 0; turn < 20; turn++) {
        CHECK(is_cached(block, LEN) == hooked && is_cached(withheld, PART) == hooked);
        pid_t child = fork();
        if (child == 0) {
            pinhold_hold hold;
            map_unseen(withheld);
            CHECK(pinhold_cache_get(cache, block, LEN, 0, &hold) == PINHOLD_FORKED);
            set_up();
            CHECK(!is_cached(withheld, PART) && is_cached(map(NULL, LEN, PRIVATE), LEN) == hooked);
            CHECK(arrives(block, LEN));
            _exit(0);
        }
        CHECK(arrives(block, LEN) && succeeded(child));
    }
    BUMP(stopping);
    CHECK(!pthread_join(other, NULL));
}

/* The cases end without destroying what they made. */
const char *__asan_default_options(void) {
    return "detect_leaks=0";
}

static void filter_system_calls(void) {
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_userfaultfd, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_madvise, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[1])),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, TRAPPED, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {COUNT(steps), steps};
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1L, 0L, 0L, 0L) == 0);
    CHECK(prctl(PR_SET_SECCOMP, (long)SECCOMP_MODE_FILTER, &filter) == 0);
}

int main(int count, char **arguments) {
    static const struct test_case cases[] = {
        CASE(every_way_on_any_part_of_a_mapping_or_a_block),
        CASE(a_call_that_goes_round_the_hooks_is_missed),
        CASE(a_stranger_that_asks_dlsym_for_mmap_ends_the_tracking),
        CASE(a_registration_made_during_a_madvise_is_not_kept),
        CASE(what_is_left_of_a_mapping_stays_tracked),
        CASE(blocks_are_freed_and_resized),
        CASE(freed_memory_is_unpinned_with_no_further_call),
        CASE(a_block_that_is_freed_unseen_is_not_stale),
        CASE(the_data_segment_shrinks_under_a_block),
        CASE(a_threads_stack_is_used_again),
        CASE(threads_take_each_others_addresses),
        CASE(threads_cut_one_mapping_at_once),
        CASE(parent_and_child_each_see_their_own_bytes),
    };
    CHECK(count == 2);
    hooked = strcmp(arguments[1], "hooked") == 0;
    if (io_uring_queue_init(4, &ring, 0) != 0) return puts("SKIPPED stale: no io_uring") < 0;
    io_uring_queue_exit(&ring);
    setenv("PINHOLD_LOG", "error", 0);
    filter_system_calls();
    return run_cases(cases, COUNT(cases));
}

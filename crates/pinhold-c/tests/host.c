/* What the library's threads, and its rings, do to the rest of the program. */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <liburing.h>
#include <linux/mempolicy.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "support.h"

static struct counts counts;
static pinhold_cache *cache;

/* The first request on untracked memory starts both threads. */
static char *start_threads(void) {
    OK(pinhold_cache_create(counting_domain(&counts, 0), NULL, &cache));
    char *pages = map(NULL, 64 * KIB, PRIVATE);
    use(cache, pages, 64 * KIB);
    return pages;
}

/* The first line of a file of a thread's that starts with `label`, without the label. */
static char *about(int thread, const char *file, const char *label) {
    static char line[512];
    snprintf(line, sizeof line, "/proc/self/task/%d/%s", thread, file);
    FILE *text = fopen(line, "r");
    CHECK(text);
    while (fgets(line, sizeof line, text) && strncmp(line, label, strlen(label)) != 0) {}
    fclose(text);
    return line + strlen(label);
}

static int our_threads(int ids[8]) {
    int count = 0;
    DIR *all = opendir("/proc/self/task");
    for (struct dirent *entry; (entry = readdir(all));) {
        int id = atoi(entry->d_name);
        if (id && strncmp(about(id, "comm", ""), "pinhold-", 8) == 0) ids[count++] = id;
    }
    closedir(all);
    return count;
}

static void start_them_with_a_policy(int policy) {
    cpu_set_t all, one, found;
    unsigned long first_node = 1;
    int ids[8], nice = getpriority(PRIO_PROCESS, 0), is_root = geteuid() == 0;
    CHECK(sched_getaffinity(0, sizeof all, &all) == 0);
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    CHECK(sched_setaffinity(0, sizeof one, &one) == 0);
    int is_bound = syscall(SYS_set_mempolicy, MPOL_BIND, &first_node, 64) == 0;
    if (is_root) CHECK(setpriority(PRIO_PROCESS, 0, nice + 5) == 0);
    if (sched_setscheduler(0, policy, &(struct sched_param){policy == SCHED_FIFO}) != 0) {
        puts("SKIPPED a real-time starter: this user may not have one");
        return;
    }
    start_threads();
    EVENTUALLY(our_threads(ids) == 2);
    /* They keep off a real-time starter's CPU. */
    if (policy == SCHED_FIFO) CPU_XOR(&all, &all, &one);
    for (int i = 0; i < 2; i++) {
        CHECK(sched_getaffinity(ids[i], sizeof found, &found) == 0);
        CHECK(CPU_EQUAL(&found, &all) || CPU_COUNT(&all) == 0);
        CHECK(sched_getscheduler(ids[i]) == SCHED_OTHER);
        CHECK(getpriority(PRIO_PROCESS, ids[i]) == nice);
        CHECK(!is_bound || strstr(about(ids[i], "numa_maps", ""), " default"));
        unsigned long blocked = strtoul(about(ids[i], "status", "SigBlk:"), NULL, 16);
        CHECK(blocked >> (SIGINT - 1) & blocked >> (SIGALRM - 1) & blocked >> (SIGRTMAX - 1) & 1);
    }
}

static void threads_take_nothing_from_a_real_time_starter(void) {
    start_them_with_a_policy(SCHED_FIFO);
}

static void threads_take_nothing_from_a_batch_starter(void) {
    start_them_with_a_policy(SCHED_BATCH);
}

static int report[2];
static char *watched;

/* It needs both threads, and a stream that only exit flushes. */
static void at_exit(void) {
    CHECK(munmap(watched, 64 * KIB) == 0);
    pinhold_cache_destroy(cache);
    fprintf(fdopen(report[1], "w"), "exit after %d", LOAD(counts.deregistered));
}

static void *work_on(void *unused) {
    usleep(1300 * 1000);
    /* What was the main thread's is gone from /proc, and memory must still be watched. */
    char *pages = map(NULL, 64 * KIB, PRIVATE);
    use(cache, pages, 64 * KIB);
    use(cache, pages, 64 * KIB);
    CHECK(cache_stats(cache).watched_hits == 1 && write(report[1], "work, ", 6) == 6);
    return unused;
}

static void the_process_ends_with_the_programs_last_thread(void) {
    char said[32] = "";
    CHECK(pipe(report) == 0);
    pid_t child = fork();
    if (child == 0) {
        pthread_t worker;
        struct io_uring ring;
        /* The C library does not count the kernel's polling thread. */
        io_uring_queue_init(4, &ring, IORING_SETUP_SQPOLL);
        watched = start_threads();
        CHECK(!atexit(at_exit) && !pthread_create(&worker, NULL, work_on, NULL));
        pthread_exit(NULL);
    }
    int status = -1;
    for (int turn = 0; turn < 600 && waitpid(child, &status, WNOHANG) == 0; turn++) usleep(50000);
    if (status == -1) kill(child, SIGKILL);
    CHECK(status == 0 && read(report[0], said, sizeof said - 1) > 0);
    CHECK(strcmp(said, "work, exit after 2") == 0);
}

static void *end_with_seven(void *unused) {
    usleep(1300 * 1000);
    exit(7);
    return unused;
}

static int start_a_worker(void *context, const pinhold_key *key) {
    pthread_t worker;
    CHECK(!pthread_create(&worker, NULL, end_with_seven, NULL));
    return count_deregister(context, key);
}

static void a_thread_that_a_callback_starts_is_the_programs(void) {
    pid_t child = fork();
    if (child == 0) {
        pinhold_registrar registrar = counting(&counts);
        pinhold_domain *domain;
        registrar.deregister_region = start_a_worker;
        OK(pinhold_domain_callbacks(&registrar, NULL, &domain));
        OK(pinhold_cache_create(domain, NULL, &cache));
        use(cache, watched = map(NULL, 64 * KIB, PRIVATE), 64 * KIB);
        munmap(watched, 64 * KIB);
        EVENTUALLY(LOAD(counts.deregistered) == 1);
        pthread_exit(NULL);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && WEXITSTATUS(status) == 7);
}

static void idle_entries_elsewhere_do_not_make_a_shared_buffer_an_overlap(void) {
    pinhold_registrar registrar = counting(&counts);
    registrar.flags |= PINHOLD_REGISTRAR_NO_OVERLAP;
    pinhold_domain *domains[2];
    pinhold_cache *caches[2];
    for (int i = 0; i < 2; i++) {
        OK(pinhold_domain_callbacks(&registrar, NULL, &domains[i]));
        OK(pinhold_cache_create(domains[i], NULL, &caches[i]));
    }
    size_t all = domain_stats(domains[0]).budget / (64 * KIB) * (64 * KIB);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    use(caches[0], mmap(NULL, all, PROT_READ | PROT_WRITE, flags, -1, 0), all);
    char *pages = map(NULL, 64 * KIB, PRIVATE);
    pinhold_hold hold;
    OK(pinhold_cache_get(caches[1], pages, 64 * KIB, PINHOLD_LOCAL_READ, &hold));
    CHECK(use(caches[1], pages, 64 * KIB) == hold.key->lkey);
}

static void closed_standard_streams_keep_their_numbers(void) {
    close(0);
    start_threads();
    CHECK(dup(2) == 0);
}

static void a_weak_domain_outlives_its_ring(void) {
    struct io_uring ring;
    pinhold_domain *domain;
    pinhold_pool *pool;
    pinhold_buffer buffer;
    pinhold_pool_options options = {.struct_size = sizeof options};
    options.flags = PINHOLD_POOL_WIPE_ON_FORK;
    CHECK(io_uring_queue_init(4, &ring, 0) == 0);
    OK(pinhold_domain_uring_weak(ring.ring_fd, 0, 8, NULL, &domain));
    OK(pinhold_pool_create(domain, &options, &pool));
    OK(pinhold_pool_get(pool, KIB, &buffer));
    char *byte = memset(buffer.data, 7, 1);
    pid_t child = fork();
    if (child == 0) _exit(*byte);
    CHECK(succeeded(child) && *byte == 7);
    io_uring_queue_exit(&ring);
    OK(pinhold_buffer_put(&buffer));
    FAILS(pinhold_pool_get(pool, 64 * KIB, &buffer), PINHOLD_REGISTRAR_FAILED, "ring was closed");
    pinhold_pool_destroy(pool);
    CHECK(domain_stats(domain).pinned_bytes == 0);
}

int main(void) {
    static const struct test_case cases[] = {
        CASE(threads_take_nothing_from_a_real_time_starter),
        CASE(threads_take_nothing_from_a_batch_starter),
        CASE(the_process_ends_with_the_programs_last_thread),
        CASE(a_thread_that_a_callback_starts_is_the_programs),
        CASE(idle_entries_elsewhere_do_not_make_a_shared_buffer_an_overlap),
        CASE(closed_standard_streams_keep_their_numbers),
        CASE(a_weak_domain_outlives_its_ring),
    };
    struct io_uring ring;
    if (io_uring_queue_init(4, &ring, 0) != 0) return puts("SKIPPED host: no io_uring") < 0;
    io_uring_queue_exit(&ring);
    return run_cases(cases, COUNT(cases));
}

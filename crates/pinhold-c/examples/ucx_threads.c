/* UCX workers on several threads share one pinhold cache, and send with its memory handles.
 *
 * The threads form a ring. Each sends tagged messages from malloc'ed memory to the next, and checks
 * every byte that it receives. The same work also runs on a second context, which has UCX's own
 * cache and gets no handles. The two take turns, and the program prints the locks for each message
 * and the ratio of the rates. Between turns, every buffer is freed and allocated again.
 *
 *     cc ucx_threads.c -pthread $(pkg-config --cflags --libs pinhold pinhold-hooks ucx)
 *     UCX_TLS=rc ./a.out THREADS MESSAGES TURNS
 *
 * It needs a UCX whose tagged calls take a handle, such as 1.22.
 */
#define _GNU_SOURCE
#include <malloc.h>
#include <sched.h>
#include <time.h>
#include <ucp/api/ucp.h>

#include "lock_count.h"
#include "pair.h"

enum { MOST_THREADS = 64, MOST_TURNS = 1000, BUFFERS = 4, LEN = 32768, VARIANTS = 4096 };

/* One context, and what each thread has of it. */
struct side {
    const char *name;
    ucp_context_h context;
    pinhold_cache *cache; /* NULL where UCX's own cache serves. */
    ucp_worker_h workers[MOST_THREADS];
    ucp_ep_h to_next[MOST_THREADS];
    double rates[MOST_TURNS], shared_locks, private_locks; /* Each for one message. */
};

static struct side with_pinhold = {.name = "pinhold's cache"}, alone = {.name = "UCX's own cache"};
static int threads, messages, turns;
/* A message is LEN of these bytes, from a place that depends on its sender and its number. */
static char noise[LEN + VARIANTS];

static void check_ucx(ucs_status_t status) {
    require(status == UCS_OK, "UCX", ucs_status_string(status));
}

static void open_side(struct side *side, const char *has_own_cache) {
    ucp_config_t *config;
    ucp_params_t wanted = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
        .features = UCP_FEATURE_TAG,
        .mt_workers_shared = 1};
    check_ucx(ucp_config_read(NULL, NULL, &config));
    check_ucx(ucp_config_modify(config, "RCACHE_ENABLE", has_own_cache));
    /* Every message goes straight from the sender's buffer, which must therefore be registered. */
    check_ucx(ucp_config_modify(config, "RNDV_THRESH", "1024"));
    check_ucx(ucp_init(&wanted, config, &side->context));
    ucp_config_release(config);

    ucp_worker_params_t in_turn = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                   .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    for (int i = 0; i < threads; i++)
        check_ucx(ucp_worker_create(side->context, &in_turn, &side->workers[i]));
    for (int i = 0; i < threads; i++) {
        ucp_worker_h next = side->workers[(i + 1) % threads];
        ucp_address_t *address;
        check_ucx(ucp_worker_get_address(next, &address, &(size_t){0}));
        ucp_ep_params_t to = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
        check_ucx(ucp_ep_create(side->workers[i], &to, &side->to_next[i]));
        ucp_worker_release_address(next, address);
    }
}

/* ---- One message ---- */

/* The parameters that give UCX the buffer's handle. In a rendezvous the peer reads the sender's
 * buffer or writes the receiver's, so `access` is remote. */
static ucp_request_param_t with_handle(const struct side *side, const void *buffer, uint32_t access,
                                       pinhold_hold *hold) {
    if (!side->cache) return (ucp_request_param_t){0};
    check(pinhold_cache_get(side->cache, buffer, LEN, access, hold));
    const pinhold_ucx_key *key = hold->key->handle;
    return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH, .memh = key->memh};
}

static void progress(ucp_worker_h worker) {
    if (!ucp_worker_progress(worker)) sched_yield();
}

static void complete(ucp_worker_h worker, ucs_status_ptr_t request) {
    if (!UCS_PTR_IS_PTR(request)) {
        check_ucx(UCS_PTR_STATUS(request));
        return;
    }
    while (ucp_request_check_status(request) == UCS_INPROGRESS) progress(worker);
    check_ucx(ucp_request_check_status(request));
    ucp_request_free(request);
}

static const char *bytes_of(int sender, unsigned number) {
    return noise + (number * (unsigned)threads + (unsigned)sender) % VARIANTS;
}

static void pass_on(const struct side *side, int self, unsigned number, char *out, char *in) {
    ucp_worker_h worker = side->workers[self];
    pinhold_hold sent, received;
    memcpy(out, bytes_of(self, number), LEN);
    ucp_request_param_t into = with_handle(side, in, PINHOLD_REMOTE_WRITE, &received);
    ucp_request_param_t from = with_handle(side, out, PINHOLD_REMOTE_READ, &sent);
    ucs_status_ptr_t receive = ucp_tag_recv_nbx(worker, in, LEN, number, (ucp_tag_t)-1, &into);
    complete(worker, ucp_tag_send_nbx(side->to_next[self], out, LEN, number, &from));
    complete(worker, receive);
    if (side->cache) {
        check(pinhold_hold_release(&sent));
        check(pinhold_hold_release(&received));
    }
    const char *expected = bytes_of((self + threads - 1) % threads, number);
    require(!memcmp(in, expected, LEN), "verify", "a wrong byte");
}

/* ---- Turns ---- */

/* Waits for all threads. Meanwhile the worker goes on, since a neighbour may still need it. */
static void meet(ucp_worker_h worker) {
    static int arrivals;
    static __thread int expected;
    expected += threads;
    __atomic_add_fetch(&arrivals, 1, __ATOMIC_ACQ_REL);
    while (__atomic_load_n(&arrivals, __ATOMIC_ACQUIRE) < expected) progress(worker);
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

/* The last turn counts locks, and the others are timed. */
static void take_turn(struct side *side, int self, int turn) {
    static __thread unsigned number;
    char *buffers[2][BUFFERS];
    for (int i = 0; i < BUFFERS; i++) {
        REQUIRE((buffers[0][i] = malloc(LEN)) && (buffers[1][i] = malloc(LEN)));
        pass_on(side, self, number++, buffers[0][i], buffers[1][i]);
    }
    meet(side->workers[self]);
    if (self == 0) __atomic_store_n(&is_counting_locks, turn == turns, __ATOMIC_RELAXED);
    meet(side->workers[self]);
    double start = seconds(), total = (double)messages * threads;
    for (int i = 0; i < messages; i++)
        pass_on(side, self, number++, buffers[0][i % BUFFERS], buffers[1][i % BUFFERS]);
    meet(side->workers[self]);
    if (self == 0) {
        side->rates[turn] = total / (seconds() - start);
        __atomic_store_n(&is_counting_locks, 0, __ATOMIC_RELAXED);
        side->shared_locks = __atomic_exchange_n(&shared_locks, 0, __ATOMIC_RELAXED) / total;
        side->private_locks = __atomic_exchange_n(&private_locks, 0, __ATOMIC_RELAXED) / total;
    }
    meet(side->workers[self]);
    for (int i = 0; i < 2 * BUFFERS; i++) free(buffers[i % 2][i / 2]);
}

static void *work(void *index) {
    int self = (int)(intptr_t)index;
    struct side *sides[] = {&with_pinhold, &alone};
    for (int turn = 0; turn <= turns; turn++)
        for (int i = 0; i < 2; i++) take_turn(sides[(turn + i) % 2], self, turn);
    for (int i = 0; i < 2; i++) {
        ucp_worker_h worker = sides[i]->workers[self];
        complete(worker, ucp_ep_close_nbx(sides[i]->to_next[self], &(ucp_request_param_t){0}));
        meet(worker);
    }
    return NULL;
}

static int in_order(const void *one, const void *other) {
    return (*(const double *)one > *(const double *)other) -
           (*(const double *)one < *(const double *)other);
}

static double median(double *values) {
    qsort(values, (size_t)turns, sizeof *values, in_order);
    return values[turns / 2];
}

static void report_and_close(struct side *side) {
    printf("%s: %.0f messages a second, each with %.2f shared locks and %.1f private ones\n",
           side->name, median(side->rates), side->shared_locks, side->private_locks);
    for (int i = 0; i < threads; i++) ucp_worker_destroy(side->workers[i]);
    ucp_cleanup(side->context);
}

int main(int count, char **arguments) {
    threads = count > 1 ? atoi(arguments[1]) : 4;
    messages = count > 2 ? atoi(arguments[2]) : 1000;
    turns = count > 3 ? atoi(arguments[3]) : 9;
    REQUIRE(threads > 1 && threads <= MOST_THREADS && messages > 0);
    REQUIRE(turns > 0 && turns < MOST_TURNS);
    alarm(600);
    /* Every free gives its pages back, so that a stale handle would deliver wrong bytes. */
    mallopt(M_MMAP_THRESHOLD, LEN);
    mallopt(M_TOP_PAD, 0);
    fill(noise, sizeof noise, 1);
    open_side(&with_pinhold, "n");
    open_side(&alone, "y");
    pinhold_domain *domain;
    check(pinhold_domain_ucx(with_pinhold.context, 0, NULL, &domain));
    check(pinhold_cache_create(domain, NULL, &with_pinhold.cache));

    pthread_t all[MOST_THREADS];
    for (intptr_t i = 0; i < threads; i++) REQUIRE(!pthread_create(&all[i], NULL, work, (void *)i));
    for (int i = 0; i < threads; i++) REQUIRE(!pthread_join(all[i], NULL));

    pinhold_cache_stats stats = {.struct_size = sizeof stats};
    check(pinhold_cache_get_stats(with_pinhold.cache, &stats));
    pinhold_cache_destroy(with_pinhold.cache);
    pinhold_domain_destroy(domain);
    double ratios[MOST_TURNS];
    for (int i = 0; i < turns; i++) ratios[i] = with_pinhold.rates[i] / alone.rates[i];
    report_and_close(&with_pinhold);
    report_and_close(&alone);
    double ratio = median(ratios);
    printf("pinhold's rate is %.2f times UCX's, from %.2f to %.2f, with %d hits and %d misses\n",
           ratio, ratios[0], ratios[turns - 1], (int)(stats.tracked_hits + stats.watched_hits),
           (int)stats.misses);
    puts("every byte verified");
}

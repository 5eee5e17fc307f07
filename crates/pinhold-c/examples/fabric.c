/* libfabric's remote reads and writes, on memory that is freed and allocated again all the time.
 *
 * In each round, each of two processes allocates a source and a sink. It reads the other's source
 * into a pool buffer, and writes that buffer into the other's sink. So a sink must end up with its
 * own source's bytes. Every third round both are freed, and their addresses come back on new pages.
 *
 *     cc fabric.c $(pkg-config --cflags --libs pinhold pinhold-hooks libfabric)
 *     ./a.out tcp 127.0.0.1
 *     ./a.out verbs
 */
#define _GNU_SOURCE
#include <malloc.h>
#include <poll.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <sched.h>

#include "pair.h"

enum { ROUNDS = 30, ROUNDS_PER_ALLOCATION = 3, LEN = 150000 };

static struct fi_info *info;
static struct fid_fabric *fabric;
static struct fid_domain *fabric_domain;
static struct fid_av *addresses;
static struct fid_cq *completions;
static struct fid_ep *endpoint;
static fi_addr_t peer;
static int channel;

static void check_fabric(ssize_t status) {
    require(status >= 0, "libfabric", fi_strerror((int)-status));
}

static void connect_to_peer(const char *provider, const char *node) {
    struct fi_info *wanted = fi_allocinfo();
    wanted->caps = FI_RMA;
    wanted->addr_format = FI_SOCKADDR_IN;
    wanted->ep_attr->type = FI_EP_RDM;
    wanted->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
    wanted->fabric_attr->prov_name = strdup(provider);
    /* pinhold deregisters freed memory on a thread of its own, and follows all of these modes. */
    wanted->domain_attr->threading = FI_THREAD_SAFE;
    wanted->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    check_fabric(fi_getinfo(FI_VERSION(1, 17), node, NULL, node ? FI_SOURCE : 0, wanted, &info));
    fi_freeinfo(wanted);
    check_fabric(fi_fabric(info->fabric_attr, &fabric, NULL));
    check_fabric(fi_domain(fabric, info, &fabric_domain, NULL));

    struct fi_cq_attr plain = {.format = FI_CQ_FORMAT_CONTEXT};
    check_fabric(fi_av_open(fabric_domain, &(struct fi_av_attr){0}, &addresses, NULL));
    check_fabric(fi_cq_open(fabric_domain, &plain, &completions, NULL));
    check_fabric(fi_endpoint(fabric_domain, info, &endpoint, NULL));
    check_fabric(fi_ep_bind(endpoint, &addresses->fid, 0));
    check_fabric(fi_ep_bind(endpoint, &completions->fid, FI_TRANSMIT | FI_RECV));
    check_fabric(fi_enable(endpoint));

    char ours[FI_NAME_MAX] = "", theirs[FI_NAME_MAX];
    check_fabric(fi_getname(&endpoint->fid, ours, &(size_t){sizeof ours}));
    exchange(channel, ours, theirs, sizeof ours);
    REQUIRE(fi_av_insert(addresses, theirs, 1, &peer, 0, NULL) == 1);
}

/* Returns whether an operation has completed. The peer's operations need this call too. */
static int progress(void) {
    struct fi_cq_entry done;
    ssize_t count = fi_cq_read(completions, &done, 1);
    if (count != -FI_EAGAIN) return check_fabric(count), 1;
    sched_yield();
    return 0;
}

/* Serves the peer until it is here too. */
static void meet(void) {
    struct pollfd answer = {.fd = channel, .events = POLLIN};
    REQUIRE(write(channel, "", 1) == 1);
    while (poll(&answer, 1, 0) <= 0) progress();
    REQUIRE(read(channel, &(char){0}, 1) == 1);
}

/* What a peer needs in order to reach some bytes. */
struct offer {
    uint64_t address, key;
};

static struct offer offer(const char *start, const pinhold_key *key) {
    const pinhold_fabric_key *own = key->handle;
    return (struct offer){own->remote_start + (uint64_t)(start - (char *)key->start), own->key};
}

static void transfer(int writes, const pinhold_buffer *buffer, struct offer far) {
    void *desc = ((const pinhold_fabric_key *)buffer->key->handle)->desc, *data = buffer->data;
    ssize_t status;
    do {
        status = writes ? fi_write(endpoint, data, LEN, desc, peer, far.address, far.key, NULL)
                        : fi_read(endpoint, data, LEN, desc, peer, far.address, far.key, NULL);
    } while (status == -FI_EAGAIN && !progress());
    check_fabric(status);
    while (!progress()) continue;
}

int main(int count, char **arguments) {
    require(count > 1, "the arguments", "give a provider, and perhaps this machine's address");
    /* pinhold takes the place of libfabric's own cache. */
    setenv("FI_MR_CACHE_MAX_COUNT", "0", 1);
    /* Every free gives its pages back, so that a stale key would deliver wrong bytes. */
    mallopt(M_MMAP_THRESHOLD, LEN / 2);
    mallopt(M_TOP_PAD, 0);
    int ends[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    uint32_t side = split();
    channel = ends[side];
    connect_to_peer(arguments[1], arguments[2]);

    pinhold_domain *domain;
    pinhold_pool *pool;
    pinhold_cache *cache;
    check(pinhold_domain_fabric(fabric_domain, info, 0, NULL, &domain));
    check(pinhold_pool_create(domain, NULL, &pool));
    check(pinhold_cache_create(domain, NULL, &cache));

    char *source = NULL, *sink = NULL;
    uintptr_t last_source = 0;
    int reuses = 0;
    for (uint32_t round = 0; round < ROUNDS; round++) {
        if (round % ROUNDS_PER_ALLOCATION == 0) {
            free(source); /* There is no need to tell the cache. */
            free(sink);
            REQUIRE((source = malloc(LEN)) && (sink = malloc(LEN)));
            reuses += (uintptr_t)source == last_source;
            last_source = (uintptr_t)source;
        }
        fill(source, LEN, 2 * round + side);
        pinhold_hold readable, writable;
        check(pinhold_cache_get(cache, source, LEN, PINHOLD_REMOTE_READ, &readable));
        check(pinhold_cache_get(cache, sink, LEN, PINHOLD_REMOTE_WRITE, &writable));
        struct offer ours[] = {offer(source, readable.key), offer(sink, writable.key)}, theirs[2];
        exchange(channel, ours, theirs, sizeof ours);

        pinhold_buffer buffer;
        check(pinhold_pool_get(pool, LEN, &buffer));
        transfer(0, &buffer, theirs[0]);
        verify(buffer.data, LEN, 2 * round + !side);
        transfer(1, &buffer, theirs[1]);
        check(pinhold_buffer_put(&buffer));
        meet();
        verify(sink, LEN, 2 * round + side);
        /* To shut out a peer that is not trusted, call pinhold_cache_revoke after these. */
        check(pinhold_hold_release(&readable));
        check(pinhold_hold_release(&writable));
    }

    pinhold_cache_stats stats = {.struct_size = sizeof stats};
    check(pinhold_cache_get_stats(cache, &stats));
    printf("%s: %d hits, %d misses; %d times an address came back\n", info->fabric_attr->prov_name,
           (int)(stats.tracked_hits + stats.watched_hits), (int)stats.misses, reuses);
    REQUIRE(reuses > 0);
    free(source);
    free(sink);
    pinhold_cache_destroy(cache);
    pinhold_pool_destroy(pool);
    pinhold_domain_destroy(domain);
    struct fid *all[] = {&endpoint->fid, &completions->fid, &addresses->fid, &fabric_domain->fid,
                         &fabric->fid};
    for (size_t i = 0; i < sizeof all / sizeof *all; i++) check_fabric(fi_close(all[i]));
    fi_freeinfo(info);
    return finish(side);
}

/* UCX as the registrar, and as the transport that reaches other machines.
 *
 * Each of two processes offers a pool buffer and an arena block. It reads the other's buffer into a
 * block and the other's block into a buffer, over UCX's TCP transport on the loopback interface.
 *
 *     cc ucx.c $(pkg-config --cflags --libs pinhold ucx)
 */
#define _GNU_SOURCE
#include <poll.h>
#include <ucp/api/ucp.h>

#include "pair.h"

enum { LEN = 300000 };

static ucp_context_h ucx;
static ucp_worker_h worker;
static int channel;

static void check_ucx(ucs_status_t status) {
    require(status == UCS_OK, "UCX", ucs_status_string(status));
}

/* A worker's address, or a remote key and the address that it is for. */
struct card {
    uint64_t address;
    char packed[1024];
};

static struct card swap(const void *address, const void *packed, size_t len) {
    struct card ours = {.address = (uintptr_t)address}, theirs;
    REQUIRE(len <= sizeof ours.packed);
    memcpy(ours.packed, packed, len);
    exchange(channel, &ours, &theirs, sizeof ours);
    return theirs;
}

static ucp_ep_h connect_to_peer(void) {
    ucp_config_t *config;
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_RMA};
    check_ucx(ucp_config_read(NULL, NULL, &config));
    check_ucx(ucp_config_modify(config, "TLS", "tcp"));
    check_ucx(ucp_config_modify(config, "NET_DEVICES", "lo"));
    check_ucx(ucp_config_modify(config, "RCACHE_ENABLE", "n"));
    check_ucx(ucp_init(&params, config, &ucx));
    ucp_config_release(config);
    check_ucx(ucp_worker_create(ucx, &(ucp_worker_params_t){0}, &worker));

    ucp_address_t *address;
    size_t len;
    check_ucx(ucp_worker_get_address(worker, &address, &len));
    struct card peer = swap(NULL, address, len);
    ucp_worker_release_address(worker, address);
    ucp_ep_params_t to = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                          .address = (ucp_address_t *)peer.packed};
    ucp_ep_h endpoint;
    check_ucx(ucp_ep_create(worker, &to, &endpoint));
    return endpoint;
}

static struct card offer(const void *address, const pinhold_key *key) {
    const pinhold_ucx_key *own = key->handle;
    return swap(address, own->packed_rkey, own->packed_rkey_len);
}

static void complete(ucs_status_ptr_t request) {
    if (!UCS_PTR_IS_PTR(request)) {
        check_ucx(UCS_PTR_STATUS(request));
        return;
    }
    while (ucp_request_check_status(request) == UCS_INPROGRESS) ucp_worker_progress(worker);
    check_ucx(ucp_request_check_status(request));
    ucp_request_free(request);
}

static void fetch(ucp_ep_h peer, const struct card *from, void *into, const pinhold_key *key) {
    ucp_rkey_h rkey;
    const pinhold_ucx_key *own = key->handle;
    ucp_request_param_t with = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH, .memh = own->memh};
    check_ucx(ucp_ep_rkey_unpack(peer, from->packed, &rkey));
    complete(ucp_get_nbx(peer, into, LEN, from->address, rkey, &with));
    ucp_rkey_destroy(rkey);
}

/* Over TCP the peer's reads need this process's worker, so it goes on until both are here. */
static void meet(void) {
    char mark = 0;
    struct pollfd answer = {.fd = channel, .events = POLLIN};
    REQUIRE(write(channel, &mark, 1) == 1);
    while (poll(&answer, 1, 0) <= 0) ucp_worker_progress(worker);
    REQUIRE(read(channel, &mark, 1) == 1);
}

int main(void) {
    int ends[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    uint32_t side = split(), other = !side;
    channel = ends[side];
    ucp_ep_h peer = connect_to_peer();

    pinhold_domain *domain;
    check(pinhold_domain_ucx(ucx, 0, NULL, &domain));
    pinhold_pool_options readable = {.struct_size = sizeof readable, .access = PINHOLD_REMOTE_READ};
    pinhold_arena_options sized = {.struct_size = sizeof sized, .size = 2 << 20};
    pinhold_pool *pool;
    pinhold_arena *arena;
    pinhold_attachment *attachment;
    check(pinhold_pool_create(domain, &readable, &pool));
    check(pinhold_arena_open(NULL, &sized, &arena));
    check(pinhold_arena_attach(arena, domain, PINHOLD_LOCAL_WRITE | PINHOLD_REMOTE_READ,
                               &attachment));

    enum { OUT, IN };
    pinhold_buffer buffers[2];
    pinhold_block blocks[2];
    pinhold_device_bytes held[2];
    for (int way = OUT; way <= IN; way++) {
        check(pinhold_pool_get(pool, LEN, &buffers[way]));
        check(pinhold_arena_alloc(arena, LEN, 0, &blocks[way]));
        check(pinhold_attachment_hold(attachment, blocks[way].data, LEN, &held[way]));
    }
    fill(buffers[OUT].data, LEN, 10 + side);
    fill(blocks[OUT].data, LEN, 20 + side);
    struct card their_buffer = offer(buffers[OUT].data, buffers[OUT].key);
    struct card their_block = offer(held[OUT].data, held[OUT].key);
    fetch(peer, &their_buffer, held[IN].data, held[IN].key);
    fetch(peer, &their_block, buffers[IN].data, buffers[IN].key);
    verify(blocks[IN].data, LEN, 10 + other);
    verify(buffers[IN].data, LEN, 20 + other);
    meet();

    for (int way = OUT; way <= IN; way++) {
        check(pinhold_device_bytes_release(&held[way]));
        check(pinhold_block_free(&blocks[way]));
        check(pinhold_buffer_put(&buffers[way]));
    }
    pinhold_attachment_destroy(attachment);
    pinhold_arena_destroy(arena);
    pinhold_pool_destroy(pool);
    pinhold_domain_destroy(domain);
    complete(ucp_ep_close_nbx(peer, &(ucp_request_param_t){0}));
    meet();
    ucp_worker_destroy(worker);
    ucp_cleanup(ucx);
    return finish(side);
}

/* loop.h on two workers of one UCX context. */
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucp/api/ucp.h>

#include "loop.h"

struct ucx_loop {
    struct loop loop;
    ucp_worker_h near, far; /* They are made at first need, and again after a failure. */
    ucp_ep_h endpoint;
};

static void set_up_verbs(unsigned flags) {
    /* UCX 1.13 has a second cache in its verbs layer. */
    if (!(flags & LOOP_CACHED)) setenv("UCX_IB_REG_METHODS", "direct", 1);
    /* With this check, UCX 1.13 never connects over Soft-RoCE's IPv4 address. */
    setenv("UCX_UD_VERBS_ETH_DGID_CHECK", "n", 1);
    /* The rest only shortens the start under emulation. */
    setenv("UCX_IB_RX_QUEUE_LEN", "128", 1);
    setenv("UCX_IB_RX_BUFS_GROW", "128", 1);
    setenv("UCX_IB_TX_BUFS_GROW", "128", 1);
    setenv("UCX_IB_SEG_SIZE", "1k", 1);
    setenv("UCX_IB_ALLOC", "mmap", 1);
}

struct loop *loop_open(unsigned flags) {
    if (!(flags & LOOP_CACHED)) setenv("UCX_RCACHE_ENABLE", "n", 1);
    if (flags & LOOP_VERBS) set_up_verbs(flags);
    setenv("UCX_TLS", flags & LOOP_VERBS ? "rc_verbs,ud_verbs" : "tcp", 1);
    setenv("UCX_NET_DEVICES", flags & LOOP_VERBS ? "rxe0:1" : "lo", 1);
    /* Even the smallest transfer goes straight from the caller's buffer. */
    setenv("UCX_ZCOPY_THRESH", "0", 1);

    ucp_params_t wanted = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
        .features = UCP_FEATURE_RMA,
        .mt_workers_shared = !(flags & LOOP_ONE_THREAD)};
    ucp_context_h context;
    LOOP_MUST(ucp_init(&wanted, NULL, &context));
    struct ucx_loop *self = calloc(1, sizeof *self);
    self->loop.object = context;
    return &self->loop;
}

/* Without a handler, a failure would end the process. The request reports it too. */
static void ignore_failure(void *argument, ucp_ep_h endpoint, ucs_status_t status) {
    (void)argument, (void)endpoint, (void)status;
}

static void connect_ends(struct ucx_loop *self) {
    /* The Rust tests call a loop from several threads, but from one at a time. */
    ucp_worker_params_t in_turn = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                   .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    ucp_address_t *address;
    LOOP_MUST(ucp_worker_create(self->loop.object, &in_turn, &self->near));
    LOOP_MUST(ucp_worker_create(self->loop.object, &in_turn, &self->far));
    LOOP_MUST(ucp_worker_get_address(self->far, &address, &(size_t){0}));
    ucp_ep_params_t to = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                        UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                        UCP_EP_PARAM_FIELD_ERR_HANDLER,
                          .address = address,
                          .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                          .err_handler = {ignore_failure, NULL}};
    LOOP_MUST(ucp_ep_create(self->near, &to, &self->endpoint));
    ucp_worker_release_address(self->far, address);
}

static ucs_status_t complete(struct ucx_loop *self, ucs_status_ptr_t request) {
    ucs_status_t status;
    if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
        if (!ucp_worker_progress(self->near) && !ucp_worker_progress(self->far)) sched_yield();
    ucp_request_free(request);
    return status;
}

static void disconnect_ends(struct ucx_loop *self) {
    if (!self->endpoint) return;
    ucp_request_param_t at_once = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                   .flags = UCP_EP_CLOSE_FLAG_FORCE};
    complete(self, ucp_ep_close_nbx(self->endpoint, &at_once));
    ucp_worker_destroy(self->near);
    ucp_worker_destroy(self->far);
    self->endpoint = NULL;
}

int loop_move(struct loop *loop, int writes, void *local, size_t len, void *handle,
              struct loop_remote remote) {
    struct ucx_loop *self = (struct ucx_loop *)loop;
    if (!self->endpoint) connect_ends(self);
    ucp_request_param_t with = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH, .memh = handle};
    ucp_ep_h far = self->endpoint;
    ucp_rkey_h key;
    LOOP_MUST(ucp_ep_rkey_unpack(far, remote.key, &key));
    ucs_status_ptr_t request = writes ? ucp_put_nbx(far, local, len, remote.address, key, &with)
                                      : ucp_get_nbx(far, local, len, remote.address, key, &with);
    int failed = complete(self, request) ||
                 complete(self, ucp_ep_flush_nbx(far, &(ucp_request_param_t){0}));
    ucp_rkey_destroy(key);
    if (failed) disconnect_ends(self);
    return failed;
}

void loop_close(struct loop *loop) {
    disconnect_ends((struct ucx_loop *)loop);
    ucp_cleanup(loop->object);
    free(loop);
}

/* UCX: a worker sends to itself. */
#define _GNU_SOURCE
#include <ucp/api/ucp.h>

#include "host.h"

static ucp_context_h context;
static ucp_worker_h worker;
static ucp_ep_h endpoint;
static const ucp_request_param_t plain;

static void start(void) {
    ucp_params_t wanted = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_address_t *address;
    MUST(ucp_init(&wanted, NULL, &context));
    MUST(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker));
    MUST(ucp_worker_get_address(worker, &address, &(size_t){0}));
    ucp_ep_params_t self = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    MUST(ucp_ep_create(worker, &self, &endpoint));
    ucp_worker_release_address(worker, address);
}

static ucs_status_t complete(ucs_status_ptr_t request) {
    ucs_status_t status;
    if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
        ucp_worker_progress(worker);
    ucp_request_free(request);
    return status;
}

static void copy(void *into, void *from, size_t len) {
    ucs_status_ptr_t receive = ucp_tag_recv_nbx(worker, into, len, 0, 0, &plain);
    MUST(complete(ucp_tag_send_nbx(endpoint, from, len, 0, &plain)));
    MUST(complete(receive));
}

static void stop(void) {
    MUST(complete(ucp_ep_close_nbx(endpoint, &plain)));
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
}

const struct host host = {start, copy, stop};

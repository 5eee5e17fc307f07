/* loop.h on libfabric's reliable datagram endpoints. */
#define _GNU_SOURCE
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "loop.h"

struct end {
    struct fid_ep *endpoint;
    struct fid_cq *completions;
};

struct fabric_loop {
    struct loop loop;
    struct fid_fabric *fabric;
    struct fid_av *addresses;
    struct end near, far; /* They are opened at first need, and again after a failure. */
    fi_addr_t far_address;
};

struct loop *loop_open(unsigned flags) {
    if (!(flags & LOOP_CACHED)) setenv("FI_MR_CACHE_MAX_COUNT", "0", 1);
    setenv("FI_PROVIDER", flags & LOOP_VERBS ? "verbs" : "tcp", 1);
    /* The default asks for a longer completion queue than Soft-RoCE has. */
    setenv("FI_UNIVERSE_SIZE", "4", 1);
    /* Short queues start sooner under emulation. */
    setenv("FI_OFI_RXM_MSG_RX_SIZE", "16", 1);
    setenv("FI_OFI_RXM_BUFFER_SIZE", "1024", 1);

    struct fi_info *wanted = fi_allocinfo(), *found;
    wanted->caps = FI_MSG | FI_RMA;
    wanted->addr_format = FI_SOCKADDR_IN;
    wanted->ep_attr->type = FI_EP_RDM;
    wanted->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
    wanted->domain_attr->threading = FI_THREAD_SAFE;
    wanted->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    const char *node = flags & LOOP_VERBS ? NULL : "127.0.0.1";
    LOOP_MUST(fi_getinfo(FI_VERSION(1, 17), node, NULL, node ? FI_SOURCE : 0, wanted, &found));
    fi_freeinfo(wanted);
    if (flags & LOOP_ONE_THREAD) found->domain_attr->threading = FI_THREAD_DOMAIN;

    struct fabric_loop *self = calloc(1, sizeof *self);
    struct fid_domain *domain;
    LOOP_MUST(fi_fabric(found->fabric_attr, &self->fabric, NULL));
    LOOP_MUST(fi_domain(self->fabric, found, &domain, NULL));
    self->loop = (struct loop){domain, found};
    return &self->loop;
}

static void open_end(struct fabric_loop *self, struct end *end) {
    struct fi_cq_attr plain = {.format = FI_CQ_FORMAT_CONTEXT};
    LOOP_MUST(fi_cq_open(self->loop.object, &plain, &end->completions, NULL));
    LOOP_MUST(fi_endpoint(self->loop.object, self->loop.info, &end->endpoint, NULL));
    LOOP_MUST(fi_ep_bind(end->endpoint, &self->addresses->fid, 0));
    LOOP_MUST(fi_ep_bind(end->endpoint, &end->completions->fid, FI_TRANSMIT | FI_RECV));
    LOOP_MUST(fi_enable(end->endpoint));
}

static void connect_ends(struct fabric_loop *self) {
    char name[FI_NAME_MAX];
    LOOP_MUST(fi_av_open(self->loop.object, &(struct fi_av_attr){0}, &self->addresses, NULL));
    open_end(self, &self->near);
    open_end(self, &self->far);
    LOOP_MUST(fi_getname(&self->far.endpoint->fid, name, &(size_t){sizeof name}));
    LOOP_MUST(fi_av_insert(self->addresses, name, 1, &self->far_address, 0, NULL) - 1);
}

static void disconnect_ends(struct fabric_loop *self) {
    if (!self->addresses) return;
    LOOP_MUST(fi_close(&self->near.endpoint->fid));
    LOOP_MUST(fi_close(&self->far.endpoint->fid));
    LOOP_MUST(fi_close(&self->near.completions->fid));
    LOOP_MUST(fi_close(&self->far.completions->fid));
    LOOP_MUST(fi_close(&self->addresses->fid));
    self->addresses = NULL;
}

/* Drives both ends, and returns what the near one's queue says. */
static ssize_t progress(struct fabric_loop *self) {
    struct fi_cq_entry done;
    sched_yield();
    fi_cq_read(self->far.completions, &done, 1);
    return fi_cq_read(self->near.completions, &done, 1);
}

int loop_move(struct loop *loop, int writes, void *local, size_t len, void *handle,
              struct loop_remote remote) {
    struct fabric_loop *self = (struct fabric_loop *)loop;
    if (!self->addresses) connect_ends(self);
    struct fid_ep *near = self->near.endpoint;
    uint64_t key = *(const uint64_t *)remote.key, at = remote.address;
    ssize_t status;
    do {
        status = writes ? fi_write(near, local, len, handle, self->far_address, at, key, NULL)
                        : fi_read(near, local, len, handle, self->far_address, at, key, NULL);
    } while (status == -FI_EAGAIN && progress(self) == -FI_EAGAIN);
    if (status == 0)
        while ((status = progress(self)) == -FI_EAGAIN) continue;
    if (status != 1) disconnect_ends(self);
    return status != 1;
}

void loop_close(struct loop *loop) {
    struct fabric_loop *self = (struct fabric_loop *)loop;
    disconnect_ends(self);
    LOOP_MUST(fi_close(loop->object));
    LOOP_MUST(fi_close(&self->fabric->fid));
    fi_freeinfo(loop->info);
    free(self);
}

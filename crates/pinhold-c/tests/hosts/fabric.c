/* libfabric's verbs provider: one endpoint reads from another of the same domain. */
#define _GNU_SOURCE
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <stdlib.h>
#include <string.h>

#include "host.h"

static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_eq *events;
static struct fid_cq *completions;
static struct fid_ep *reader, *owner;

static struct fid_ep *open_endpoint(struct fi_info *info) {
    struct fid_ep *endpoint;
    MUST(fi_endpoint(domain, info, &endpoint, NULL));
    MUST(fi_ep_bind(endpoint, &events->fid, 0));
    MUST(fi_ep_bind(endpoint, &completions->fid, FI_TRANSMIT | FI_RECV));
    MUST(fi_enable(endpoint));
    return endpoint;
}

static struct fi_info *await(uint32_t expected) {
    struct fi_eq_cm_entry entry;
    uint32_t event;
    MUST(fi_eq_sread(events, &event, &entry, sizeof entry, -1, 0) < 0 || event != expected);
    return entry.info;
}

static void start(void) {
    struct fi_info *wanted = fi_allocinfo(), *found;
    wanted->caps = FI_MSG | FI_RMA;
    wanted->addr_format = FI_SOCKADDR_IN;
    wanted->ep_attr->type = FI_EP_MSG;
    wanted->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    wanted->fabric_attr->prov_name = strdup("verbs");
    MUST(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, wanted, &found));
    MUST(fi_fabric(found->fabric_attr, &fabric, NULL));
    MUST(fi_domain(fabric, found, &domain, NULL));
    MUST(fi_eq_open(fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_UNSPEC}, &events, NULL));
    MUST(fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_CONTEXT}, &completions, 0));

    struct fid_pep *listener;
    MUST(fi_passive_ep(fabric, found, &listener, NULL));
    MUST(fi_pep_bind(listener, &events->fid, 0));
    MUST(fi_listen(listener));
    struct fi_info *toward = fi_dupinfo(found);
    toward->dest_addr = malloc(toward->dest_addrlen = found->src_addrlen);
    MUST(fi_getname(&listener->fid, toward->dest_addr, &toward->dest_addrlen));
    MUST(fi_connect(reader = open_endpoint(toward), toward->dest_addr, NULL, 0));
    MUST(fi_accept(owner = open_endpoint(await(FI_CONNREQ)), NULL, 0));
    await(FI_CONNECTED);
    await(FI_CONNECTED);
    MUST(fi_close(&listener->fid));
}

static void copy(void *into, void *from, size_t len) {
    struct fid_mr *source, *sink;
    struct fi_cq_entry done;
    ssize_t count;
    MUST(fi_mr_reg(domain, from, len, FI_REMOTE_READ, 0, 0, 0, &source, NULL));
    MUST(fi_mr_reg(domain, into, len, FI_READ, 0, 0, 0, &sink, NULL));
    MUST(fi_read(reader, into, len, fi_mr_desc(sink), 0, (uintptr_t)from, fi_mr_key(source), 0));
    while ((count = fi_cq_read(completions, &done, 1)) == -FI_EAGAIN) continue;
    MUST(count != 1);
    MUST(fi_close(&source->fid));
    MUST(fi_close(&sink->fid));
}

static void stop(void) {
    MUST(fi_close(&reader->fid));
    MUST(fi_close(&owner->fid));
    MUST(fi_close(&completions->fid));
    MUST(fi_close(&events->fid));
    MUST(fi_close(&domain->fid));
    MUST(fi_close(&fabric->fid));
}

const struct host host = {start, copy, stop};

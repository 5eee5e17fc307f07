/* A simulated CUDA driver with two GPUs, for machines that have none. It keeps the rules in
 * docs/gpu.md, gives out freed addresses again, and makes each copy as late as it may.
 *
 * It is built without NVIDIA's header. crates/pinhold-c/tests/cuda_rules.c is built with that, and
 * checks the same rules on this driver and on a real one. */
#ifndef FAKE_H
#define FAKE_H

#define _GNU_SOURCE
#include <stddef.h>
#include <stdint.h>

enum {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    DEINITIALIZED = 4,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    NOT_FOUND = 500,
    CONTEXT_IS_DESTROYED = 709,
    ALREADY_REGISTERED = 712,
    NOT_REGISTERED = 713,
    NOT_SUPPORTED = 801
};

/* What tests set, and then what they read, each with its first value. `fake_cuda("NAME")` gives the
 * address of one, and the variable FAKE_CUDA_NAME sets it when the library is loaded. */
#define KNOBS(X)                                                                       \
    X(READ_ONLY, 1)                /* The device attributes of these names. */         \
    X(GPU_DIRECT, 1)                                                                   \
    X(DMA_BUF, 1)                                                                      \
    X(MAX_LEN, (512L << 30) - 1)   /* The longest host registration. */                \
    X(ROOM, 1L << 50)              /* The host bytes that may still be registered. */  \
    X(SHUT_DOWN, 0)                /* The driver has ended, as at exit. */             \
    X(STALL, 0)                    /* See cuPointerGetAttributes. */                   \
    X(CARD_DMA_BUF, 1)             /* The two ways in which the card can work. */      \
    X(PEERMEM, 0)                                                                      \
    X(CARD_ROOM, 1 << 20)          /* The regions that the card can still take. */     \
    X(STARTED, 0)                  /* cuInit has been called. */                       \
    X(CONTEXTS_0, 0)               /* References to each primary context. */           \
    X(CONTEXTS_1, 0)                                                                   \
    X(REGISTERED, 0)               /* Host registrations now, and so far. */           \
    X(REGISTRATIONS, 0)                                                                \
    X(PINNED_BYTES_COPIED, 0)                                                          \
    X(PAGEABLE_BYTES_COPIED, 0)                                                        \
    X(CALLS_IN_CHILDREN, 0)        /* Calls by the forked children of a user. */

struct knobs {
#define FIELD(name, first) long name;
    KNOBS(FIELD)
};

/* In memory that forked children share. */
extern struct knobs *knobs;
long *fake_cuda(const char *name);

/* Starts a call: takes the driver's lock until the function returns, or returns the refusal. */
#define ENTER(needs_context)                                             \
    __attribute__((cleanup(leave))) int refusal = enter(needs_context); \
    if (refusal) return refusal
int enter(int needs_context);
void leave(int *refusal);
int current_device(void);

enum kind { UNUSED, REGISTERED, HOST_ALLOC, DEVICE, MANAGED, RESERVED, MAPPED };

/* A range of addresses that the driver knows. */
struct range {
    enum kind kind;
    uintptr_t start;
    size_t len;
    uint64_t id;
    int device, is_read_only, syncs;
    int slot;    /* Of host memory: its slot in the ring, plus one, if its pages are held. */
    char *bytes; /* Of device memory: where its bytes really are. */
};

#define KINDS(one, other) (1 << (one) | 1 << (other))
#define ON_HOST KINDS(REGISTERED, HOST_ALLOC)
#define ON_DEVICE (KINDS(DEVICE, MAPPED) | 1 << MANAGED)

struct range *add_range(enum kind kind, uintptr_t start, size_t len);
/* The lowest range of those kinds that has one of the bytes. */
struct range *find_range(int kinds, uintptr_t start, size_t len);

/* Moves bytes between `other` and the pages that a registration holds. */
void move_pinned(const struct range *pinned, char *host, char *other, size_t len, int to_host);
/* Makes the waiting copies of all streams. */
void finish_copies(void);

#endif

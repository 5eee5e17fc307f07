/* pinhold: memory for zero-copy I/O on Linux.
 *
 * A domain pins memory for one device and counts it against a budget. A pool hands out registered
 * buffers, a cache registers the caller's own memory, and an arena shares blocks between processes.
 *
 * Rules for every function:
 *
 * - A function returns PINHOLD_OK or a failure, after which pinhold_last_error() says what to do.
 *   No pointer may be NULL unless that is stated. On failure, any handle it gives is empty.
 * - Any thread may call a function at any time, except on an object that is being destroyed. Signal
 *   handlers may not, and a thread must not be cancelled inside a call. In a forked child, only
 *   arenas and new objects work.
 * - Objects may be destroyed in any order. An object lives on while others depend on it.
 * - A struct that begins with `struct_size` can grow. Zero it, set that field to its sizeof, and
 *   then set what you need: zero is always the default, and NULL options are all defaults.
 * - Buffers, holds and the other structs with an `opaque` field are the caller's, and never change
 *   size. To move such a struct, also to another thread, copy it and then use only the copy. Ending
 *   a struct empties it, and ending an empty one gives PINHOLD_INVALID_INPUT.
 */
#ifndef PINHOLD_H
#define PINHOLD_H

#include <stddef.h>
#include <stdint.h>

/* Calls go straight through the global offset table, which saves the hot paths a jump. */
#if defined(__has_attribute)
#if __has_attribute(noplt)
#define PINHOLD_API __attribute__((noplt))
#endif
#endif
#ifndef PINHOLD_API
#define PINHOLD_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Statuses ---- */

/* Later releases may add statuses. None is ever renumbered. */
typedef int pinhold_status;
enum {
    PINHOLD_OK = 0,
    PINHOLD_INVALID_INPUT = 1,      /* An argument or a setting cannot work, now or later. */
    PINHOLD_EXHAUSTED = 2,          /* There is no room. Freeing something may help. */
    PINHOLD_WOULD_BLOCK = 3,        /* The call would have had to register memory or to wait. */
    PINHOLD_TIMED_OUT = 4,
    PINHOLD_REGISTRAR_FAILED = 5,   /* The registrar failed, but not for lack of room. */
    PINHOLD_WRONG_THREAD = 6,       /* The registrar must be called on another thread. */
    PINHOLD_FORKED = 7,             /* The object is still the parent process's. */
    PINHOLD_UNSUPPORTED = 8,        /* The machine, or this release, lacks something. */
    PINHOLD_BUSY = 9,               /* The object is still in use. */
    PINHOLD_CORRUPT = 10,           /* A write after free, a double free, a broken arena. */
    PINHOLD_NOT_FOUND = 11,         /* Nothing has that name, key or address. */
    PINHOLD_ALREADY_EXISTS = 12,
    PINHOLD_PERMISSION_DENIED = 13,
    PINHOLD_STALE_HANDLE = 14,      /* The handle was claimed already, or its block reclaimed. */
    PINHOLD_OS = 15,                /* A system call failed for some other reason. */
    PINHOLD_INTERNAL = 16           /* A bug in pinhold. */
};

/* The message of this thread's last failure, or "". It is valid until the next failure. */
PINHOLD_API const char *pinhold_last_error(void);
/* The errno behind that failure, or 0. */
PINHOLD_API int pinhold_last_errno(void);
/* The release of the library that is loaded, such as "0.1.0". */
PINHOLD_API const char *pinhold_version(void);

/* ---- The log ---- */

enum {
    PINHOLD_LOG_OFF = 0,
    PINHOLD_LOG_ERROR = 1,
    PINHOLD_LOG_WARN = 2, /* The default. */
    PINHOLD_LOG_INFO = 3,
    PINHOLD_LOG_DEBUG = 4,
    PINHOLD_LOG_TRACE = 5
};

/* Sends the lines up to `level` to `log`, or with NULL to the standard error. The variable
 * PINHOLD_LOG overrides the level. `log` runs on any thread, the library's own included, and
 * concurrently. It may use the library, but not throw or longjmp. A line that is under way on
 * another thread may still reach the earlier function after this returns. */
PINHOLD_API pinhold_status pinhold_set_log(int level,
    void (*log)(void *context, int level, const char *message), void *context);

/* ---- Domains ---- */

/* What a device may do with a region, joined with |. The local device may always read. A remote
 * write or atomic includes the local write. */
enum {
    PINHOLD_LOCAL_READ = 0,
    PINHOLD_LOCAL_WRITE = 1,
    PINHOLD_REMOTE_READ = 2,
    PINHOLD_REMOTE_WRITE = 4,
    PINHOLD_REMOTE_ATOMIC = 8,
    PINHOLD_RELAXED_ORDERING = 16
};

/* What a device must be told in order to use a region. The fields of other kinds of domain are 0.
 * Later releases may add fields, but pinhold_domain_adopt will never read those. */
typedef struct pinhold_key {
    void *start;    /* The whole region, which may be larger than what was asked for. */
    size_t len;
    /* verbs: the ibv_mr*. libfabric: a pinhold_fabric_key*. UCX: a pinhold_ucx_key*. Several: an
     * array with a const pinhold_key* for each member. Callbacks: whatever register_region sets. */
    void *handle;
    uint32_t lkey;  /* verbs */
    uint32_t rkey;  /* verbs. It opens the whole region to a peer. */
    uint32_t index; /* io_uring: the buf_index of a fixed read or write. */
} pinhold_key;

struct fid_mr;
struct ucp_mem;

typedef struct pinhold_fabric_key {
    struct fid_mr *mr;
    void *desc;            /* For local operations. */
    uint64_t key;          /* For a peer. It opens the whole region. */
    uint64_t remote_start; /* What a peer calls the region's first byte: its address, or 0. */
} pinhold_fabric_key;

typedef struct pinhold_ucx_key {
    struct ucp_mem *memh;    /* For UCP_OP_ATTR_FIELD_MEMH. */
    const void *packed_rkey; /* For a peer's ucp_ep_rkey_unpack. NULL without remote access. */
    size_t packed_rkey_len;
} pinhold_ucx_key;

/* Keeps a region registered, and its key valid, whatever is evicted. */
typedef struct pinhold_hold {
    const pinhold_key *key;
    uintptr_t opaque[3];
} pinhold_hold;

PINHOLD_API pinhold_status pinhold_hold_release(pinhold_hold *hold);
/* What the whole region costs against the budget. An adopted region costs nothing. */
PINHOLD_API pinhold_status pinhold_hold_cost(const pinhold_hold *hold, size_t *cost);

/* Gives a token for one I/O, which is never 0 and fits a wr_id or io_uring's user_data. The hold
 * stays the caller's, who may release it at any time, as after a timeout. The region stays
 * registered until its tokens are complete too. This does not keep the caller's memory. */
PINHOLD_API pinhold_status pinhold_hold_in_flight(pinhold_hold *hold, uint64_t *token);
/* Says that the device is done. Call it once for each token of a hold, a buffer or a slice. */
PINHOLD_API pinhold_status pinhold_in_flight_complete(uint64_t token);

typedef struct pinhold_domain pinhold_domain;

typedef struct pinhold_domain_options {
    size_t struct_size;
    /* The most bytes to pin. By default 3/4 of the memlock limit, up to half of memory. */
    size_t budget;
    /* A domain whose budget to share instead. The two give up idle regions for each other. */
    const pinhold_domain *share_budget_with;
} pinhold_domain_options;

enum {
    PINHOLD_REGISTRAR_ONE_THREAD = 1, /* Only the thread that makes the domain may call it. */
    PINHOLD_REGISTRAR_NO_OVERLAP = 2, /* No two regions may share a page. */
    PINHOLD_REGISTRAR_NO_MEMLOCK = 4  /* The memlock limit does not apply to its regions. */
};

/* The caller's own way to register memory. The callbacks run on slow paths, on any thread, the
 * library's own included, and concurrently. They may allocate and free, but not throw or longjmp.
 * Asking their own domain for memory is an error. They return 0 or an errno. */
typedef struct pinhold_registrar {
    size_t struct_size;
    void *context;
    /* Registers key->len bytes at key->start, and sets any of the key's other fields. The key is
     * copied afterwards. ENOMEM, ENOSPC, EDQUOT and EAGAIN mean "no room": idle regions are given
     * up, and the call is repeated. */
    int (*register_region)(void *context, uint32_t access, pinhold_key *key);
    /* The memory may be unmapped by now. After a failure the region stays charged. */
    int (*deregister_region)(void *context, const pinhold_key *key);
    /* Optional. It is called last, when the domain and all that it registered have ended, but not
     * if making the domain fails. */
    void (*release)(void *context);
    const char *name;      /* Optional, for messages. */
    size_t max_region_len; /* By default, no limit. */
    size_t max_regions;    /* By default, no limit. */
    uint64_t flags;        /* PINHOLD_REGISTRAR_* */
    /* Optional. What a region costs against the budget: by default, the pages that it touches.
     * The range may not be mapped. */
    size_t (*region_cost)(void *context, const void *start, size_t len);
} pinhold_registrar;

struct ibv_pd;
struct fid_domain;
struct fi_info;
struct ucp_context;

/* Registers in `pd`, which must outlive the domain and all that is made from it. */
PINHOLD_API pinhold_status pinhold_domain_verbs(struct ibv_pd *pd,
    const pinhold_domain_options *options, pinhold_domain **domain);
/* Opens the RDMA device of that name, or with NULL the first, and makes a protection domain. Both
 * are closed when the domain and all that is made from it have ended: destroy queue pairs first. */
PINHOLD_API pinhold_status pinhold_domain_verbs_open(const char *device,
    const pinhold_domain_options *options, pinhold_domain **domain);
/* The protection domain of a domain of verbs, to make queue pairs on. It has the ibv_context. */
PINHOLD_API pinhold_status pinhold_domain_verbs_pd(const pinhold_domain *domain,
    struct ibv_pd **pd);
/* The NUMA node of its device, which is the best place for a pool, or -1 if it has none. */
PINHOLD_API pinhold_status pinhold_domain_verbs_node(const pinhold_domain *domain, int *node);
/* Calls `visit` for each RDMA device, until it returns other than 0. It may open the device. */
PINHOLD_API pinhold_status pinhold_verbs_each_device(
    int (*visit)(void *context, const char *name, int node), void *context);

/* libfabric and UCX have registration caches of their own, behind which peers keep their access
 * after a revoke, and more is pinned than the budget says. One that is in use is refused. */
enum {
    PINHOLD_ACCEPT_OWN_CACHE = 1 /* Only log a warning about it. */
};

/* Registers in a libfabric domain, which must outlive this domain and all that is made from it, and
 * have no event queue that is bound with FI_REG_MR. `info` is what it was opened with. Unless it is
 * FI_THREAD_SAFE, only this thread may register or use it. Set FI_MR_CACHE_MAX_COUNT=0. */
PINHOLD_API pinhold_status pinhold_domain_fabric(struct fid_domain *fabric_domain,
    const struct fi_info *info, uint32_t flags, const pinhold_domain_options *options,
    pinhold_domain **domain);
/* Maps memory in a UCX context, which must outlive the domain and all that is made from it. Unless
 * it has mt_workers_shared, only this thread may register or use it. Set UCX_RCACHE_ENABLE=n. */
PINHOLD_API pinhold_status pinhold_domain_ucx(struct ucp_context *context, uint32_t flags,
    const pinhold_domain_options *options, pinhold_domain **domain);

/* By default, a cache pins memory for CUDA only while it is held. */
enum {
    /* Caches keep their entries. The process then gives CUDA only host memory that is pinned
     * already or that it has a hold on, and does not itself register any that a cache has had. */
    PINHOLD_CUDA_ALLOW_CACHING = 1
};

/* Pins host memory for copies to and from any GPU, through the primary context of the GPU with
 * that ordinal. Memory that the program has pinned is used as it is. libcuda.so.1 is loaded at run
 * time. This was tested against a simulated driver only. */
PINHOLD_API pinhold_status pinhold_domain_cuda(uint32_t gpu, uint32_t flags,
    const pinhold_domain_options *options, pinhold_domain **domain);
/* Registers that GPU's own memory in the protection domain of a verbs domain, by dma-buf or else
 * through nvidia-peermem. Its caches take device pointers, and its keys are those of verbs. Its
 * default budget is the size of the GPU's memory. Call pinhold_domain_maintain after freeing memory
 * that a cache has had. This was tested against a simulated driver and card only. */
PINHOLD_API pinhold_status pinhold_domain_gpu_direct(const pinhold_domain *verbs, uint32_t gpu,
    const pinhold_domain_options *options, pinhold_domain **domain);

/* Uses `slots` entries from `first_slot` on in the ring's table of fixed buffers, which it makes
 * if there is none. The descriptor stays the caller's; with liburing it is ring.ring_fd.
 * The domain keeps the ring open, with its requests, even after that descriptor is closed. */
PINHOLD_API pinhold_status pinhold_domain_uring(int ring_fd, uint32_t first_slot, uint32_t slots,
    const pinhold_domain_options *options, pinhold_domain **domain);
/* As pinhold_domain_uring, but closing `ring_fd` ends the ring, after which registering fails. Use
 * it wherever a ring is closed in order to end its requests. It needs Linux 5.16. */
PINHOLD_API pinhold_status pinhold_domain_uring_weak(int ring_fd, uint32_t first_slot,
    uint32_t slots, const pinhold_domain_options *options, pinhold_domain **domain);
/* Makes a domain that only locks pages in memory, and needs no device. */
PINHOLD_API pinhold_status pinhold_domain_mlock(const pinhold_domain_options *options,
    pinhold_domain **domain);
PINHOLD_API pinhold_status pinhold_domain_callbacks(const pinhold_registrar *registrar,
    const pinhold_domain_options *options, pinhold_domain **domain);
/* Registers each region with the registrars of all these domains, or with none, and adds up the
 * costs. It keeps their registrars alive, but uses neither their budgets nor their regions.
 *
 * `choose` may be NULL. Otherwise it returns a mask of the members for one region, and the other
 * members' keys are NULL. It runs as a registrar's callbacks do. It is also asked for a region's
 * cost, when the range may not be mapped, and must answer alike when the region is registered. */
PINHOLD_API pinhold_status pinhold_domain_several(pinhold_domain *const *members, size_t count,
    uint64_t (*choose)(void *context, const void *start, size_t len), void *context,
    const pinhold_domain_options *options, pinhold_domain **domain);
/* Like every destroy function, this one accepts NULL. */
PINHOLD_API void pinhold_domain_destroy(pinhold_domain *domain);

/* Holds a region of a pool, an arena, a registration or a cache that has all these bytes and allows
 * `access`. If there is none, it registers nothing and answers PINHOLD_NOT_FOUND. */
PINHOLD_API pinhold_status pinhold_domain_lookup(const pinhold_domain *domain, const void *start,
    size_t len, uint32_t access, pinhold_hold *hold);
/* What a region of these bytes would cost against the budget. They need not be mapped. */
PINHOLD_API pinhold_status pinhold_domain_cost(const pinhold_domain *domain, const void *start,
    size_t len, size_t *cost);

/* Bytes that lie in one region, for one ibv_sge or iovec. Like a hold, it keeps only the region. */
typedef struct pinhold_segment {
    void *data; /* For an arena's view, the same bytes in the writable mapping. */
    size_t len;
    const pinhold_key *key;
    uintptr_t opaque[5];
} pinhold_segment;

/* Gives as much of the start of a range as one region has, or PINHOLD_NOT_FOUND. It registers
 * nothing. For the next segment, move `start` on by this one's length. */
PINHOLD_API pinhold_status pinhold_domain_first_segment(const pinhold_domain *domain,
    const void *start, size_t len, uint32_t access, pinhold_segment *segment);
PINHOLD_API pinhold_status pinhold_segment_release(pinhold_segment *segment);

/* Runs the deregistrations that are waiting. Where only one thread may call the registrar, as with
 * a SINGLE_ISSUER ring, call this on that thread from time to time. */
PINHOLD_API pinhold_status pinhold_domain_maintain(pinhold_domain *domain);

typedef struct pinhold_registration pinhold_registration;

/* Registers exactly these bytes, which must keep their pages until the registration ends. A
 * registration is never evicted. Lookups and caches find its key. */
PINHOLD_API pinhold_status pinhold_domain_register(pinhold_domain *domain, void *start, size_t len,
    uint32_t access, pinhold_registration **registration);
/* Lists a region that the caller has registered, such as GPU memory, with a copy of `key`. pinhold
 * never touches, charges or deregisters it. A ring's slot must lie outside the domain's slots. */
PINHOLD_API pinhold_status pinhold_domain_adopt(pinhold_domain *domain, const pinhold_key *key,
    uint32_t access, pinhold_registration **registration);
/* Frees the registration whatever the status. With PINHOLD_OK the device has lost its access; with
 * PINHOLD_BUSY it loses its access when the last hold ends. */
PINHOLD_API pinhold_status pinhold_registration_end(pinhold_registration *registration);

typedef struct pinhold_domain_stats {
    size_t struct_size;
    uint64_t budget;
    uint64_t pinned_bytes;
    uint64_t leaked_bytes; /* Charged for good, because deregistering failed. */
    uint64_t regions;
    uint64_t deferred;     /* Deregistrations that wait for the registrar's thread. */
    uint64_t registrations;
    uint64_t deregistrations;
    uint64_t failures;
} pinhold_domain_stats;

PINHOLD_API pinhold_status pinhold_domain_get_stats(const pinhold_domain *domain,
    pinhold_domain_stats *stats);

/* ---- Pools ---- */

typedef struct pinhold_pool pinhold_pool;

/* Registered memory, aligned to 64 bytes, and to a page from a size of 4 KiB. */
typedef struct pinhold_buffer {
    void *data;
    size_t len;
    const pinhold_key *key;
    uintptr_t opaque[5];
} pinhold_buffer;

/* A size class. This struct never grows, since it comes in arrays. */
typedef struct pinhold_class {
    size_t size;
    size_t count;       /* The most buffers. With 0, only the budget limits them. */
    size_t preallocate; /* How many buffers to register when the pool is made. */
} pinhold_class;

enum {
    PINHOLD_POOL_HPX_LAYOUT = 1,    /* Add the classes of HPX's pool, preallocated: 53 MiB. */
    PINHOLD_POOL_NO_TEMPORARY = 2,  /* Refuse a request that no class can serve. */
    PINHOLD_POOL_KEEP_KEYS = 4,     /* Keep every slab, and so its key, to the end. */
    PINHOLD_POOL_ZEROED = 8,        /* Zero each buffer before it is used again. */
    PINHOLD_POOL_CHECKED = 16,      /* Catch double frees and writes after free. Slow. */
    PINHOLD_POOL_ON_NODE = 32,      /* Use `node`, and not each thread's own. */
    PINHOLD_POOL_HUGE_PAGES = 64,   /* Use huge pages from the first slab on. */
    PINHOLD_POOL_NO_HUGE_PAGES = 128,
    PINHOLD_POOL_WIPE_ON_FORK = 256, /* A child gets zeroes, so fork copies no pinned page. */
    PINHOLD_POOL_METRICS = 512      /* Show it to this user's `pinhold top`. */
};

typedef struct pinhold_pool_options {
    size_t struct_size;
    uint64_t flags;               /* PINHOLD_POOL_* */
    uint32_t access;              /* Added to local write. A remote key opens a whole slab. */
    uint32_t node;
    const pinhold_class *classes; /* These replace the default classes. */
    size_t class_count;
    size_t reserve;               /* Bytes of the budget that are set aside for this pool. */
    const char *name;             /* For people: NULL, or 1 to 200 bytes of UTF-8. It is copied. */
} pinhold_pool_options;

PINHOLD_API pinhold_status pinhold_pool_create(pinhold_domain *domain,
    const pinhold_pool_options *options, pinhold_pool **pool);
/* Buffers that are still out stay valid, and can be put back. Bare addresses cannot be freed. */
PINHOLD_API void pinhold_pool_destroy(pinhold_pool *pool);

/* Gets a buffer. It may register memory, and fails at once if there is no room. */
PINHOLD_API pinhold_status pinhold_pool_get(pinhold_pool *pool, size_t len, pinhold_buffer *buffer);
/* Gets only a buffer that is registered and free, or answers PINHOLD_WOULD_BLOCK. */
PINHOLD_API pinhold_status pinhold_pool_try_get(pinhold_pool *pool, size_t len,
    pinhold_buffer *buffer);
/* Gets a buffer, and waits for room in turn with other waiters. */
PINHOLD_API pinhold_status pinhold_pool_get_timeout(pinhold_pool *pool, size_t len,
    uint64_t timeout_ms, pinhold_buffer *buffer);
/* Gets a buffer whose address is a multiple of `align`, a power of two up to a page. */
PINHOLD_API pinhold_status pinhold_pool_get_aligned(pinhold_pool *pool, size_t len, size_t align,
    pinhold_buffer *buffer);
/* Gets a buffer of length 0 with room for `capacity` bytes. Its length grows only by appending, so
 * sending that many bytes cannot show those of its last user. */
PINHOLD_API pinhold_status pinhold_pool_with_capacity(pinhold_pool *pool, size_t capacity,
    pinhold_buffer *buffer);
/* Whether a registered buffer is free right now. It is a hint: another thread may take it. */
PINHOLD_API pinhold_status pinhold_pool_has_free(const pinhold_pool *pool, size_t len,
    int *has_free);
PINHOLD_API pinhold_status pinhold_buffer_put(pinhold_buffer *buffer);
/* Adds bytes at the buffer's end, or changes nothing if they exceed its capacity. */
PINHOLD_API pinhold_status pinhold_buffer_append(pinhold_buffer *buffer, const void *bytes,
    size_t len);
PINHOLD_API pinhold_status pinhold_buffer_capacity(const pinhold_buffer *buffer, size_t *capacity);
/* As pinhold_hold_in_flight. The buffer is not used again until it is put and its tokens are
 * complete. Meanwhile, appending and freezing answer PINHOLD_BUSY. */
PINHOLD_API pinhold_status pinhold_buffer_in_flight(pinhold_buffer *buffer, uint64_t *token);

/* A read-only part of a buffer, which goes back to its pool with the last of its slices. */
typedef struct pinhold_slice {
    const void *data;
    size_t len;
    const pinhold_key *key;
    uintptr_t opaque[5];
} pinhold_slice;

/* Turns the buffer into a slice of all its bytes, or on failure leaves it unchanged. */
PINHOLD_API pinhold_status pinhold_buffer_freeze(pinhold_buffer *buffer, pinhold_slice *slice);
/* Gives a part of a slice, or all of it, with no copy. `part` must be another struct. */
PINHOLD_API pinhold_status pinhold_slice_cut(const pinhold_slice *slice, size_t offset, size_t len,
    pinhold_slice *part);
PINHOLD_API pinhold_status pinhold_slice_in_flight(pinhold_slice *slice, uint64_t *token);
PINHOLD_API pinhold_status pinhold_slice_release(pinhold_slice *slice);

/* Get and put a buffer by its address alone, for which pinhold_domain_lookup gives the key. Freeing
 * refuses an address that starts none of the pool's buffers, but only a checked pool catches a
 * second free. */
PINHOLD_API pinhold_status pinhold_pool_alloc(pinhold_pool *pool, size_t len, void **data);
PINHOLD_API pinhold_status pinhold_pool_free(pinhold_pool *pool, void *data);

/* Gives up every slab that has no buffer out. */
PINHOLD_API pinhold_status pinhold_pool_trim(pinhold_pool *pool);
/* In a checked pool, reports a double free, or a write to a free buffer, as PINHOLD_CORRUPT. */
PINHOLD_API pinhold_status pinhold_pool_check(pinhold_pool *pool);

/* A buffer that is out. The library sets `struct_size`, which says what fields there are. */
typedef struct pinhold_outstanding {
    size_t struct_size;
    const void *data;
    size_t capacity;
    uint64_t age_ns;         /* These three are zero unless the pool is checked. They say how long */
    const char *thread_name; /* ago it was taken, and by which thread, with the kernel's id. */
    uint32_t thread_id;
    uint32_t is_temporary;   /* It has a registration of its own, as an oversize buffer does. */
} pinhold_outstanding;

/* Lists the buffers that are out, and then calls `visit` for each until it returns other than 0. The
 * order is by age in a checked pool, oldest first, and otherwise by address. Listing holds up the
 * pool's other users, but `visit` does not, and may use the pool. Its argument lasts for the call. */
PINHOLD_API pinhold_status pinhold_pool_each_outstanding(pinhold_pool *pool,
    int (*visit)(void *context, const pinhold_outstanding *buffer), void *context);

/* The counts of buffers are for the class that serves `len`, or for all with PINHOLD_ALL_CLASSES,
 * where `size` is 0 and `peak` is the sum of the peaks. */
typedef struct pinhold_pool_stats {
    size_t struct_size;
    uint64_t slabs;
    uint64_t pinned_bytes;
    uint64_t huge_bytes;
    uint64_t unbound_bytes; /* Bytes that the kernel refused to bind to a NUMA node. */
    uint64_t size;
    uint64_t used;
    uint64_t free;
    uint64_t peak;
    uint64_t temporary;     /* Requests so far that got a registration of their own. */
    uint64_t temporary_used;
    uint64_t failures;
    uint64_t used_bytes;    /* The capacity of the buffers that are out, temporary ones included. */
    uint64_t waiters;       /* Requests that are waiting now. */
} pinhold_pool_stats;

#define PINHOLD_ALL_CLASSES SIZE_MAX

PINHOLD_API pinhold_status pinhold_pool_get_stats(const pinhold_pool *pool, size_t len,
    pinhold_pool_stats *stats);

/* ---- Caches ---- */

typedef struct pinhold_cache pinhold_cache;

/* A block is one allocation that the hooks track, or one tracked range. */
enum {
    PINHOLD_CACHE_WHOLE_BLOCKS = 1, /* A local request registers all its block, if that fits. */
    PINHOLD_CACHE_WHOLE_BLOCKS_REMOTE = 2, /* So does a remote one, whose key opens all of it. */
    PINHOLD_CACHE_METRICS = 4       /* Show it to this user's `pinhold top`. */
};

typedef struct pinhold_cache_options {
    size_t struct_size;
    size_t max_regions; /* By default, what the budget, the registrar and vm.max_map_count allow. */
    size_t max_bytes;
    uint64_t flags;     /* PINHOLD_CACHE_* */
    const char *name;   /* As for a pool. */
} pinhold_cache_options;

PINHOLD_API pinhold_status pinhold_cache_create(pinhold_domain *domain,
    const pinhold_cache_options *options, pinhold_cache **cache);
PINHOLD_API void pinhold_cache_destroy(pinhold_cache *cache);

/* Gets a key for the caller's memory, which must keep its pages until the hold is released. After
 * that the memory may be freed without telling the cache. With libpinhold_hooks.so, or in a tracked
 * range, a hit takes a few nanoseconds; otherwise it takes a system call.
 *
 * With remote access the region is exactly these bytes, and serves only the same request. A peer
 * keeps its access after the release, until pinhold_cache_revoke succeeds. */
PINHOLD_API pinhold_status pinhold_cache_get(pinhold_cache *cache, const void *start, size_t len,
    uint32_t access, pinhold_hold *hold);
/* Serves only a hit. It never registers and never waits, but answers PINHOLD_WOULD_BLOCK. */
PINHOLD_API pinhold_status pinhold_cache_try_get(pinhold_cache *cache, const void *start,
    size_t len, uint32_t access, pinhold_hold *hold);

struct iovec;

/* Gets a hold for each range of a scatter list. Untracked memory costs one system call for all of
 * them, and not one for each. On failure all the holds are empty. */
PINHOLD_API pinhold_status pinhold_cache_get_many(pinhold_cache *cache, const struct iovec *ranges,
    size_t count, uint32_t access, pinhold_hold *holds);

/* Why a cache registered a request for one use. Later releases may add causes. */
enum {
    PINHOLD_CACHED = 0,                  /* It did not. */
    PINHOLD_UNCACHED_NOT_PRIVATE = 1,    /* The memory is shared, from a file, or PROT_NONE. */
    PINHOLD_UNCACHED_NO_USERFAULTFD = 2, /* It is not tracked, and nothing can watch it. */
    PINHOLD_UNCACHED_WATCH_REFUSED = 3,  /* The kernel would not watch its mapping. */
    PINHOLD_UNCACHED_UNSETTLED = 4,      /* Other threads kept unmapping watched memory. */
    PINHOLD_UNCACHED_FULL = 5,           /* The limits left no room. */
    PINHOLD_UNCACHED_NOT_ALLOWED = 6     /* A CUDA domain lacks PINHOLD_CUDA_ALLOW_CACHING. */
};

/* Gives one of those causes. Unless `advice` is NULL, it gets a static text that says how to avoid
 * the cause, or NULL with PINHOLD_CACHED. */
PINHOLD_API pinhold_status pinhold_hold_uncached(const pinhold_hold *hold, int *why,
    const char **advice);
/* A static text on how to avoid the slow path that requests have taken most often, or NULL. */
PINHOLD_API pinhold_status pinhold_cache_advice(const pinhold_cache *cache, const char **advice);

/* After this succeeds, no region of the domain lets a peer reach these bytes. A registrar that has
 * a cache of its own may keep them registered all the same. */
PINHOLD_API pinhold_status pinhold_cache_revoke(pinhold_cache *cache, const void *start,
    size_t len);
/* Drops the entries that overlap these bytes, whose pages were replaced in a way that nothing
 * reports. It locks and allocates. */
PINHOLD_API pinhold_status pinhold_cache_invalidate(pinhold_cache *cache, const void *start,
    size_t len);
/* Drops every entry. Entries that are held end with their last hold. */
PINHOLD_API pinhold_status pinhold_cache_flush(pinhold_cache *cache);

/* Each request that succeeds is one hit, one miss or one uncached use. */
typedef struct pinhold_cache_stats {
    size_t struct_size;
    uint64_t owned_hits;   /* On memory of a pool, an arena or a registration. */
    uint64_t tracked_hits; /* Through the hooks or a tracked range. */
    uint64_t watched_hits; /* Through userfaultfd, at a system call each. */
    uint64_t misses;
    uint64_t uncached;     /* Registered for one use, since nothing would report an unmap. */
    uint64_t evictions;
    uint64_t invalidations;
    uint64_t regions;
    uint64_t pinned_bytes;
    uint64_t uncached_not_private; /* These add up to `uncached`. */
    uint64_t uncached_no_userfaultfd;
    uint64_t uncached_watch_refused;
    uint64_t uncached_unsettled;
    uint64_t uncached_full;
    uint64_t uncached_not_allowed;
} pinhold_cache_stats;

PINHOLD_API pinhold_status pinhold_cache_get_stats(const pinhold_cache *cache,
    pinhold_cache_stats *stats);

typedef struct pinhold_range {
    uintptr_t opaque[4];
} pinhold_range;

/* Promises that a range of 4 KiB to 1 TiB keeps its pages until it is untracked, which gives it the
 * fast hit in every cache. A cache may register any part of the range. Neither call allocates or
 * locks unless it fails, so an allocator may make them. */
PINHOLD_API pinhold_status pinhold_track(void *start, size_t len, pinhold_range *range);
PINHOLD_API pinhold_status pinhold_untrack(pinhold_range *range);

/* ---- Arenas ---- */

/* One client of shared memory that survives any of its processes being killed. */
typedef struct pinhold_arena pinhold_arena;

/* Bytes that only their owner may use, aligned to 64. After a fork they are still the parent's. */
typedef struct pinhold_block {
    void *data;
    size_t len;
    uintptr_t opaque[10];
} pinhold_block;

/* Bytes that do not change while the view lasts, in a read-only mapping. */
typedef struct pinhold_view {
    const void *data;
    size_t len;
    uintptr_t opaque[14];
} pinhold_view;

/* Names an exported or frozen block. Send it by any means: it is checked on every use. */
typedef struct pinhold_handle {
    unsigned char bytes[16];
} pinhold_handle;

enum {
    PINHOLD_ARENA_EXCLUSIVE = 1,  /* Only create the arena, and fail if the name is taken. */
    PINHOLD_ARENA_TEMPORARY = 2,  /* The name goes with the last client. */
    PINHOLD_ARENA_EVICT = 4,      /* A full arena evicts the values least recently used. */
    PINHOLD_ARENA_INTERLEAVE = 8, /* Spread every sub-pool over all the nodes. */
    PINHOLD_ARENA_HUGE_PAGES = 16,
    PINHOLD_ARENA_CLIENT_ID = 32, /* Allocate from the sub-pool of `client_id`, not by node. */
    PINHOLD_ARENA_OWNER = 64      /* Accept an arena of the user `owner`, as well as one's own. */
};

/* The folder, the owner, the client id and the lock timeout are this client's own. The other
 * options count only for the process that creates the arena, but a size and a disk must match. */
typedef struct pinhold_arena_options {
    size_t struct_size;
    size_t size;               /* 1 MiB to 8 TiB. With a size, an arena is created if need be. */
    uint64_t flags;            /* PINHOLD_ARENA_* */
    const char *folder;        /* By default PINHOLD_DIR, or else /dev/shm. */
    uint32_t mode;             /* By default 0600. */
    uint32_t owner;
    const uint32_t *nodes;     /* By default all that the process may use. */
    size_t node_count;
    size_t sub_pools_per_node;
    size_t max_clients;
    size_t max_views;
    uint64_t client_id;
    uint64_t claim_timeout_ms; /* How long an export is safe from being reclaimed: 5 minutes. */
    uint64_t quarantine_ms;    /* How long a dead client's device may still write: 30 s. */
    uint64_t lock_timeout_ms;  /* How long to wait for a stopped client's lock: 10 s. */
    const char *disk;          /* A folder that keeps every value. Memory is then a cache of it. */
    size_t disk_size;          /* The most that its files may take: 1 MiB to 8 TiB. */
} pinhold_arena_options;

/* Opens the arena of that name. Given a size, it creates the arena if there is none. With a NULL
 * name it creates an arena that is passed on as a descriptor, and vanishes with its last user. */
PINHOLD_API pinhold_status pinhold_arena_open(const char *name,
    const pinhold_arena_options *options, pinhold_arena **arena);
/* Opens the arena behind a descriptor, which stays the caller's. */
PINHOLD_API pinhold_status pinhold_arena_open_fd(int fd, const pinhold_arena_options *options,
    pinhold_arena **arena);
/* Ends this client once its blocks and views have ended. */
PINHOLD_API void pinhold_arena_destroy(pinhold_arena *arena);
/* Removes the name. Clients go on, and the memory is freed when the last of them ends. */
PINHOLD_API pinhold_status pinhold_arena_remove(const char *name,
    const pinhold_arena_options *options);
/* The descriptor to pass to another process. It stays the arena's, and is closed on exec. */
PINHOLD_API pinhold_status pinhold_arena_fd(const pinhold_arena *arena, int *fd);
/* An offset means the same in every process. */
PINHOLD_API pinhold_status pinhold_arena_offset_of(const pinhold_arena *arena, const void *address,
    size_t *offset);
PINHOLD_API pinhold_status pinhold_arena_address_of(const pinhold_arena *arena, size_t offset,
    void **address);

/* `align` is 0, or a power of two up to 2 MiB. */
PINHOLD_API pinhold_status pinhold_arena_alloc(pinhold_arena *arena, size_t len, size_t align,
    pinhold_block *block);
PINHOLD_API pinhold_status pinhold_block_free(pinhold_block *block);
/* Gives the block up, for whoever first claims the handle. The block outlives this process. In a
 * forked child, an inherited block is only emptied, and the status is PINHOLD_FORKED. */
PINHOLD_API pinhold_status pinhold_block_export(pinhold_block *block, pinhold_handle *handle);
PINHOLD_API pinhold_status pinhold_arena_claim(pinhold_arena *arena, const pinhold_handle *handle,
    pinhold_block *block);
/* Turns the block into a view, or on failure leaves it unchanged. Any process can view the handle
 * for as long as some process has a view. */
PINHOLD_API pinhold_status pinhold_block_freeze(pinhold_block *block, pinhold_view *view,
    pinhold_handle *handle);
PINHOLD_API pinhold_status pinhold_arena_view(pinhold_arena *arena, const pinhold_handle *handle,
    pinhold_view *view);
PINHOLD_API pinhold_status pinhold_view_release(pinhold_view *view);

/* Keys and values are any bytes, whose pointer may be NULL if there are none. A key that has no
 * value gives PINHOLD_NOT_FOUND. */
enum {
    PINHOLD_IF_ABSENT = 1 /* Leave an earlier value, and answer PINHOLD_ALREADY_EXISTS. */
};

/* Stores a copy, which appears whole or not at all. Views of an earlier value stay valid. */
PINHOLD_API pinhold_status pinhold_arena_put(pinhold_arena *arena, const void *key, size_t key_len,
    const void *value, size_t value_len, uint32_t flags);
/* Makes a block of this client's the value, with no copy. The block is emptied on success, freed
 * with PINHOLD_ALREADY_EXISTS, and left unchanged on any other failure. */
PINHOLD_API pinhold_status pinhold_arena_publish(pinhold_arena *arena, const void *key,
    size_t key_len, pinhold_block *block, uint32_t flags);
/* Views the key's value. Unless it reads a disk, it makes no copy or system call, and takes no lock. */
PINHOLD_API pinhold_status pinhold_arena_get(pinhold_arena *arena, const void *key, size_t key_len,
    pinhold_view *view);
/* Views the values of `count` keys, faster than single gets do in a large arena. views[i] is empty,
 * with NULL data, if keys[i] has no value. On failure all the views are empty. */
PINHOLD_API pinhold_status pinhold_arena_get_many(pinhold_arena *arena, const void *const *keys,
    const size_t *key_lens, size_t count, pinhold_view *views);
/* Views the key's value, which `make` makes if there is none. Of all threads and processes that
 * miss the key at once, one calls `make`, and the others wait for as long as its process runs. If
 * it fails, dies or is stopped for two seconds, one of them takes over.
 *
 * `make` allocates the empty `value` with pinhold_arena_alloc, fills it, and returns PINHOLD_OK.
 * The block becomes the value with no copy, unless the key has got one meanwhile. Any other result
 * of `make` is returned as it is, and the block is freed. `make` may use the arena, but not throw,
 * longjmp, or wait for another thread that asks for the same key. */
PINHOLD_API pinhold_status pinhold_arena_get_or_put(pinhold_arena *arena, const void *key,
    size_t key_len, pinhold_status (*make)(void *context, pinhold_block *value), void *context,
    pinhold_view *view);
PINHOLD_API pinhold_status pinhold_arena_remove_key(pinhold_arena *arena, const void *key,
    size_t key_len);
PINHOLD_API pinhold_status pinhold_arena_clear(pinhold_arena *arena);
/* Calls `visit` for each key, in no order, until `visit` returns other than 0. No lock is held.
 * `visit` may use the arena, but not throw or longjmp. */
PINHOLD_API pinhold_status pinhold_arena_each_key(pinhold_arena *arena,
    int (*visit)(void *context, const void *key, size_t key_len), void *context);

typedef struct pinhold_attachment pinhold_attachment;

/* Bytes of an arena as a device knows them. The struct keeps their region registered, but does not
 * keep their block or view alive. */
typedef struct pinhold_device_bytes {
    void *data; /* For a view, the same bytes in the writable mapping. The device must only read. */
    const pinhold_key *key;
    uintptr_t opaque[6];
} pinhold_device_bytes;

/* Gives this client's blocks and views keys in a domain. An arena that is large for the budget is
 * registered in windows, as they are needed. A remote key opens other clients' blocks too. */
PINHOLD_API pinhold_status pinhold_arena_attach(pinhold_arena *arena, pinhold_domain *domain,
    uint32_t access, pinhold_attachment **attachment);
PINHOLD_API void pinhold_attachment_destroy(pinhold_attachment *attachment);
/* Gets one key for a block, a view, or any part of one. */
PINHOLD_API pinhold_status pinhold_attachment_hold(pinhold_attachment *attachment,
    const void *start, size_t len, pinhold_device_bytes *bytes);
PINHOLD_API pinhold_status pinhold_device_bytes_release(pinhold_device_bytes *bytes);

/* Takes back what dead clients had, and what is idle. An allocation does so before it fails. */
PINHOLD_API pinhold_status pinhold_arena_reclaim(pinhold_arena *arena);

typedef struct pinhold_arena_stats {
    size_t struct_size;
    uint64_t id;       /* A random number that was drawn when the arena was created. */
    uint64_t size;
    uint64_t capacity; /* The size without the metadata. */
    uint64_t free_bytes;
    uint64_t largest_free_run;
    uint64_t exported_bytes;
    uint64_t frozen_bytes;
    uint64_t keyed_bytes;
    uint64_t clients;  /* The clients that are alive. */
    uint64_t keys;
    uint64_t hits;
    uint64_t misses;
    uint64_t evictions;
} pinhold_arena_stats;

/* This call reads the record of every block, and lets writers through meanwhile. */
PINHOLD_API pinhold_status pinhold_arena_get_stats(const pinhold_arena *arena,
    pinhold_arena_stats *stats);

typedef struct pinhold_arena_counters {
    size_t struct_size;
    uint64_t keys;
    uint64_t hits;
    uint64_t misses;
    uint64_t evictions;
} pinhold_arena_counters;

/* This call takes no lock, and its time does not depend on the keys or the arena's size. */
PINHOLD_API pinhold_status pinhold_arena_get_counters(const pinhold_arena *arena,
    pinhold_arena_counters *stats);

/* Makes all earlier puts and removals, by any client, outlast a power cut. */
PINHOLD_API pinhold_status pinhold_arena_flush(pinhold_arena *arena);
/* Gives back the disk space of replaced and removed values. Puts do so when they need it. Without a
 * disk, this call and the one above do nothing. */
PINHOLD_API pinhold_status pinhold_arena_compact(pinhold_arena *arena);

/* The counts are over all processes, since the arena was created. */
typedef struct pinhold_disk_stats {
    size_t struct_size;
    uint64_t size;
    uint64_t capacity;       /* The most bytes that live records may have. */
    uint64_t used_bytes;     /* The bytes of its files. */
    uint64_t live_bytes;     /* The bytes of the records of the present values. */
    uint64_t keys;
    uint64_t max_keys;       /* How many keys it is sure to take, given the arena's size. */
    uint64_t catalog_bytes;  /* The memory that lists those keys. */
    uint64_t keys_in_memory;
    uint64_t reads;          /* The hits that were read from the disk. */
    uint64_t written_bytes;
    uint64_t damaged;        /* The damaged records that were found. */
    uint64_t uses_io_uring;  /* 0 if this process reads batches on threads. */
    uint64_t uses_direct_io; /* 0 if this process reads through the page cache. */
} pinhold_disk_stats;

/* An arena without a disk gives PINHOLD_NOT_FOUND. */
PINHOLD_API pinhold_status pinhold_arena_get_disk_stats(const pinhold_arena *arena,
    pinhold_disk_stats *stats);

#ifdef __cplusplus
}
#endif

#undef PINHOLD_API
#endif

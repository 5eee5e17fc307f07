// Every use of pinhold.hpp that is promised. It is only compiled, and lines are only ever added.
#include <pinhold.hpp>
#include <type_traits>

using namespace pinhold;

// The body of a template or a default argument is compiled only if the call is really made.
#define GIVES(Type, ...)                                        \
    static_assert(std::is_same_v<Type, decltype(__VA_ARGS__)>); \
    static_cast<void>(__VA_ARGS__)

template <class Owner, class Struct>
void value(Owner &owner) {
    static_assert(std::is_nothrow_default_constructible_v<Owner>);
    static_assert(std::is_nothrow_move_constructible_v<Owner>);
    owner = Owner();
    GIVES(bool, static_cast<bool>(std::as_const(owner)));
    GIVES(const Struct *, std::as_const(owner).operator->());
    GIVES(const Struct *, std::as_const(owner).raw());
    GIVES(Struct *, owner.raw());
    GIVES(void, owner.reset());
}

template void value<Buffer, pinhold_buffer>(Buffer &);
template void value<Hold, pinhold_hold>(Hold &);
template void value<Slice, pinhold_slice>(Slice &);
template void value<Segment, pinhold_segment>(Segment &);
template void value<TrackedRange, pinhold_range>(TrackedRange &);
template void value<Block, pinhold_block>(Block &);
template void value<View, pinhold_view>(View &);
template void value<DeviceBytes, pinhold_device_bytes>(DeviceBytes &);

template <class Owner, class Opaque>
void object(Owner &owner, Owner &other) {
    static_assert(std::is_nothrow_move_constructible_v<Owner>);
    owner = std::move(other);
    GIVES(Opaque *, std::as_const(owner).raw());
}

template void object<Domain, pinhold_domain>(Domain &, Domain &);
template void object<Registration, pinhold_registration>(Registration &, Registration &);
template void object<Pool, pinhold_pool>(Pool &, Pool &);
template void object<Cache, pinhold_cache>(Cache &, Cache &);
template void object<Arena, pinhold_arena>(Arena &, Arena &);
template void object<Attachment, pinhold_attachment>(Attachment &, Attachment &);

void errors(const Error &error, pinhold_status status) {
    static_assert(std::is_convertible_v<Error *, std::runtime_error *>);
    GIVES(Error, Error(status));
    GIVES(pinhold_status, error.status());
    GIVES(void, check(status));
}

void domains(const Domain &domain, ibv_pd *pd, const pinhold_registrar &registrar, int ring,
             std::uint32_t slot, void *start, const void *bytes, std::size_t len) {
    const auto options = sized<pinhold_domain_options>();
    GIVES(Domain, Domain::verbs(pd));
    GIVES(Domain, Domain::verbs(pd, options));
    GIVES(Domain, Domain::uring(ring, slot, slot));
    GIVES(Domain, Domain::uring(ring, slot, slot, options));
    GIVES(Domain, Domain::uring_weak(ring, slot, slot));
    GIVES(Domain, Domain::uring_weak(ring, slot, slot, options));
    GIVES(Domain, Domain::mlock());
    GIVES(Domain, Domain::mlock(options));
    GIVES(Domain, Domain::callbacks(registrar));
    GIVES(Domain, Domain::callbacks(registrar, options));
    GIVES(Hold, domain.lookup(bytes, len));
    GIVES(Hold, domain.lookup(bytes, len, PINHOLD_LOCAL_WRITE));
    GIVES(pinhold_domain_stats, domain.stats());
    GIVES(Registration, Registration(domain, start, len));
    GIVES(Registration, Registration(domain, start, len, PINHOLD_LOCAL_READ));
}

void pools(const Domain &domain, const Pool &pool, std::size_t len) {
    static_assert(std::is_convertible_v<PoolResource *, std::pmr::memory_resource *>);
    GIVES(Pool, Pool(domain));
    GIVES(Pool, Pool(domain, sized<pinhold_pool_options>()));
    GIVES(Buffer, pool.get(len));
    GIVES(Buffer, pool.try_get(len));
    GIVES(pinhold_pool_stats, pool.stats());
    GIVES(pinhold_pool_stats, pool.stats(len));
    GIVES(PoolResource, PoolResource(pool));
}

void caches(const Domain &domain, const Cache &cache, void *start, const void *bytes,
            std::size_t len) {
    GIVES(Cache, Cache(domain));
    GIVES(Cache, Cache(domain, sized<pinhold_cache_options>()));
    GIVES(Hold, cache.get(bytes, len));
    GIVES(Hold, cache.get(bytes, len, PINHOLD_LOCAL_WRITE));
    GIVES(pinhold_cache_stats, cache.stats());
    GIVES(TrackedRange, track(start, len));
}

void transports(const Domain &domain, fid_domain *fabric, const fi_info *info, ucp_context *ucx,
                const pinhold_key *key, const void *bytes, std::size_t len) {
    const auto options = sized<pinhold_domain_options>();
    auto choose = [](void *, const void *, std::size_t) -> std::uint64_t { return 1; };
    GIVES(Domain, Domain::verbs_open());
    GIVES(Domain, Domain::verbs_open("mlx5_0", options));
    GIVES(Domain, Domain::fabric(fabric, info));
    GIVES(Domain, Domain::fabric(fabric, info, PINHOLD_ACCEPT_OWN_CACHE, options));
    GIVES(Domain, Domain::ucx(ucx));
    GIVES(Domain, Domain::ucx(ucx, PINHOLD_ACCEPT_OWN_CACHE, options));
    GIVES(Domain, Domain::cuda(0));
    GIVES(Domain, Domain::cuda(1, PINHOLD_CUDA_ALLOW_CACHING, options));
    GIVES(Domain, Domain::gpu_direct(domain, 0));
    GIVES(Domain, Domain::gpu_direct(domain, 1, options));
    GIVES(Domain, Domain::several({domain.raw()}));
    GIVES(Domain, Domain::several({domain.raw()}, options, choose, nullptr));
    GIVES(ibv_pd *, domain.verbs_pd());
    GIVES(std::size_t, domain.cost(bytes, len));
    GIVES(std::vector<Segment>, domain.segments(bytes, len));
    GIVES(std::vector<Segment>, domain.segments(bytes, len, PINHOLD_LOCAL_WRITE, len));
    GIVES(const pinhold_fabric_key &, fabric_key(key));
    GIVES(const pinhold_ucx_key &, ucx_key(key));
    GIVES(const pinhold_key *, member_key(key, len));
}

void messages(const Pool &pool, const Cache &cache, Buffer &buffer, Slice &slice, Hold &hold,
              const iovec *ranges, const void *bytes, std::size_t len) {
    GIVES(Buffer, pool.get_aligned(len, len));
    GIVES(Buffer, pool.with_capacity(len));
    GIVES(bool, pool.has_free(len));
    GIVES(void, append(buffer, bytes, len));
    GIVES(Slice, freeze(std::move(buffer)));
    GIVES(Slice, cut(std::as_const(slice), len, len));
    GIVES(std::uint64_t, in_flight(buffer));
    GIVES(std::uint64_t, in_flight(slice));
    GIVES(std::uint64_t, in_flight(hold));
    GIVES(void, complete(std::uint64_t(1)));
    GIVES(Hold, cache.try_get(bytes, len));
    GIVES(Hold, cache.try_get(bytes, len, PINHOLD_LOCAL_WRITE));
    GIVES(std::vector<Hold>, cache.get_many(ranges, len));
    GIVES(std::vector<Hold>, cache.get_many(ranges, len, PINHOLD_LOCAL_WRITE));
    GIVES(const char *, cache.advice());
}

void arenas(const Arena &arena, const char *name, int fd, const pinhold_handle &handle,
            std::string_view key, const void *bytes, std::size_t len) {
    const auto options = sized<pinhold_arena_options>();
    GIVES(Arena, Arena::open(name));
    GIVES(Arena, Arena::open(name, options));
    GIVES(Arena, Arena::open_fd(fd));
    GIVES(Arena, Arena::open_fd(fd, options));
    GIVES(Block, arena.alloc(len));
    GIVES(Block, arena.alloc(len, len));
    GIVES(pinhold_handle, export_block(Block()));
    GIVES(Block, arena.claim(handle));
    GIVES(View, arena.view(handle));
    GIVES(void, arena.put(key, bytes, len));
    GIVES(View, arena.get(key));
    auto make_block = [&] { return arena.alloc(len); };
    auto make_floats = [&]() mutable { return std::vector<float>(len); };
    GIVES(View, arena.get_or_put(key, make_block));
    GIVES(View, arena.get_or_put(key, std::move(make_floats)));
    GIVES(std::vector<View>, arena.get_many({key, "key"}));
    GIVES(std::vector<View>, arena.get_many(std::vector<const char *>()));
    GIVES(pinhold_arena_stats, arena.stats());
    GIVES(pinhold_arena_counters, arena.counters());
    GIVES(void, arena.flush());
    GIVES(void, arena.compact());
    GIVES(pinhold_disk_stats, arena.disk_stats());
}

void attachments(const Arena &arena, const Domain &domain, const Attachment &attachment,
                 const void *bytes, std::size_t len) {
    GIVES(Attachment, Attachment(arena, domain));
    GIVES(Attachment, Attachment(arena, domain, PINHOLD_LOCAL_READ));
    GIVES(DeviceBytes, attachment.hold(bytes, len));
}

void outstanding_buffers(const Pool &pool, const Outstanding &buffer) {
    static_assert(std::is_copy_constructible_v<Outstanding>);
    GIVES(std::vector<Outstanding>, pool.outstanding());
    GIVES(const void *, buffer.data());
    GIVES(std::size_t, buffer.capacity());
    GIVES(bool, buffer.is_temporary());
    GIVES(std::uint64_t, buffer.age_ns());
    GIVES(std::uint32_t, buffer.thread_id());
    GIVES(const std::string &, buffer.thread_name());
}

// pinhold for C++17: owners for all that pinhold.h hands out, and a pool as a memory resource.
//
// Failures are thrown as pinhold::Error. For the rest of pinhold.h, raw() gives the C object, and
// pinhold::check turns a status into an exception. Nothing in `detail` may be named by programs.
#ifndef PINHOLD_HPP
#define PINHOLD_HPP

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <exception>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <memory_resource>
#include <new>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <sys/uio.h>

#include "pinhold.h"

namespace pinhold {

class Error : public std::runtime_error {
public:
    explicit Error(pinhold_status status)
        : std::runtime_error(pinhold_last_error()), status_(status) {}

    pinhold_status status() const noexcept { return status_; }

private:
    pinhold_status status_;
};

inline void check(pinhold_status status) {
    if (status != PINHOLD_OK) throw Error(status);
}

// Makes default options, or statistics to fill: auto options = sized<pinhold_pool_options>();
template <class Struct>
Struct sized() noexcept {
    Struct value{};
    value.struct_size = sizeof value;
    return value;
}

namespace detail {

// Owns one of the caller's structs. Its fields are read with ->.
template <class Struct, pinhold_status (*end)(Struct *)>
class Value {
public:
    Value() noexcept = default;
    Value(Value &&other) noexcept : value_(std::exchange(other.value_, Struct{})) {}
    Value &operator=(Value other) noexcept {
        std::swap(value_, other.value_);
        return *this;
    }
    ~Value() { reset(); }

    explicit operator bool() const noexcept { return value_.opaque[0] != 0; }
    const Struct *operator->() const noexcept { return &value_; }
    Struct *raw() noexcept { return &value_; }
    const Struct *raw() const noexcept { return &value_; }
    void reset() noexcept {
        if (*this) end(&value_);
    }

private:
    Struct value_{};
};

// Calls a function of pinhold.h whose last argument is to be filled.
template <class Result, class Function, class... Arguments>
Result filled(Function function, Arguments... arguments) {
    Result result;
    check(function(arguments..., result.raw()));
    return result;
}

template <class Stats, class Function, class... Arguments>
Stats stats(Function function, Arguments... arguments) {
    auto result = sized<Stats>();
    check(function(arguments..., &result));
    return result;
}

// Calls a function of pinhold.h whose last argument gets a number or a pointer.
template <class Result, class Function, class... Arguments>
Result answer(Function function, Arguments... arguments) {
    Result result;
    check(function(arguments..., &result));
    return result;
}

// Owns an object of the library's.
template <class Opaque, auto destroy>
class Object {
public:
    Opaque *raw() const noexcept { return object_.get(); }

protected:
    template <class Function, class... Arguments>
    explicit Object(std::in_place_t, Function create, Arguments... arguments) {
        Opaque *created;
        check(create(arguments..., &created));
        object_.reset(created);
    }

private:
    struct Destroy {
        void operator()(Opaque *object) const noexcept { destroy(object); }
    };
    std::unique_ptr<Opaque, Destroy> object_;
};

}  // namespace detail

using Buffer = detail::Value<pinhold_buffer, pinhold_buffer_put>;
using Hold = detail::Value<pinhold_hold, pinhold_hold_release>;
using Slice = detail::Value<pinhold_slice, pinhold_slice_release>;
using Segment = detail::Value<pinhold_segment, pinhold_segment_release>;
using TrackedRange = detail::Value<pinhold_range, pinhold_untrack>;
using Block = detail::Value<pinhold_block, pinhold_block_free>;
using View = detail::Value<pinhold_view, pinhold_view_release>;
using DeviceBytes = detail::Value<pinhold_device_bytes, pinhold_device_bytes_release>;

[[nodiscard]] inline TrackedRange track(void *start, std::size_t len) {
    return detail::filled<TrackedRange>(pinhold_track, start, len);
}

// Gives a token for complete(). Until then nothing is used again, even if its owner is destroyed.
[[nodiscard]] inline std::uint64_t in_flight(Buffer &buffer) {
    return detail::answer<std::uint64_t>(pinhold_buffer_in_flight, buffer.raw());
}
[[nodiscard]] inline std::uint64_t in_flight(Slice &slice) {
    return detail::answer<std::uint64_t>(pinhold_slice_in_flight, slice.raw());
}
[[nodiscard]] inline std::uint64_t in_flight(Hold &hold) {
    return detail::answer<std::uint64_t>(pinhold_hold_in_flight, hold.raw());
}
inline void complete(std::uint64_t token) { check(pinhold_in_flight_complete(token)); }

inline void append(Buffer &buffer, const void *bytes, std::size_t len) {
    check(pinhold_buffer_append(buffer.raw(), bytes, len));
}
// On failure the buffer stays as it is.
[[nodiscard]] inline Slice freeze(Buffer &&buffer) {
    return detail::filled<Slice>(pinhold_buffer_freeze, buffer.raw());
}
[[nodiscard]] inline Slice cut(const Slice &slice, std::size_t offset, std::size_t len) {
    return detail::filled<Slice>(pinhold_slice_cut, slice.raw(), offset, len);
}

// What a key's handle points to. The key must come from a domain of that kind.
inline const pinhold_fabric_key &fabric_key(const pinhold_key *key) noexcept {
    return *static_cast<const pinhold_fabric_key *>(key->handle);
}
inline const pinhold_ucx_key &ucx_key(const pinhold_key *key) noexcept {
    return *static_cast<const pinhold_ucx_key *>(key->handle);
}
inline const pinhold_key *member_key(const pinhold_key *key, std::size_t member) noexcept {
    return static_cast<const pinhold_key *const *>(key->handle)[member];
}

class Domain : public detail::Object<pinhold_domain, pinhold_domain_destroy> {
    using Options = pinhold_domain_options;
    using Object::Object;

public:
    static Domain verbs(ibv_pd *pd, const Options &options = sized<Options>()) {
        return Domain(std::in_place, pinhold_domain_verbs, pd, &options);
    }
    static Domain verbs_open(const char *device = nullptr,
                             const Options &options = sized<Options>()) {
        return Domain(std::in_place, pinhold_domain_verbs_open, device, &options);
    }
    static Domain fabric(fid_domain *domain, const fi_info *info, std::uint32_t flags = 0,
                         const Options &options = sized<Options>()) {
        return Domain(std::in_place, pinhold_domain_fabric, domain, info, flags, &options);
    }
    static Domain ucx(ucp_context *context, std::uint32_t flags = 0,
                      const Options &options = sized<Options>()) {
        return Domain(std::in_place, pinhold_domain_ucx, context, flags, &options);
    }
    static Domain cuda(std::uint32_t gpu, std::uint32_t flags = 0,
                       const Options &options = sized<Options>()) {
        return Domain(std::in_place, pinhold_domain_cuda, gpu, flags, &options);
    }
    static Domain gpu_direct(const Domain &verbs, std::uint32_t gpu,
                             const Options &options = sized<Options>()) {
        return Domain(std::in_place, pinhold_domain_gpu_direct, verbs.raw(), gpu, &options);
    }
    // `members` are the raw() of other domains.
    static Domain several(const std::vector<pinhold_domain *> &members,
                          const Options &options = sized<Options>(),
                          std::uint64_t (*choose)(void *, const void *, std::size_t) = nullptr,
                          void *context = nullptr) {
        return Domain(std::in_place, pinhold_domain_several, members.data(), members.size(), choose,
                      context, &options);
    }
    static Domain uring(int ring_fd, std::uint32_t first_slot, std::uint32_t slots,
                        const Options &options = sized<Options>()) {
        return Domain(std::in_place, pinhold_domain_uring, ring_fd, first_slot, slots, &options);
    }
    static Domain uring_weak(int ring_fd, std::uint32_t first_slot, std::uint32_t slots,
                             const Options &options = sized<Options>()) {
        return Domain(std::in_place, pinhold_domain_uring_weak, ring_fd, first_slot, slots,
                      &options);
    }
    static Domain mlock(const Options &options = sized<Options>()) {
        return Domain(std::in_place, pinhold_domain_mlock, &options);
    }
    static Domain callbacks(const pinhold_registrar &registrar,
                            const Options &options = sized<Options>()) {
        return Domain(std::in_place, pinhold_domain_callbacks, &registrar, &options);
    }

    // The hold is empty if no region has all those bytes.
    [[nodiscard]] Hold lookup(const void *start, std::size_t len,
                              std::uint32_t access = PINHOLD_LOCAL_READ) const {
        Hold hold;
        pinhold_status status = pinhold_domain_lookup(raw(), start, len, access, hold.raw());
        if (status != PINHOLD_NOT_FOUND) check(status);
        return hold;
    }
    // Cuts a range at the borders of its regions, and into pieces of at most `max_len` bytes.
    [[nodiscard]] std::vector<Segment> segments(const void *start, std::size_t len,
                                                std::uint32_t access = PINHOLD_LOCAL_READ,
                                                std::size_t max_len = SIZE_MAX) const {
        std::vector<Segment> all;
        for (std::size_t done = 0; done < len; done += all.back()->len)
            all.push_back(detail::filled<Segment>(pinhold_domain_first_segment, raw(),
                                                  static_cast<const char *>(start) + done,
                                                  std::min(len - done, max_len), access));
        return all;
    }
    std::size_t cost(const void *start, std::size_t len) const {
        return detail::answer<std::size_t>(pinhold_domain_cost, raw(), start, len);
    }
    ibv_pd *verbs_pd() const { return detail::answer<ibv_pd *>(pinhold_domain_verbs_pd, raw()); }
    pinhold_domain_stats stats() const {
        return detail::stats<pinhold_domain_stats>(pinhold_domain_get_stats, raw());
    }
};

class Registration : public detail::Object<pinhold_registration, pinhold_registration_end> {
public:
    Registration(const Domain &domain, void *start, std::size_t len,
                 std::uint32_t access = PINHOLD_LOCAL_WRITE)
        : Object(std::in_place, pinhold_domain_register, domain.raw(), start, len, access) {}
};

// A pinhold_outstanding that owns its thread's name.
class Outstanding {
public:
    const void *data() const noexcept { return buffer_.data; }
    std::size_t capacity() const noexcept { return buffer_.capacity; }
    bool is_temporary() const noexcept { return buffer_.is_temporary != 0; }
    // These are zero or empty unless the pool is checked.
    std::uint64_t age_ns() const noexcept { return buffer_.age_ns; }
    std::uint32_t thread_id() const noexcept { return buffer_.thread_id; }
    const std::string &thread_name() const noexcept { return thread_name_; }

private:
    friend class Pool;
    explicit Outstanding(const pinhold_outstanding &buffer)
        : buffer_(buffer), thread_name_(buffer.thread_name ? buffer.thread_name : "") {}

    pinhold_outstanding buffer_;
    std::string thread_name_;
};

class Pool : public detail::Object<pinhold_pool, pinhold_pool_destroy> {
    using Options = pinhold_pool_options;

public:
    explicit Pool(const Domain &domain, const Options &options = sized<Options>())
        : Object(std::in_place, pinhold_pool_create, domain.raw(), &options) {}

    [[nodiscard]] Buffer get(std::size_t len) const {
        return detail::filled<Buffer>(pinhold_pool_get, raw(), len);
    }
    // The result is empty if no buffer is registered and free.
    [[nodiscard]] Buffer try_get(std::size_t len) const {
        Buffer buffer;
        pinhold_status status = pinhold_pool_try_get(raw(), len, buffer.raw());
        if (status != PINHOLD_WOULD_BLOCK) check(status);
        return buffer;
    }
    [[nodiscard]] Buffer get_aligned(std::size_t len, std::size_t align) const {
        return detail::filled<Buffer>(pinhold_pool_get_aligned, raw(), len, align);
    }
    [[nodiscard]] Buffer with_capacity(std::size_t capacity) const {
        return detail::filled<Buffer>(pinhold_pool_with_capacity, raw(), capacity);
    }
    bool has_free(std::size_t len) const {
        return detail::answer<int>(pinhold_pool_has_free, raw(), len) != 0;
    }
    std::vector<Outstanding> outstanding() const {
        std::vector<Outstanding> all;
        std::pair<std::vector<Outstanding> &, bool> call{all, false};
        auto add = [](void *context, const pinhold_outstanding *buffer) noexcept {
            auto &[list, has_failed] = *static_cast<decltype(call) *>(context);
            try {
                list.push_back(Outstanding(*buffer));
            } catch (const std::bad_alloc &) {
                has_failed = true;
            }
            return static_cast<int>(has_failed);
        };
        check(pinhold_pool_each_outstanding(raw(), add, &call));
        if (call.second) throw std::bad_alloc();
        return all;
    }
    pinhold_pool_stats stats(std::size_t len = PINHOLD_ALL_CLASSES) const {
        return detail::stats<pinhold_pool_stats>(pinhold_pool_get_stats, raw(), len);
    }
};

// Puts containers in registered memory, whose key Domain::lookup gives. The pool must outlive them.
// The resource aligns up to a page. It throws std::bad_alloc, whose cause pinhold_last_error()
// tells.
class PoolResource : public std::pmr::memory_resource {
public:
    explicit PoolResource(const Pool &pool) noexcept : pool_(pool.raw()) {}
    explicit PoolResource(const Pool &&) = delete;

private:
    void *do_allocate(std::size_t bytes, std::size_t align) override {
        constexpr std::size_t least_alignment = 64, page_aligned_from = 4096;
        if (align > least_alignment && bytes < page_aligned_from) bytes = page_aligned_from;
        void *data;
        if (pinhold_pool_alloc(pool_, bytes, &data) != PINHOLD_OK) throw std::bad_alloc();
        if (reinterpret_cast<std::uintptr_t>(data) % align == 0) return data;
        pinhold_pool_free(pool_, data);
        throw std::bad_alloc();
    }
    void do_deallocate(void *data, std::size_t, std::size_t) override {
        pinhold_pool_free(pool_, data);
    }
    bool do_is_equal(const memory_resource &other) const noexcept override {
        return this == &other;
    }

    pinhold_pool *pool_;
};

class Cache : public detail::Object<pinhold_cache, pinhold_cache_destroy> {
    using Options = pinhold_cache_options;

public:
    explicit Cache(const Domain &domain, const Options &options = sized<Options>())
        : Object(std::in_place, pinhold_cache_create, domain.raw(), &options) {}

    [[nodiscard]] Hold get(const void *start, std::size_t len,
                           std::uint32_t access = PINHOLD_LOCAL_READ) const {
        return detail::filled<Hold>(pinhold_cache_get, raw(), start, len, access);
    }
    // The hold is empty unless the request is a hit.
    [[nodiscard]] Hold try_get(const void *start, std::size_t len,
                               std::uint32_t access = PINHOLD_LOCAL_READ) const {
        Hold hold;
        pinhold_status status = pinhold_cache_try_get(raw(), start, len, access, hold.raw());
        if (status != PINHOLD_WOULD_BLOCK) check(status);
        return hold;
    }
    [[nodiscard]] std::vector<Hold> get_many(const iovec *ranges, std::size_t count,
                                             std::uint32_t access = PINHOLD_LOCAL_READ) const {
        std::vector<pinhold_hold> found(count);
        std::vector<Hold> holds(count);
        check(pinhold_cache_get_many(raw(), ranges, count, access, found.data()));
        for (std::size_t i = 0; i < count; i++) *holds[i].raw() = found[i];
        return holds;
    }
    // It is null unless requests have taken a slow path.
    const char *advice() const { return detail::answer<const char *>(pinhold_cache_advice, raw()); }
    pinhold_cache_stats stats() const {
        return detail::stats<pinhold_cache_stats>(pinhold_cache_get_stats, raw());
    }
};

class Arena : public detail::Object<pinhold_arena, pinhold_arena_destroy> {
    using Options = pinhold_arena_options;
    using Object::Object;

public:
    static Arena open(const char *name, const Options &options = sized<Options>()) {
        return Arena(std::in_place, pinhold_arena_open, name, &options);
    }
    static Arena open_fd(int fd, const Options &options = sized<Options>()) {
        return Arena(std::in_place, pinhold_arena_open_fd, fd, &options);
    }

    [[nodiscard]] Block alloc(std::size_t len, std::size_t align = 0) const {
        return detail::filled<Block>(pinhold_arena_alloc, raw(), len, align);
    }
    [[nodiscard]] Block claim(const pinhold_handle &handle) const {
        return detail::filled<Block>(pinhold_arena_claim, raw(), &handle);
    }
    [[nodiscard]] View view(const pinhold_handle &handle) const {
        return detail::filled<View>(pinhold_arena_view, raw(), &handle);
    }
    void put(std::string_view key, const void *value, std::size_t len) const {
        check(pinhold_arena_put(raw(), key.data(), key.size(), value, len, 0));
    }
    // The view is empty if the key has no value.
    [[nodiscard]] View get(std::string_view key) const {
        View found;
        pinhold_status status = pinhold_arena_get(raw(), key.data(), key.size(), found.raw());
        if (status != PINHOLD_NOT_FOUND) check(status);
        return found;
    }
    // `make()` returns a Block, which becomes the value with no copy, or else a container to copy,
    // such as a std::vector. What it throws reaches the caller. See pinhold_arena_get_or_put.
    template <class Make>
    [[nodiscard]] View get_or_put(std::string_view key, Make &&make) const {
        struct Call {
            const Arena &arena;
            Make &make;
            std::exception_ptr thrown;
        } call{*this, make, nullptr};
        auto fill = [](void *context, pinhold_block *value) -> pinhold_status {
            auto &[arena, function, thrown] = *static_cast<Call *>(context);
            try {
                *value = std::exchange(*arena.block_of(function()).raw(), pinhold_block{});
                return PINHOLD_OK;
            } catch (...) {
                thrown = std::current_exception();
                return PINHOLD_INTERNAL;
            }
        };
        View view;
        pinhold_status status =
            pinhold_arena_get_or_put(raw(), key.data(), key.size(), fill, &call, view.raw());
        if (call.thrown) std::rethrow_exception(call.thrown);
        check(status);
        return view;
    }
    // `keys` is a range of what converts to std::string_view. A view is empty as that of get is.
    template <class Keys = std::initializer_list<std::string_view>>
    [[nodiscard]] std::vector<View> get_many(const Keys &keys) const {
        // A range may make its keys on the fly, so they are copied.
        std::vector<char> bytes;
        std::vector<std::size_t> lens;
        for (const auto &each : keys) {
            std::string_view key(each);
            bytes.insert(bytes.end(), key.begin(), key.end());
            lens.push_back(key.size());
        }
        std::vector<const void *> starts(lens.size());
        for (std::size_t i = 0, at = 0; i < lens.size(); at += lens[i++])
            starts[i] = bytes.data() + at;
        std::vector<pinhold_view> found(lens.size());
        std::vector<View> views(lens.size());
        check(pinhold_arena_get_many(raw(), starts.data(), lens.data(), lens.size(), found.data()));
        for (std::size_t i = 0; i < views.size(); i++) *views[i].raw() = found[i];
        return views;
    }
    pinhold_arena_stats stats() const {
        return detail::stats<pinhold_arena_stats>(pinhold_arena_get_stats, raw());
    }
    pinhold_arena_counters counters() const {
        return detail::stats<pinhold_arena_counters>(pinhold_arena_get_counters, raw());
    }
    void flush() const { check(pinhold_arena_flush(raw())); }
    void compact() const { check(pinhold_arena_compact(raw())); }
    pinhold_disk_stats disk_stats() const {
        return detail::stats<pinhold_disk_stats>(pinhold_arena_get_disk_stats, raw());
    }

private:
    static Block block_of(Block block) { return block; }
    template <class Container>
    Block block_of(const Container &items) const {
        static_assert(std::is_trivially_copyable_v<std::decay_t<decltype(*std::data(items))>>);
        Block block = alloc(std::size(items) * sizeof *std::data(items));
        if (block->len != 0) std::memcpy(block->data, std::data(items), block->len);
        return block;
    }
};

class Attachment : public detail::Object<pinhold_attachment, pinhold_attachment_destroy> {
public:
    Attachment(const Arena &arena, const Domain &domain, std::uint32_t access = PINHOLD_LOCAL_WRITE)
        : Object(std::in_place, pinhold_arena_attach, arena.raw(), domain.raw(), access) {}

    [[nodiscard]] DeviceBytes hold(const void *start, std::size_t len) const {
        return detail::filled<DeviceBytes>(pinhold_attachment_hold, raw(), start, len);
    }
};

[[nodiscard]] inline pinhold_handle export_block(Block block) {
    pinhold_handle handle;
    check(pinhold_block_export(block.raw(), &handle));
    return handle;
}

}  // namespace pinhold

#endif

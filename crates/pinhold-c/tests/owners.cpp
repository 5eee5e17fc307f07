// The C++ header.
#include <pinhold.hpp>
#include <pthread.h>
#include <type_traits>
#include <vector>

#include "check.h"

using namespace pinhold;

static void owners_end_what_they_own_once() {
    Domain domain = Domain::mlock();
    Pool pool(domain);
    CHECK(!pool.try_get(100));
    Buffer first = pool.get(100), second = pool.get(200);
    CHECK(first->len == 100 && pool.stats().used == 2);
    first = std::move(second);
    CHECK(first->len == 200 && !second && pool.stats().used == 1);
    first.reset();
    CHECK(!first && pool.stats().used == 0);

    Cache cache(domain);
    // Far apart, since a cached region has whole pages and would answer for a neighbour too.
    std::vector<char> memory(256 * KIB);
    char *bytes = memory.data(), *more = bytes + 192 * KIB;
    {
        TrackedRange range = track(bytes, 64 * KIB);
        Registration registration(domain, more, 100);
        Hold hold = cache.get(bytes, 100), again = cache.get(bytes, 100);
        CHECK(hold->key == again->key && cache.stats().tracked_hits == 1);
        CHECK(domain.lookup(more, 100)->key->len == 100);
    }
    CHECK(!domain.lookup(more, 100) && !domain.lookup(bytes, 100));
}

static void failures_are_thrown() {
    auto options = sized<pinhold_domain_options>();
    options.budget = 1;
    try {
        Domain::mlock(options);
    } catch (const Error &error) {
        CHECK(error.status() == PINHOLD_INVALID_INPUT && strstr(error.what(), "budget"));
        return;
    }
    CHECK(!"it was thrown");
}

static_assert(!std::is_constructible_v<PoolResource, Pool>, "the pool would end first");

static void containers_live_in_a_pool() {
    auto options = sized<pinhold_domain_options>();
    options.budget = 4 * MIB;
    Domain domain = Domain::mlock(options);
    Pool pool(domain);
    PoolResource resource(pool);
    {
        std::pmr::vector<int> numbers(&resource);
        for (int i = 0; i < 10000; i++) numbers.push_back(i);
        CHECK(domain.lookup(numbers.data(), 10000 * sizeof(int)) && pool.stats().used == 1);
        void *aligned[] = {resource.allocate(1, 2048), resource.allocate(1, 2048)};
        for (void *data : aligned) {
            CHECK(reinterpret_cast<uintptr_t>(data) % 2048 == 0);
            resource.deallocate(data, 1, 2048);
        }
        try {
            numbers.reserve(8 * MIB);
        } catch (const std::bad_alloc &) {
            numbers.push_back(-1);
        }
        CHECK(numbers[9999] == 9999 && numbers.back() == -1);
    }
    CHECK(pool.stats().used == 0);
}

static void blocks_and_values_pass_through_an_arena() {
    auto options = sized<pinhold_arena_options>();
    options.size = 2 * MIB;
    Arena arena = Arena::open(nullptr, options);
    Block block = arena.alloc(6);
    strcpy(static_cast<char *>(block->data), "batch");
    block = arena.claim(export_block(std::move(block)));
    CHECK(!arena.get("key"));
    arena.put("key", block->data, block->len);
    CHECK(!strcmp(static_cast<const char *>(arena.get("key")->data), "batch"));
    CHECK(arena.stats().keys == 1 && arena.counters().keys == 1);
    auto views = arena.get_many({"none", "key", ""});
    CHECK(views.size() == 3 && !views[0] && views[1]->len == 6 && !views[2]);
    Block value = arena.alloc(1);
    pinhold::check(pinhold_arena_publish(arena.raw(), "raw", 3, value.raw(), 0));
    CHECK(!value && arena.get("raw"));
    CHECK(Attachment(arena, Domain::mlock()).hold(block->data, block->len)->data == block->data);
}

static void a_missing_value_is_made_or_its_exception_thrown() {
    auto options = sized<pinhold_arena_options>();
    options.size = 2 * MIB;
    Arena arena = Arena::open(nullptr, options);
    try {
        CHECK(!arena.get_or_put("floats", []() -> Block { throw 7; }) && false);
    } catch (int thrown) {
        CHECK(thrown == 7);
    }
    auto floats = arena.get_or_put("floats", [] { return std::vector<float>{1, 2, 3}; });
    CHECK(floats->len == 12 && static_cast<const float *>(floats->data)[2] == 3);
    CHECK(arena.get_or_put("floats", [&] { return arena.alloc(5); })->data == floats->data);
    CHECK(arena.get_or_put("block", [&] { return arena.alloc(5); })->len == 5);
}

static void a_message_is_built_cut_and_kept_in_flight() {
    auto fixed = sized<pinhold_domain_options>();
    fixed.budget = 4 * MIB;
    Domain locked = Domain::mlock(), domain = Domain::several({locked.raw(), locked.raw()}, fixed);
    Pool pool(domain);
    CHECK(!pool.has_free(100) && std::uintptr_t(pool.get_aligned(1, 512)->data) % 512 == 0);
    Buffer buffer = pool.with_capacity(100);
    append(buffer, "headbody", 8);
    CHECK(member_key(buffer->key, 1)->start == buffer->key->start);
    CHECK(domain.cost(buffer->data, 1) == 2 * locked.cost(buffer->data, 1));
    Slice body = cut(freeze(std::move(buffer)), 4, 4);
    CHECK(!buffer && !memcmp(body->data, "body", 4));
    auto segments = domain.segments(body->data, body->len, PINHOLD_LOCAL_READ, 3);
    CHECK(segments.size() == 2 && segments[1]->len == 1 && *(char *)segments[1]->data == 'y');
    std::uint64_t token = in_flight(body);
    body.reset();
    CHECK(pool.stats().used == 1);
    complete(token);
    CHECK(pool.stats().used == 0);
}

static void a_scatter_list_gets_a_hold_for_each_range() {
    Cache cache(Domain::mlock());
    std::vector<char> memory(MIB);
    TrackedRange tracked = track(memory.data(), MIB);
    iovec ranges[] = {{&memory[0], 10}, {&memory[MIB / 2], 10}};
    CHECK(!cache.try_get(&memory[MIB / 2], 10));
    std::vector<Hold> holds = cache.get_many(ranges, 2);
    CHECK(holds[1]->key == cache.try_get(&memory[MIB / 2], 10)->key && !cache.advice());
}

static void a_pool_lists_what_is_out() {
    auto options = sized<pinhold_pool_options>();
    options.flags = PINHOLD_POOL_CHECKED;
    Pool pool(Domain::mlock(), options);
    CHECK(pool.outstanding().empty() && !pthread_setname_np(pthread_self(), "taker"));
    Buffer buffer = pool.get(100);
    Outstanding out = pool.outstanding().at(0);
    CHECK(out.data() == buffer->data && out.capacity() == 512 && !out.is_temporary());
    CHECK(out.thread_name() == "taker" && pid_t(out.thread_id()) == getpid() && out.age_ns() > 0);
}

int main() {
    static const test_case cases[] = {
        CASE(owners_end_what_they_own_once),
        CASE(failures_are_thrown),
        CASE(a_pool_lists_what_is_out),
        CASE(containers_live_in_a_pool),
        CASE(blocks_and_values_pass_through_an_arena),
        CASE(a_missing_value_is_made_or_its_exception_thrown),
        CASE(a_message_is_built_cut_and_kept_in_flight),
        CASE(a_scatter_list_gets_a_hold_for_each_range),
    };
    return run_cases(cases, COUNT(cases));
}

// Runs a grid one block at a time, each thread a fiber. Kernels are compiled with g++'s
// sanitizers but linked to the hooks below, which thus observe every load and store.
#include <ucontext.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>

#include "races.h"

#define CALL_SITE __builtin_return_address(0)

struct Index { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

struct AddressRange { uintptr_t begin, end; };

// Mirrored in kernel.py.
struct Launch {
    void (*run)(void**);
    void** arguments;
    const AddressRange* allocations;
    AddressRange constants, shared;
    unsigned allocation_count, blocks, threads, seed, poison;
    void* fault_site;
    char fault[256];
};

namespace {

using Bits = unsigned long long;
using Context = void* [5];
// Not a power of two, or the tops of all stacks would compete for the same cache sets.
constexpr size_t STACK_SIZE = 128 * 1024 + 320;

struct Fiber { Context start, resume; void* waiting_at; };
struct Barrier { unsigned arrived, time; };
struct Warp {
    Barrier barrier;
    unsigned round;
    Bits values[2][WARP_SIZE];  // Two, so a fast lane cannot overwrite what a slow one will read.
};
struct Region {
    AddressRange span;
    ShadowMemory history;
};

Launch* launch;
Context host;
Fiber fibers[MAX_THREADS];
alignas(64) char stacks[MAX_THREADS][STACK_SIZE];
Warp warps[MAX_THREADS / WARP_SIZE];
Barrier block_barrier;
void* block_barrier_site;
std::vector<unsigned> ready;
std::vector<Region> allocations;
Region shared;
unsigned now;
std::minstd_rand generator;

// Unlike swapcontext, the builtin jumps make no system call. They must be in separate functions.
[[noreturn, gnu::noipa]] void jump(Context to) { __builtin_longjmp(to, 1); }
[[gnu::noipa]] void switch_context(Context from, Context to) {
    if (!__builtin_setjmp(from)) jump(to);
}

[[noreturn, gnu::format(printf, 2, 3)]] void fail(void* site, const char* format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(launch->fault, sizeof launch->fault, format, values);
    va_end(values);
    launch->fault_site = site;
    jump(host);
}

// Picks among the threads most recently made ready, so that one warp can run far ahead.
void run_next(Context from) {
    if (ready.empty()) return switch_context(from, host);
    size_t choice = generator() % WARP_SIZE;
    if (choice < ready.size()) std::swap(ready.back(), ready[ready.size() - 1 - choice]);
    threadIdx.x = ready.back();
    ready.pop_back();
    switch_context(from, fibers[threadIdx.x].resume);
}

// Lets another thread win a compare-and-swap, or set a flag that this one is polling.
void yield_randomly() {
    if (ready.empty() || generator() % 4) return;
    ready.push_back(threadIdx.x);
    std::swap(ready.back(), ready[generator() % ready.size()]);
    run_next(fibers[threadIdx.x].resume);
}

// Returns true in the last thread to arrive, which is also the first to resume.
bool wait_at(void* site, Barrier& barrier, unsigned first, unsigned count) {
    Fiber& self = fibers[threadIdx.x];
    if (++barrier.arrived < count) {
        self.waiting_at = site;
        run_next(self.resume);
        self.waiting_at = nullptr;
        return false;
    }
    barrier.arrived = 0;
    for (unsigned thread = first; thread < first + count; ++thread)
        if (thread != threadIdx.x) ready.push_back(thread);
    return true;
}

Warp& get_warp() { return warps[threadIdx.x / WARP_SIZE]; }

bool wait_for_warp(void* site, unsigned mask) {
    if (mask != ~0u) fail(site, "only the full warp mask is supported");
    return wait_at(site, get_warp().barrier, threadIdx.x / WARP_SIZE * WARP_SIZE, WARP_SIZE);
}

// CUDA does not promise that a shuffle or a vote orders memory, so the clock does not advance.
const Bits* exchange(void* site, unsigned mask, Bits value) {
    Warp& warp = get_warp();
    Bits* values = warp.values[warp.round % 2];
    values[threadIdx.x % WARP_SIZE] = value;
    if (wait_for_warp(site, mask)) ++warp.round;
    return values;
}

// A fiber parks in a frame of its own that nothing overwrites, so each block can restart it.
void park_fiber() {
    if (!__builtin_setjmp(fibers[threadIdx.x].start)) jump(host);
    launch->run(launch->arguments);
    run_next(fibers[threadIdx.x].resume);
    abort();
}

[[gnu::constructor]] void create_fibers() {
    for (threadIdx.x = 0; threadIdx.x < MAX_THREADS; ++threadIdx.x) {
        ucontext_t context;
        getcontext(&context);
        context.uc_stack = {stacks[threadIdx.x], 0, STACK_SIZE};
        context.uc_link = nullptr;
        makecontext(&context, park_fiber, 0);
        if (!__builtin_setjmp(host)) setcontext(&context);
    }
}

std::vector<unsigned> draw_permutation(unsigned count) {
    std::vector<unsigned> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), generator);
    return order;
}

void run_block() {
    shared = {launch->shared, {}};
    memset((void*)shared.span.begin, launch->poison, shared.span.end - shared.span.begin);
    block_barrier = {};
    for (Warp& warp : warps) warp.barrier = {};
    ready = draw_permutation(blockDim.x);
    for (unsigned thread : ready) {
        memcpy(fibers[thread].resume, fibers[thread].start, sizeof(Context));
        fibers[thread].waiting_at = nullptr;
    }
    run_next(host);
    for (unsigned thread = 0; thread < blockDim.x && !*launch->fault; ++thread) {
        if (!fibers[thread].waiting_at) continue;
        threadIdx.x = thread;
        launch->fault_site = fibers[thread].waiting_at;
        strcpy(launch->fault, "deadlock: not every thread reaches this barrier or warp operation");
    }
}

bool contains(AddressRange span, uintptr_t address, size_t size) {
    return address >= span.begin && address < span.end && size <= span.end - address;
}

Region* find_region(uintptr_t address, size_t size) {
    if (contains(shared.span, address, size)) return &shared;
    auto next = std::partition_point(allocations.begin(), allocations.end(),
                                     [&](Region& region) { return region.span.begin <= address; });
    return next != allocations.begin() && contains(next[-1].span, address, size) ? &next[-1] : 0;
}

void check_access(void* site, const void* pointer, size_t size, Access access) {
    uintptr_t address = uintptr_t(pointer), stack = uintptr_t(stacks[threadIdx.x]);
    if (size == 0 || contains({stack, stack + STACK_SIZE}, address, size)) return;
    if (access == READ && contains(launch->constants, address, size)) return;
    Region* region = find_region(address, size);
    if (!region)
        fail(site, "out-of-bounds %s of %zu bytes at %p", ACCESS_NAMES[access], size, pointer);
    if (access >= ATOMIC_READ) {
        if (address % size) fail(site, "misaligned %s at %p", ACCESS_NAMES[access], pointer);
        yield_randomly();
    }
    ThreadClock clock{blockIdx.x * MAX_THREADS + threadIdx.x, now, get_warp().barrier.time,
                      block_barrier.time};
    auto [begin, end] = region->span;
    Race race = region->history.record(end - begin, address - begin, size, access, clock);
    if (race.stamp)
        fail(site, "data race on byte %zu of %s memory: this %s and a %s by block %u, thread %u%s",
             address - begin, region == &shared ? "shared" : "global", ACCESS_NAMES[access],
             ACCESS_NAMES[race.access], race.stamp->thread / MAX_THREADS,
             race.stamp->thread % MAX_THREADS, race.stamp->scope ? " and others" : "");
}

}  // namespace

extern "C" void emulator_launch(Launch* request) {
    launch = request;
    generator.seed(launch->seed);
    gridDim.x = launch->blocks;
    blockDim.x = launch->threads;
    now = 1;
    for (unsigned i = 0; i < launch->allocation_count; ++i)
        allocations.push_back({launch->allocations[i], {}});
    for (unsigned block : draw_permutation(gridDim.x)) {
        blockIdx.x = block;
        run_block();
        if (*launch->fault) break;
    }
    allocations.clear();
}

void __syncthreads() {
    if (block_barrier.arrived && block_barrier_site != CALL_SITE)
        fail(CALL_SITE, "threads of one block wait at different barriers");
    block_barrier_site = CALL_SITE;
    if (wait_at(CALL_SITE, block_barrier, 0, blockDim.x)) block_barrier.time = ++now;
}

void __syncwarp(unsigned mask) {
    if (wait_for_warp(CALL_SITE, mask)) get_warp().barrier.time = ++now;
}

unsigned __ballot_sync(unsigned mask, int predicate) {
    const Bits* votes = exchange(CALL_SITE, mask, predicate != 0);
    unsigned ballot = 0;
    for (unsigned lane = 0; lane < WARP_SIZE; ++lane) ballot |= votes[lane] << lane;
    return ballot;
}

namespace emulator {
Bits shuffle(unsigned mask, Bits value, unsigned source_lane) {
    return exchange(CALL_SITE, mask, value)[source_lane];
}

// g++ would leave some calls of its own memcpy uninstrumented.
void* copy(void* to, const void* from, size_t size) {
    check_access(CALL_SITE, from, size, READ);
    check_access(CALL_SITE, to, size, WRITE);
    return memcpy(to, from, size);
}
}  // namespace emulator

#define ATOMIC(T, name, updated, ...) \
    T name(T* address, ##__VA_ARGS__, T value) { \
        check_access(CALL_SITE, address, sizeof(T), ATOMIC_WRITE); \
        T old = *address; \
        *address = updated; \
        return old; \
    }
#define INTEGER_ATOMICS(T) \
    ATOMIC(T, atomicAdd, old + value) \
    ATOMIC(T, atomicMin, std::min(old, value)) \
    ATOMIC(T, atomicMax, std::max(old, value)) \
    ATOMIC(T, atomicOr, old | value) \
    ATOMIC(T, atomicCAS, old == expected ? value : old, T expected)
INTEGER_ATOMICS(unsigned) INTEGER_ATOMICS(Bits) ATOMIC(double, atomicAdd, old + value)

#define ACCESS_HOOKS(size) \
    void __tsan_read##size(void* ptr) { check_access(CALL_SITE, ptr, size, READ); } \
    void __tsan_write##size(void* ptr) { check_access(CALL_SITE, ptr, size, WRITE); } \
    void __tsan_volatile_read##size(void* p) { check_access(CALL_SITE, p, size, ATOMIC_READ); } \
    void __tsan_volatile_write##size(void* p) { check_access(CALL_SITE, p, size, ATOMIC_WRITE); }
#define FAULT_HOOK(name, message) void __ubsan_handle_##name() { fail(CALL_SITE, message); }

extern "C" {
void __tsan_init() {}
ACCESS_HOOKS(1) ACCESS_HOOKS(2) ACCESS_HOOKS(4) ACCESS_HOOKS(8) ACCESS_HOOKS(16)
void __tsan_read_range(void* ptr, size_t size) { check_access(CALL_SITE, ptr, size, READ); }
void __tsan_write_range(void* ptr, size_t size) { check_access(CALL_SITE, ptr, size, WRITE); }
FAULT_HOOK(type_mismatch_v1, "misaligned load or store")
FAULT_HOOK(out_of_bounds, "out-of-bounds index into a fixed-size array")
// A CPU and a GPU give different results for these.
FAULT_HOOK(divrem_overflow, "integer division by zero")
FAULT_HOOK(shift_out_of_bounds, "shift count is negative or not below the operand's width")
FAULT_HOOK(float_cast_overflow, "floating-point value does not fit the integer type")
}

// What the kernels use of CUDA C++, for a processor. A block's threads are coroutines, and blocks run one after another.
#include <immintrin.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <utility>

#define __CUDA_ARCH__ 700
#define __CUDA_ARCH_LIST__ 700
#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __noinline__
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))

// Aligned as on a card, so that the sanitizer refuses a load that a card would.
struct alignas(4) char4 { signed char x, y, z, w; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
static struct { unsigned x, y, z; } threadIdx, blockIdx, blockDim, gridDim;

inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
template <class A, class B> auto min(A a, B b) { return a < b ? +a : +b; }
template <class A, class B> auto max(A a, B b) { return a > b ? +a : +b; }
template <class T> T __ldg(const T* at) { return *at; }
inline unsigned __popc(unsigned x) { return __builtin_popcount(x); }
inline unsigned atomicAdd(unsigned* at, unsigned value) { return std::exchange(*at, *at + value); }

inline unsigned __brev(unsigned x) {
    unsigned reversed = 0;
    for (int bit = 0; bit < 32; bit++) reversed |= (x >> bit & 1) << (31 - bit);
    return reversed;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
    unsigned long bytes = (unsigned long)high << 32 | low;
    unsigned picked = 0;
    for (int at = 0; at < 4; at++) picked |= (bytes >> 8 * (picks >> 4 * at & 7) & 255) << 8 * at;
    return picked;
}

namespace imitation {

enum State { READY, SHUFFLING, AT_BARRIER, DONE };
struct Thread { void* stack; State state; unsigned mask, source, value; };

constexpr int MOST_THREADS = 1024, STACK_BYTES = 32 << 10;
static Thread threads[MOST_THREADS];
alignas(16) static char stacks[MOST_THREADS][STACK_BYTES + 64];
static void *scheduler, **arguments;
static void (*kernel)();

// swapcontext makes a system call, which would take nearly all the time.
extern "C" __attribute__((visibility("hidden"))) void switch_stacks(void** from, void* to);
asm(".text; .hidden switch_stacks; switch_stacks:"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi); mov %rsi, %rsp;"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; pop %rax; jmp *%rax");

[[noreturn]] inline void fail(const char* cause) {
    fprintf(stderr, "the imitated card: %s\n", cause);
    abort();
}

inline unsigned wait(State state, unsigned value, unsigned mask = 0, unsigned source = 0) {
    Thread& own = threads[threadIdx.x];
    own = {nullptr, state, mask, source, value};
    switch_stacks(&own.stack, scheduler);
    return own.value;
}

static void run_thread() {
    kernel();
    wait(DONE, 0);
}

// Lets go each set of lanes that has met at a shuffle.
inline bool shuffle(Thread* warp, unsigned lanes) {
    bool any = false;
    for (unsigned first = 0; first < lanes; first++) {
        if (warp[first].state != SHUFFLING) continue;
        unsigned mask = warp[first].mask, met = 0, missing = 0, values[32];
        for (unsigned lane = 0; lane < lanes; lane++) {
            if (!(mask >> lane & 1) || warp[lane].state == DONE) continue;
            (warp[lane].state == SHUFFLING && warp[lane].mask == mask ? met : missing) |= 1u << lane;
            values[lane] = warp[lane].value;
        }
        if (missing) continue;
        for (unsigned lane = 0; lane < lanes; lane++) {
            if (!(met >> lane & 1)) continue;
            warp[lane].value = met >> warp[lane].source & 1 ? values[warp[lane].source] : ~0u;
            warp[lane].state = READY;
        }
        any = true;
    }
    return any;
}

// Each warp runs as far as it can before the next starts. `is_reversed` turns that order round, which shows a missing barrier.
inline void run_block(bool is_reversed) {
    unsigned count = blockDim.x, warps = (count + 31) / 32;
    for (unsigned at = 0; at < count; at++) {
        void** top = (void**)(stacks[at] + STACK_BYTES) - 2;
        *top = (void*)run_thread;
        threads[at] = {top - 6, READY};
    }
    for (bool is_live = true; is_live;) {
        for (unsigned turn = 0; turn < warps; turn++) {
            unsigned first = 32 * (is_reversed ? warps - 1 - turn : turn), lanes = min(32u, count - first);
            do {
                for (threadIdx.x = first; threadIdx.x < first + lanes; threadIdx.x++)
                    if (threads[threadIdx.x].state == READY) switch_stacks(&scheduler, threads[threadIdx.x].stack);
            } while (shuffle(threads + first, lanes));
        }
        unsigned any = 0;
        is_live = false;
        for (unsigned at = 0; at < count; at++) {
            if (threads[at].state == SHUFFLING) fail("a shuffle waits for a lane that is at a barrier");
            if (threads[at].state == AT_BARRIER) any |= threads[at].value, is_live = true;
        }
        for (unsigned at = 0; at < count; at++)
            if (threads[at].state == AT_BARRIER) threads[at].state = READY, threads[at].value = any;
    }
}

template <class T> T argument(size_t at) {
    T value;
    memcpy(&value, arguments[at], sizeof value);
    return value;
}

template <class... A, size_t... AT> void call(void (*function)(A...), std::index_sequence<AT...>) { function(argument<A>(AT)...); }
template <class... A> void call(void (*function)(A...)) { call(function, std::index_sequence_for<A...>()); }

template <auto KERNEL> void launch(const unsigned* grid, unsigned count, void** given) {
    static bool is_reversed;
    kernel = [] { call(KERNEL); };
    arguments = given;
    gridDim = {grid[0], grid[1], grid[2]};
    blockDim = {count, 1, 1};
    for (blockIdx.z = 0; blockIdx.z < gridDim.z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) run_block(is_reversed ^= true);
}

}  // namespace imitation

inline int __syncthreads_or(int value) { return imitation::wait(imitation::AT_BARRIER, value != 0); }
inline void __syncthreads() { __syncthreads_or(0); }

template <class T> T from_lane(unsigned mask, T value, unsigned lane) {
    if (!(mask >> threadIdx.x % 32 & 1)) imitation::fail("a lane is not in its own shuffle's mask");
    return __builtin_bit_cast(T, imitation::wait(imitation::SHUFFLING, __builtin_bit_cast(unsigned, value), mask, lane));
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, unsigned distance) {
    return from_lane(mask, value, threadIdx.x % 32 ^ distance);
}

template <class T> T __shfl_sync(unsigned mask, T value, unsigned lane) { return from_lane(mask, value, lane); }

inline unsigned __ballot_sync(unsigned mask, bool holds) {
    unsigned votes = unsigned(holds) << threadIdx.x % 32;
    for (unsigned distance = 16; distance; distance /= 2) votes |= __shfl_xor_sync(mask, votes, distance);
    return votes;
}

template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned distance) {
    unsigned lane = threadIdx.x % 32;
    return from_lane(mask, value, lane + distance < 32 ? lane + distance : lane);
}

// All but the PTX that compile.sh replaces is for newer cards.
#define asm(...) imitation::fail("a kernel reached PTX")

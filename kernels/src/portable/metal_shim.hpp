// Enough of Metal's library to run the kernels as C++ in a test. A group's threads are coroutines.

#include <ucontext.h>
#include <xmmintrin.h>

#include <bit>
#include <cstdio>
#include <vector>

namespace metal {

using uint = unsigned;

template <class T, int N> struct vec;

template <class T> struct vec<T, 2> {
    T x, y;
    vec() : x(), y() {}
    vec(T x, T y) : x(x), y(y) {}
    T operator[](uint at) const { return at == 0 ? x : y; }
};

template <class T> struct vec<T, 3> {
    T x, y, z;
};

template <class T> struct vec<T, 4> {
    T x, y, z, w;
    vec() : x(), y(), z(), w() {}
    explicit vec(T all) : x(all), y(all), z(all), w(all) {}
    vec(T x, T y, T z, T w) : x(x), y(y), z(z), w(w) {}
    vec(vec<T, 2> a, vec<T, 2> b) : x(a.x), y(a.y), z(b.x), w(b.y) {}
    template <class U> explicit vec(vec<U, 4> other) : x(other.x), y(other.y), z(other.z), w(other.w) {}
    T operator[](uint at) const { return at == 0 ? x : at == 1 ? y : at == 2 ? z : w; }
};

using uint2 = vec<uint, 2>;
using uint3 = vec<uint, 3>;
using uint4 = vec<uint, 4>;
using float2 = vec<float, 2>;
using float4 = vec<float, 4>;

#define BY_ELEMENT(op, Result) \
    template <class T> vec<Result, 4> operator op(vec<T, 4> a, vec<T, 4> b) { \
        return {a.x op b.x, a.y op b.y, a.z op b.z, a.w op b.w}; \
    }
BY_ELEMENT(+, T) BY_ELEMENT(-, T) BY_ELEMENT(*, T) BY_ELEMENT(&, T) BY_ELEMENT(|, T) BY_ELEMENT(^, T)
BY_ELEMENT(<<, T) BY_ELEMENT(==, bool)

template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return b > a ? b : a; }
inline uint4 min(uint4 a, uint4 b) { return {min(a.x, b.x), min(a.y, b.y), min(a.z, b.z), min(a.w, b.w)}; }
inline float clamp(float x, float low, float high) { return min(max(x, low), high); }
inline float sqrt(float x) { return __builtin_sqrtf(x); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

inline float4 fma(float4 a, float4 b, float4 c) {
    return {fma(a.x, b.x, c.x), fma(a.y, b.y, c.y), fma(a.z, b.z, c.z), fma(a.w, b.w, c.w)};
}

template <class T> vec<T, 4> select(vec<T, 4> a, vec<T, 4> b, vec<bool, 4> take) {
    return {take.x ? b.x : a.x, take.y ? b.y : a.y, take.z ? b.z : a.z, take.w ? b.w : a.w};
}

enum class mem_flags { mem_threadgroup };
inline ucontext_t scheduler, *running;
inline void threadgroup_barrier(mem_flags) { swapcontext(running, &scheduler); }

}  // namespace metal

template <class To, class From> To as_type(From value) { return std::bit_cast<To>(value); }

struct Place {
    metal::uint3 thread_position_in_grid, threadgroup_position_in_grid;
    unsigned thread_index_in_threadgroup;
};

struct Kernel {
    void (*call)(const Place&);
    unsigned threads;
};

std::vector<std::vector<unsigned>> slots;

// Becomes a reference of whatever type the parameter has.
struct buffer {
    unsigned slot;
    template <class T> operator T&() const { return *reinterpret_cast<T*>(slots.at(slot).data()); }
};

void run_group(const Kernel& kernel, metal::uint3 group) {
    static char stacks[256][1 << 16];
    static ucontext_t contexts[256];
    static Place places[256];
    static bool is_done[256];
    static void (*call)(const Place&);
    call = kernel.call;
    void (*start)(unsigned) = [](unsigned index) {
        call(places[index]);
        is_done[index] = true;
    };
    for (unsigned index = 0; index < kernel.threads; index++) {
        places[index] = {{group.x * kernel.threads + index, group.y, group.z}, group, index};
        is_done[index] = false;
        getcontext(&contexts[index]);
        contexts[index].uc_stack = {.ss_sp = stacks[index], .ss_size = sizeof stacks[index]};
        contexts[index].uc_link = &metal::scheduler;
        makecontext(&contexts[index], reinterpret_cast<void (*)()>(start), 1, index);
    }
    while (!is_done[0]) {
        for (unsigned index = 0; index < kernel.threads; index++) {
            if (!is_done[index]) swapcontext(&metal::scheduler, metal::running = &contexts[index]);
        }
    }
}

// Each call of the input is a kernel's number, a grid, a count of slots, and each slot's length and words.
void replay(const Kernel* kernels, const char* input_path, const char* output_path) {
    _mm_setcsr(_mm_getcsr() | 0x8040);
    FILE *input = fopen(input_path, "rb"), *output = fopen(output_path, "wb");
    for (unsigned head[5]; fread(head, 4, 5, input) == 5;) {
        slots.assign(head[4], {});
        for (auto& slot : slots) {
            unsigned words;
            fread(&words, 4, 1, input);
            slot.resize(words);
            fread(slot.data(), 4, words, input);
        }
        for (unsigned z = 0; z < head[3]; z++)
            for (unsigned y = 0; y < head[2]; y++)
                for (unsigned x = 0; x < head[1]; x++) run_group(kernels[head[0]], {x, y, z});
        for (unsigned slot = 1; slot < slots.size(); slot++) fwrite(slots[slot].data(), 4, slots[slot].size(), output);
    }
    fclose(output);
}

#define kernel
#define device
#define constant
#define thread
#define threadgroup

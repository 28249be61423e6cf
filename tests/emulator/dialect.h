// The part of CUDA C++ that the kernels use. Every kernel is compiled with this header in front,
// so it includes nothing. What is only declared here is defined in runtime.cpp.

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
// One block runs at a time, so a static is per block. `extern __shared__` fails to compile.
#define __shared__ static

using size_t = decltype(sizeof 0);

namespace emulator {

using Bits = unsigned long long;
struct Index { unsigned x; };

Bits shuffle(unsigned mask, Bits value, unsigned source_lane);
void* copy(void* to, const void* from, size_t size);

template <class To, class From> inline To bit_cast(From from) {
    To to{};
    __builtin_memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
    return to;
}

template <class T> constexpr bool is_number = false;
template <class T> constexpr char kind_of = __is_enum(T) ? 'e' : 'V';
#define EMULATOR_NUMBER(T, kind) \
    template <> constexpr bool is_number<T> = true; \
    template <> constexpr char kind_of<T> = kind;
EMULATOR_NUMBER(bool, 'u') EMULATOR_NUMBER(float, 'f') EMULATOR_NUMBER(double, 'f')
EMULATOR_NUMBER(char, 'i')
EMULATOR_NUMBER(signed char, 'i') EMULATOR_NUMBER(unsigned char, 'u')
EMULATOR_NUMBER(short, 'i') EMULATOR_NUMBER(unsigned short, 'u')
EMULATOR_NUMBER(int, 'i') EMULATOR_NUMBER(unsigned, 'u')
EMULATOR_NUMBER(long, 'i') EMULATOR_NUMBER(unsigned long, 'u')
EMULATOR_NUMBER(long long, 'i') EMULATOR_NUMBER(unsigned long long, 'u')

// `kind` is a NumPy kind, or 'e' for an enum. For a pointer it describes the element.
struct Parameter { bool is_pointer; char kind; unsigned size; };
template <class T> constexpr Parameter describe{false, kind_of<T>, sizeof(T)};
template <class T> constexpr Parameter describe<T*>{true, kind_of<T>, sizeof(T)};
template <class T> constexpr Parameter describe<const T*> = describe<T*>;
template <class T> constexpr Parameter describe<volatile T*> = describe<T*>;
template <class T> constexpr Parameter describe<const volatile T*> = describe<T*>;
template <> constexpr Parameter describe<void*>{true, 'V', 0};

struct Kernel {
    void (*run)(void** arguments);
    const Parameter* parameters;
    unsigned parameter_count, max_threads;
    char *image, *shared_begin, *shared_end;
};

// Set by the linker. The zero-initialised statics are exactly the kernel's shared memory.
extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[], __bss_start[], _end[];

template <auto kernel> struct Entry;
template <class... P, void (*kernel)(P...)> struct Entry<kernel> {
    static constexpr Parameter parameters[] = {describe<P>..., {}};

    template <int... i> __attribute__((no_sanitize("thread", "undefined")))
    static void run(void** arguments) { kernel(*static_cast<P*>(arguments[i])...); }

    static constexpr Kernel with_bounds(unsigned max_threads = 1024, unsigned = 0) {
        return {run<__integer_pack(int(sizeof...(P)))...>, parameters, sizeof...(P), max_threads,
                __ehdr_start, __bss_start, _end};
    }
};

}  // namespace emulator

// Constant as far as any one thread can tell, which also keeps their loads uninstrumented.
extern const emulator::Index threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads();
void __syncwarp(unsigned mask = ~0u);
unsigned __ballot_sync(unsigned mask, int predicate);
inline int __any_sync(unsigned mask, int predicate) { return __ballot_sync(mask, predicate) != 0; }

template <class T> inline T __shfl_sync(unsigned mask, T value, int lane) {
    using namespace emulator;
    static_assert(is_number<T>, "a shuffle moves one number");
    return bit_cast<T>(shuffle(mask, bit_cast<Bits>(value), lane & 31));
}
template <class T> inline T __shfl_up_sync(unsigned mask, T value, unsigned delta) {
    unsigned lane = threadIdx.x % 32;
    return __shfl_sync(mask, value, lane >= delta ? lane - delta : lane);
}
template <class T> inline T __shfl_down_sync(unsigned mask, T value, unsigned delta) {
    unsigned lane = threadIdx.x % 32;
    return __shfl_sync(mask, value, lane + delta < 32 ? lane + delta : lane);
}
template <class T> inline T __shfl_xor_sync(unsigned mask, T value, int lane_mask) {
    return __shfl_sync(mask, value, threadIdx.x ^ lane_mask);
}

#define EMULATOR_ATOMICS(T) \
    T atomicAdd(T*, T); T atomicMin(T*, T); T atomicMax(T*, T); T atomicOr(T*, T); \
    T atomicCAS(T*, T expected, T desired);
EMULATOR_ATOMICS(unsigned) EMULATOR_ATOMICS(unsigned long long)
double atomicAdd(double*, double);

#define memcpy emulator::copy
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return emulator::Bits(a) * b >> 32; }
inline double __longlong_as_double(long long x) { return emulator::bit_cast<double>(x); }
inline long long __double_as_longlong(double x) { return emulator::bit_cast<long long>(x); }
inline double __dadd_rn(double a, double b) { return a + b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline double log(double x) { return __builtin_log(x); }
inline double fabs(double x) { return __builtin_fabs(x); }
inline double floor(double x) { return __builtin_floor(x); }
inline double fmin(double a, double b) { return __builtin_fmin(a, b); }
inline double fmax(double a, double b) { return __builtin_fmax(a, b); }
// As in CUDA, a NaN loses to a number.
template <class A, class B> inline auto min(A a, B b) { return a < b || b != b ? +a : +b; }
template <class A, class B> inline auto max(A a, B b) { return a > b || b != b ? +a : +b; }

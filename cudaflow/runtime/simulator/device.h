// The part of CUDA C that the simulator runs. Blocks run one at a time, on one host thread.
#define __CUDA_ARCH__ 900
#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __shared__ static
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
#define asm static_assert(false, "asm"); __asm__
#define assert(condition) ((condition) ? void() : cudaflow_fault(710))
#define __trap() cudaflow_fault(719)
#define NULL nullptr

typedef unsigned long size_t;
typedef unsigned long long cudaGraphConditionalHandle;
#define CUDAFLOW_VECTORS(T, name)                                                             \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                                          \
  struct name##3 { T x, y, z; };                                                              \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; };               \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                                  \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }                          \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
CUDAFLOW_VECTORS(float, float) CUDAFLOW_VECTORS(double, double) CUDAFLOW_VECTORS(int, int)
CUDAFLOW_VECTORS(unsigned, uint) CUDAFLOW_VECTORS(unsigned char, uchar)
typedef uint3 dim3;
constexpr int warpSize = 32;

extern "C" {
extern uint3 threadIdx, blockIdx, blockDim, gridDim;
extern char cudaflow_shared[];
extern unsigned long long cudaflow_slept;
void __syncthreads();
void cudaflow_fault(int code);
void cudaGraphSetConditional(unsigned long long, unsigned int);
const char* cudaflow_symbol(void* function, const char* otherwise);
int printf(const char*, ...);
void* memcpy(void*, const void*, size_t);
void* memset(void*, int, size_t);
}
inline void __nanosleep(unsigned ns) { cudaflow_slept += ns + 1; }
inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __threadfence_system() {}
inline void cudaGridDependencySynchronize() {}
inline void cudaTriggerProgrammaticLaunchCompletion() {}
template <class T> T __ldg(const T* p) { return *p; }

#define CUDAFLOW_MATH(name)                                                          \
  template <class... A> float name##f(A... a) { return __builtin_##name##f(a...); } \
  template <class... A> auto name(A... a) { return (decltype((a + ... + 0.f)))__builtin_##name(a...); }
CUDAFLOW_MATH(sqrt) CUDAFLOW_MATH(cbrt) CUDAFLOW_MATH(exp) CUDAFLOW_MATH(exp2) CUDAFLOW_MATH(expm1)
CUDAFLOW_MATH(log) CUDAFLOW_MATH(log2) CUDAFLOW_MATH(log10) CUDAFLOW_MATH(log1p) CUDAFLOW_MATH(pow)
CUDAFLOW_MATH(sin) CUDAFLOW_MATH(cos) CUDAFLOW_MATH(tan) CUDAFLOW_MATH(tanh) CUDAFLOW_MATH(atan)
CUDAFLOW_MATH(asin) CUDAFLOW_MATH(acos) CUDAFLOW_MATH(atan2) CUDAFLOW_MATH(erf) CUDAFLOW_MATH(hypot)
CUDAFLOW_MATH(fabs) CUDAFLOW_MATH(floor) CUDAFLOW_MATH(ceil) CUDAFLOW_MATH(round) CUDAFLOW_MATH(rint)
CUDAFLOW_MATH(trunc) CUDAFLOW_MATH(fmod) CUDAFLOW_MATH(fmin) CUDAFLOW_MATH(fmax) CUDAFLOW_MATH(fma)
CUDAFLOW_MATH(copysign)
#define __expf expf
#define __logf logf
#define isnan __builtin_isnan
#define isinf __builtin_isinf
#define isfinite __builtin_isfinite
#define __popc __builtin_popcount
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
template <class A, class B> auto min(A a, B b) { return a < b || b != b ? a : b; }
template <class A, class B> auto max(A a, B b) { return a > b || b != b ? a : b; }
template <class T> T abs(T x) { return x < 0 ? -x : x; }

#define CUDAFLOW_ATOMIC(name, result) \
  template <class T, class V> T atomic##name(T* p, V value) { T old = *p, v = value; *p = result; return old; }
CUDAFLOW_ATOMIC(Add, old + v) CUDAFLOW_ATOMIC(Sub, old - v) CUDAFLOW_ATOMIC(Exch, v)
CUDAFLOW_ATOMIC(Min, min(old, v)) CUDAFLOW_ATOMIC(Max, max(old, v)) CUDAFLOW_ATOMIC(And, old & v)
CUDAFLOW_ATOMIC(Or, old | v) CUDAFLOW_ATOMIC(Xor, old ^ v) CUDAFLOW_ATOMIC(Inc, old >= v ? 0 : old + 1)
template <class T, class C, class V> T atomicCAS(T* p, C expected, V v) {
  return atomicExch(p, *p == T(expected) ? T(v) : *p);
}

// How the simulator finds a kernel, and calls it with packed arguments.
namespace std { struct type_info { virtual ~type_info(); const char* name; }; }
struct cudaflow_entry { const char* name; void (*run)(const char*); long count; const long* sizes; };
template <class... A> struct cudaflow_call {  // Braces evaluate the arguments in order.
  cudaflow_call(void (*kernel)(A...), A... a) { kernel(a...); }
};
template <class A> struct cudaflow_argument {
  static constexpr long size = sizeof(A);
  static A unpack(const char*& packed) {
    alignas(A) char aligned[size];
    return *(A*)memcpy(aligned, (packed += size) - size, size);
  }
};
template <class A> struct cudaflow_argument<A&> : cudaflow_argument<A*> {  // Passed as an address.
  static A& unpack(const char*& packed) { return *cudaflow_argument<A*>::unpack(packed); }
};
template <class A> struct cudaflow_argument<A&&> {
  static_assert(!sizeof(A*), "a __global__ function cannot have a parameter with rvalue reference type");
};
template <auto cudaflow_kernel> struct cudaflow_tag {
  template <class... A> static cudaflow_entry cudaflow_make(void (*)(A...)) {
    static const long sizes[] = {cudaflow_argument<A>::size..., 0};
    auto run = [](const char* packed) {
      cudaflow_call<A...>{cudaflow_kernel, cudaflow_argument<A>::unpack(packed)...};
    };
    return {cudaflow_symbol((void*)cudaflow_kernel, typeid(cudaflow_tag).name), run, sizeof...(A), sizes};
  }
};
template <auto cudaflow_kernel> cudaflow_entry cudaflow_enter() {
  return cudaflow_tag<cudaflow_kernel>::cudaflow_make(cudaflow_kernel);
}

// The kernels behind wide fills, delays, profiles and the conditional blocks.

template <class Word, int Count> struct Element { Word words[Count]; };

template <class Word, int Count>
__global__ void cudaflow_fill(void* memory, unsigned long long size, Element<Word, Count> value) {
  unsigned long long step = 1ull * gridDim.x * blockDim.x;
  for (unsigned long long i = 1ull * blockIdx.x * blockDim.x + threadIdx.x; i < size; i += step)
    static_cast<Element<Word, Count>*>(memory)[i] = value;
}

__device__ inline unsigned long long nanoseconds() {
  unsigned long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

template <class Nanoseconds> __global__ void cudaflow_stamp(Nanoseconds* now) { *now = nanoseconds(); }

template <class Nanoseconds> __global__ void cudaflow_delay(Nanoseconds duration) {
  for (Nanoseconds start = nanoseconds(), spent = 0; spent < duration;) {
#if __CUDA_ARCH__ >= 700
    Nanoseconds half = (duration - spent) / 2;  // A sleep may last twice what was asked.
    __nanosleep(half < 1000000 ? half : 1000000);
#endif
    spent = nanoseconds() - start;
  }
}

extern "C" __device__ void cudaGraphSetConditional(unsigned long long, unsigned int);

// With no cases the value is a flag. Otherwise it is an index, and one out of range runs nothing.
template <class T>
__global__ void cudaflow_set_condition(unsigned long long handle, const void* value, unsigned cases) {
  T found = *static_cast<const T*>(value);
  unsigned long long index = static_cast<long long>(found);
  cudaGraphSetConditional(handle, cases ? (index < cases ? index : cases) : found != 0);
}

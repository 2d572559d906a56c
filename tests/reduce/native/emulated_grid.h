// Compiles the .cu file, unchanged, for the host, and runs its threads one after another.
// That is a legal schedule, since the kernel has no shared memory and no barriers.
#pragma once

#include <cstring>

#define __global__
#define __device__
#define __forceinline__ inline

struct Dimension {
  unsigned x;
};
static thread_local Dimension gridDim, blockDim, blockIdx, threadIdx;

inline unsigned __float_as_uint(float value) {
  unsigned bits;
  std::memcpy(&bits, &value, sizeof(bits));
  return bits;
}

inline float __uint_as_float(unsigned bits) {
  float value;
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

#include "weighted_sum.cu"

using Kernel = void (*)(const void* argument);

template <class Accumulator, void kernel(Arguments<Accumulator>)>
void call_with_copy(const void* argument) {
  Arguments<Accumulator> copy;
  std::memcpy(&copy, argument, sizeof(copy));
  kernel(copy);
}

struct NamedKernel {
  const char* name;
  Kernel kernel;
};

// In the order of the dtypes' codes.
static NamedKernel kernels[] = {
    {"weighted_sum_float32", call_with_copy<float, weighted_sum_float32>},
    {"weighted_sum_float16", call_with_copy<float, weighted_sum_float16>},
    {"weighted_sum_bfloat16", call_with_copy<float, weighted_sum_bfloat16>},
    {"weighted_sum_float64", call_with_copy<double, weighted_sum_float64>},
};

inline void run_block(Kernel kernel, unsigned block, unsigned blocks, unsigned threads,
                      const void* argument) {
  gridDim.x = blocks;
  blockDim.x = threads;
  blockIdx.x = block;
  for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) kernel(argument);
}

// Last block first, so that nothing can lean on the order.
inline void run_grid(Kernel kernel, unsigned blocks, unsigned threads, const void* argument) {
  for (unsigned block = blocks; block-- > 0;) run_block(kernel, block, blocks, threads, argument);
}

// What the entry point hands to the loop of one instruction set.
#pragma once

#include <cstdint>

#include "weighted_sum.h"

#if defined(__x86_64__) && defined(__GNUC__)
#define BALANCEDP_X86 1
#endif

namespace balancedp {

struct Job {
  char* out;
  const char* sources[kMaxSources];
  double weights[kMaxSources];
  int count;
  Dtype dtype;
};

// Each sums the elements from `begin` up to `end`.
void sum_portable(const Job& job, int64_t begin, int64_t end);
void sum_avx2(const Job& job, int64_t begin, int64_t end);
void sum_avx512(const Job& job, int64_t begin, int64_t end);

}  // namespace balancedp

// The entry point: checks a call, picks the instruction set's loop, and shares out the slices.
#include "weighted_sum.h"

#include <exception>
#include <thread>
#include <vector>

#include "job.h"

#ifdef BALANCEDP_X86
#include <cpuid.h>
#endif

using namespace balancedp;

namespace {

using Loop = void (*)(const Job&, int64_t, int64_t);

// Slices are whole blocks of every loop, so only the last one has a tail.
constexpr int64_t kSliceMultiple = 64;

InstructionSet detect_instruction_set() {
#ifdef BALANCEDP_X86
  // The builtin also checks that the system saves the wide registers. Older compilers' builtins
  // do not know F16C.
  __builtin_cpu_init();
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (f16c && __builtin_cpu_supports("avx2")) {
    return __builtin_cpu_supports("avx512f") ? kAvx512 : kAvx2;
  }
#endif
  return kPortable;
}

Loop loop_for([[maybe_unused]] int instruction_set) {
#ifdef BALANCEDP_X86
  if (instruction_set == kAvx512) return sum_avx512;
  if (instruction_set == kAvx2) return sum_avx2;
#endif
  return sum_portable;
}

// Threads last for one call. They inherit the caller's cores, and no pool is left to break a fork.
void run_in_slices(Loop loop, const Job& job, int64_t length, int threads) {
  const int64_t slice = (length / threads / kSliceMultiple + 1) * kSliceMultiple;
  std::vector<std::thread> helpers;
  int64_t begin = 0;
  try {
    for (; length - begin > slice; begin += slice) {
      helpers.emplace_back([loop, &job, begin, slice] { loop(job, begin, begin + slice); });
    }
  } catch (const std::exception&) {
    // The system has no thread to spare, so the caller takes all that is left.
  }
  loop(job, begin, length);
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace

int balancedp_interface_version() { return kInterfaceVersion; }

int balancedp_best_instruction_set() {
  static const InstructionSet best = detect_instruction_set();
  return best;
}

int balancedp_weighted_sum(void* out, const void* const* sources, const double* weights, int count,
                           int64_t length, int dtype, int instruction_set, int threads) {
  if (count < 1 || count > kMaxSources || length < 0 || dtype < 0 || dtype >= kDtypeCount ||
      threads < 1) {
    return kBadArgument;
  }
  if (instruction_set < 0 || instruction_set > balancedp_best_instruction_set()) {
    return kUnsupportedInstructionSet;
  }
  Job job = {static_cast<char*>(out), {}, {}, count, static_cast<Dtype>(dtype)};
  for (int k = 0; k < count; ++k) {
    job.sources[k] = static_cast<const char*>(sources[k]);
    job.weights[k] = weights[k];
  }
  run_in_slices(loop_for(instruction_set), job, length, threads);
  return kOk;
}

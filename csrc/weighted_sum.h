// The CPU library's C interface. It knows nothing of torch or Python; balancedp/reduce/cpu.py
// calls it through ctypes.
#pragma once

#include <cstdint>

#if defined(_WIN32)
#define BALANCEDP_EXPORT extern "C" __declspec(dllexport)
#else
#define BALANCEDP_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace balancedp {

// Raise this, here and in cpu.py, with any change below: an editable install keeps its old library.
constexpr int kInterfaceVersion = 1;
constexpr int kMaxSources = 16;

enum Dtype { kFloat32, kFloat16, kBFloat16, kFloat64, kDtypeCount };
enum InstructionSet { kPortable, kAvx2, kAvx512 };
enum Status { kOk, kBadArgument, kUnsupportedInstructionSet };

}  // namespace balancedp

BALANCEDP_EXPORT int balancedp_interface_version();

// The best InstructionSet that this processor and system can run. They run every lower one too.
BALANCEDP_EXPORT int balancedp_best_instruction_set();

// out[i] = weights[0] * sources[0][i] + ... + weights[count - 1] * sources[count - 1][i].
// Pointers may have any alignment. `out` may equal a source, but not otherwise overlap one.
// Returns a Status, and writes nothing unless it is kOk.
BALANCEDP_EXPORT int balancedp_weighted_sum(void* out, const void* const* sources,
                                            const double* weights, int count, int64_t length,
                                            int dtype, int instruction_set, int threads);

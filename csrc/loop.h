// The loop that every instruction set shares. The including file first defines TARGET, the
// attribute that lets a function use its instructions.
//
// A format F says how `F::kLanes` values of type `F::Stored` are loaded into a `F::Vector` of
// the accumulator's precision, and how such a vector is rounded and stored.
#pragma once

#include <cstdint>
#include <cstring>

#include "job.h"

namespace balancedp {
// Internal linkage, or the linker could give one instruction set's code to another.
namespace {

// A block is one cache line of each source. The sum waits for memory, which keeps up best when
// the sources advance in step.
constexpr int64_t kBlock = 64;
constexpr int64_t kPage = 4096;
constexpr int64_t kLookAhead = 4 * kPage;

// The processor's own prefetcher stops at the end of a page. This has the next address translated.
inline void touch([[maybe_unused]] const char* address) {
#ifdef __GNUC__
  __builtin_prefetch(address, 0, 2);
#endif
}

// Every source is read before `out` is written, so `out` may be one of them. Products are not
// fused with the sums (see setup.py), so the bits equal the torch twin's on every processor.
template <class F>
TARGET inline void sum_block(char* out, const char* const* sources,
                             const typename F::Vector* weights, int count, int64_t offset) {
  constexpr int kStep = F::kLanes * sizeof(typename F::Stored);
  constexpr int kVectors = kBlock / kStep;
  static_assert(kVectors * kStep == kBlock);
  typename F::Vector sums[kVectors];
  const char* source = sources[0] + offset;
  for (int v = 0; v < kVectors; ++v) sums[v] = weights[0] * F::load(source + v * kStep);
  for (int k = 1; k < count; ++k) {
    source = sources[k] + offset;
    for (int v = 0; v < kVectors; ++v) sums[v] = sums[v] + weights[k] * F::load(source + v * kStep);
  }
  for (int v = 0; v < kVectors; ++v) F::store(out + offset + v * kStep, sums[v]);
}

template <class F>
TARGET void sum_range(const Job& job, int64_t begin, int64_t end) {
  constexpr int64_t kItem = sizeof(typename F::Stored);

  // Locals, since the compiler must assume that a store through `out` changes `job`.
  char* const out = job.out;
  const int count = job.count;
  const char* sources[kMaxSources] = {};
  typename F::Vector weights[kMaxSources] = {};
  for (int k = 0; k < count; ++k) {
    sources[k] = job.sources[k];
    weights[k] = F::broadcast(job.weights[k]);
  }

  int64_t offset = begin * kItem;
  const int64_t stop = end * kItem;
  for (; stop - offset >= kBlock; offset += kBlock) {
    if (offset % kPage < kBlock && stop - offset > kLookAhead) {
      for (int k = 0; k < count; ++k) touch(sources[k] + offset + kLookAhead);
    }
    sum_block<F>(out, sources, weights, count, offset);
  }
  if (offset == stop) return;

  // The last elements go through padded copies, so nothing past a buffer's end is touched.
  const size_t rest = static_cast<size_t>(stop - offset);
  char padded[kMaxSources][kBlock];
  for (int k = 0; k < count; ++k) {
    std::memset(padded[k], 0, kBlock);
    std::memcpy(padded[k], sources[k] + offset, rest);
    sources[k] = padded[k];
  }
  sum_block<F>(padded[0], sources, weights, count, 0);
  std::memcpy(out + offset, padded[0], rest);
}

template <class Float32, class Float16, class BFloat16, class Float64>
void sum_any_dtype(const Job& job, int64_t begin, int64_t end) {
  switch (job.dtype) {
    case kFloat32:
      return sum_range<Float32>(job, begin, end);
    case kFloat16:
      return sum_range<Float16>(job, begin, end);
    case kBFloat16:
      return sum_range<BFloat16>(job, begin, end);
    default:
      return sum_range<Float64>(job, begin, end);
  }
}

}  // namespace
}  // namespace balancedp

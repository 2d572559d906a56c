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

constexpr int kVectorsPerBlock = 4;

// Every source is read before `out` is written, so `out` may be one of them. Products are not
// fused with the sums (see setup.py), so the bits equal the torch twin's on every processor.
template <class F>
TARGET inline void sum_block(char* out, const char* const* sources,
                             const typename F::Vector* weights, int count, int64_t offset) {
  constexpr int kStep = F::kLanes * sizeof(typename F::Stored);
  const char* source = sources[0] + offset;
  typename F::Vector a = weights[0] * F::load(source);
  typename F::Vector b = weights[0] * F::load(source + kStep);
  typename F::Vector c = weights[0] * F::load(source + 2 * kStep);
  typename F::Vector d = weights[0] * F::load(source + 3 * kStep);
  for (int k = 1; k < count; ++k) {
    source = sources[k] + offset;
    a = a + weights[k] * F::load(source);
    b = b + weights[k] * F::load(source + kStep);
    c = c + weights[k] * F::load(source + 2 * kStep);
    d = d + weights[k] * F::load(source + 3 * kStep);
  }
  F::store(out + offset, a);
  F::store(out + offset + kStep, b);
  F::store(out + offset + 2 * kStep, c);
  F::store(out + offset + 3 * kStep, d);
}

template <class F>
TARGET void sum_range(const Job& job, int64_t begin, int64_t end) {
  constexpr int64_t kItem = sizeof(typename F::Stored);
  constexpr int64_t kBlock = kVectorsPerBlock * F::kLanes * kItem;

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

// Reads sums from stdin, runs each in buffers of its exact size, and writes the results to stdout.
// With EMULATED_GRID it runs the CUDA kernel, and otherwise the C++ one. test_sanitized.py feeds it.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

struct Case {
  int64_t dtype, count, length;
  int64_t out_source;      // the source to overwrite, or -1
  int64_t overrun;         // elements to claim beyond the buffers, to prove that it is caught
  int64_t blocks, threads;
  int64_t variant;         // the instruction set, or for CUDA whether weights go by pointer
  int64_t offsets[17];     // in bytes past a 64-byte boundary: each source's, then out's
  double weights[16];
};

#ifdef EMULATED_GRID
#include "emulated_grid.h"

template <class Accumulator>
static void launch(const Case& c, void* out, const void* const* sources) {
  const std::vector<Accumulator> weights(c.weights, c.weights + c.count);
  Arguments<Accumulator> args = {out, {}, nullptr, c.length + c.overrun, c.count, {}};
  for (int k = 0; k < c.count; ++k) {
    args.sources[k] = sources[k];
    if (!c.variant) args.weights[k] = weights[k];
  }
  if (c.variant) args.device_weights = weights.data();
  run_grid(kernels[c.dtype].kernel, c.blocks, c.threads, &args);
}

static bool run(const Case& c, void* out, const void* const* sources) {
  c.dtype == 3 ? launch<double>(c, out, sources) : launch<float>(c, out, sources);
  return true;
}
#else
#include "weighted_sum.h"

static bool run(const Case& c, void* out, const void* const* sources) {
  const std::vector<double> weights(c.weights, c.weights + c.count);
  return balancedp_weighted_sum(out, sources, weights.data(), c.count, c.length + c.overrun,
                                c.dtype, c.variant, c.threads) == balancedp::kOk;
}
#endif

// The sanitizer guards the end to the byte. The gap before an offset start holds a canary instead.
class Buffer {
 public:
  Buffer(size_t offset, size_t bytes) : offset_(offset) {
    if (posix_memalign(&base_, 64, offset + bytes) != 0) std::abort();
    std::memset(base_, kCanary, offset + bytes);
  }
  Buffer(Buffer&& other) : base_(other.base_), offset_(other.offset_) { other.base_ = nullptr; }
  ~Buffer() {
    for (size_t i = 0; base_ && i < offset_; ++i) {
      if (static_cast<char*>(base_)[i] != kCanary) std::abort();
    }
    std::free(base_);
  }
  char* data() const { return static_cast<char*>(base_) + offset_; }

 private:
  static constexpr char kCanary = 0x5a;
  void* base_;
  size_t offset_;
};

int main() {
  constexpr size_t kItemSizes[] = {4, 2, 2, 8};
  Case c;
  while (std::fread(&c, sizeof(c), 1, stdin) == 1) {
    const size_t bytes = c.length * kItemSizes[c.dtype];
    std::vector<Buffer> buffers;
    std::vector<const void*> sources;
    for (int k = 0; k < c.count; ++k) {
      char* data = buffers.emplace_back(c.offsets[k], bytes).data();
      if (std::fread(data, 1, bytes, stdin) != bytes) return 2;
      sources.push_back(data);
    }
    char* out = c.out_source < 0 ? buffers.emplace_back(c.offsets[16], bytes).data()
                                 : buffers[c.out_source].data();
    if (!run(c, out, sources.data())) return 3;
    std::fwrite(out, 1, bytes, stdout);
  }
  return 0;
}

// out[i] = weights[0] * sources[0][i] + ... + weights[count - 1] * sources[count - 1][i].
//
// NVRTC compiles this on first use, with no toolkit, so it includes nothing. It has no inline
// PTX either: every line that runs on a GPU also runs in the tests, on the host. Compile it with
// --fmad=false, so that the bits equal the torch twin's.

constexpr int kMaxSources = 16;
constexpr int kPackBytes = 16;

// balancedp/reduce/launch.py packs the same layout.
template <class Accumulator>
struct Arguments {
  void* out;  // may equal a source, but not otherwise overlap one
  const void* sources[kMaxSources];
  const Accumulator* device_weights;  // null when the weights come by value
  long long length;
  long long count;
  Accumulator weights[kMaxSources];
};

template <class T>
struct Plain {
  using Stored = T;
  using Accumulator = T;
  static __device__ T widen(T value) { return value; }
  static __device__ T round(T value) { return value; }
};

struct Float16 {
  using Stored = unsigned short;
  using Accumulator = float;

  static __device__ float widen(Stored half) {
    const unsigned rest = half & 0x7fffu;
    // The product moves the exponent's bias from 15 to 127, and is exact for subnormals too.
    const unsigned finite = __float_as_uint(__uint_as_float(rest << 13) * 0x1p112f);
    const unsigned magnitude = rest >= 0x7c00u ? (rest << 13 | 0x7f800000u) : finite;
    return __uint_as_float((half & 0x8000u) << 16 | magnitude);
  }

  static __device__ Stored round(float value) {
    const unsigned bits = __float_as_uint(value);
    const unsigned rest = bits & 0x7fffffffu;
    unsigned half;
    if (rest >= 0x47800000u) {  // 2^16 or more, or NaN
      half = rest > 0x7f800000u ? 0x7e00u : 0x7c00u;
    } else if (rest < 0x38800000u) {
      // Subnormal. Floats above 0.5 are 2^-24 apart, as these are, so the sum does the rounding.
      half = __float_as_uint(__uint_as_float(rest) + 0.5f) - 0x3f000000u;
    } else {
      half = (rest - (112u << 23) + 0xfffu + (rest >> 13 & 1u)) >> 13;  // ties go to even
    }
    return static_cast<Stored>((bits >> 16 & 0x8000u) | half);
  }
};

struct BFloat16 {
  using Stored = unsigned short;
  using Accumulator = float;

  static __device__ float widen(Stored half) {
    return __uint_as_float(static_cast<unsigned>(half) << 16);
  }

  static __device__ Stored round(float value) {
    const unsigned bits = __float_as_uint(value);
    // A GPU's NaN is 0x7fffffff, which rounding would carry into -0.
    if ((bits & 0x7fffffffu) > 0x7f800000u) return 0x7fc0;
    return static_cast<Stored>((bits + 0x7fffu + (bits >> 16 & 1u)) >> 16);
  }
};

// Its alignment makes the compiler move it with one instruction.
template <class T, int kLanes>
struct alignas(sizeof(T) * kLanes) Pack {
  T lanes[kLanes];
};

// Sums `kLanes` elements from `index` on. Every source is read before `out` is written. Loops over
// sources are unrolled, since a computed index would move the arrays to local memory.
template <class F, int kLanes>
__device__ __forceinline__ void sum_pack(const Arguments<typename F::Accumulator>& args,
                                         const typename F::Accumulator* weights, long long index) {
  using Stored = typename F::Stored;
  using Values = Pack<Stored, kLanes>;
  typename F::Accumulator sums[kLanes];
#pragma unroll
  for (int k = 0; k < kMaxSources; ++k) {
    if (k > 0 && k >= args.count) break;
    const Stored* source = static_cast<const Stored*>(args.sources[k]) + index;
    const Values values = *reinterpret_cast<const Values*>(source);
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto term = weights[k] * F::widen(values.lanes[lane]);
      sums[lane] = k == 0 ? term : sums[lane] + term;  // 0 + term would lose the sign of -0
    }
  }
  Values result;
#pragma unroll
  for (int lane = 0; lane < kLanes; ++lane) result.lanes[lane] = F::round(sums[lane]);
  *reinterpret_cast<Values*>(static_cast<Stored*>(args.out) + index) = result;
}

__device__ __forceinline__ int misalignment(const void* pointer) {
  return static_cast<int>(reinterpret_cast<unsigned long long>(pointer) % kPackBytes);
}

// Right for a one-dimensional grid of any size.
template <class F>
__device__ __forceinline__ void sum_grid(const Arguments<typename F::Accumulator>& args) {
  constexpr int kItem = sizeof(typename F::Stored);
  constexpr int kLanes = kPackBytes / kItem;

  typename F::Accumulator weights[kMaxSources] = {};
  bool aligned_alike = true;
#pragma unroll
  for (int k = 0; k < kMaxSources; ++k) {
    if (k >= args.count) break;
    weights[k] = args.weights[k];
    if (args.device_weights) weights[k] = args.device_weights[k];
    aligned_alike &= misalignment(args.sources[k]) == misalignment(args.out);
  }

  // Packs start at the first boundary that all the pointers share. Without one there are none.
  const long long head = (kPackBytes - misalignment(args.out)) % kPackBytes / kItem;
  const long long packs = aligned_alike && args.length > head ? (args.length - head) / kLanes : 0;
  const long long packed = packs * kLanes;

  const long long first = static_cast<long long>(blockIdx.x) * blockDim.x + threadIdx.x;
  const long long stride = static_cast<long long>(gridDim.x) * blockDim.x;
  for (long long pack = first; pack < packs; pack += stride) {
    sum_pack<F, kLanes>(args, weights, head + pack * kLanes);
  }
  for (long long single = first; single < args.length - packed; single += stride) {
    sum_pack<F, 1>(args, weights, single < head ? single : single + packed);
  }
}

extern "C" __global__ void weighted_sum_float32(const Arguments<float> args) {
  sum_grid<Plain<float>>(args);
}

extern "C" __global__ void weighted_sum_float16(const Arguments<float> args) {
  sum_grid<Float16>(args);
}

extern "C" __global__ void weighted_sum_bfloat16(const Arguments<float> args) {
  sum_grid<BFloat16>(args);
}

extern "C" __global__ void weighted_sum_float64(const Arguments<double> args) {
  sum_grid<Plain<double>>(args);
}

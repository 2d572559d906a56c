// The formats in standard C++, for any processor.
#include <cstdint>
#include <cstring>

#define TARGET
#include "loop.h"

namespace balancedp {
namespace {

template <class To, class From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

float widen_float16(uint16_t half) {
  const uint32_t sign = (half & 0x8000u) << 16;
  const uint32_t rest = half & 0x7fffu;
  const uint32_t subnormal = bit_cast<uint32_t>(static_cast<float>(half & 0x3ff) * 0x1p-24f);
  // Moves the exponent's bias from 15 to 127, or for inf and NaN the exponent from 31 to 255.
  const uint32_t normal = (rest << 13) + (rest >= 0x7c00u ? 224u << 23 : 112u << 23);
  return bit_cast<float>(sign | (rest < 0x400u ? subnormal : normal));
}

uint16_t round_float16(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  const uint32_t rest = bits & 0x7fffffffu;
  uint32_t half;
  if (rest >= 0x47800000u) {  // 2^16 or more, or NaN
    half = rest > 0x7f800000u ? 0x7e00u : 0x7c00u;
  } else if (rest < 0x38800000u) {
    // Subnormal. Floats above 0.5 are 2^-24 apart, as these are, so the sum does the rounding.
    half = bit_cast<uint32_t>(bit_cast<float>(rest) + 0.5f) - 0x3f000000u;
  } else {
    half = (rest - (112u << 23) + 0xfffu + (rest >> 13 & 1u)) >> 13;  // ties go to even
  }
  return static_cast<uint16_t>((bits >> 16 & 0x8000u) | half);
}

float widen_bfloat16(uint16_t half) { return bit_cast<float>(static_cast<uint32_t>(half) << 16); }

uint16_t round_bfloat16(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  // Rounding a NaN's payload could carry into the sign and leave a zero.
  if ((bits & 0x7fffffffu) > 0x7f800000u) return 0x7fc0;
  return static_cast<uint16_t>((bits + 0x7fffu + (bits >> 16 & 1u)) >> 16);
}

template <class T>
T same(T value) {
  return value;
}

template <class T, class Accumulator, Accumulator widen(T), T round(Accumulator)>
struct Scalar {
  using Stored = T;
  using Vector = Accumulator;
  static constexpr int kLanes = 1;
  static Vector broadcast(double weight) { return static_cast<Vector>(weight); }
  static Vector load(const char* from) {
    T value;
    std::memcpy(&value, from, sizeof(T));
    return widen(value);
  }
  static void store(char* to, Vector sum) {
    const T value = round(sum);
    std::memcpy(to, &value, sizeof(T));
  }
};

using Float32 = Scalar<float, float, same<float>, same<float>>;
using Float16 = Scalar<uint16_t, float, widen_float16, round_float16>;
using BFloat16 = Scalar<uint16_t, float, widen_bfloat16, round_bfloat16>;
using Float64 = Scalar<double, double, same<double>, same<double>>;

}  // namespace

void sum_portable(const Job& job, int64_t begin, int64_t end) {
  sum_any_dtype<Float32, Float16, BFloat16, Float64>(job, begin, end);
}

}  // namespace balancedp

// The formats in AVX2, with F16C for float16.
#include "job.h"

#ifdef BALANCEDP_X86
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,f16c")))
#include "loop.h"

namespace balancedp {
namespace {

struct SinglePrecision {
  using Vector = __m256;
  static constexpr int kLanes = 8;
  TARGET static Vector broadcast(double weight) {
    return _mm256_set1_ps(static_cast<float>(weight));
  }
};

struct Float32 : SinglePrecision {
  using Stored = float;
  TARGET static Vector load(const char* from) {
    return _mm256_loadu_ps(reinterpret_cast<const float*>(from));
  }
  TARGET static void store(char* to, Vector sum) {
    _mm256_storeu_ps(reinterpret_cast<float*>(to), sum);
  }
};

struct Float16 : SinglePrecision {
  using Stored = uint16_t;
  TARGET static Vector load(const char* from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  }
  TARGET static void store(char* to, Vector sum) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                     _mm256_cvtps_ph(sum, _MM_FROUND_TO_NEAREST_INT));
  }
};

struct BFloat16 : SinglePrecision {
  using Stored = uint16_t;
  TARGET static Vector load(const char* from) {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
  }
  // round_bfloat16 in portable.cpp is the plain version.
  TARGET static void store(char* to, Vector sum) {
    const __m256i bits = _mm256_castps_si256(sum);
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    const __m256i bias = _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff));
    const __m256i rounded = _mm256_srli_epi32(_mm256_add_epi32(bits, bias), 16);
    const __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(sum, sum, _CMP_UNORD_Q));
    const __m256i halves = _mm256_blendv_epi8(rounded, _mm256_set1_epi32(0x7fc0), is_nan);
    _mm_storeu_si128(
        reinterpret_cast<__m128i*>(to),
        _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
  }
};

struct Float64 {
  using Stored = double;
  using Vector = __m256d;
  static constexpr int kLanes = 4;
  TARGET static Vector broadcast(double weight) { return _mm256_set1_pd(weight); }
  TARGET static Vector load(const char* from) {
    return _mm256_loadu_pd(reinterpret_cast<const double*>(from));
  }
  TARGET static void store(char* to, Vector sum) {
    _mm256_storeu_pd(reinterpret_cast<double*>(to), sum);
  }
};

}  // namespace

void sum_avx2(const Job& job, int64_t begin, int64_t end) {
  sum_any_dtype<Float32, Float16, BFloat16, Float64>(job, begin, end);
}

}  // namespace balancedp
#endif

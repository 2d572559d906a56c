// The formats in AVX-512. They use only the foundation, which every AVX-512 processor has.
#include "job.h"

// A build that defines TARGET supplies the intrinsics too, as the tests do to emulate them.
#if defined(BALANCEDP_X86) && !defined(TARGET)
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 warns about its own header
#endif
#include <immintrin.h>
#define TARGET __attribute__((target("avx512f")))
#endif

#ifdef TARGET
#include "loop.h"

namespace balancedp {
namespace {

struct SinglePrecision {
  using Vector = __m512;
  static constexpr int kLanes = 16;
  TARGET static Vector broadcast(double weight) {
    return _mm512_set1_ps(static_cast<float>(weight));
  }
};

struct Float32 : SinglePrecision {
  using Stored = float;
  TARGET static Vector load(const char* from) { return _mm512_loadu_ps(from); }
  TARGET static void store(char* to, Vector sum) { _mm512_storeu_ps(to, sum); }
};

struct Float16 : SinglePrecision {
  using Stored = uint16_t;
  TARGET static Vector load(const char* from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
  }
  TARGET static void store(char* to, Vector sum) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                        _mm512_cvtps_ph(sum, _MM_FROUND_TO_NEAREST_INT));
  }
};

struct BFloat16 : SinglePrecision {
  using Stored = uint16_t;
  TARGET static Vector load(const char* from) {
    const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16));
  }
  // round_bfloat16 in portable.cpp is the plain version.
  TARGET static void store(char* to, Vector sum) {
    const __m512i bits = _mm512_castps_si512(sum);
    const __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
    const __m512i bias = _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff));
    const __m512i rounded = _mm512_srli_epi32(_mm512_add_epi32(bits, bias), 16);
    const __mmask16 is_nan = _mm512_cmp_ps_mask(sum, sum, _CMP_UNORD_Q);
    const __m512i halves = _mm512_mask_mov_epi32(rounded, is_nan, _mm512_set1_epi32(0x7fc0));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_cvtepi32_epi16(halves));
  }
};

struct Float64 {
  using Stored = double;
  using Vector = __m512d;
  static constexpr int kLanes = 8;
  TARGET static Vector broadcast(double weight) { return _mm512_set1_pd(weight); }
  TARGET static Vector load(const char* from) { return _mm512_loadu_pd(from); }
  TARGET static void store(char* to, Vector sum) { _mm512_storeu_pd(to, sum); }
};

}  // namespace

void sum_avx512(const Job& job, int64_t begin, int64_t end) {
  sum_any_dtype<Float32, Float16, BFloat16, Float64>(job, begin, end);
}

}  // namespace balancedp
#endif

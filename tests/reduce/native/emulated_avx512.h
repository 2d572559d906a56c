// Forced ahead of csrc/avx512.cpp, so that an AVX2 processor can run it through SIMDe.
#pragma once

#define TARGET
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// SIMDe 0.7 lacks four conversions. Each is the AVX2 or F16C one, on both halves.
inline simde__m512i join_halves(__m256i low, __m256i high) {
  return simde_mm512_inserti64x4(simde_mm512_castsi256_si512(low), high, 1);
}

inline simde__m512 emulated_cvtph_ps(__m256i halves) {
  return simde_mm512_castsi512_ps(
      join_halves(_mm256_castps_si256(_mm256_cvtph_ps(_mm256_extracti128_si256(halves, 0))),
                  _mm256_castps_si256(_mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)))));
}

template <int kRounding>
__m256i emulated_cvtps_ph(simde__m512 values) {
  const simde__m512i bits = simde_mm512_castps_si512(values);
  const __m256 low = _mm256_castsi256_ps(simde_mm512_extracti64x4_epi64(bits, 0));
  const __m256 high = _mm256_castsi256_ps(simde_mm512_extracti64x4_epi64(bits, 1));
  return _mm256_set_m128i(_mm256_cvtps_ph(high, kRounding), _mm256_cvtps_ph(low, kRounding));
}

inline simde__m512i emulated_cvtepu16_epi32(__m256i halves) {
  return join_halves(_mm256_cvtepu16_epi32(_mm256_extracti128_si256(halves, 0)),
                     _mm256_cvtepu16_epi32(_mm256_extracti128_si256(halves, 1)));
}

// This one has no narrower form. It keeps the low 16 bits of each lane.
inline __m256i emulated_cvtepi32_epi16(simde__m512i values) {
  uint32_t wide[16];
  uint16_t narrow[16];
  simde_mm512_storeu_si512(wide, values);
  for (int lane = 0; lane < 16; ++lane) narrow[lane] = static_cast<uint16_t>(wide[lane]);
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(narrow));
}

#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi32_epi16
#define _mm512_cvtph_ps emulated_cvtph_ps
#define _mm512_cvtps_ph(values, rounding) emulated_cvtps_ph<rounding>(values)
#define _mm512_cvtepu16_epi32 emulated_cvtepu16_epi32
#define _mm512_cvtepi32_epi16 emulated_cvtepi32_epi16

#define __m512 simde__m512
#define __m512d simde__m512d
#define __m512i simde__m512i

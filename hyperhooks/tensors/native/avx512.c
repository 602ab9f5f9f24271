#include "kernel.h"
#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,fma")
#endif

#define BYTES 64
#include "vectors.h"

INLINE Floats lesser(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE Floats greater(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Doubles lesser_doubles(Doubles a, Doubles b) { return _mm512_min_pd(a, b); }
INLINE Doubles greater_doubles(Doubles a, Doubles b) { return _mm512_max_pd(a, b); }
INLINE Longs multiply_low(Longs a, Longs b) { return (Longs)_mm512_mul_epu32((__m512i)a, (__m512i)b); }
INLINE Ints multiply_pairs(Shorts a, Shorts b) { return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
INLINE Shorts widen_bytes(const char *data) { return (Shorts)_mm512_cvtepu8_epi16(LOAD(__m256i, data)); }
INLINE Words widen_shorts(const char *data) { return (Words)_mm512_cvtepu16_epi32(LOAD(__m256i, data)); }
INLINE Floats widen_halves(const char *data) { return _mm512_cvtph_ps(LOAD(__m256i, data)); }

INLINE Doubles load_widened(const float *data) { return _mm512_cvtps_pd(LOAD(__m256, data)); }

INLINE Doubles widen_floats(Floats floats, int half) {
    return _mm512_cvtps_pd(half ? _mm512_extractf32x8_ps(floats, 1) : _mm512_castps512_ps256(floats));
}

/* Counting in an integer register takes work off the vector units, which set the pace. */
typedef int Count;
INLINE int total_of(Count count) { return count; }
INLINE Count zeros_in(Floats x) { return __builtin_popcount(_mm512_cmp_ps_mask(x, (Floats){0}, _CMP_EQ_OQ)); }
INLINE Count zeros_in_doubles(Doubles x) { return __builtin_popcount(_mm512_cmp_pd_mask(x, (Doubles){0}, _CMP_EQ_OQ)); }

#include "scan.h"

const Path AVX512_PATH = {"avx512", scan, squares, transpose_avx2};

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif

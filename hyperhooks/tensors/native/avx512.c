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

INLINE Doubles widen_floats(Floats floats, int half) {
    return _mm512_cvtps_pd(half ? _mm512_extractf32x8_ps(floats, 1) : _mm512_castps512_ps256(floats));
}

INLINE Ints count_equal(Ints counts, Floats a, Floats b) {
    __mmask16 equal = _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ);
    return (Ints)_mm512_mask_add_epi32((__m512i)counts, equal, (__m512i)counts, _mm512_set1_epi32(1));
}

#include "scan.h"

const Path AVX512_PATH = {"avx512", scan, squares, transpose_avx2};

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif

#include "kernel.h"
#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define BYTES 32
#include "vectors.h"

INLINE Floats lesser(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE Floats greater(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Doubles lesser_doubles(Doubles a, Doubles b) { return _mm256_min_pd(a, b); }
INLINE Doubles greater_doubles(Doubles a, Doubles b) { return _mm256_max_pd(a, b); }
INLINE Longs multiply_low(Longs a, Longs b) { return (Longs)_mm256_mul_epu32((__m256i)a, (__m256i)b); }
INLINE Ints multiply_pairs(Shorts a, Shorts b) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
INLINE Shorts widen_bytes(const char *data) { return (Shorts)_mm256_cvtepu8_epi16(LOAD(__m128i, data)); }
INLINE Words widen_shorts(const char *data) { return (Words)_mm256_cvtepu16_epi32(LOAD(__m128i, data)); }
INLINE Floats widen_halves(const char *data) { return _mm256_cvtph_ps(LOAD(__m128i, data)); }

INLINE Doubles load_widened(const float *data) { return _mm256_cvtps_pd(LOAD(__m128, data)); }

INLINE Doubles widen_floats(Floats floats, int half) {
    return _mm256_cvtps_pd(half ? _mm256_extractf128_ps(floats, 1) : _mm256_castps256_ps128(floats));
}

typedef int Count;
INLINE int total_of(Count count) { return count; }
INLINE Count zeros_in(Floats x) { return __builtin_popcount(_mm256_movemask_ps((Floats)(x == 0))); }
INLINE Count zeros_in_doubles(Doubles x) { return __builtin_popcount(_mm256_movemask_pd((Doubles)(x == 0))); }

INLINE Bytes load_parts(const char *data, int64_t step) {
    return (Bytes)_mm256_inserti128_si256(_mm256_castsi128_si256(LOAD(__m128i, data)), LOAD(__m128i, data + step), 1);
}

INLINE Bytes zip(Bytes a, Bytes b, int width, int half) {
#define ZIP(type) (Bytes)(half ? _mm256_unpackhi_##type((__m256i)a, (__m256i)b) \
                               : _mm256_unpacklo_##type((__m256i)a, (__m256i)b))
    return width == 1 ? ZIP(epi8) : width == 2 ? ZIP(epi16) : width == 4 ? ZIP(epi32) : ZIP(epi64);
}

#define TRANSPOSE transpose_avx2
#include "scan.h"
#include "transpose.h"

const Path AVX2_PATH = {"avx2", scan, squares, transpose_avx2};

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif

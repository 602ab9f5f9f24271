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
INLINE Ints count_equal(Ints counts, Floats a, Floats b) { return counts - (a == b); }
INLINE Doubles lesser_doubles(Doubles a, Doubles b) { return _mm256_min_pd(a, b); }
INLINE Doubles greater_doubles(Doubles a, Doubles b) { return _mm256_max_pd(a, b); }
INLINE Longs multiply_low(Longs a, Longs b) { return (Longs)_mm256_mul_epu32((__m256i)a, (__m256i)b); }
INLINE Ints multiply_pairs(Shorts a, Shorts b) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
INLINE Shorts widen_bytes(const char *data) { return (Shorts)_mm256_cvtepu8_epi16(LOAD(__m128i, data)); }
INLINE Words widen_shorts(const char *data) { return (Words)_mm256_cvtepu16_epi32(LOAD(__m128i, data)); }
INLINE Floats widen_halves(const char *data) { return _mm256_cvtph_ps(LOAD(__m128i, data)); }

INLINE Doubles widen_floats(Floats floats, int half) {
    return _mm256_cvtps_pd(half ? _mm256_extractf128_ps(floats, 1) : _mm256_castps256_ps128(floats));
}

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

/* 128-bit vectors, for any processor. On 64-bit ARM a few operations are spelt out in NEON. */
#define BYTES 16
#include "vectors.h"

typedef Ints Count;
INLINE int total_of(Count count) { return count[0] + count[1] + count[2] + count[3]; }
INLINE Count zeros_in(Floats x) { return -(x == 0); }
INLINE Count zeros_in_doubles(Doubles x) { return (Count)-(x == 0); }

INLINE Floats choose(Ints if_, Floats a, Floats b) { return (Floats)((if_ & (Ints)a) | (~if_ & (Ints)b)); }
INLINE Doubles choose_doubles(Longs if_, Doubles a, Doubles b) {
    return (Doubles)choose((Ints)if_, (Floats)a, (Floats)b);
}
INLINE Doubles lesser_doubles(Doubles a, Doubles b) { return choose_doubles((Longs)(a < b), a, b); }
INLINE Doubles greater_doubles(Doubles a, Doubles b) { return choose_doubles((Longs)(a > b), a, b); }

#ifdef __aarch64__
#include <arm_neon.h>

INLINE Floats lesser(Floats a, Floats b) { return (Floats)vminnmq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE Floats greater(Floats a, Floats b) { return (Floats)vmaxnmq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE Shorts widen_bytes(const char *data) { return (Shorts)vmovl_u8(LOAD(uint8x8_t, data)); }
INLINE Words widen_shorts(const char *data) { return (Words)vmovl_u16(LOAD(uint16x4_t, data)); }
INLINE Floats widen_halves(const char *data) { return (Floats)vcvt_f32_f16(LOAD(float16x4_t, data)); }

INLINE Doubles widen_floats(Floats floats, int half) {
    return (Doubles)vcvt_f64_f32(LOAD(float32x2_t, (char *)&floats + half * HALF));
}

INLINE Longs multiply_low(Longs a, Longs b) {
    return (Longs)vmull_u32(vmovn_u64((uint64x2_t)a), vmovn_u64((uint64x2_t)b));
}

INLINE Ints multiply_pairs(Shorts a, Shorts b) {
    int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return (Ints)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}
#else
typedef uint8_t HalfOfBytes __attribute__((vector_size(HALF)));
typedef uint16_t HalfOfShorts __attribute__((vector_size(HALF)));
typedef float HalfOfFloats __attribute__((vector_size(HALF)));

INLINE Floats lesser(Floats a, Floats b) { return choose(a < b, a, b); }
INLINE Floats greater(Floats a, Floats b) { return choose(a > b, a, b); }
INLINE Shorts widen_bytes(const char *data) { return CONVERT(LOAD(HalfOfBytes, data), Shorts); }
INLINE Words widen_shorts(const char *data) { return CONVERT(LOAD(HalfOfShorts, data), Words); }
INLINE Longs multiply_low(Longs a, Longs b) { return (a & 0xffffffff) * (b & 0xffffffff); }

INLINE Doubles widen_floats(Floats floats, int half) {
    return CONVERT(LOAD(HalfOfFloats, (char *)&floats + half * HALF), Doubles);
}

INLINE Ints multiply_pairs(Shorts a, Shorts b) {
    Ints a_low = (Ints)((Words)a << 16) >> 16, b_low = (Ints)((Words)b << 16) >> 16;
    return a_low * b_low + ((Ints)a >> 16) * ((Ints)b >> 16);
}

INLINE Floats widen_halves(const char *data) {
    Words bits = widen_shorts(data);
    Ints size = (Ints)bits & 0x7fff;
    Floats normal = (Floats)(((size << 13) + (112 << 23)) | ((size >= 0x7c00) & 0x7f800000));
    Floats subnormal = CONVERT(size, Floats) * 0x1p-24f;
    return (Floats)((Words)choose(size < 0x400, subnormal, normal) | (bits & 0x8000) << 16);
}
#endif

INLINE Doubles load_widened(const float *data) { return (Doubles){data[0], data[1]}; }
INLINE Bytes load_parts(const char *data, int64_t step) { return LOAD(Bytes, data); }

/* Byte `at` of the elements of two lines, taken in turns from their first or their second halves. */
#define ZIPPED(at, width, half) ((at) / width % 2 * 16 + half * 8 + (at) / (2 * width) * width + (at) % width)
#define FOUR(at, ...) ZIPPED(at, __VA_ARGS__), ZIPPED(at + 1, __VA_ARGS__), \
                      ZIPPED(at + 2, __VA_ARGS__), ZIPPED(at + 3, __VA_ARGS__)
#define ORDER(...) FOUR(0, __VA_ARGS__), FOUR(4, __VA_ARGS__), FOUR(8, __VA_ARGS__), FOUR(12, __VA_ARGS__)
#ifdef __clang__
#define SHUFFLE(a, b, width, half) __builtin_shufflevector(a, b, ORDER(width, half))
#else
#define SHUFFLE(a, b, width, half) __builtin_shuffle(a, b, (Bytes){ORDER(width, half)})
#endif

INLINE Bytes zip(Bytes a, Bytes b, int width, int half) {
#define ZIP(width) (half ? SHUFFLE(a, b, width, 1) : SHUFFLE(a, b, width, 0))
    return width == 1 ? ZIP(1) : width == 2 ? ZIP(2) : width == 4 ? ZIP(4) : ZIP(8);
}

#define TRANSPOSE transpose_portable
#include "scan.h"
#include "transpose.h"

const Path PORTABLE_PATH = {"portable", scan, squares, transpose_portable};

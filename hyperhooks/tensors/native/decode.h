/* Reading one step of elements as float32 vectors, and adding them to the checksum. */

enum { VECTORS = 4, STEP = VECTORS * LANES, PREFETCH = 4096 };

/* fp8 is read as float16, which gives its value divided by this. */
INLINE float unit_of(Format format) {
    return format == E4M3FN ? 256 : format == E4M3FNUZ ? 128 : format == E5M2FNUZ ? 0.5 : 1;
}

/* Vector number `vector` of the step at `data`. */
INLINE Floats decode(const char *data, int vector, Format format) {
    if (format == FLOAT32) return LOAD(Floats, data + vector * BYTES);
    if (format == BFLOAT16) return (Floats)(widen_shorts(data + vector * HALF) << 16);
    if (format == FLOAT16) return widen_halves(data + vector * HALF);
    Shorts shorts = widen_bytes(data + vector / 2 * HALF);
    if (format == E4M3FN || format == E4M3FNUZ) shorts = (shorts + (shorts & 0x80)) << 7;
    if (format == E5M2 || format == E5M2FNUZ) shorts <<= 8;
    const char *half = (const char *)&shorts + vector % 2 * HALF;
    return format == UINT8 ? CONVERT((Ints)widen_shorts(half), Floats) : widen_halves(half);
}

/* For formats of two and four bytes. */
INLINE Longs checksum_of_vector(const char *data, int vector, int64_t column, Format format) {
    Longs bits = format == FLOAT32 ? LOAD(Longs, data + vector * BYTES)
                                   : (Longs)widen_shorts(data + vector * HALF);
    return multiply_low(bits, LOAD(Longs, WEIGHTS + column + vector * LANES)) +
           multiply_low(bits >> 32, LOAD(Longs, NEXT_WEIGHTS + column + vector * LANES));
}

INLINE Shorts add_byte_pairs(Bytes bytes) { return ((Shorts)bytes & 0xff) + ((Shorts)bytes >> 8); }
INLINE Words add_short_pairs(Shorts shorts) { return ((Words)shorts & 0xffff) + ((Words)shorts >> 16); }
INLINE Longs add_word_pairs(Words words) { return ((Longs)words & 0xffffffff) + ((Longs)words >> 32); }

/* Bytes get a loop of their own, with more lanes: a row's products with 16 bits of a weight fit 32 bits. */
INLINE Longs checksum_of_bytes(const char *data, int count, int64_t column) {
    Ints low = {0}, high = {0};
    Shorts plain = {0};
    _Pragma("GCC unroll 2") for (int64_t i = 0; i < count; i += HALF) {
        Shorts bits = widen_bytes(data + i);
        low += multiply_pairs(bits, LOAD(Shorts, WEIGHT_DIGITS[0] + column + i));
        high += multiply_pairs(bits, LOAD(Shorts, WEIGHT_DIGITS[1] + column + i));
        plain += bits;
    }
    Words offset = add_short_pairs(plain) << 15;
    return add_word_pairs((Words)low + offset) + (add_word_pairs((Words)high + offset) << 16);
}

/* How many elements of one or two bytes have these bits, their sign aside. */
INLINE Ints count_magnitude(const char *data, int count, uint16_t bits, Format format) {
    Shorts shorts = {0};
    Bytes bytes = {0};
    for (int64_t at = 0; at < count * width_of(format); at += BYTES) {
        if (width_of(format) == 2) shorts -= (Shorts)((LOAD(Shorts, data + at) & 0x7fff) == bits);
        else if (format == UINT8) bytes -= (Bytes)(LOAD(Bytes, data + at) == (uint8_t)bits);
        else bytes -= (Bytes)((LOAD(Bytes, data + at) & 0x7f) == (uint8_t)bits);
    }
    return (Ints)add_short_pairs(shorts + add_byte_pairs(bytes));
}

INLINE void prefetch_step(const char *data, Format format) {
    UNROLLED for (int line = 0; line < STEP * width_of(format); line += 64)
        __builtin_prefetch((const char *)((uintptr_t)data + PREFETCH + line));
}

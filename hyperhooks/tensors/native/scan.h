/* One segment in float32 vectors, added to float64 totals. There are three loops for it:
 *
 *   PLAIN     checks nothing; the sum of squares tells afterwards whether that was all right
 *   MASK      for zeros and one other value, such as -inf
 *   CAREFUL   leaves out what is not finite, and scales what would overflow or underflow
 *
 * Each segment starts with the loop that the last one needed, so a second try is rare.
 */
#include "decode.h"

enum { SKETCHES = LANES < 8 ? BINS / LANES : 2 };

typedef struct {
    Floats low, high, sum, squares[2], sketch[SKETCHES];
    Ints marked, nan; /* marked: the mask's value in MASK, not finite in CAREFUL */
    Longs checksum;
    int zeros;
} Lanes;

#define ADD_LANES(Scalar, vector) ({                                                          \
    typedef Scalar Four __attribute__((vector_size(16)));                                     \
    Four four = LOAD(Four, &vector);                                                          \
    UNROLLED for (int at = 16; at < BYTES; at += 16) four += LOAD(Four, (char *)&vector + at); \
    (four[0] + four[2]) + (four[1] + four[3]);                                                \
})

INLINE float add_floats(Floats floats) { return ADD_LANES(float, floats); }
INLINE int add_ints(Ints ints) { return ADD_LANES(int32_t, ints); }
INLINE bool any(Ints truths) { return add_ints(truths) != 0; }

INLINE void take(Lanes *lanes, int vector, Floats x, Floats signs, Mode mode, float setting) {
    if (mode == MASK) {
        Ints marked = x == setting;
        lanes->marked -= marked;
        lanes->sketch[vector % SKETCHES] += (Floats)(marked & (Ints)signs);
        return;
    }
    Floats or_nan = x;
    if (mode == CAREFUL) {
        Ints marked = ((Ints)x & 0x7fffffff) > 0x7f7fffff;
        lanes->marked -= marked;
        lanes->nan -= x != x;
        or_nan = (Floats)((Ints)x | marked);
        x = (Floats)((Ints)x & ~marked) * setting;
    }
    lanes->low = lesser(or_nan, lanes->low);
    lanes->high = greater(or_nan, lanes->high);
    lanes->sum += x;
    lanes->squares[vector % 2] += x * x;
    lanes->sketch[vector % SKETCHES] += x * signs;
}

/* `setting` is the mask's value in MASK, and the scale in CAREFUL. */
INLINE Lanes run(const Segment *segment, int count, Format format, Mode mode, float setting) {
    Lanes lanes = {.low = (Floats){0} + INFINITY, .high = (Floats){0} - INFINITY};
    const Segment at = *segment;
    Count zeros = {0};
    for (int64_t i = 0; i < count; i += STEP) {
        const char *data = at.data + i * width_of(format);
        prefetch_step(data, format);
        UNROLLED for (int vector = 0; vector < VECTORS; vector++) {
            Floats x = decode(data, vector, format);
            take(&lanes, vector, x, LOAD(Floats, at.signs + i + vector * LANES), mode, setting);
            if (width_of(format) == 1) continue;
            zeros += zeros_in(x);
            lanes.checksum += checksum_of_vector(data, vector, at.column + i, format);
        }
    }
    lanes.zeros = width_of(format) == 1 ? add_ints(count_magnitude(at.data, count, 0, format)) : total_of(zeros);
    if (width_of(format) == 1) lanes.checksum = checksum_of_bytes(at.data, count, at.column);
    return lanes;
}

INLINE void add_widened(double *totals, Floats floats, double factor) {
    ADD_TO(totals, widen_floats(floats, 0) * factor);
    ADD_TO(totals + LANES / 2, widen_floats(floats, 1) * factor);
}

/* `factor` turns what the loop added up into true values. */
INLINE void add_fingerprint(const Segment *segment, Lanes *lanes, double factor, Totals *totals) {
    totals->stats.zeros += lanes->zeros;
    ADD_TO(totals->checksum, lanes->checksum * segment->row_weight);
    if (SKETCHES * LANES > BINS) lanes->sketch[0] += lanes->sketch[1];
    factor *= segment->row_sign;
    UNROLLED for (int bin = 0; bin < BINS; bin += LANES)
        add_widened(totals->bins + segment->first_bin + bin, lanes->sketch[bin / LANES], factor);
}

INLINE int count_saturated(const char *data, int count, Format format) {
    uint16_t largest = format == FLOAT16 ? 0x7bff : format == E4M3FN ? 0x7e : format == E5M2 ? 0x7b : 0x7f;
    return add_ints(count_magnitude(data, count, largest, format));
}

INLINE Floats peaks(const Lanes *lanes, Format format) {
    return greater(lanes->high, -lanes->low) * unit_of(format);
}

INLINE void add_all(const Segment *segment, int count, Lanes *lanes, Format format, float scale,
                    Totals *totals) {
    double factor = (double)unit_of(format) / scale;
    STORE(totals->low, lesser(lanes->low * unit_of(format), LOAD(Floats, totals->low)));
    STORE(totals->high, greater(lanes->high * unit_of(format), LOAD(Floats, totals->high)));
    add_widened(totals->sum, lanes->sum, factor);
    add_widened(totals->squares, lanes->squares[0] + lanes->squares[1], factor * factor);
    add_fingerprint(segment, lanes, factor, totals);
    if (limit_of(format) < INFINITY && any(peaks(lanes, format) == (float)limit_of(format)))
        totals->stats.saturated += count_saturated(segment->data, count, format);
}

INLINE bool try_plain(const Segment *segment, int count, Format format, Totals *totals) {
    /* As float16, these NaN codes would pass for -0 and for 480. */
    if ((format == E4M3FNUZ || format == E5M2FNUZ) && memchr(segment->data, 0x80, count)) return false;
    Lanes lanes = run(segment, count, format, PLAIN, 1);
    if (format == E4M3FN && any(peaks(&lanes, format) > (float)limit_of(format))) return false;
    float squares = add_floats(lanes.squares[0] + lanes.squares[1]);
    if (!(squares > 0x1p-81f && squares < INFINITY) && lanes.zeros != count) return false;
    add_all(segment, count, &lanes, format, 1, totals);
    return true;
}

INLINE bool try_mask(const Segment *segment, int count, Format format, Totals *totals) {
    double value = totals->mask_value;
    Lanes lanes = run(segment, count, format, MASK, totals->mask_value);
    int marked = add_ints(lanes.marked), finite = isinf(value) ? 0 : marked;
    if (marked + lanes.zeros != count) return false;
    Stats *stats = &totals->stats;
    if (marked < count) include_in_range(stats, 0);
    if (finite) {
        include_in_range(stats, value);
        stats->sum += finite * value;
        stats->squares += finite * value * value;
        stats->saturated += fabs(value) == limit_of(format) ? finite : 0;
    }
    stats->inf += marked - finite;
    add_fingerprint(segment, &lanes, finite ? value : 0, totals);
    return true;
}

/* Returns whether the care was needed. */
INLINE bool run_carefully(const Segment *segment, int count, Format format, Totals *totals) {
    Lanes lanes;
    float tried;
    do {
        lanes = run(segment, count, format, CAREFUL, tried = totals->scale);
        Floats peak = peaks(&lanes, format);
        bool tiny = !any(peak >= 0x1p-40f) && any(peak > 0);
        totals->scale = any(peak > 0x1p55f) ? 0x1p-80f : tiny ? 0x1p96f : 1;
    } while (totals->scale != tried);
    int marked = add_ints(lanes.marked), nan = add_ints(lanes.nan);
    totals->stats.nan += nan;
    totals->stats.inf += marked - nan;
    add_all(segment, count, &lanes, format, tried, totals);
    return marked || tried != 1;
}

INLINE float first_nonzero(const char *data, int count, Format format) {
    int i = 0;
    while (i < count - 1 && value_of(bits_at(data, i, width_of(format)), format) == 0) i++;
    return value_of(bits_at(data, i, width_of(format)), format);
}

/* False if the segment is left to the scalar code. */
INLINE bool scan_format(const Segment *segment, int count, Format format, Totals *totals) {
    if (format != FLOAT32 && format != BFLOAT16 && format != FLOAT16 && format != E5M2)
        return try_plain(segment, count, format, totals);
    if (totals->mode == PLAIN) {
        if (try_plain(segment, count, format, totals)) return true;
        totals->mode = MASK;
        totals->mask_value = first_nonzero(segment->data, count, format);
    }
    if (totals->mode == MASK && try_mask(segment, count, format, totals)) return true;
    totals->mode = run_carefully(segment, count, format, totals) ? CAREFUL : PLAIN;
    return true;
}

#include "doubles.h"

static void scan(const Segment *segment, Totals *totals) {
    int count = segment->count / STEP * STEP;
    bool done = false;
    if (count) switch (segment->format) {
#define CASE(format) case format: done = scan_format(segment, count, format, totals); break;
        CASE(FLOAT32) CASE(BFLOAT16) CASE(FLOAT16) CASE(UINT8)
        CASE(E4M3FN) CASE(E4M3FNUZ) CASE(E5M2) CASE(E5M2FNUZ)
        case FLOAT64: scan_doubles(segment, count, totals), done = true; break;
        default: break;
    }
    if (!done || count < segment->count) scan_exactly(segment, done ? count : 0, &totals->stats);
}

/* The sum of squares alone, for the norms. Prefetching only slows a loop as light as this. */
INLINE double squares_of_format(const char *data, int64_t count, Format format) {
    double total = 0;
    while (count >= STEP) {
        int block = count < 4 * ROW ? count / STEP * STEP : 4 * ROW;
        Floats sums[VECTORS] = {0};
        Ints bits = {0};
        for (int64_t i = 0; i < block; i += STEP) {
            UNROLLED for (int vector = 0; vector < VECTORS; vector++) {
                Floats x = decode(data + i * width_of(format), vector, format);
                sums[vector] += x * x;
                bits |= (Ints)x;
            }
        }
        float sum = add_floats((sums[0] + sums[1]) + (sums[2] + sums[3]));
        if (sum > 0x1p-90f && sum < INFINITY) total += sum;
        else if (any((bits & 0x7fffffff) != 0)) total += exact_squares(data, block, format);
        data += block * width_of(format);
        count -= block;
    }
    return count ? total + exact_squares(data, count, format) : total;
}

static double squares(const char *data, int64_t count, Format format) {
    switch (format) {
    case FLOAT32: return squares_of_format(data, count, FLOAT32);
    case BFLOAT16: return squares_of_format(data, count, BFLOAT16);
    case FLOAT16: return squares_of_format(data, count, FLOAT16);
    default: return exact_squares(data, count, format);
    }
}

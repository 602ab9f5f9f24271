/* One segment of float64. As in scan.h, the plain loop checks nothing, and the careful one follows if need be. */

enum { WIDE_LANES = BYTES / 8, WIDE_VECTORS = BINS / WIDE_LANES };

typedef struct {
    Doubles low, high, sum, squares, sketch[WIDE_VECTORS];
    Longs marked, nan, checksum;
    Count zeros;
} WideLanes;

INLINE WideLanes run_doubles(const Segment *segment, int count, bool careful) {
    WideLanes lanes = {.low = (Doubles){0} + INFINITY, .high = (Doubles){0} - INFINITY};
    const char *data = segment->data;
    const float *signs = segment->signs;
    const uint64_t *weights = WIDE_WEIGHTS + segment->column;
    Longs upper = {0};
    for (int64_t i = 0; i < count; i += BINS) {
        for (int line = 0; line < 8 * BINS; line += 64)
            __builtin_prefetch((const char *)((uintptr_t)data + 8 * i + PREFETCH + line));
        /* Sums of their own for each step, so that the additions need not wait for each other. */
        Doubles sum = -(Doubles){0}, squares = sum;
        UNROLLED for (int vector = 0; vector < WIDE_VECTORS; vector++) {
            int64_t at = i + vector * WIDE_LANES;
            Longs bits = LOAD(Longs, data + 8 * at), weight = LOAD(Longs, weights + at);
            if (BYTES == 64) { /* only AVX-512 multiplies whole 64-bit lanes */
                lanes.checksum += (bits ^ bits >> 32) * weight;
            } else {
                lanes.checksum += multiply_low(bits ^ bits >> 32, weight);
                upper += multiply_low(bits >> 32, weight);
            }
            Doubles x = (Doubles)bits, or_nan = x;
            lanes.zeros += zeros_in_doubles(x);
            if (careful) {
                Longs marked = (Longs)(x - x != 0);
                lanes.marked -= marked;
                lanes.nan -= (Longs)(x != x);
                or_nan = (Doubles)(bits | marked);
                x = (Doubles)(bits & ~marked);
            }
            lanes.low = lesser_doubles(or_nan, lanes.low);
            lanes.high = greater_doubles(or_nan, lanes.high);
            sum += x;
            squares += x * x;
            lanes.sketch[vector] += x * load_widened(signs + at);
        }
        lanes.sum += sum;
        lanes.squares += squares;
    }
    lanes.checksum += upper << 32;
    return lanes;
}

static void scan_doubles(const Segment *segment, int count, Totals *totals) {
    WideLanes lanes;
    bool careful = totals->mode == CAREFUL;
    if (!careful) {
        lanes = run_doubles(segment, count, false);
        careful = any((Ints)(lanes.squares - lanes.squares != 0));
    }
    if (careful) lanes = run_doubles(segment, count, true);
    totals->mode = any((Ints)lanes.marked) ? CAREFUL : PLAIN;
    Stats *stats = &totals->stats;
    /* Going through the lanes one by one is slow, and most segments would change nothing by it. */
    bool matters = totals->mode == CAREFUL || any((Ints)((lanes.low < stats->low) | (lanes.high > stats->high)));
    for (int lane = 0; matters && lane < WIDE_LANES; lane++) {
        stats->low = lanes.low[lane] < stats->low ? lanes.low[lane] : stats->low;
        stats->high = lanes.high[lane] > stats->high ? lanes.high[lane] : stats->high;
        stats->nan += lanes.nan[lane];
        stats->inf += lanes.marked[lane] - lanes.nan[lane];
    }
    ADD_TO(totals->sum, lanes.sum);
    ADD_TO(totals->squares, lanes.squares);
    stats->zeros += total_of(lanes.zeros);
    ADD_TO(totals->checksum, lanes.checksum * segment->row_weight);
    UNROLLED for (int vector = 0; vector < WIDE_VECTORS; vector++)
        ADD_TO(totals->bins + segment->first_bin + vector * WIDE_LANES, lanes.sketch[vector] * segment->row_sign);
}

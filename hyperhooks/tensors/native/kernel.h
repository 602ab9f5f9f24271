/* One pass over a buffer. docs/statistics.md defines the results.
 *
 *   module.c   the Python functions and the choice of instruction set
 *   walk.c     cuts a tensor into tasks and segments        norms.c   the same for many norms
 *   reader.c   puts strided elements side by side
 *   scan.h     one segment, in vectors of float32           doubles.h  in vectors of float64
 *   exact.c    one segment, value by value
 *   avx512.c, avx2.c, portable.c   a few primitives each, then scan.h; the last two also transpose.h
 */
#ifndef HYPERHOOKS_KERNEL_H
#define HYPERHOOKS_KERNEL_H

#include <stdbool.h>

#include "formats.h"

enum { ROW = 1024, BINS = 16, MAX_LANES = 16, CACHE_LINE = 64 };

/* `PACKED` in records.py. */
typedef struct {
    double low, high, sum, squares;
    int64_t nan, inf, zeros, saturated;
    uint64_t checksum;
    double sketch[BINS];
} Stats;

INLINE void include_in_range(Stats *stats, double value) {
    stats->low = value < stats->low ? value : stats->low;
    stats->high = value > stats->high ? value : stats->high;
}

/* Neighbouring elements that share a row of the checksum and a row of the sketch. */
typedef struct {
    const char *data;
    int count;
    Format format;
    int column;          /* of the first element, for its weight */
    uint64_t row_weight;
    const float *signs;  /* one for each element */
    double row_sign;
    int first_bin;       /* element i goes to bin (first_bin + i) % BINS */
} Segment;

typedef enum { PLAIN, MASK, CAREFUL } Mode;

/* A task's results so far. The lanes are added to `stats` at its end. */
typedef struct __attribute__((aligned(64))) {
    float low[MAX_LANES], high[MAX_LANES];
    double sum[MAX_LANES], squares[MAX_LANES];
    uint64_t checksum[MAX_LANES / 2];
    double bins[2 * BINS];  /* twice around, so that a rotated add needs no wrapping */
    Stats stats;
    Mode mode;              /* what the last segment needed, as a guess for the next */
    float mask_value, scale;
} Totals;

typedef struct { int64_t size, step; } Axis;

/* Copies rows that start at neighbouring elements to the addresses in `to`. False if they fill no square. */
typedef bool Transpose(char *const *to, const char *from, int64_t rows, Axis row, int width);
Transpose transpose_avx2, transpose_portable;

/* The code for one instruction set. */
typedef struct {
    const char *name;
    void (*scan)(const Segment *segment, Totals *totals);
    double (*squares)(const char *data, int64_t count, Format format);
    Transpose *transpose;
} Path;

extern const Path AVX512_PATH, AVX2_PATH, PORTABLE_PATH;

/* The words of `plan` in geometry.py. */
typedef struct {
    int64_t format, start, period, memory_axes, index_axes;
    Axis axes[];
} Plan;

typedef struct { const char *data; int64_t count; Format format; } Buffer;

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

/* The offset of the element at a row-major position, and how many are left on the innermost axis. */
INLINE int64_t locate(const Axis *axes, int64_t count, int64_t position, int64_t *left) {
    int64_t offset = 0;
    *left = axes[0].size - (count > 1 ? position % axes[0].size : position);
    for (int axis = 0; axis < count - 1; axis++) {
        offset += position % axes[axis].size * axes[axis].step;
        position /= axes[axis].size;
    }
    return offset + position * axes[count - 1].step;
}

/* reader.c */
typedef struct {
    char spare[ROW * 8] __attribute__((aligned(64)));
    const Path *path;
    const char *data;
    const Plan *plan;
    char *window;        /* of a transposed tensor, the elements from `first` up to `past`; or NULL */
    int64_t rows, group; /* how many rows fit in the window, and how many elements lie between two gaps */
    int64_t first, past, end;
} Reader;

bool is_transposed(const Plan *plan);
void open_reader(Reader *reader, const Path *path, const char *data, const Plan *plan, int64_t end);
const char *read_elements(Reader *reader, int64_t position, int count);
void close_reader(Reader *reader);

/* tables.c */
extern uint32_t WEIGHTS[ROW], NEXT_WEIGHTS[ROW];
extern int16_t WEIGHT_DIGITS[2][ROW];
extern float SIGNS[2 * ROW];
extern uint64_t WIDE_WEIGHTS[ROW];
void fill_tables(void);

INLINE uint64_t mix(uint64_t z) {
    z = (z + 1) * 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
}

/* exact.c */
void scan_exactly(const Segment *segment, int first, Stats *stats);
double exact_squares(const char *data, int64_t count, Format format);
double exact_norm(const Buffer *buffer);

/* walk.c, norms.c */
int64_t plan_count(const Plan *plan);
void measure(const Path *path, const char *data, const Plan *plan, bool per_sample, int threads, Stats *stats);
bool norms(const Path *path, const Buffer *buffers, int64_t count, int threads, double *results);

/* threads.c */
void prepare_threads(void);
void run_tasks(void (*task)(void *context, int64_t number), void *context, int64_t tasks, int64_t elements,
               int threads);

#endif

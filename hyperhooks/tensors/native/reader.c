/* Gives a tensor's elements in row-major order: where they lie if possible, or else as a copy. */
#include <stdlib.h>

#include "kernel.h"

/* A transposed tensor is read through a window, in bands of as many rows as lie in BAND_BYTES. */
enum { BAND_BYTES = 512, SMALLEST_SIDE = 16, LARGEST_WINDOW_BYTES = 8 << 20 };

/* Elements that lie an equal number of bytes apart. */
typedef struct { const char *data; int64_t count, step; } Run;

/* Then neighbours in a row share no cache line, and it pays to read several rows at once. */
bool is_transposed(const Plan *plan) {
    return plan->memory_axes > 1 && plan->axes[1].step == width_of(plan->format) &&
           plan->axes[1].size >= SMALLEST_SIDE && plan->axes[0].size >= SMALLEST_SIDE;
}

void open_reader(Reader *reader, const Path *path, const char *data, const Plan *plan, int64_t end) {
    reader->path = path;
    reader->data = data;
    reader->plan = plan;
    reader->window = NULL;
    reader->first = reader->past = 0;
    reader->end = end;
    if (!is_transposed(plan)) return;
    int64_t width = width_of(plan->format), row_size = plan->axes[0].size;
    int64_t band = smaller(BAND_BYTES, LARGEST_WINDOW_BYTES / row_size);
    if (band > CACHE_LINE) band -= band % CACHE_LINE; /* or two bands would each fetch the line between them */
    reader->rows = smaller(band / width, plan->axes[1].size);
    /* Rows that lie a power of two apart push each other out of the cache. So the window has a gap wherever
     * a row and a segment end together. */
    for (reader->group = row_size; reader->group % ROW;) reader->group *= 2;
    void *window;
    if (reader->rows && !posix_memalign(&window, CACHE_LINE, reader->rows * (row_size * width + CACHE_LINE)))
        reader->window = window;
}

void close_reader(Reader *reader) { free(reader->window); }

INLINE void copy_each(char *to, Run run, int width) {
    for (int64_t i = 0; i < run.count; i++) memcpy(to + i * width, run.data + i * run.step, width);
}

static void copy_run(char *to, Run run, int width) {
    if (run.step == width) memcpy(to, run.data, run.count * width);
    else switch (width) {
        case 1: copy_each(to, run, 1); break;
        case 2: copy_each(to, run, 2); break;
        case 4: copy_each(to, run, 4); break;
        default: copy_each(to, run, 8);
    }
}

INLINE char *in_window(const Reader *reader, int64_t at, int width) {
    return reader->window + at * width + at / reader->group * CACHE_LINE;
}

/* Fills the window with the band that starts at the row of a position. */
static void fill_window(Reader *reader, int64_t position, int width) {
    const Plan *plan = reader->plan;
    const Axis row = plan->axes[0];
    int64_t first_row = position / row.size, left;
    int64_t to_next_plane = plan->axes[1].size - first_row % plan->axes[1].size;
    int64_t rows = smaller(smaller(reader->rows, to_next_plane), (reader->end - 1) / row.size + 1 - first_row);
    reader->first = first_row * row.size;
    reader->past = reader->first + rows * row.size;
    const char *from = reader->data + locate(plan->axes, plan->memory_axes, reader->first, &left);
    char *to[BAND_BYTES] = {0};
    for (int64_t i = 0; i < rows; i++) to[i] = in_window(reader, i * row.size, width);
    if (reader->path->transpose(to, from, rows, row, width)) return;
    for (int64_t i = 0; i < rows; i++) copy_run(to[i], (Run){from + i * width, row.size, row.step}, width);
}

/* The longest run that starts at a position. */
INLINE Run run_at(Reader *reader, int64_t position, int width) {
    const Plan *plan = reader->plan;
    if (!reader->window) {
        int64_t left, offset = locate(plan->axes, plan->memory_axes, position, &left);
        return (Run){reader->data + offset, left, plan->axes[0].step};
    }
    if (position >= reader->past) fill_window(reader, position, width);
    int64_t at = position - reader->first, to_gap = reader->group - at % reader->group;
    return (Run){in_window(reader, at, width), smaller(to_gap, reader->past - position), width};
}

const char *read_elements(Reader *reader, int64_t position, int count) {
    int width = width_of(reader->plan->format);
    for (int64_t done = 0; done < count;) {
        Run run = run_at(reader, position + done, width);
        if (!done && run.step == width && run.count >= count) return run.data;
        run.count = smaller(run.count, count - done);
        copy_run(reader->spare + done * width, run, width);
        done += run.count;
    }
    return reader->spare;
}

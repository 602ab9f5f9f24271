/* Gives a tensor's elements in row-major order: where they lie if possible, or else through a window. */
#include <stdlib.h>

#include "kernel.h"

enum { TILE = 16, LARGEST_WINDOW = 1024 * ROW };

/* Then neighbours in a row share no cache line, and it pays to read several rows at once. */
INLINE bool is_transposed(const Plan *plan) {
    return plan->memory_axes > 1 && plan->axes[1].step == width_of(plan->format) &&
           plan->axes[1].size >= TILE && plan->axes[0].size >= TILE;
}

void open_reader(Reader *reader, const char *data, const Plan *plan, int64_t end) {
    reader->data = data;
    reader->plan = plan;
    reader->first = reader->past = 0;
    reader->end = end;
    int64_t wanted = smaller(TILE * plan->axes[0].size + ROW, LARGEST_WINDOW);
    char *window = is_transposed(plan) ? malloc(wanted * width_of(plan->format)) : NULL;
    reader->window = window ? window : reader->spare;
    reader->capacity = window ? wanted : 0;
}

void close_reader(Reader *reader) {
    if (reader->window != reader->spare) free(reader->window);
}

INLINE void copy_row(char *to, const char *from, int64_t count, int64_t step, int width) {
    if (step == width) memcpy(to, from, count * width);
    else for (int64_t i = 0; i < count; i++) memcpy(to + i * width, from + i * step, width);
}

/* Up to TILE whole rows of a transposed tensor. */
INLINE void copy_rows(char *to, const char *from, int64_t rows, Axis row, int width) {
    char tile[TILE][TILE * 8];
    int64_t column = 0;
    for (; column + TILE <= row.size; column += TILE) {
        for (int i = 0; i < TILE; i++) {
            const char *source = from + (column + i) * row.step;
            __builtin_prefetch((const char *)((uintptr_t)source + TILE * row.step));
            if (rows == TILE) memcpy(tile[i], source, TILE * width); /* a constant size is inlined */
            else memcpy(tile[i], source, rows * width);
        }
        for (int64_t i = 0; i < rows; i++)
            copy_row(to + (i * row.size + column) * width, tile[0] + i * width, TILE, sizeof *tile, width);
    }
    for (int64_t i = 0; i < rows; i++)
        copy_row(to + (i * row.size + column) * width, from + i * width + column * row.step, row.size - column,
                 row.step, width);
}

/* Fills the window with at least `needed` elements, and with more if they come cheap. */
INLINE void fill(Reader *reader, int64_t position, int64_t needed, int width) {
    const Plan *plan = reader->plan;
    const Axis row = plan->axes[0];
    int64_t room = reader->capacity ? smaller(reader->capacity, reader->end - position) : needed;
    int64_t done = 0, left;
    if (position < reader->past) {
        done = reader->past - position;
        memmove(reader->window, reader->window + (position - reader->first) * width, done * width);
    }
    while (done < needed) {
        const char *from = reader->data + locate(plan->axes, plan->memory_axes, position + done, &left);
        int64_t rows = 0;
        if (reader->capacity && left == row.size) {
            int64_t to_next_plane = plan->axes[1].size - (position + done) / row.size % plan->axes[1].size;
            rows = smaller(smaller(TILE, to_next_plane), (room - done) / row.size);
        }
        left = rows ? rows * row.size : smaller(left, room - done);
        if (rows) copy_rows(reader->window + done * width, from, rows, row, width);
        else copy_row(reader->window + done * width, from, left, row.step, width);
        done += left;
    }
    reader->first = position;
    reader->past = position + done;
}

const char *read_elements(Reader *reader, int64_t position, int count) {
    const Plan *plan = reader->plan;
    int64_t width = width_of(plan->format), left;
    if (plan->axes[0].step == width) {
        const char *from = reader->data + locate(plan->axes, plan->memory_axes, position, &left);
        if (left >= count) return from;
    }
    if (position + count > reader->past) switch (width) {
        case 1: fill(reader, position, count, 1); break;
        case 2: fill(reader, position, count, 2); break;
        case 4: fill(reader, position, count, 4); break;
        default: fill(reader, position, count, 8);
    }
    return reader->window + (position - reader->first) * width;
}

/* Transposes a band of rows in registers. A vector holds PARTS lines of 16 bytes, each from a square of its own,
 * since shuffles within 16 bytes are the cheap ones. The including file defines:
 *
 *   TRANSPOSE                the name of the function
 *   load_parts(data, step)   a vector whose lines lie `step` bytes apart
 *   zip(a, b, width, half)   in each line, the elements of the first or second halves of a and b, in turns
 */

enum { LINE = 16, PARTS = BYTES / LINE, COLUMNS_AHEAD = 32, CACHED_BYTES = 8 << 20 };

INLINE void transpose_squares(char *const *to, int64_t offset, const char *from, int64_t step, int width) {
    const int side = LINE / width;
    Bytes lines[LINE], zipped[LINE];
    UNROLLED for (int i = 0; i < side; i++) lines[i] = load_parts(from + i * step, side * step);
    UNROLLED for (int round = 0; round < __builtin_ctz(side); round++) {
        UNROLLED for (int i = 0; i < side; i++)
            zipped[i] = zip(lines[i / 2], lines[i / 2 + side / 2], width, i % 2);
        UNROLLED for (int i = 0; i < side; i++) lines[i] = zipped[i];
    }
    UNROLLED for (int i = 0; i < side; i++) STORE(to[i] + offset, lines[i]);
}

/* At the edges, the last squares overlap those before them. */
INLINE bool transpose_band(char *const *to, const char *from, int64_t rows, Axis row, int width) {
    const int down = LINE / width, across = PARTS * down;
    if (rows < down || row.size < across) return false;
    /* The processor does not foresee jumps from page to page. But prefetching only slows what is in the cache. */
    bool large = row.size * row.step > CACHED_BYTES;
    for (int64_t next_column = 0; next_column < row.size; next_column += across) {
        int64_t column = smaller(next_column, row.size - across);
        const char *top = from + column * row.step;
        const char *ahead = from + smaller(column + COLUMNS_AHEAD, row.size - across) * row.step;
        for (int64_t first = 0; first < rows - down; first += down) {
            if (large && first * width % CACHE_LINE == 0)
                UNROLLED for (int i = 0; i < across; i++)
                    __builtin_prefetch(ahead + i * row.step + first * width, 0, 2);
            transpose_squares(to + first, column * width, top + first * width, row.step, width);
        }
        transpose_squares(to + rows - down, column * width, top + (rows - down) * width, row.step, width);
    }
    return true;
}

bool TRANSPOSE(char *const *to, const char *from, int64_t rows, Axis row, int width) {
    switch (width) {
    case 1: return transpose_band(to, from, rows, row, 1);
    case 2: return transpose_band(to, from, rows, row, 2);
    case 4: return transpose_band(to, from, rows, row, 4);
    default: return transpose_band(to, from, rows, row, 8);
    }
}

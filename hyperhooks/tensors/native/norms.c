/* The L2 norms of many buffers. The threads share out pieces, so one huge buffer occupies them all. */
#include <stdlib.h>

#include "kernel.h"

enum { PIECE = 256 * ROW, ELEMENTS_FOR_THREADS = 16 * PIECE };

typedef struct { Buffer buffer; double squares; } Piece;
typedef struct { const Path *path; Piece *pieces; } Job;

static void run_piece(void *context, int64_t number) {
    const Job *job = context;
    Piece *piece = &job->pieces[number];
    piece->squares = job->path->squares(piece->buffer.data, piece->buffer.count, piece->buffer.format);
}

bool norms(const Path *path, const Buffer *buffers, int64_t count, int threads, double *results) {
    int64_t elements = 0;
    for (int64_t i = 0; i < count; i++) elements += buffers[i].count;
    Job job = {path, malloc((count + elements / PIECE + 1) * sizeof(Piece))};
    if (!job.pieces) return false;

    Piece *piece = job.pieces;
    for (const Buffer *whole = buffers; whole < buffers + count; whole++)
        for (int64_t first = 0; first < whole->count; first += PIECE) {
            int64_t size = smaller(whole->count - first, PIECE);
            piece++->buffer = (Buffer){whole->data + first * width_of(whole->format), size, whole->format};
        }
    /* This runs on every step, and on a busy machine waiting for a thread can take milliseconds. */
    run_tasks(run_piece, &job, piece - job.pieces, elements, elements < ELEMENTS_FOR_THREADS ? 1 : threads);

    piece = job.pieces;
    for (int64_t i = 0; i < count; i++) {
        double squares = 0;
        for (int64_t first = 0; first < buffers[i].count; first += PIECE) squares += piece++->squares;
        bool out_of_range = buffers[i].format == FLOAT64 && (isinf(squares) || squares < 1e-280);
        results[i] = out_of_range ? exact_norm(&buffers[i]) : sqrt(squares);
    }
    free(job.pieces);
    return true;
}

/* Cuts a tensor into tasks for the threads, and a task into segments. Neither cut depends on the strides
 * or on the number of threads, so neither does a single bit of the result. */
#include "kernel.h"

enum { SMALLEST_TASK = 32 * ROW, MAX_TASKS = 128 };

typedef struct {
    const Path *path;
    const char *data;
    const Plan *plan;
    int64_t count, period, task_size, tasks_per_reader;
    Stats *results;
    const float *repeated_signs; /* of many short samples in a row, or NULL */
} Job;

static const Stats NO_STATS = {.low = INFINITY, .high = -INFINITY};

INLINE const float *signs_of_row(uint64_t hash) { return SIGNS + (hash >> 32) % ROW; }

/* The longest segment that starts at a position, still without its data. */
INLINE Segment segment_at(const Job *job, int64_t position, int64_t end) {
    const Plan *plan = job->plan;
    const Axis *axes = plan->axes + plan->memory_axes;
    int64_t count;
    uint64_t index = plan->start + locate(axes, plan->index_axes, position, &count), in_sample = index;
    count = axes[0].step == 1 ? smaller(smaller(count, end - position), ROW - index % ROW) : 1;
    uint64_t hash = mix(index / ROW), sketch_hash = hash;
    if (job->period) {
        in_sample = index % job->period;
        if (!job->repeated_signs) count = smaller(count, smaller(job->period - in_sample, ROW - in_sample % ROW));
        sketch_hash = mix(in_sample / ROW);
    }
    return (Segment){
        .count = count,
        .format = plan->format,
        .column = index % ROW,
        .row_weight = hash | 1,
        .signs = (job->repeated_signs ?: signs_of_row(sketch_hash)) + in_sample % ROW,
        .row_sign = (int64_t)sketch_hash >> 63 | 1,
        .first_bin = (in_sample + (sketch_hash >> 48)) % BINS,
    };
}

static Stats add_lanes(const Totals *totals) {
    Stats stats = totals->stats;
    for (int lane = 0; lane < MAX_LANES; lane++) {
        stats.low = totals->low[lane] < stats.low ? totals->low[lane] : stats.low;
        stats.high = totals->high[lane] > stats.high ? totals->high[lane] : stats.high;
        stats.sum += totals->sum[lane];
        stats.squares += totals->squares[lane];
    }
    for (int lane = 0; lane < MAX_LANES / 2; lane++) stats.checksum += totals->checksum[lane];
    for (int bin = 0; bin < BINS; bin++) stats.sketch[bin] += totals->bins[bin] + totals->bins[BINS + bin];
    return stats;
}

static Stats run_task(const Job *job, Reader *reader, int64_t position, int64_t end) {
    Totals totals = {.stats = NO_STATS, .mode = PLAIN, .scale = 1};
    for (int lane = 0; lane < MAX_LANES; lane++) totals.low[lane] = INFINITY, totals.high[lane] = -INFINITY;
    int64_t step = job->plan->axes[0].step;
    /* Asking the reader would add a twentieth to the time of a contiguous tensor. */
    bool in_place = job->plan->memory_axes == 1 && step == width_of(job->plan->format);
    while (position < end) {
        Segment segment = segment_at(job, position, end);
        segment.data = in_place ? job->data + position * step : read_elements(reader, position, segment.count);
        job->path->scan(&segment, &totals);
        position += segment.count;
    }
    return add_lanes(&totals);
}

static void run_reader(void *context, int64_t number) {
    const Job *job = context;
    int64_t size = job->task_size, first = number * job->tasks_per_reader * size;
    int64_t end = smaller(first + job->tasks_per_reader * size, job->count);
    Reader reader;
    open_reader(&reader, job->path, job->data, job->plan, end);
    for (; first < end; first += size)
        job->results[first / size] = run_task(job, &reader, first, smaller(first + size, end));
    close_reader(&reader);
}

static void merge(Stats *into, const Stats *part) {
    into->low = part->low < into->low ? part->low : into->low;
    into->high = part->high > into->high ? part->high : into->high;
    into->sum += part->sum;
    into->squares += part->squares;
    into->nan += part->nan;
    into->inf += part->inf;
    into->zeros += part->zeros;
    into->saturated += part->saturated;
    into->checksum += part->checksum;
    for (int bin = 0; bin < BINS; bin++) into->sketch[bin] += part->sketch[bin];
}

int64_t plan_count(const Plan *plan) {
    int64_t count = 1;
    for (int axis = 0; axis < plan->memory_axes; axis++) count *= plan->axes[axis].size;
    return count;
}

void measure(const Path *path, const char *data, const Plan *plan, bool per_sample, int threads, Stats *stats) {
    Stats results[MAX_TASKS];
    Job job = {path, data, plan, plan_count(plan), per_sample ? plan->period : 0, SMALLEST_TASK, 1, results};
    /* Short samples would make short segments. All have the same signs, so one segment can span many. */
    float signs[3 * ROW] __attribute__((aligned(64)));
    if (job.period && job.period < ROW && job.period % BINS == 0) {
        for (int64_t at = 0; at < smaller(job.count, ROW) + job.period; at += job.period)
            memcpy(signs + at, signs_of_row(mix(0)), job.period * sizeof *signs);
        job.repeated_signs = signs;
    }
    while (job.task_size * MAX_TASKS < job.count) job.task_size *= 2;
    int64_t tasks = (job.count + job.task_size - 1) / job.task_size;
    /* A window on a transposed tensor holds more rows than a task has, so each thread gets one long stretch. */
    if (is_transposed(plan) && threads > 0) job.tasks_per_reader = (tasks + threads - 1) / threads;
    run_tasks(run_reader, &job, (tasks + job.tasks_per_reader - 1) / job.tasks_per_reader, job.count, threads);
    *stats = NO_STATS;
    for (int64_t task = 0; task < tasks; task++) merge(stats, &results[task]);
}

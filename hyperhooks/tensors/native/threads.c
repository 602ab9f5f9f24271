/* Runs tasks on torch's own OpenMP threads where it can: they are awake already, and threads of ours would
 * have to compete with them. Elsewhere threads are started for one call, so none outlives it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

#include "kernel.h"

enum { ELEMENTS_FOR_OPENMP = 64 * ROW, ELEMENTS_PER_NEW_THREAD = 1024 * ROW, MAX_NEW_THREADS = 63 };

typedef void (*Parallel)(void (*body)(void *), void *context, unsigned threads, unsigned flags);

typedef struct {
    void (*task)(void *context, int64_t number);
    void *context;
    int64_t count, next, share;
} Queue;

/* A forked child has none of its parent's OpenMP threads, and would wait for them for ever. */
static bool forked;

static void note_fork(void) { forked = true; }

/* Whether this process was forked before it loaded us. Only Linux tells. */
static bool was_forked(void) {
    enum { FORKED_WITHOUT_EXEC = 0x40 };
    char line[512] = "";
    unsigned flags = 0;
    FILE *file = fopen("/proc/self/stat", "r");
    if (!file) return false;
    const char *after_name = fgets(line, sizeof line, file) ? strrchr(line, ')') : NULL;
    fclose(file);
    if (after_name) sscanf(after_name, ") %*c %*d %*d %*d %*d %*d %u", &flags);
    return flags & FORKED_WITHOUT_EXEC;
}

void prepare_threads(void) {
    forked = was_forked();
    pthread_atfork(NULL, NULL, note_fork);
}

static Parallel find_openmp(void) {
    static Parallel found; /* torch may be loaded after us, so a miss is not final */
    if (forked) return NULL;
    Parallel parallel = __atomic_load_n(&found, __ATOMIC_RELAXED);
    if (!parallel) {
        parallel = (Parallel)dlsym(RTLD_DEFAULT, "GOMP_parallel");
        __atomic_store_n(&found, parallel, __ATOMIC_RELAXED);
    }
    return parallel;
}

static void work(void *context) {
    Queue *queue = context;
    int64_t first;
    while ((first = __atomic_fetch_add(&queue->next, queue->share, __ATOMIC_RELAXED)) < queue->count)
        for (int64_t number = first; number < first + queue->share && number < queue->count; number++)
            queue->task(queue->context, number);
}

static void *work_in_thread(void *queue) {
    work(queue);
    return NULL;
}

static void work_with_new_threads(Queue *queue, int64_t threads) {
    pthread_t helpers[MAX_NEW_THREADS];
    int started = 0;
    while (started < threads - 1 && started < MAX_NEW_THREADS &&
           pthread_create(&helpers[started], NULL, work_in_thread, queue) == 0)
        started++;
    work(queue);
    while (started) pthread_join(helpers[--started], NULL);
}

void run_tasks(void (*task)(void *context, int64_t number), void *context, int64_t tasks, int64_t elements,
               int threads) {
    Queue queue = {task, context, tasks, 0, 1};
    if (threads < 2 || elements < ELEMENTS_FOR_OPENMP) {
        for (int64_t number = 0; number < tasks; number++) task(context, number);
        return;
    }
    queue.share += tasks / (8 * threads); /* neighbours together, so that prefetching pays */
    Parallel parallel = find_openmp();
    int64_t worthwhile = elements / ELEMENTS_PER_NEW_THREAD;
    /* Always the whole team: asked for fewer threads, libgomp ends the others. */
    if (parallel) parallel(work, &queue, threads, 0);
    else work_with_new_threads(&queue, smaller(worthwhile, threads));
}

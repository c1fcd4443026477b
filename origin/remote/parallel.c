#include "origin/remote/parallel.h"

#include <stdatomic.h>

#include "origin/origin.h"
#include "util/pool.h"

#define WIDTH 4

struct steps {
    int (*step)(void *context, size_t index);
    void *context;
    size_t count;
    atomic_size_t next;
    atomic_int error;
    struct why detail; /* written by the thread that set `error` */
};

static void *take_steps(void *argument)
{
    struct steps *steps = argument;

    for (size_t index; !steps->error && (index = steps->next++) < steps->count;) {
        int none = 0, rc = steps->step(steps->context, index);
        if (rc && atomic_compare_exchange_strong(&steps->error, &none, rc))
            steps->detail = *origin_detail();
    }
    return NULL;
}

int parallel_run(size_t count, int (*step)(void *context, size_t index), void *context)
{
    struct steps steps = {step, context, count};
    pthread_t helpers[WIDTH - 1];
    size_t started = 0;

    while (started < WIDTH - 1 && started + 1 < count &&
           !thread_start(&helpers[started], "transfer", take_steps, &steps))
        started++;
    take_steps(&steps);
    while (started)
        pthread_join(helpers[--started], NULL);
    *origin_detail() = steps.detail;
    return steps.error;
}

/* A frozen weight with its adapter, and the table in which its products are kept from sampling to
 * learning. See ../kept_products.py. */

#include <string.h>

#include "kernels.h"

static void compute(long threads, long count, const Projection *p, const float *rows,
                    float *low_rank, float *output) {
    narrow_rows(threads, count, p->inputs, p->rank, rows, p->down, low_rank);
    multiply_frozen(threads, count, p->inputs, p->outputs, rows, p->weight, output,
                    &(LowRank){p->rank, low_rank, p->up});
    if (p->bias) {
        EACH_ROW for (long i = 0; i < count; i++)
            for (long d = 0; d < p->outputs; d += LANES)
                AT(output + i * p->outputs + d) += AT(p->bias + d);
    }
}

static void copy(long width, const float *from, float *to) {
    memcpy(to, from, width * sizeof(float));
}

/* Row i's output, followed by its low-rank product. */
static float *kept_at(const Places *places, const Projection *p, long i) {
    return places->table + places->rows[i] * places->width + p->column;
}

static void keep(long threads, long count, const Projection *p, const float *low_rank,
                 const float *output, const Places *places) {
    EACH_ROW for (long i = 0; i < count; i++) {
        if (places->rows[i] < 0) continue;
        copy(p->outputs, output + i * p->outputs, kept_at(places, p, i));
        copy(p->rank, low_rank + i * p->rank, kept_at(places, p, i) + p->outputs);
    }
}

/* The rows that were not kept are computed side by side, so that the weight is read only once. */
static void recall(long threads, long count, const Projection *p, const float *rows,
                   float *low_rank, float *output, const Places *places, float *spare) {
    long missing = 0, missing_before[count];
    for (long i = 0; i < count; i++) missing_before[i] = missing, missing += places->rows[i] < 0;
    float *inputs = spare, *outputs = inputs + missing * p->inputs;
    float *low_ranks = outputs + missing * p->outputs;
    if (missing) {
        EACH_ROW for (long i = 0; i < count; i++)
            if (places->rows[i] < 0)
                copy(p->inputs, rows + i * p->inputs, inputs + missing_before[i] * p->inputs);
        compute(threads, missing, p, inputs, low_ranks, outputs);
    }
    EACH_ROW for (long i = 0; i < count; i++) {
        long n = missing_before[i];
        const float *kept = places->rows[i] < 0 ? NULL : kept_at(places, p, i);
        copy(p->outputs, kept ? kept : outputs + n * p->outputs, output + i * p->outputs);
        copy(p->rank, kept ? kept + p->outputs : low_ranks + n * p->rank, low_rank + i * p->rank);
    }
}

/* Without `places`, nothing is kept or recalled. Recalling needs `spare` room, for each row as many
 * floats as the inputs, outputs and rank together. */
void project(long threads, long count, const Projection *p, const float *rows, float *low_rank,
             float *output, const Places *places, float *spare) {
    if (places && places->reading) {
        recall(threads, count, p, rows, low_rank, output, places, spare);
    } else {
        compute(threads, count, p, rows, low_rank, output);
        if (places) keep(threads, count, p, low_rank, output, places);
    }
}

/* All but the gradient of `down`, which needs the rows that went in. */
void project_backward(long threads, long count, const Projection *p, const float *low_rank,
                      const float *of_output, float *of_low_rank, float *of_rows, float *of_up) {
    Projection back = {p->outputs, p->inputs, p->rank, .weight = p->transposed, .down = p->up,
                       .up = p->down};
    correlate(threads, count, p->outputs, p->rank, low_rank, of_output, of_up);
    compute(threads, count, &back, of_output, of_low_rank, of_rows);
}

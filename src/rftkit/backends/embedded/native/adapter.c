/* The products of a low-rank adapter, which are too thin for a general kernel. See adapter.py.
 * Widths are multiples of LANES. */

#include "kernels.h"

/* narrow[i, j] = rows[i] . down[j], for `tall` of the one and `some` of the other. */
INLINED void dots(int tall, int some, long width, long rank, const float *rows, const float *down,
                  float *narrow) {
    floats sums[TALL][WIDE];
    UNROLLED for (int i = 0; i < tall; i++)
        UNROLLED for (int j = 0; j < some; j++) sums[i][j] = (floats){0};
    for (long k = 0; k < width; k += LANES)
        UNROLLED for (int i = 0; i < tall; i++)
            UNROLLED for (int j = 0; j < some; j++)
                sums[i][j] += AT(rows + i * width + k) * AT(down + j * width + k);
    UNROLLED for (int i = 0; i < tall; i++)
        UNROLLED for (int j = 0; j < some; j++) {
            typedef float four __attribute__((vector_size(16)));
            union { floats whole; four parts[LANES / 4]; } sum = {sums[i][j]};
            UNROLLED for (int part = 1; part < LANES / 4; part++) sum.parts[0] += sum.parts[part];
            four last = sum.parts[0];
            narrow[i * rank + j] = (last[0] + last[2]) + (last[1] + last[3]);
        }
}

INLINED void narrowed(int tall, long width, long rank, const float *rows, const float *down,
                      float *narrow) {
    long j = 0;
    for (; j + WIDE <= rank; j += WIDE)
        dots(tall, WIDE, width, rank, rows, down + j * width, narrow + j);
    for (; j < rank; j++) dots(tall, 1, width, rank, rows, down + j * width, narrow + j);
}

static void narrow_some(long count, long width, long rank, const float *rows, const float *down,
                        float *narrow) {
    if (count == TALL) narrowed(TALL, width, rank, rows, down, narrow);
    else
        for (long i = 0; i < count; i++)
            narrowed(1, width, rank, rows + i * width, down, narrow + i * rank);
}

/* narrow = rows down^T. */
void narrow_rows(long threads, long count, long inputs, long rank, const float *rows,
                 const float *down, float *narrow) {
#pragma omp parallel for schedule(static) num_threads(threads)
    for (long first = 0; first < count; first += TALL)
        narrow_some(MIN(TALL, count - first), inputs, rank, rows + first * inputs, down,
                    narrow + first * rank);
}

/* narrow = rows down^T, and output += narrow up. */
void add_low_rank(long threads, long count, long inputs, long outputs, long rank, const float *rows,
                  const float *down, const float *up, float *narrow, float *output) {
#pragma omp parallel for schedule(static) num_threads(threads)
    for (long first = 0; first < count; first += TALL) {
        long tall = MIN(TALL, count - first);
        narrow_some(tall, inputs, rank, rows + first * inputs, down, narrow + first * rank);
        multiply(tall, outputs, rank, (Strided){narrow + first * rank, rank, 1}, up,
                 output + first * outputs, outputs, true);
    }
}

/* product = narrow^T rows. */
void correlate(long threads, long count, long width, long rank, const float *narrow,
               const float *rows, float *product) {
#pragma omp parallel num_threads(threads)
    /* A few rows at a time, from end to end, is an order that the processor prefetches. */
    for (long first = 0; first < count; first += 16) {
#pragma omp for schedule(static) nowait
        for (long j = 0; j < width; j += COLUMNS)
            multiply(rank, MIN(COLUMNS, width - j), MIN(16, count - first),
                     (Strided){narrow + first * rank, 1, rank}, rows + first * width + j,
                     product + j, width, first > 0);
    }
}

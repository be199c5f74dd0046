/* The kernels that layer.c is made of. */

#include "vectors.h"

#define EACH_ROW _Pragma("omp parallel for schedule(static) num_threads(threads)")

/* narrow up, where narrow is [count, rank] and up is [rank, outputs]. */
typedef struct { long rank; const float *narrow, *up; } LowRank;
typedef struct { int64_t first_query, queries, first_key, keys; } Block;
/* Bit i of seen_by is set if the block's query i attends to this key. */
typedef struct { uint32_t slot, seen_by; } Key;
/* rows weight^T + bias + rows down^T up. The rank may be 0. Its products begin at `column` in the
 * table of kept ones. */
typedef struct {
    long inputs, outputs, rank, column;
    const bits *weight, *transposed;
    const float *bias, *down, *up;
} Projection;
/* Each token's row in that table, which is negative if it has none. */
typedef struct { long reading, width; float *table; const int64_t *rows; } Places;

void multiply_frozen(long threads, long count, long inputs, long outputs, const float *rows,
                     const bits *packed, float *product, const LowRank *extra);
void narrow_rows(long threads, long count, long inputs, long rank, const float *rows,
                 const float *down, float *narrow);
void correlate(long threads, long count, long width, long rank, const float *narrow,
               const float *rows, float *product);
void project(long threads, long count, const Projection *p, const float *rows, float *low_rank,
             float *output, const Places *places, float *spare);
void project_backward(long threads, long count, const Projection *p, const float *low_rank,
                      const float *of_output, float *of_low_rank, float *of_rows, float *of_up);
void attend(long threads, long count, const Block *blocks, const Key *keys, long key_heads,
            long repeats, long size, const float *query, const float *key, const float *value,
            const float *scale, float *output, float *log_mass);

/* The kernels that layer.c is made of. */

#include "vectors.h"

/* narrow up, where narrow is [count, rank] and up is [rank, outputs]. */
typedef struct { long rank; const float *narrow, *up; } LowRank;
typedef struct { int64_t first_query, queries, first_key, keys; } Block;
/* Bit i of seen_by is set if the block's query i attends to this key. */
typedef struct { uint32_t slot, seen_by; } Key;

void multiply_frozen(long threads, long count, long inputs, long outputs, const float *rows,
                     const bits *packed, float *product, const LowRank *extra);
void narrow_rows(long threads, long count, long inputs, long rank, const float *rows,
                 const float *down, float *narrow);
void correlate(long threads, long count, long width, long rank, const float *narrow,
               const float *rows, float *product);
void attend(long threads, long count, const Block *blocks, const Key *keys, long key_heads,
            long repeats, long size, const float *query, const float *key, const float *value,
            const float *scale, float *output, float *log_mass);

/* The two halves of a Llama decoder layer, before and after attention, with their gradients. See
 * ../compiled_layer.py. Every projection's widths are multiples of LANES. */

#include <math.h>
#include <string.h>

#include "kernels.h"

#define SIMD _Pragma("omp simd")

/* A row times `weight`, over the hypotenuse of the row's length and `floor`. */
typedef struct { const float *weight, *floor; } Norm;
typedef struct {
    long head_size, query_heads, key_heads;
    const float *scale;
    Norm first_norm, second_norm;
    Norm query_norm, key_norm; /* without a weight in a model that lacks them */
    Projection to_heads, merge, widen, narrow;
} Layer;
/* Where the gradients of a projection's adapter go. */
typedef struct { float *down, *up; } Adapter;

/* What a half keeps for its backward pass. All else is cheap to compute again. */
typedef struct { float *heads, *low_rank; } Opening;
typedef struct { float *middle, *both, *low_ranks[3]; } Closing;

/* The floats that each row needs: to keep in either half, and as any call's scratch. Like every
 * kernel, these are given the number of threads. */
int opening_floats(long threads, const Layer *l) { return l->to_heads.outputs + l->to_heads.rank; }

int closing_floats(long threads, const Layer *l) {
    return l->widen.inputs + l->widen.outputs + l->merge.rank + l->widen.rank + l->narrow.rank;
}

int scratch_floats(long threads, const Layer *l) {
    return 2 * l->merge.inputs + l->widen.inputs + l->narrow.inputs + opening_floats(threads, l) +
           closing_floats(threads, l);
}

static float *take(float **room, long some) {
    *room += some;
    return *room - some;
}

static Opening opening_in(float *room, long count, const Layer *l) {
    return (Opening){room, room + count * l->to_heads.outputs};
}

static Closing closing_in(float *room, long count, const Layer *l) {
    Closing c;
    c.middle = take(&room, count * l->widen.inputs);
    c.both = take(&room, count * l->widen.outputs);
    c.low_ranks[0] = take(&room, count * l->merge.rank);
    c.low_ranks[1] = take(&room, count * l->widen.rank);
    c.low_ranks[2] = room;
    return c;
}

static float dot(long width, const float *one, const float *other) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (long d = 0; d < width; d++) sum += one[d] * other[d];
    return sum;
}

static void add(long width, const float *these, float *sums) {
    SIMD for (long d = 0; d < width; d++) sums[d] += these[d];
}

static float shrinkage(long width, Norm norm, const float *row) {
    return 1 / sqrtf(dot(width, row, row) + *norm.floor * *norm.floor);
}

static void normalise(long width, Norm norm, const float *row, float *normed) {
    float factor = shrinkage(width, norm, row);
    SIMD for (long d = 0; d < width; d++) normed[d] = row[d] * factor * norm.weight[d];
}

/* Turns the gradient of the normed row into that of the row. */
static void normalise_backward(long width, Norm norm, const float *row, float *gradient) {
    float factor = shrinkage(width, norm, row);
    SIMD for (long d = 0; d < width; d++) gradient[d] *= factor * norm.weight[d];
    float along = dot(width, gradient, row) * factor * factor;
    SIMD for (long d = 0; d < width; d++) gradient[d] -= along * row[d];
}

/* Multiplies complex numbers by `turn`, or by its conjugate if `sense` is -1. */
static void rotate(long size, const float *turn, float sense, const float *head, float *turned) {
    SIMD for (long d = 0; d < size; d += 2) {
        float real = head[d], imaginary = head[d + 1], cos = turn[d], sin = sense * turn[d + 1];
        turned[d] = real * cos - imaginary * sin;
        turned[d + 1] = real * sin + imaginary * cos;
    }
}

static void place(long count, long size, Norm norm, const float *turn, const float *heads,
                  float *placed) {
    for (; count--; heads += size, placed += size) {
        if (norm.weight) normalise(size, norm, heads, placed);
        rotate(size, turn, 1, norm.weight ? placed : heads, placed);
    }
}

static void place_backward(long count, long size, Norm norm, const float *turn, const float *heads,
                           const float *of_placed, float *of_heads) {
    for (; count--; heads += size, of_placed += size, of_heads += size) {
        rotate(size, turn, -1, of_placed, of_heads);
        if (norm.weight) normalise_backward(size, norm, heads, of_heads);
    }
}

INLINED floats sigmoid(floats x) {
    /* The exponent is never positive, so it cannot overflow. */
    bits negative = (bits)(x < 0);
    floats small = exponential(where(negative, x, -x));
    return where(negative, small, (floats){0} + 1) / (1 + small);
}

/* Each row's key and value go to its slot, or without `slots` to its own place. */
void open_layer(long threads, long count, const Layer *l, float *scratch, const float *rows,
                float *kept, const float *turns, float *query, float *key, float *value,
                const int64_t *slots, const Places *places) {
    long width = l->to_heads.inputs, size = l->head_size;
    long queries = l->query_heads * size, keys = l->key_heads * size;
    Opening o = opening_in(kept, count, l);
    float *normed = take(&scratch, count * width);
    EACH_ROW for (long i = 0; i < count; i++)
        normalise(width, l->first_norm, rows + i * width, normed + i * width);
    project(threads, count, &l->to_heads, normed, o.low_rank, o.heads, places, scratch);
    EACH_ROW for (long i = 0; i < count; i++) {
        const float *heads = o.heads + i * l->to_heads.outputs, *turn = turns + i * size;
        long slot = slots ? slots[i] : i;
        place(l->query_heads, size, l->query_norm, turn, heads, query + i * queries);
        place(l->key_heads, size, l->key_norm, turn, heads + queries, key + slot * keys);
        memcpy(value + slot * keys, heads + queries + keys, keys * sizeof(float));
    }
}

void open_layer_backward(long threads, long count, const Layer *l, float *scratch,
                         const float *rows, float *kept, const float *turns, const float *of_query,
                         const float *of_key, const float *of_value, float *of_rows,
                         const Adapter *adapter) {
    long width = l->to_heads.inputs, size = l->head_size;
    long queries = l->query_heads * size, keys = l->key_heads * size;
    float *normed = take(&scratch, count * width);
    Opening o = opening_in(kept, count, l), of = opening_in(scratch, count, l);
    EACH_ROW for (long i = 0; i < count; i++) {
        const float *heads = o.heads + i * l->to_heads.outputs, *turn = turns + i * size;
        float *of_heads = of.heads + i * l->to_heads.outputs;
        place_backward(l->query_heads, size, l->query_norm, turn, heads, of_query + i * queries,
                       of_heads);
        place_backward(l->key_heads, size, l->key_norm, turn, heads + queries, of_key + i * keys,
                       of_heads + queries);
        memcpy(of_heads + queries + keys, of_value + i * keys, keys * sizeof(float));
    }
    project_backward(threads, count, &l->to_heads, o.low_rank, of.heads, of.low_rank, of_rows,
                     adapter->up);
    EACH_ROW for (long i = 0; i < count; i++) {
        normalise(width, l->first_norm, rows + i * width, normed + i * width);
        normalise_backward(width, l->first_norm, rows + i * width, of_rows + i * width);
    }
    correlate(threads, count, width, l->to_heads.rank, of.low_rank, normed, adapter->down);
}

void close_layer(long threads, long count, const Layer *l, float *scratch, const float *rows,
                 float *kept, const float *attended, float *result, const Places *places) {
    long width = l->widen.inputs, inner = l->narrow.inputs;
    Closing c = closing_in(kept, count, l);
    float *normed = take(&scratch, count * width), *gated = take(&scratch, count * inner);
    project(threads, count, &l->merge, attended, c.low_ranks[0], c.middle, places, scratch);
    EACH_ROW for (long i = 0; i < count; i++) {
        add(width, rows + i * width, c.middle + i * width);
        normalise(width, l->second_norm, c.middle + i * width, normed + i * width);
    }
    project(threads, count, &l->widen, normed, c.low_ranks[1], c.both, places, scratch);
    EACH_ROW for (long i = 0; i < count; i++) {
        const float *gate = c.both + 2 * i * inner, *signal = gate + inner;
        for (long d = 0; d < inner; d += LANES)
            AT(gated + i * inner + d) = AT(gate + d) * sigmoid(AT(gate + d)) * AT(signal + d);
    }
    project(threads, count, &l->narrow, gated, c.low_ranks[2], result, places, scratch);
    EACH_ROW for (long i = 0; i < count; i++) add(width, c.middle + i * width, result + i * width);
}

void close_layer_backward(long threads, long count, const Layer *l, float *scratch,
                          const float *of_result, float *kept, const float *attended,
                          float *of_rows, float *of_attended, const Adapter adapters[3]) {
    long width = l->widen.inputs, inner = l->narrow.inputs;
    float *normed = take(&scratch, count * width), *gated = take(&scratch, count * inner);
    Closing c = closing_in(kept, count, l), of = closing_in(scratch, count, l);

    /* `gated` holds its gradient at first, and is put back as that is used. */
    project_backward(threads, count, &l->narrow, c.low_ranks[2], of_result, of.low_ranks[2], gated,
                     adapters[2].up);
    EACH_ROW for (long i = 0; i < count; i++)
        for (long d = i * inner, at = 2 * d; d < (i + 1) * inner; d += LANES, at += LANES) {
            floats gate = AT(c.both + at), signal = AT(c.both + at + inner), open = sigmoid(gate);
            AT(of.both + at) = AT(gated + d) * signal * open * (1 + gate * (1 - open));
            AT(of.both + at + inner) = AT(gated + d) * gate * open;
            AT(gated + d) = gate * open * signal;
        }
    correlate(threads, count, inner, l->narrow.rank, of.low_ranks[2], gated, adapters[2].down);

    project_backward(threads, count, &l->widen, c.low_ranks[1], of.both, of.low_ranks[1], of_rows,
                     adapters[1].up);
    EACH_ROW for (long i = 0; i < count; i++) {
        normalise(width, l->second_norm, c.middle + i * width, normed + i * width);
        normalise_backward(width, l->second_norm, c.middle + i * width, of_rows + i * width);
        add(width, of_result + i * width, of_rows + i * width);
    }
    correlate(threads, count, width, l->widen.rank, of.low_ranks[1], normed, adapters[1].down);

    project_backward(threads, count, &l->merge, c.low_ranks[0], of_rows, of.low_ranks[0],
                     of_attended, adapters[0].up);
    correlate(threads, count, l->merge.inputs, l->merge.rank, of.low_ranks[0], attended,
              adapters[0].down);
}

/* Both halves and the attention between them, over a cache's keys and values. There is no room to
 * recall products, so `places` may only be written. */
void run_layer(long threads, long count, const Layer *l, float *scratch, const float *rows,
               const float *turns, const int64_t *slots, long block_count, const Block *blocks,
               const Key *keys, float *key, float *value, float *result, const Places *places) {
    float *query = take(&scratch, count * l->merge.inputs);
    float *attended = take(&scratch, count * l->merge.inputs);
    float *halves = take(&scratch, count * (l->widen.inputs + l->narrow.inputs));
    /* No backward pass follows, so the rest of the room serves each of these in turn. */
    open_layer(threads, count, l, halves, rows, scratch, turns, query, key, value, slots, places);
    attend(threads, block_count, blocks, keys, l->key_heads, l->query_heads / l->key_heads,
           l->head_size, query, key, value, l->scale, attended, scratch);
    close_layer(threads, count, l, halves, rows, scratch, attended, result, places);
}

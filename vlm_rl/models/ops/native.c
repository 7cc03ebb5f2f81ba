/* Decoding and a frozen vision tower on a CPU, in float32. Each entry point has an equivalent in torch, which the tests compare it with.
   The static functions with `omp for` in them are called by every thread of a team. */

#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#define LINE 16 /* floats in a cache line */
#define PAGE 32
#define TILE 8 /* weight rows at a time, while the next ones are fetched */
#define UNROLLED static inline __attribute__((always_inline)) /* so that its sizes are known, and stay in registers */

typedef float lanes __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t integers __attribute__((vector_size(4 * LANES)));
typedef struct {
    const float *weight, *bias;
    int64_t outputs;
} Linear;
typedef struct {
    const float *gain; /* of an RMS norm before it, or null */
    const Linear *linears;
    int64_t count, inputs, width;
} Projection;
typedef struct {
    const int64_t *rows, *lengths, *pages;
    int64_t sequences, most_rows, most_pages;
} PageTable;
typedef struct {
    int64_t rows, query_heads, size, heads, pool_pages;
    PageTable prompts, own;
} Batch;
typedef struct {
    Projection qkv, out, gate_up, down;
    const float *query_gain, *key_gain; /* or null */
} Layer;

/* Into a register. gcc would read it from memory again for each product. */
UNROLLED lanes loaded(const lanes *from) {
    lanes value = *from;
#ifdef __AVX__
    __asm__("" : "+v"(value));
#endif
    return value;
}

UNROLLED float sum(lanes all) {
    typedef float four __attribute__((vector_size(16)));
    union { lanes whole; four parts[LANES / 4]; } split = {all};
    four total = split.parts[0];
    for (int part = 1; part < LANES / 4; part++) total += split.parts[part];
    total += __builtin_shuffle(total, (int32_t __attribute__((vector_size(16)))){2, 3, 0, 1});
    return total[0] + total[1];
}

/* For x <= 0, to float32's precision. */
UNROLLED lanes exponential(lanes x) {
    integers is_tiny = x < -87.0f;
    x = (lanes)((integers)x & ~is_tiny);
    integers twos = __builtin_convertvector(x * 1.44269504f - 0.5f, integers);
    lanes whole = __builtin_convertvector(twos, lanes), rest = x - whole * 0.693359375f + whole * 2.12194440e-4f;
    lanes series = rest * (1.0f / 7) + 1;
    for (int n = 6; n; n--) series = series * rest * (1.0f / n) + 1;
    return (lanes)((integers)(series * (lanes)((twos + 127) << 23)) & ~is_tiny);
}

static float rms_scale(const float *x, int64_t count, float epsilon) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t k = 0; k < count; k++) squares += x[k] * x[k];
    return 1 / sqrtf(squares / count + epsilon);
}

/* A tile times 1, 2 or 4 rows. Each lane takes a share of the inputs. */
UNROLLED void few_rows(const float *tile, const float *x, int rows, int64_t inputs, float sums[][2 * LANES]) {
    const float *next = tile + TILE * inputs;
    for (int first = 0, outputs = TILE / rows; first < TILE; first += outputs) {
        lanes total[TILE] = {0};
        for (int64_t k = 0; k < inputs; k += LINE)
            for (int i = 0; i < outputs; i++, next += LINE) {
                __builtin_prefetch(next, 0, 2);
                for (int j = 0; j < LINE; j += LANES)
                    for (int row = 0; row < rows; row++)
                        total[i * rows + row] += *(const lanes *)(tile + (first + i) * inputs + k + j) *
                                                 *(const lanes *)(x + row * inputs + k + j);
            }
        for (int n = 0; n < TILE; n++) sums[first + n / rows][n % rows] = sum(total[n]);
    }
}

/* A tile times 1 or 2 vectors of rows. Each lane takes a row. */
UNROLLED void many_rows(const float *tile, const lanes *x, int vectors, int64_t inputs, float sums[][2 * LANES]) {
    const float *next = tile + TILE * inputs;
    for (int first = 0, outputs = TILE / vectors; first < TILE; first += outputs) {
        lanes total[TILE] = {0};
        for (int64_t k = 0; k < inputs; k += LINE / outputs, next += LINE) {
            __builtin_prefetch(next, 0, 2);
#pragma GCC unroll 4
            for (int j = 0; j < LINE / outputs; j++) {
                lanes columns[2] = {loaded(x + (k + j) * vectors), loaded(x + (k + j + 1) * vectors - 1)};
                for (int n = 0; n < TILE; n++)
                    total[n] += tile[(first + n / vectors) * inputs + k + j] * columns[n % vectors];
            }
        }
        for (int n = 0; n < TILE; n++) ((lanes *)sums[first + n / vectors])[n % vectors] = total[n];
    }
}

/* How many of the rows that are `left` the next product takes. */
UNROLLED int block_of(int64_t left) { return left <= 2 ? left : left <= 4 ? 4 : left <= LANES ? LANES : 2 * LANES; }

/* out = rms_norm(x) @ [the linears' weights, one after another].T + biases + residual, which may be null or `out`.
   `inputs` is a multiple of LINE, and each `outputs` one of TILE. `scratch` is [threads, rows + 32, inputs]. */
static void multiply(const Projection *by, float epsilon, const float *x, int64_t rows, const float *residual,
                     float *scratch, float *out) {
    int64_t inputs = by->inputs;
    float *own = scratch + omp_get_thread_num() * (rows + 32) * inputs;
    for (int64_t first = 0, block; first < rows; first += block) {
        block = block_of(rows - first);
        for (int64_t row = 0, stride = block <= 4 ? 1 : block; row < block; row++) {
            const float *from = x + (first + row < rows ? first + row : 0) * inputs;
            float *to = own + first * inputs + (block <= 4 ? row * inputs : row);
            float scale = by->gain ? rms_scale(from, inputs, epsilon) : 1;
            for (int64_t k = 0; k < inputs; k++) to[k * stride] = by->gain ? from[k] * scale * by->gain[k] : from[k];
        }
    }
    for (int64_t index = 0, offset = 0; index < by->count; offset += by->linears[index++].outputs) {
        const Linear *linear = by->linears + index;
#pragma omp for nowait
        for (int64_t n = 0; n < linear->outputs; n += TILE)
            for (int64_t first = 0, block; first < rows; first += block) {
                float sums[TILE][2 * LANES];
                const float *tile = linear->weight + n * inputs, *part = own + first * inputs;
                block = block_of(rows - first);
                if (block == 1) few_rows(tile, part, 1, inputs, sums);
                else if (block == 2) few_rows(tile, part, 2, inputs, sums);
                else if (block == 4) few_rows(tile, part, 4, inputs, sums);
                else if (block == LANES) many_rows(tile, (const lanes *)part, 1, inputs, sums);
                else many_rows(tile, (const lanes *)part, 2, inputs, sums);
                for (int64_t row = first; row < first + block && row < rows; row++) {
                    int64_t at = row * by->width + offset + n;
                    float values[TILE];
                    for (int i = 0; i < TILE; i++) values[i] = sums[i][row - first];
                    for (int i = 0; linear->bias && i < TILE; i++) values[i] += linear->bias[n + i];
                    for (int i = 0; residual && i < TILE; i++) values[i] += residual[at + i];
                    memcpy(out + at, values, sizeof values);
                }
            }
    }
#pragma omp barrier
}

/* One more page in a query's running softmax. `state` holds its largest score and its sum of weights. */
UNROLLED void read_page(const lanes *query, const lanes *keys, const lanes *values, int count, int vectors, float scale,
                        float *state, lanes *mixed, const float *next, int lines) {
    float weights[PAGE] __attribute__((aligned(64))), top = state[0];
    for (int n = 0; n < count; n++) {
        lanes even = {0}, odd = {0};
        for (int v = 0; v < vectors; v++) *(v % 2 ? &odd : &even) += query[v] * keys[n * vectors + v];
        for (int line = 0; next && line < lines; line++) __builtin_prefetch(next + (n * lines + line) * LINE, 0, 2);
        weights[n] = sum(even + odd) * scale;
        top = weights[n] > top ? weights[n] : top;
    }
    for (int n = count; n < PAGE; n++) weights[n] = -INFINITY;
    lanes total = {0}, *shares = (lanes *)weights;
    for (int v = 0; v < PAGE / LANES; v++) total += shares[v] = exponential(shares[v] - top);
    float decay = top == state[0] ? 1 : expf(state[0] - top);
    state[0] = top, state[1] = state[1] * decay + sum(total);
    for (int first = 0, width = vectors % 8 ? vectors % 4 ? 1 : 4 : 8; first < vectors; first += width) {
        lanes sums[8];
        for (int v = 0; v < width; v++) sums[v] = mixed[first + v] * decay;
        for (int n = 0; n < count; n++)
            for (int v = 0; v < width; v++) sums[v] += weights[n] * values[n * vectors + first + v];
        for (int v = 0; v < width; v++) mixed[first + v] = sums[v];
    }
}

/* A page is fetched once for all the rows that read it. A row of `query` starts every `stride` floats. */
UNROLLED void read_table(const Batch *batch, const PageTable *table, int size, float scale, const float *query,
                         int64_t stride, const float *pool, float *state, float *out) {
    int64_t heads = batch->heads, sharing = batch->query_heads / heads, head_floats = batch->pool_pages * PAGE * size;
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < table->sequences * heads; task++) {
        int64_t sequence = task / heads, head = task % heads, left = table->lengths[sequence];
        const int64_t *readers = table->rows + sequence * table->most_rows;
        const float *keys = pool + head * head_floats, *values = keys + heads * head_floats;
        for (const int64_t *page = table->pages + sequence * table->most_pages; left > 0; page++, left -= PAGE) {
            int64_t here = *page * PAGE * size, ahead = page[left > PAGE] * PAGE * size, turn = 0;
            for (const int64_t *row = readers; row < readers + table->most_rows && *row >= 0; row++)
                for (int64_t own = head * sharing; own < (head + 1) * sharing; own++, turn++) {
                    int64_t cell = *row * batch->query_heads + own;
                    read_page((const lanes *)(query + *row * stride + own * size), (const lanes *)(keys + here),
                              (const lanes *)(values + here), left < PAGE ? left : PAGE, size / LANES, scale,
                              state + 2 * cell, (lanes *)(out + cell * size),
                              turn > 1 ? 0 : (turn ? values : keys) + ahead, size / LINE);
                }
        }
    }
}

/* `paged_attention.in_torch`. The head size is a multiple of LINE. `state` is [rows, query heads, 2]. */
static void attend_to_pages(const Batch *batch, float scale, const float *query, int64_t stride, const float *pool,
                            float *state, float *out) {
    int64_t size = batch->size, cells = batch->rows * batch->query_heads;
#pragma omp for
    for (int64_t cell = 0; cell < cells; cell++) {
        memset(out + cell * size, 0, size * sizeof(float));
        state[2 * cell] = -INFINITY, state[2 * cell + 1] = 0;
    }
    for (const PageTable *table = &batch->prompts; table; table = table == &batch->own ? 0 : &batch->own)
        if (size == 64) read_table(batch, table, 64, scale, query, stride, pool, state, out);
        else if (size == 128) read_table(batch, table, 128, scale, query, stride, pool, state, out);
        else read_table(batch, table, size, scale, query, stride, pool, state, out);
#pragma omp for
    for (int64_t cell = 0; cell < cells; cell++)
        for (int64_t k = 0; k < size; k++) out[cell * size + k] /= state[2 * cell + 1];
}

/* Normalise and rotate each row's queries and keys in `qkv`, and store its keys and values in their slot. */
static void rotate_and_store(const Batch *batch, const Layer *layer, float epsilon, const float *cos, const float *sin,
                             const int64_t *slots, float *qkv, float *pool) {
    int64_t size = batch->size, half = size / 2, queries = batch->query_heads, heads = batch->heads;
#pragma omp for
    for (int64_t row = 0; row < batch->rows; row++)
        for (int64_t head = 0; head < queries + 2 * heads; head++) {
            float *x = qkv + row * layer->qkv.width + head * size;
            if (head < queries + heads) {
                const float *gain = head < queries ? layer->query_gain : layer->key_gain;
                const float *c = cos + row * size, *s = sin + row * size;
                float scale = gain ? rms_scale(x, size, epsilon) : 1;
                for (int64_t k = 0; gain && k < size; k++) x[k] *= scale * gain[k];
#pragma omp simd
                for (int64_t k = 0; k < half; k++) {
                    float first = x[k], second = x[k + half];
                    x[k] = first * c[k] + second * s[k], x[k + half] = second * c[k + half] + first * s[k + half];
                }
            }
            if (head >= queries)
                memcpy(pool + ((head - queries) * batch->pool_pages * PAGE + slots[row]) * size, x, size * sizeof(float));
        }
}

UNROLLED lanes sigmoid(lanes x) {
    lanes small = exponential((lanes)((integers)x | INT32_MIN));
    return (lanes)(((integers)small & (x < 0)) | ((integers)((lanes){0} + 1) & ~(x < 0))) / (1 + small);
}

static void swiglu(const float *gate_up, int64_t rows, int64_t width, float *out) {
#pragma omp for
    for (int64_t row = 0; row < rows; row++)
        for (int64_t k = 0; k < width; k += LANES) {
            const float *at = gate_up + 2 * row * width + k;
            lanes gate = *(const lanes *)at;
            *(lanes *)(out + row * width + k) = gate * sigmoid(gate) * *(const lanes *)(at + width);
        }
}

void project(int64_t threads, double epsilon, const Projection *by, const float *x, int64_t rows, const float *residual,
             float *scratch, float *out) {
#pragma omp parallel num_threads(threads)
    multiply(by, epsilon, x, rows, residual, scratch, out);
}

void attend(int64_t threads, double scale, const Batch *batch, const float *query, const float *pool, float *state,
            float *out) {
#pragma omp parallel num_threads(threads)
    attend_to_pages(batch, scale, query, batch->query_heads * batch->size, pool, state, out);
}

/* All the layers of `cpu_decoder.py`, on `hidden` in place. `wide` and `narrow` each hold any layer's output. */
void decode(int64_t threads, double epsilon, const Layer *layers, int64_t count, const Batch *batch, float *const *pools,
            const int64_t *slots, const float *cos, const float *sin, float *hidden, float *wide, float *narrow,
            float *scratch) {
    int64_t rows = batch->rows;
#pragma omp parallel num_threads(threads)
    for (const Layer *layer = layers; layer < layers + count; layer++) {
        float *pool = pools[layer - layers];
        multiply(&layer->qkv, epsilon, hidden, rows, 0, scratch, wide);
        rotate_and_store(batch, layer, epsilon, cos, sin, slots, wide, pool);
        attend_to_pages(batch, 1 / sqrtf(batch->size), wide, layer->qkv.width, pool, scratch, narrow);
        multiply(&layer->out, epsilon, narrow, rows, hidden, scratch, hidden);
        multiply(&layer->gate_up, epsilon, hidden, rows, 0, scratch, wide);
        swiglu(wide, rows, layer->down.inputs, narrow);
        multiply(&layer->down, epsilon, narrow, rows, hidden, scratch, hidden);
    }
}

/* GELU's tanh form of x + bias, in place. `width` is a multiple of LINE. */
void bias_gelu(int64_t threads, double unused, float *x, const float *bias, int64_t rows, int64_t width) {
#pragma omp parallel for num_threads(threads)
    for (int64_t row = 0; row < rows; row++)
        for (int64_t k = 0; k < width; k += LANES) {
            lanes *at = (lanes *)(x + row * width + k), value = *at + *(const lanes *)(bias + k);
            *at = value * sigmoid(value * (1.59576912f + 0.0713548163f * value * value));
        }
}

#define BLOCK 64 /* a matrix of this side stays in the first-level cache */
#define VECTORS (LANES == 16 ? 4 : 2) /* four rows of these stay in registers */

/* out = left @ right, or out += that, for blocks. The rows of `right` lie end to end. */
UNROLLED void block_product(const float *left, int64_t left_stride, const float *right, float *out, int64_t out_stride,
                            int adds) {
    for (int first = 0; first < BLOCK; first += 4)
        for (int column = 0; column < BLOCK; column += VECTORS * LANES) {
            lanes total[4 * VECTORS] = {0};
            for (int k = 0; k < BLOCK; k++)
                for (int v = 0; v < VECTORS; v++) {
                    lanes part = loaded((const lanes *)(right + k * BLOCK + column) + v);
                    for (int row = 0; row < 4; row++)
                        total[row * VECTORS + v] += left[(first + row) * left_stride + k] * part;
                }
            for (int n = 0; n < 4 * VECTORS; n++) {
                lanes *at = (lanes *)(out + (first + n / VECTORS) * out_stride + column) + n % VECTORS;
                *at = adds ? *at + total[n] : total[n];
            }
        }
}

/* Every token sees every token, with heads of size BLOCK. `query` and `out` are [tokens, heads, BLOCK], `values` is
   [heads, tokens, BLOCK], and `keys` is the same with each block transposed. `scratch` is [threads, tokens, BLOCK]. */
void attend_to_all(int64_t threads, double scale, const float *query, const float *keys, const float *values,
                   int64_t tokens, int64_t heads, float *scratch, float *out) {
    int64_t blocks = tokens / BLOCK, stride = heads * BLOCK, area = BLOCK * BLOCK;
#pragma omp parallel for num_threads(threads)
    for (int64_t task = 0; task < heads * blocks; task++) {
        int64_t head = task / blocks, at = task % blocks * BLOCK * stride + head * BLOCK;
        float *scores = scratch + omp_get_thread_num() * tokens * BLOCK, totals[BLOCK];
        for (int64_t b = 0; b < blocks; b++)
            block_product(query + at, stride, keys + (head * blocks + b) * area, scores + b * area, BLOCK, 0);
        for (int row = 0; row < BLOCK; row++) {
            lanes tops = *(lanes *)(scores + row * BLOCK), total = {0};
            for (int64_t b = 0; b < blocks; b++)
                for (lanes *x = (lanes *)(scores + b * area + row * BLOCK), *end = x + BLOCK / LANES; x < end; x++)
                    tops = (lanes)(((integers)*x & (*x > tops)) | ((integers)tops & ~(*x > tops)));
            float top = tops[0];
            for (int lane = 1; lane < LANES; lane++) top = tops[lane] > top ? tops[lane] : top;
            for (int64_t b = 0; b < blocks; b++)
                for (lanes *x = (lanes *)(scores + b * area + row * BLOCK), *end = x + BLOCK / LANES; x < end; x++)
                    total += *x = exponential((*x - top) * (float)scale);
            totals[row] = sum(total);
        }
        for (int64_t b = 0; b < blocks; b++)
            block_product(scores + b * area, BLOCK, values + (head * blocks + b) * area, out + at, stride, b > 0);
        for (int row = 0; row < BLOCK; row++)
            for (int k = 0; k < BLOCK; k++) out[at + row * stride + k] *= 1 / totals[row];
    }
}

/* The two hot spots of decoding on a CPU, in float32. Each has a twin in torch, which the tests hold it to. */

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#define PAGE 32
#define TILE 8 /* weight rows at a time. With two columns, that is one cache line of the next tile to fetch */

typedef float lanes __attribute__((vector_size(4 * LANES), aligned(4)));
typedef struct {
    const float *weight, *bias;
    int64_t outputs;
} Linear;
typedef struct {
    const int64_t *rows, *lengths, *pages;
    int64_t sequences, most_rows, most_pages;
} PageTable;

static inline float sum(lanes all) {
    typedef float four __attribute__((vector_size(16)));
    union { lanes whole; four parts[LANES / 4]; } split = {all};
    four total = split.parts[0];
    for (int part = 1; part < LANES / 4; part++) total += split.parts[part];
    return (total[0] + total[2]) + (total[1] + total[3]);
}

/* One row: each lane takes a share of the columns. */
static inline void one_row(const float *tile, const float *row, int64_t inputs, float sums[TILE][LANES]) {
    lanes total[TILE] = {0};
    for (int64_t k = 0; k < inputs; k += LANES)
        for (int i = 0; i < TILE; i++) {
            __builtin_prefetch(tile + TILE * (inputs + k) + i * LANES, 0, 2);
            total[i] += *(const lanes *)(tile + i * inputs + k) * *(const lanes *)(row + k);
        }
    for (int i = 0; i < TILE; i++) sums[i][0] = sum(total[i]);
}

/* Several rows: each lane takes one. */
static inline void many_rows(const float *tile, const lanes *columns, int64_t inputs, float sums[TILE][LANES]) {
    lanes total[TILE] = {0};
    for (int64_t k = 0; k < inputs; k += 2) {
        __builtin_prefetch(tile + TILE * (inputs + k), 0, 2);
        for (int j = 0; j < 2; j++)
            for (int i = 0; i < TILE; i++) total[i] += tile[i * inputs + k + j] * columns[k + j];
    }
    for (int i = 0; i < TILE; i++) *(lanes *)sums[i] = total[i];
}

/* out = rms_norm(x) @ [the linears' weights, one after another].T + biases + residual.
   Each weight is read once, while the next ones are fetched from memory.
   `norm`, `bias` and `residual` may be null. `inputs` is a multiple of 16, and each `outputs` one of TILE. */
void project(int64_t threads, double epsilon, const float *norm, const Linear *linears, int64_t count, int64_t inputs,
             int64_t width, const float *x, int64_t rows, const float *residual, float *scratch, float *out) {
    int64_t block = rows == 1 ? 1 : LANES; /* `scratch` is [blocks, inputs, block] */
    for (int64_t row = 0; row < (rows + block - 1) / block * block; row++) {
        const float *from = x + (row < rows ? row : 0) * inputs;
        float *to = scratch + row / block * block * inputs + row % block, squares = 0;
#pragma omp simd reduction(+ : squares)
        for (int64_t k = 0; k < inputs; k++) squares += from[k] * from[k];
        float scale = 1 / sqrtf(squares / inputs + epsilon);
        for (int64_t k = 0; k < inputs; k++) to[k * block] = norm ? from[k] * scale * norm[k] : from[k];
    }
#pragma omp parallel num_threads(threads)
    for (int64_t index = 0, offset = 0; index < count; offset += linears[index++].outputs) {
        const Linear *linear = linears + index;
#pragma omp for nowait
        for (int64_t n = 0; n < linear->outputs; n += TILE)
            for (int64_t first = 0; first < rows; first += block) {
                float sums[TILE][LANES];
                const float *tile = linear->weight + n * inputs;
                if (rows == 1)
                    one_row(tile, scratch, inputs, sums);
                else
                    many_rows(tile, (const lanes *)(scratch + first * inputs), inputs, sums);
                for (int64_t row = first; row < first + block && row < rows; row++)
                    for (int64_t i = 0, at = row * width + offset + n; i < TILE; i++, at++)
                        out[at] = sums[i][row - first] + (linear->bias ? linear->bias[n + i] : 0) +
                                  (residual ? residual[at] : 0);
            }
    }
}

/* For x <= 0, to float32's precision. */
static inline lanes exponential(lanes x) {
    typedef int32_t integers __attribute__((vector_size(4 * LANES)));
    integers is_tiny = x < -87.0f;
    x = (lanes)((integers)x & ~is_tiny);
    integers twos = __builtin_convertvector(x * 1.44269504f - 0.5f, integers);
    lanes whole = __builtin_convertvector(twos, lanes), rest = x - whole * 0.693359375f + whole * 2.12194440e-4f;
    lanes series = rest * (1.0f / 7) + 1;
    for (int n = 6; n; n--) series = series * rest * (1.0f / n) + 1;
    return (lanes)((integers)(series * (lanes)((twos + 127) << 23)) & ~is_tiny);
}

/* One more page in a query's running softmax. `state` holds its largest score and its sum of weights. */
static inline __attribute__((always_inline)) void read_page(const lanes *query, const lanes *keys, const lanes *values,
                                                            int64_t count, int64_t vectors, float scale, float *state,
                                                            lanes *mixed, const float *next, int64_t to_values) {
    float weights[PAGE] __attribute__((aligned(64))), top = state[0];
    for (int64_t n = 0; n < count; n++) {
        lanes products = {0};
        for (int64_t v = 0; v < vectors; v++) products += query[v] * keys[n * vectors + v];
        for (int64_t k = 0; next && k < vectors * LANES; k += 16) {
            __builtin_prefetch(next + n * vectors * LANES + k, 0, 2);
            __builtin_prefetch(next + n * vectors * LANES + k + to_values, 0, 2);
        }
        weights[n] = sum(products) * scale;
        top = weights[n] > top ? weights[n] : top;
    }
    for (int64_t n = count; n < PAGE; n++) weights[n] = -INFINITY;
    lanes total = {0}, sums[vectors];
    for (int n = 0; n < PAGE; n += LANES) total += *(lanes *)(weights + n) = exponential(*(lanes *)(weights + n) - top);
    float decay = top == state[0] ? 1 : expf(state[0] - top);
    state[0] = top, state[1] = state[1] * decay + sum(total);
    for (int64_t v = 0; v < vectors; v++) sums[v] = mixed[v] * decay;
    for (int64_t n = 0; n < count; n++)
        for (int64_t v = 0; v < vectors; v++) sums[v] += weights[n] * values[n * vectors + v];
    for (int64_t v = 0; v < vectors; v++) mixed[v] = sums[v];
}

/* `paged_attention.in_torch`. A page is fetched once for all the rows that read it. `size` is a multiple of 16. */
void attend(int64_t threads, double scale, const float *query, int64_t rows, int64_t query_heads, int64_t size,
            const float *pool, int64_t heads, int64_t pool_pages, const PageTable tables[2], float *state, float *out) {
    int64_t sharing = query_heads / heads, to_values = heads * pool_pages * PAGE * size;
    memset(out, 0, rows * query_heads * size * sizeof(float));
    for (int64_t cell = 0; cell < rows * query_heads; cell++) state[2 * cell] = -INFINITY, state[2 * cell + 1] = 0;
#pragma omp parallel num_threads(threads)
    for (const PageTable *table = tables; table < tables + 2; table++)
#pragma omp for schedule(dynamic)
        for (int64_t task = 0; task < table->sequences * heads; task++) {
            int64_t sequence = task / heads, head = task % heads, left = table->lengths[sequence];
            const int64_t *readers = table->rows + sequence * table->most_rows;
            const float *own_pool = pool + head * pool_pages * PAGE * size;
            for (const int64_t *page = table->pages + sequence * table->most_pages; left > 0; page++, left -= PAGE) {
                const float *keys = own_pool + *page * PAGE * size;
                const float *next = left > PAGE ? own_pool + page[1] * PAGE * size : 0;
                for (int64_t n = 0; n < table->most_rows * sharing && readers[n / sharing] >= 0; n++, next = 0) {
                    int64_t cell = (readers[n / sharing] * heads + head) * sharing + n % sharing;
#define READ(size)                                                                                                    \
    read_page((const lanes *)(query + cell * size), (const lanes *)keys, (const lanes *)(keys + to_values),           \
              left < PAGE ? left : PAGE, size / LANES, scale, state + 2 * cell, (lanes *)(out + cell * size), next,   \
              to_values)
                    size == 64 ? READ(64) : size == 128 ? READ(128) : READ(size); /* a known size stays in registers */
                }
            }
        }
    for (int64_t cell = 0; cell < rows * query_heads; cell++)
        for (int64_t k = 0; k < size; k++) out[cell * size + k] /= state[2 * cell + 1];
}

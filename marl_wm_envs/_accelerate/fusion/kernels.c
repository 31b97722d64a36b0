/* Runs a Program. With MANY_ROWS, a cell is one number of LANES rows, which a register holds together.
   Otherwise a cell is one float, and a register holds WIDTH neighbours, or WIDTH copies of the cell ~index. */

#include <stdint.h>
#include <string.h>
#ifdef __SSE__
#include <xmmintrin.h>
#endif

/* WIDTH floats fill a register. A tile of ROWS x SPAN sums must leave some registers free. */
#if defined(__AVX512F__)
enum { WIDTH = 16, ROWS = 6 };
#elif defined(__AVX__)
enum { WIDTH = 8, ROWS = 3 };
#else
enum { WIDTH = 4, ROWS = 3 };
#endif
typedef float vector __attribute__((vector_size(4 * WIDTH), aligned(4), may_alias));

#define INLINE static inline __attribute__((always_inline))

#if MANY_ROWS
typedef vector cell;
enum { LANES = WIDTH, SPAN = 4, PANEL = SPAN };
INLINE vector get(const cell *cells, int32_t index) { return cells[index]; }
#else
typedef float cell;
enum { LANES = 1, SPAN = 2, PANEL = SPAN * WIDTH };
INLINE vector get(const cell *cells, int32_t index) {
    if (index < 0) return cells[~index] - (vector){0};
    return *(const vector *)(cells + index);
}
#endif
INLINE void put(cell *cells, int32_t index, vector value) { *(vector *)(cells + index) = value; }
const int32_t width = WIDTH, lanes = LANES, panel = PANEL, tile_rows = ROWS;

/* In the order of graph.Op. */
enum { ADD, SUB, MUL, DIV, MAX, MIN, LESS, AT_MOST, EQUAL, WHERE, EXP, LOG, SQRT, ABS, ROUND, TRUNC,
       SUM, DOT, LINEAR, LONG_SUM, LONG_DOT, END };

INLINE int32_t bits_of(float x) { int32_t bits; memcpy(&bits, &x, 4); return bits; }
INLINE float from_bits(int32_t bits) { float x; memcpy(&x, &bits, 4); return x; }

/* The C library's exp and log take one lane at a time. These are series, good to two units in the last place. */
INLINE float exp_of(float x) {
    float within = x > 88.f ? 88.f : x > -87.f ? x : -87.f, twos = __builtin_rintf(within * 1.44269504f);
    float r = within - twos * 0.693359375f + twos * 2.12194440e-4f;
    float tail = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
    float power = (1 + r * (1 + r * (0.5f + r * (1 / 6.f + r * tail)))) * from_bits(((int32_t)twos + 127) << 23);
    return x == within ? power : x < 0 ? 0 : x * __builtin_inff();
}

INLINE float log_of(float x) {
    int32_t twos = (int32_t)((uint32_t)bits_of(x) - 0x3f3504f3u) >> 23; /* leaves a factor from 0.707 to 1.414 */
    float factor = from_bits((uint32_t)bits_of(x) - ((uint32_t)twos << 23)), s = (factor - 1) / (factor + 1), q = s * s;
    float value = twos * 0.693147181f + s * (2 + q * (2 / 3.f + q * (2 / 5.f + q * (2 / 7.f + q * (2 / 9.f)))));
    return x == 0 ? -__builtin_inff() : x < 0 ? __builtin_nanf("") : x < __builtin_inff() ? value : x;
}

/* `count` rows of `x` [count, depth] times one panel of `weights` [depth, PANEL]. */
INLINE void tile(const int count, cell *cells, const int32_t *x, int depth, const float *weights, const int32_t *out,
                 int columns) {
    vector sums[ROWS][SPAN] = {0};
    for (int k = 0; k < depth; k++, weights += PANEL) {
#pragma GCC unroll 8
        for (int row = 0; row < count; row++) {
            cell a = cells[x[row * depth + k]];
#pragma GCC unroll 8
            for (int s = 0; s < SPAN; s++)
#if MANY_ROWS
                sums[row][s] += a * weights[s];
#else
                sums[row][s] += a * ((const vector *)weights)[s];
#endif
        }
    }
#pragma GCC unroll 8
    for (int row = 0; row < count; row++)
#pragma GCC unroll 8
        for (int s = 0; s < SPAN; s++) put(cells, out[row * columns + s], sums[row][s]);
}

INLINE const int32_t *multiply(cell *cells, const int32_t *t, int rows, const float *weights) {
    int columns = t[0], depth = t[1];
    const int32_t *x = t + 3, *out = x + rows * depth;
    weights += t[2];
    for (int first = 0; first < rows; first += ROWS)
        for (int p = 0; p < columns; p += SPAN) {
#define TILE(count) tile(count, cells, x + first * depth, depth, weights + p * depth * (PANEL / SPAN), \
                         out + first * columns + p, columns)
            int left = rows - first;
            if (left >= ROWS) TILE(ROWS);
            else if (left == 1) TILE(1);
            else if (left == 2) TILE(2);
            else if (ROWS > 3 && left == 3) TILE(3);
            else if (ROWS > 4 && left == 4) TILE(4);
            else if (ROWS > 5) TILE(5);
        }
    return out + rows * columns;
}

INLINE float across(vector values) {
    typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));
    quad sum = *(quad *)&values;
#pragma GCC unroll 4
    for (int part = 1; part < WIDTH / 4; part++) sum += ((quad *)&values)[part];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

#define MAP(op, arity, value) \
    case op: \
        for (; n; n--, t += arity + 1) { \
            vector first = get(cells, t[1]), second = get(cells, t[1 + (arity > 1)]), third = get(cells, t[arity]), out; \
            _Pragma("omp simd simdlen(WIDTH)") for (int lane = 0; lane < WIDTH; lane++) { \
                float a = ((float *)&first)[lane], b = ((float *)&second)[lane], c = ((float *)&third)[lane]; \
                ((float *)&out)[lane] = value; \
            } \
            put(cells, t[0], out); \
        } \
        break;

#define FOLD(op, arity, term, store) \
    case op: \
        for (int depth = *t++; n; n--) { \
            int32_t out = *t++; \
            vector sum = {0}; \
            for (int k = 0; k < depth; k++, t += arity) sum += term; \
            store; \
        } \
        break;

/* Each instruction is its op, a count, and tables of cells. */
static void execute(const int32_t *t, cell *cells, const float *weights) {
    for (;;) {
        int op = *t++, n = *t++;
        switch (op) {
            MAP(ADD, 2, a + b)
            MAP(SUB, 2, a - b)
            MAP(MUL, 2, a * b)
            MAP(DIV, 2, a / b)
            MAP(MAX, 2, (a > b) | (a != a) ? a : b)
            MAP(MIN, 2, (a < b) | (a != a) ? a : b)
            MAP(LESS, 2, a < b ? 1.f : 0.f)
            MAP(AT_MOST, 2, a <= b ? 1.f : 0.f)
            MAP(EQUAL, 2, a == b ? 1.f : 0.f)
            MAP(WHERE, 3, a != 0 ? b : c)
            MAP(EXP, 1, exp_of(a))
            MAP(LOG, 1, log_of(a))
            MAP(SQRT, 1, __builtin_sqrtf(a))
            MAP(ABS, 1, __builtin_fabsf(a))
            MAP(ROUND, 1, __builtin_rintf(a))
            MAP(TRUNC, 1, __builtin_truncf(a))
            FOLD(SUM, 1, get(cells, t[0]), put(cells, out, sum))
            FOLD(DOT, 2, get(cells, t[0]) * get(cells, t[1]), put(cells, out, sum))
            case LINEAR: t = multiply(cells, t, n, weights); break;
#if !MANY_ROWS
            FOLD(LONG_SUM, 1, get(cells, t[0]), cells[out] = across(sum))
            FOLD(LONG_DOT, 2, get(cells, t[0]) * get(cells, t[1]), cells[out] = across(sum))
#endif
            default: return;
        }
    }
}

/* `code` begins with the numbers of inputs and outputs, and their cells. Both arrays are [rows, that number]. */
void run(const int32_t *code, cell *cells, const float *weights, const float *inputs, float *outputs, int64_t rows) {
#ifdef __SSE__
    unsigned modes = _mm_getcsr();
    _mm_setcsr(modes | 0x8040); /* subnormal numbers become zero, since Intel processors multiply them slowly */
#endif
    const int32_t n_in = code[0], n_out = code[1], *in = code + 2, *out = in + n_in;
    for (int64_t first = 0; first < rows; first += LANES) {
        int used = rows - first < LANES ? rows - first : LANES;
        for (int lane = 0; lane < LANES; lane++)
            for (int i = 0; i < n_in; i++)
                ((float *)(cells + in[i]))[lane] = inputs[(first + (lane < used ? lane : 0)) * n_in + i];
        execute(out + n_out, cells, weights);
        for (int lane = 0; lane < used; lane++)
            for (int i = 0; i < n_out; i++) outputs[(first + lane) * n_out + i] = ((float *)(cells + out[i]))[lane];
    }
#ifdef __SSE__
    _mm_setcsr(modes);
#endif
}

typedef uint32_t words __attribute__((vector_size(4 * WIDTH), aligned(1), may_alias));
enum { CHAINS = 8 }; /* so that no product waits for the one before */

/* Each step can be undone, so one changed word always shows. Several cancel out once in 2 ** 32 times at most. */
INLINE words mixed(words sum, words next) {
    sum = (sum ^ next) * 0x9e3779b1u;
    return sum ^ sum >> 15;
}

/* Of `spans` [count, 2], which are addresses and lengths of memory. */
uint64_t checksum(const uint64_t *spans, int64_t count) {
    words sums[CHAINS] = {0};
    uint64_t total = 0;
    for (; count; count--, spans += 2) {
        const unsigned char *at = (const unsigned char *)(uintptr_t)spans[0], *end = at + spans[1];
        for (; end - at >= (int64_t)sizeof sums; at += sizeof sums)
#pragma GCC unroll 8
            for (int chain = 0; chain < CHAINS; chain++) sums[chain] = mixed(sums[chain], ((const words *)at)[chain]);
        for (; end - at >= (int64_t)sizeof(words); at += sizeof(words)) sums[0] = mixed(sums[0], *(const words *)at);
        words last = {0};
        memcpy(&last, at, end - at);
        sums[1] = mixed(sums[1], last);
    }
    for (int chain = 1; chain < CHAINS; chain++) sums[0] = mixed(mixed(sums[0], (words){0}), sums[chain]);
    for (int lane = 0; lane < WIDTH; lane++) total = (total ^ sums[0][lane]) * 0x9e3779b97f4a7c15u, total ^= total >> 29;
    return total;
}

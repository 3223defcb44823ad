// Float32 arithmetic on vectors as wide as the processor's. GCC would compare wider ones an entry at a time.
// Compiled with BF16 defined, tensors hold bfloat16.

#ifdef __AVX512F__
#include <immintrin.h>
#define LANES 16
#define EACH_LANE 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
#elif defined(__AVX__)
#define LANES 8
#define EACH_LANE 0, 1, 2, 3, 4, 5, 6, 7
#else
#define LANES 4
#define EACH_LANE 0, 1, 2, 3
#endif

typedef long Index;
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int Ints __attribute__((vector_size(4 * LANES)));
typedef unsigned Bits __attribute__((vector_size(4 * LANES)));
typedef unsigned short Halves __attribute__((vector_size(2 * LANES)));
#ifdef BF16
typedef unsigned short Stored;
#else
typedef float Stored;
#endif

#define INLINED __attribute__((always_inline))
#define INLINE static inline INLINED
#define EACH_VECTOR(at, count) for (Index at = 0; at < (count); at += LANES)

static const Ints LANE = {EACH_LANE};
static const Index WORTH_THREADS = 1 << 15;
static const float LOWEST = -1e30f;

// `left` is how many entries the row still has. Lanes past them read as zero, and are not written.
template <class Vector, class Entry> INLINE Vector read(const Entry* from, Index left) {
    Vector vector = {};
    if (__builtin_expect(left >= LANES, 1)) {
        __builtin_memcpy(&vector, from, sizeof vector);
        return vector;
    }
    Vector some = {};
    __builtin_memcpy(&some, from, left * sizeof(Entry));
    return some;
}

template <class Vector, class Entry> INLINE void write(Entry* to, Vector vector, Index left) {
    if (__builtin_expect(left >= LANES, 1)) {
        __builtin_memcpy(to, &vector, sizeof vector);
    } else {
        Vector some = vector;
        __builtin_memcpy(to, &some, left * sizeof(Entry));
    }
}

INLINE Floats load(const float* from, Index left) { return read<Floats>(from, left); }
INLINE void store(float* to, Floats values, Index left) { write(to, values, left); }

INLINE Floats load(const unsigned short* from, Index left) {
#ifdef __AVX512F__  // GCC would widen each half apart.
    return (Floats)((Bits)_mm512_cvtepu16_epi32((__m256i)read<Halves>(from, left)) << 16);
#else
    return (Floats)(__builtin_convertvector(read<Halves>(from, left), Bits) << 16);
#endif
}

INLINE void store(unsigned short* to, Floats values, Index left) {
#ifdef __AVX512BF16__
    write(to, (Halves)_mm512_cvtneps_pbh(values), left);
#else
    Bits bits = (Bits)values, nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    write(to, __builtin_convertvector(values == values ? nearest_even : Bits{} + 0x7fc0, Halves), left);
#endif
}

INLINE Floats within(Floats values, Index left, float otherwise) {
    return left >= LANES ? values : LANE < (int)left ? values : Floats{} + otherwise;
}

INLINE Floats larger(Floats one, Floats other) { return one > other ? one : other; }

INLINE float sum(Floats values) {
#pragma GCC unroll 4
    for (int step = LANES / 2; step; step /= 2) values += __builtin_shuffle(values, LANE ^ step);
    return values[0];
}

INLINE float highest(Floats values) {
#pragma GCC unroll 4
    for (int step = LANES / 2; step; step /= 2) values = larger(values, __builtin_shuffle(values, LANE ^ step));
    return values[0];
}

INLINE void transpose(Floats (&square)[LANES]) {
    const Ints zip = LANE / 2 + LANE % 2 * LANES;
#pragma GCC unroll 4
    for (int round = 1; round < LANES; round *= 2) {
        Floats next[LANES];
#pragma GCC unroll 16
        for (int at = 0; at < LANES; at++)
            next[at] = __builtin_shuffle(square[at / 2], square[at / 2 + LANES / 2], zip + at % 2 * (LANES / 2));
#pragma GCC unroll 16
        for (int at = 0; at < LANES; at++) square[at] = next[at];
    }
}

// exp(x) = 2^n exp(r), with |r| under ln(2) / 2, where Taylor's series to r^7 is exact in float32.
INLINE Floats exp(Floats x) {
    Floats bounded = x < -80.f ? Floats{} - 80.f : x > 88.f ? Floats{} + 88.f : x;
    Floats shifted = bounded * 1.44269504f + 12582912.f, n = shifted - 12582912.f;  // Adding 1.5 * 2^23 rounds.
    Floats r = bounded - n * 0.693359375f + n * 2.12194440e-4f, series = Floats{} + 1.f / 5040;
#pragma GCC unroll 7
    for (float term : (const float[]){1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f})
        series = series * r + term;
    return x < -80.f ? Floats{} : series * (Floats)(((Bits)shifted + 127) << 23);
}

INLINE Floats sigmoid(Floats x) { return 1.f / (1.f + exp(-x)); }

// The product of single numbers [rows, depth] with vectors [depth, a panel], written or added to `outputs`.
struct Tile {
    float* outputs;
    Index output_stride;
    const float* numbers;
    Index row_stride, depth_stride;
    const float* vectors;
    Index vector_stride, depth;
    bool adds;
    const char* ahead;  // Memory to fetch meanwhile.
    Index ahead_stride;
};

// With PAIRS, each number and each lane is two bfloat16, which follow each other in depth.
template <bool PAIRS> INLINE Floats add_product(Floats total, const float* number, Floats vector) {
#ifdef __AVX512BF16__
    if constexpr (PAIRS) return _mm512_dpbf16_ps(total, (__m512bh)vector, (__m512bh)_mm512_set1_ps(*number));
#else
    static_assert(!PAIRS, "this processor has no bfloat16 products");
#endif
    return total + *number * vector;
}

// With AVX2, GCC may read a vector again for every row, and then the loads set the pace.
INLINE Floats in_register(Floats vector) {
#if LANES == 8
    asm("" : "+x"(vector));
#endif
    return vector;
}

template <int ROWS, int VECTORS, bool PAIRS = false> INLINE void multiply(const Tile& tile, Index rows) {
    if constexpr (ROWS > 1)
        if (rows < ROWS) return multiply<ROWS - 1, VECTORS, PAIRS>(tile, rows);
    Floats totals[ROWS][VECTORS] = {};
    for (Index at = 0; at < tile.depth; at++) {
        if (tile.ahead) __builtin_prefetch(tile.ahead + at * tile.ahead_stride, 0, 2);
        Floats vectors[VECTORS];
#pragma GCC unroll 4
        for (int part = 0; part < VECTORS; part++)
            vectors[part] = in_register(load(tile.vectors + at * tile.vector_stride + part * LANES, LANES));
#pragma GCC unroll 6
        for (int row = 0; row < ROWS; row++) {
            const float* number = tile.numbers + row * tile.row_stride + at * tile.depth_stride;
#pragma GCC unroll 4
            for (int part = 0; part < VECTORS; part++)
                totals[row][part] = add_product<PAIRS>(totals[row][part], number, vectors[part]);
        }
    }
#pragma GCC unroll 6
    for (int row = 0; row < ROWS; row++)
#pragma GCC unroll 4
        for (int part = 0; part < VECTORS; part++) {
            float* to = tile.outputs + row * tile.output_stride + part * LANES;
            store(to, tile.adds ? load(to, LANES) + totals[row][part] : totals[row][part], LANES);
        }
}

// A tile of this shape fills three quarters of the registers.
static const int TILE_ROWS = 6, TILE_VECTORS = LANES == 16 ? 4 : 2;
static const Index PANEL = TILE_VECTORS * LANES;

// SIMD helpers and the GEMM micro-kernel, shared by the CPU kernels. Arithmetic is in float32.
// Vectors are exactly as wide as the CPU's registers: GCC would compare wider ones an element at a time.
// `Stored` is a tensor's element type: bfloat16 if BF16 is defined, float16 if F16 is, and else float32.

#pragma once

#ifdef __AVX__
#include <immintrin.h>
#endif

#ifdef __AVX512F__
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
#elif defined(F16)
enum class Stored : unsigned short {};
#else
typedef float Stored;
#endif

#define INLINED __attribute__((always_inline))
#define INLINE static inline INLINED
#define EACH_VECTOR(i, count) for (Index i = 0; i < (count); i += LANES)

static const Ints LANE = {EACH_LANE};
static const Index MIN_PARALLEL_ELEMENTS = 1 << 15;  // Elements below which a kernel stays on one thread.
static const float LOWEST = -1e30f;  // Stands for -infinity in masks.

// The micro-kernel reads 32-bit words: one float32, or two bfloat16 that are consecutive along the summed dimension.
static const Index PER_WORD = sizeof(float) / sizeof(Stored);

INLINE Index round_up(Index count, Index unit) { return (count + unit - 1) / unit * unit; }

// `remaining` is how many elements the row still has. Lanes past them read as zero, and are not written.
template <class Vector, class Element> INLINE Vector read(const Element* from, Index remaining) {
    Vector vector = {};
    if (__builtin_expect(remaining >= LANES, 1)) {
        __builtin_memcpy(&vector, from, sizeof vector);
        return vector;
    }
    Vector tail = {};
    __builtin_memcpy(&tail, from, remaining * sizeof(Element));
    return tail;
}

template <class Vector, class Element> INLINE void write(Element* to, Vector vector, Index remaining) {
    if (__builtin_expect(remaining >= LANES, 1)) {
        __builtin_memcpy(to, &vector, sizeof vector);
    } else {
        Vector tail = vector;
        __builtin_memcpy(to, &tail, remaining * sizeof(Element));
    }
}

INLINE Floats load(const float* from, Index remaining) { return read<Floats>(from, remaining); }
INLINE void store(float* to, Floats values, Index remaining) { write(to, values, remaining); }

INLINE Floats load(const unsigned short* from, Index remaining) {
#ifdef __AVX512F__  // GCC would widen each half of the vector separately.
    return (Floats)((Bits)_mm512_cvtepu16_epi32((__m256i)read<Halves>(from, remaining)) << 16);
#else
    return (Floats)(__builtin_convertvector(read<Halves>(from, remaining), Bits) << 16);
#endif
}

INLINE void store(unsigned short* to, Floats values, Index remaining) {
#ifdef __AVX512BF16__
    write(to, (Halves)_mm512_cvtneps_pbh(values), remaining);
#else
    Bits bits = (Bits)values, nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    write(to, __builtin_convertvector(values == values ? nearest_even : Bits{} + 0x7fc0, Halves), remaining);
#endif
}

#if defined(F16) && LANES == 16
INLINE Floats load(const Stored* from, Index remaining) {
    return _mm512_cvtph_ps((__m256i)read<Halves>(from, remaining));
}
INLINE void store(Stored* to, Floats values, Index remaining) {
    write(to, (Halves)_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT), remaining);
}
#elif defined(F16)
INLINE Floats load(const Stored* from, Index remaining) {
    return _mm256_cvtph_ps((__m128i)read<Halves>(from, remaining));
}
INLINE void store(Stored* to, Floats values, Index remaining) {
    write(to, (Halves)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT), remaining);
}
#endif

// Replaces the lanes past `remaining` by `fill`.
INLINE Floats mask_tail(Floats values, Index remaining, float fill) {
    return remaining >= LANES ? values : LANE < (int)remaining ? values : Floats{} + fill;
}

INLINE Floats maximum(Floats x, Floats y) { return x > y ? x : y; }

INLINE float reduce_sum(Floats values) {
#pragma GCC unroll 4
    for (int step = LANES / 2; step; step /= 2) values += __builtin_shuffle(values, LANE ^ step);
    return values[0];
}

INLINE float reduce_max(Floats values) {
#pragma GCC unroll 4
    for (int step = LANES / 2; step; step /= 2) values = maximum(values, __builtin_shuffle(values, LANE ^ step));
    return values[0];
}

INLINE void transpose(Floats (&square)[LANES]) {
    const Ints zip = LANE / 2 + LANE % 2 * LANES;
#pragma GCC unroll 4
    for (int round = 1; round < LANES; round *= 2) {
        Floats next[LANES];
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++)
            next[i] = __builtin_shuffle(square[i / 2], square[i / 2 + LANES / 2], zip + i % 2 * (LANES / 2));
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) square[i] = next[i];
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

// The micro-kernel's arguments: outputs [rows, PANEL] = a [rows, depth] @ b [depth, PANEL], or += with `accumulates`.
struct Tile {
    float* outputs;
    Index output_stride;
    const float* a;
    Index row_stride, depth_stride;
    const float* b;
    Index b_stride, depth;
    bool accumulates;
    const char* prefetch;  // Memory to prefetch meanwhile, or null.
    Index prefetch_stride;
};

// With PAIRS, the scalar and each lane hold two bfloat16 values that are consecutive along `depth`.
template <bool PAIRS> INLINE Floats multiply_add(Floats acc, const float* scalar, Floats vector) {
#ifdef __AVX512BF16__
    if constexpr (PAIRS) return _mm512_dpbf16_ps(acc, (__m512bh)vector, (__m512bh)_mm512_set1_ps(*scalar));
#else
    static_assert(!PAIRS, "this processor has no bfloat16 dot product");
#endif
    return acc + *scalar * vector;
}

// With AVX2, GCC may read a vector again for every row, and then the loads set the pace.
INLINE Floats in_register(Floats vector) {
#if LANES == 8
    asm("" : "+x"(vector));
#endif
    return vector;
}

// The GEMM micro-kernel: a tile of at most ROWS rows, accumulated in registers.
template <int ROWS, int VECTORS, bool PAIRS = false> INLINE void micro_kernel(const Tile& tile, Index rows) {
    if constexpr (ROWS > 1)
        if (rows < ROWS) return micro_kernel<ROWS - 1, VECTORS, PAIRS>(tile, rows);
    Floats acc[ROWS][VECTORS] = {};
    for (Index i = 0; i < tile.depth; i++) {
        if (tile.prefetch) __builtin_prefetch(tile.prefetch + i * tile.prefetch_stride, 0, 2);
        Floats vectors[VECTORS];
#pragma GCC unroll 4
        for (int part = 0; part < VECTORS; part++)
            vectors[part] = in_register(load(tile.b + i * tile.b_stride + part * LANES, LANES));
#pragma GCC unroll 6
        for (int row = 0; row < ROWS; row++) {
            const float* scalar = tile.a + row * tile.row_stride + i * tile.depth_stride;
#pragma GCC unroll 4
            for (int part = 0; part < VECTORS; part++)
                acc[row][part] = multiply_add<PAIRS>(acc[row][part], scalar, vectors[part]);
        }
    }
#pragma GCC unroll 6
    for (int row = 0; row < ROWS; row++)
#pragma GCC unroll 4
        for (int part = 0; part < VECTORS; part++) {
            float* to = tile.outputs + row * tile.output_stride + part * LANES;
            store(to, tile.accumulates ? load(to, LANES) + acc[row][part] : acc[row][part], LANES);
        }
}

// A tile of this shape fills three quarters of the registers.
static const int TILE_ROWS = 6, TILE_VECTORS = LANES == 16 ? 4 : 2;
static const Index PANEL = TILE_VECTORS * LANES;

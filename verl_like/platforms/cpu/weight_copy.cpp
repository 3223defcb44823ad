// Copies float32 weights into a tensor of the `Stored` type, with non-temporal stores. An ordinary store first reads
// the cache line that it is about to overwrite. weight_copy.py is the Python side.

#include "vectors.h"

static const Index LINE_BYTES = 64, PER_LINE = LINE_BYTES / sizeof(Stored);

// Not `store`, whose bfloat16 instruction flushes subnormal numbers to zero. This rounds as torch does.
INLINE auto convert(Floats values) {
#ifdef BF16
    Bits bits = (Bits)values, nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return __builtin_convertvector(values == values ? nearest_even : Bits{} + 0x7fc0, Halves);
#else
    return values;
#endif
}

INLINE void stream(Stored* to, Floats values) {
    auto vector = convert(values);
#if LANES == 16 && !defined(BF16)
    _mm512_stream_ps(to, vector);
#elif LANES == 16 || (LANES == 8 && !defined(BF16))
    _mm256_stream_si256((__m256i*)to, (__m256i)vector);
#elif LANES == 8
    _mm_stream_si128((__m128i*)to, (__m128i)vector);
#else
    write(to, vector, LANES);
#endif
}

INLINE void copy_cached(Stored* target, const float* source, Index count) {
    EACH_VECTOR(i, count) write(target + i, convert(load(source + i, count - i)), count - i);
}

extern "C" void copy_weight(Stored* target, const float* source, Index count) {
    Index start = -(unsigned long)target % LINE_BYTES / sizeof(Stored);
    start = start < count ? start : count;
    Index stop = count - (count - start) % PER_LINE;
    copy_cached(target, source, start);
    copy_cached(target + stop, source + stop, count - stop);
#pragma omp parallel if (count > MIN_PARALLEL_ELEMENTS)
    {
#pragma omp for nowait
        for (Index line = start; line < stop; line += PER_LINE) {
            for (Index i = line; i < line + PER_LINE; i += LANES) {
                __builtin_prefetch(source + i + 1024);  // The processor's own prefetching stops at the end of a page.
                stream(target + i, load(source + i, LANES));
            }
        }
#ifdef __AVX__
        _mm_sfence();
#endif
    }
}

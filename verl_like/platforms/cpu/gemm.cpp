// The GEMM: outputs = left @ right.T. gemm.py is its Python side, and says why it exists.
// The right operand is packed into panels of [words, PANEL], with words along `depth`, the K dimension.
// A row's result depends on neither the other rows nor the thread count.
// For decoding the panels are packed once. They then come from memory, so each is prefetched while the last is in use.

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <memory>

#include "vectors.h"

static const Index BLOCK_K = 768;  // Words of depth at a time. Two such blocks of a panel stay in the L2 cache.

// A matrix of [lines, depth]. `lines` is M for the left operand and N for the right. One of the strides is 1.
// gemm.py's `_Operand` has the same layout.
struct Operand {
    const Stored* data;
    Index lines, depth, line_stride, depth_stride;

    Index words() const { return (depth + PER_WORD - 1) / PER_WORD; }

    // Loads LANES words of one line, if depth_stride is 1. Everything past the edges is zero.
    INLINED Floats load_words(Index line, Index word) const {
        Index remaining = line < lines ? depth - word * PER_WORD : 0;
        const Stored* from = data + line * line_stride + word * PER_WORD;
        if (remaining >= LANES * PER_WORD) return load((const float*)from, LANES);
        Floats tail = {};
        __builtin_memcpy(&tail, from, remaining * sizeof(Stored));
        return tail;
    }

    // Loads one word of LANES lines, if line_stride is 1.
    INLINED Floats load_lines(Index line, Index word) const {
        auto element = [&](Index i) INLINED {
            return i < depth && line < lines ? load(data + i * depth_stride + line, lines - line) : Floats{};
        };
        return PER_WORD == 1 ? element(word) : (Floats)((Bits)element(2 * word) >> 16 | (Bits)element(2 * word + 1));
    }

    // Copies LANES words of LANES lines, as one vector for each word if `by_word`, and else one for each line.
    void copy_square(float* to, Index stride, Index line, Index word, bool by_word) const {
        Floats square[LANES];
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++)
            square[i] = depth_stride == 1 ? load_words(line + i, word) : load_lines(line, word + i);
        if (by_word == (depth_stride == 1)) transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) store(to + i * stride, square[i], LANES);
    }

    void copy_panel(float* to, Index column, Index start, Index count) const {
        EACH_VECTOR(word, count) EACH_VECTOR(i, PANEL)
            copy_square(to + word * PANEL + i, PANEL, column + i, start + word, true);
    }
};

INLINE auto allocate(Index count) {
    return std::unique_ptr<float[], void (*)(void*)>((float*)aligned_alloc(64, round_up(4 * count, 64)), free);
}

struct Gemm {
    Stored* outputs;
    const float *left, *packed;
    Index rows, left_stride, tiles;
    Operand right;

    // Multiplies the row tiles from `first` to `end` by the panel that starts at `column`.
    void multiply_panel(Index column, Index first, Index end, float* buffer, float* acc) const {
        Index words = right.words(), width = right.lines, columns = std::min(PANEL, width - column);
        Index step = round_up(PANEL * sizeof(float), end - first) / (end - first);  // Bytes that each tile prefetches.
        for (Index start = 0; start < words; start += BLOCK_K) {
            Index depth = std::min(words - start, BLOCK_K);
            const float* panel = packed ? packed + column * round_up(words, LANES) + start * PANEL : buffer;
            if (!packed) right.copy_panel(buffer, column, start, depth);
            for (Index index = first; index < end; index++) {
                Index row = rows * index / tiles, count = rows * (index + 1) / tiles - row;
                const char* prefetch = (const char*)(panel + depth * PANEL) + (index - first) * depth * step;
                float* sums = acc + (words > BLOCK_K ? row * PANEL : 0);
                Tile tile = {sums, PANEL, left + row * left_stride + start, left_stride, 1, panel, PANEL, depth,
                             start > 0, packed ? prefetch : nullptr, step};
                Stored* corner = outputs + row * width + column;
                for (Index line = 0; line < count; line++)
                    for (Index i = 0; i < columns; i += 64 / sizeof(Stored))
                        __builtin_prefetch(corner + line * width + i, 1);
                micro_kernel<TILE_ROWS, TILE_VECTORS, PER_WORD == 2>(tile, count);
                for (Index line = 0; start + depth == words && line < count; line++) EACH_VECTOR(i, columns)
                    store(corner + line * width + i, load(sums + line * PANEL + i, LANES), columns - i);
            }
        }
    }

    // One thread's loop: it claims chunks of (panel, tile) pairs. The chunks shrink, so that a slowed core holds up no
    // other. With packed panels each thread takes one chunk, since a chunk's first panel is not prefetched.
    void run_thread(std::atomic<Index>& claimed) const {
        auto panel = allocate(packed ? 1 : BLOCK_K * PANEL), acc = allocate(rows * PANEL);
        Index total = round_up(right.lines, PANEL) / PANEL * tiles, threads = omp_get_num_threads();
        while (true) {
            Index chunk = packed ? round_up(total, threads) / threads
                                 : std::max((total - claimed) / (2 * threads), 24L);
            Index i = claimed.fetch_add(chunk), end = std::min(i + chunk, total);
            if (i >= total) return;
            for (Index count; i < end; i += count) {
                count = std::min(tiles - i % tiles, end - i);
                multiply_panel(i / tiles * PANEL, i % tiles, i % tiles + count, panel.get(), acc.get());
            }
        }
    }
};

// The size of the buffer that `pack` fills.
extern "C" int packed_words(const Operand* right) {
    return round_up(right->lines, PANEL) * round_up(right->words(), LANES);
}

extern "C" void pack(float* packed, const Operand* right) {
#pragma omp parallel for if (right->lines * right->depth > MIN_PARALLEL_ELEMENTS)
    for (Index column = 0; column < right->lines; column += PANEL)
        right->copy_panel(packed + column * round_up(right->words(), LANES), column, 0, right->words());
}

// `packed` is what `pack` made of `right`, or null.
extern "C" void gemm(Stored* outputs, const Operand* left, const Operand* right, const float* packed) {
    bool in_place = left->depth_stride == 1 && left->depth % PER_WORD == 0 && left->line_stride % PER_WORD == 0;
    Index rows = left->lines, stride = in_place ? left->line_stride / PER_WORD : round_up(left->words(), LANES);
    auto copy = allocate(in_place ? 1 : round_up(rows, LANES) * stride);
    const float* words = in_place ? (const float*)left->data : copy.get();
    Gemm problem = {outputs, words, packed, rows, stride, round_up(rows, TILE_ROWS) / TILE_ROWS, *right};
    std::atomic<Index> claimed = 0;
#pragma omp parallel if (right->lines * right->depth * round_up(rows, 64) > 64 * MIN_PARALLEL_ELEMENTS)
    {
        if (!in_place)
#pragma omp for
            for (Index first = 0; first < rows; first += PANEL) EACH_VECTOR(word, stride)
                for (Index row = first; row < std::min(first + PANEL, rows); row += LANES)
                    left->copy_square(&copy[row * stride + word], stride, row, word, false);
        problem.run_thread(claimed);
    }
}

// The GEMM: outputs = left @ right.T. gemm.py is its Python side, and says why it exists.
// The right operand is packed into panels of [words, PANEL], with words along `depth`, the K dimension.
// A row's result depends on neither the other rows nor the thread count.
// Each panel is prefetched while the last is in use. For decoding they are packed once, and come from memory.

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <memory>

#include "vectors.h"

// A block of the left operand's rows stays in the L2 cache while the panels pass by, and they stay in the L3 cache.
static const Index BLOCK_M = 96;
static const Index BLOCK_K = 768;  // Words of depth at a time.
static const Index MAX_PACKED_WORDS = 1 << 21;  // Of the panels that are packed at a time.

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
            __builtin_prefetch(data + (i + LANES * PER_WORD) * depth_stride + line);  // For the next square.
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

    void copy_panel(float* to, Index column) const {
        EACH_VECTOR(word, words()) EACH_VECTOR(i, PANEL)
            copy_square(to + word * PANEL + i, PANEL, column + i, word, true);
    }
};

INLINE auto allocate(Index count) {
    return std::unique_ptr<float[], void (*)(void*)>((float*)aligned_alloc(64, round_up(4 * count, 64)), free);
}

// The product of the left operand and the panels from column `first_column` on.
struct Gemm {
    Stored* outputs;
    Operand left;
    const float* panels;
    Index first_column, num_panels, width;
    Index words = left.words(), padded_words = round_up(words, LANES);
    // The rows are dealt evenly to blocks of `block_tiles` tiles.
    Index num_blocks = round_up(left.lines, BLOCK_M) / BLOCK_M;
    Index block_tiles = round_up(left.lines, num_blocks * TILE_ROWS) / (num_blocks * TILE_ROWS);

    Index first_row(Index tile) const { return left.lines * tile / (num_blocks * block_tiles); }

    // Multiplies the tiles from `first` to `end` by one panel. `rows` is the first tile's first row, as words.
    void multiply_panel(Index panel, Index first, Index end, const float* rows, Index stride, float* acc) const {
        Index column = first_column + panel * PANEL, columns = std::min(PANEL, width - column);
        Index step = round_up(PANEL * sizeof(float), end - first) / (end - first);  // Bytes that each tile prefetches.
        Index top = first_row(first);
        const float* next_panel = panels + (panel + 1) % num_panels * padded_words * PANEL;
        for (Index start = 0; start < words; start += BLOCK_K) {
            Index depth = std::min(words - start, BLOCK_K);
            const float* right = panels + (panel * padded_words + start) * PANEL;
            bool is_last = start + depth == words;
            const float* next = is_last ? next_panel : right + depth * PANEL;
            for (Index index = first, row = top, count; index < end; index++, row += count) {
                count = first_row(index + 1) - row;
                float* sums = acc + (words > BLOCK_K ? (row - top) * PANEL : 0);
                Tile tile = {sums, PANEL, rows + (row - top) * stride + start, stride, 1, right, PANEL, depth,
                             start > 0, (const char*)next + (index - first) * depth * step, step};
                Stored* corner = outputs + row * width + column;
                for (Index line = 0; is_last && line < count; line++)
                    for (Index i = 0; i < columns; i += 64 / sizeof(Stored))
                        __builtin_prefetch(corner + line * width + i, 1);
                micro_kernel<TILE_ROWS, TILE_VECTORS, PER_WORD == 2>(tile, count);
                for (Index line = 0; is_last && line < count; line++) EACH_VECTOR(i, columns)
                    store(corner + line * width + i, load(sums + line * PANEL + i, LANES), columns - i);
            }
        }
    }

    // One thread's loop: it claims chunks of (block, panel, tile) triples. With several blocks the chunks shrink, so
    // that a slowed core holds up no other. With one, each thread takes one chunk: its first panel is not prefetched.
    void run_thread(std::atomic<Index>& claimed) const {
        bool in_place = left.depth_stride == 1 && left.depth % PER_WORD == 0 && left.line_stride % PER_WORD == 0;
        Index stride = in_place ? left.line_stride / PER_WORD : padded_words, copied_block = -1;
        auto copy = allocate(in_place ? 1 : round_up(BLOCK_M, LANES) * stride), acc = allocate(BLOCK_M * PANEL);
        Index total = num_blocks * num_panels * block_tiles, threads = omp_get_num_threads();
        while (true) {
            Index share = std::max(total - claimed, 0L) / (2 * threads) + 1;
            Index chunk = num_blocks == 1 ? round_up(total, threads) / threads : round_up(share, 2 * block_tiles);
            Index i = claimed.fetch_add(chunk), end = std::min(i + chunk, total);
            if (i >= total) return;
            for (Index count; i < end; i += count) {
                count = std::min(block_tiles - i % block_tiles, end - i);
                Index block = i / block_tiles / num_panels, tile = block * block_tiles + i % block_tiles;
                Index top = first_row(block * block_tiles), height = first_row((block + 1) * block_tiles) - top;
                if (!in_place && block != copied_block) EACH_VECTOR(word, stride) EACH_VECTOR(row, height)
                    left.copy_square(&copy[row * stride + word], stride, top + row, word, false);
                copied_block = block;
                const float* rows = in_place ? (const float*)left.data + top * stride : copy.get();
                rows += (first_row(tile) - top) * stride;
                multiply_panel(i / block_tiles % num_panels, tile, tile + count, rows, stride, acc.get());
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
        right->copy_panel(packed + column * round_up(right->words(), LANES), column);
}

// `packed` is what `pack` made of `right`, or null.
extern "C" void gemm(Stored* outputs, const Operand* left, const Operand* right, const float* packed) {
    Index panel_words = round_up(right->words(), LANES) * PANEL, all_panels = round_up(right->lines, PANEL) / PANEL;
    Index at_once = std::min(std::max(MAX_PACKED_WORDS / panel_words, 8L), all_panels);
    if (packed && left->lines <= BLOCK_M) at_once = all_panels;  // Each is read once anyway.
    auto buffer = allocate(packed ? 1 : at_once * panel_words);
    for (Index first = 0; first < all_panels; first += at_once) {
        Index num_panels = std::min(at_once, all_panels - first);
        const float* panels = packed ? packed + first * panel_words : buffer.get();
        Gemm problem = {outputs, *left, panels, first * PANEL, num_panels, right->lines};
        std::atomic<Index> claimed = 0;
#pragma omp parallel if (right->lines * right->depth * round_up(left->lines, 64) > 64 * MIN_PARALLEL_ELEMENTS)
        {
            if (!packed)
#pragma omp for
                for (Index panel = 0; panel < num_panels; panel++)
                    right->copy_panel(&buffer[panel * panel_words], (first + panel) * PANEL);
            problem.run_thread(claimed);
        }
    }
}

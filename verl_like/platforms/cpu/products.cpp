// Matrix products. The right side goes through in panels of [words, PANEL], where a word is one float32 or two bfloat16
// that follow each other in depth. A row's result depends neither on the other rows nor on the number of threads.
// In decoding the panels are made once. They then come from memory, so each is fetched while the last one is used.

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <memory>

#include "vectors.h"

static const Index IN_WORD = sizeof(float) / sizeof(Stored);
static const Index DEPTH = 768;  // Words at a time. Two such parts of a panel stay in the second-level cache.

// The left side's lines are its rows, and the right side's its columns. One of the strides is 1.
// products.py has the same fields.
struct Side {
    const Stored* entries;
    Index lines, depth, line_stride, depth_stride;

    Index words() const { return (depth + IN_WORD - 1) / IN_WORD; }

    // Some words of one line, where the depth's stride is 1. All is zero past the edges.
    INLINED Floats along(Index line, Index word) const {
        Index left = line < lines ? depth - word * IN_WORD : 0;
        const Stored* from = entries + line * line_stride + word * IN_WORD;
        if (left >= LANES * IN_WORD) return load((const float*)from, LANES);
        Floats some = {};
        __builtin_memcpy(&some, from, left * sizeof(Stored));
        return some;
    }

    // One word of some lines, where their stride is 1.
    INLINED Floats across(Index line, Index word) const {
        auto entry = [&](Index at) INLINED {
            return at < depth && line < lines ? load(entries + at * depth_stride + line, lines - line) : Floats{};
        };
        return IN_WORD == 1 ? entry(word) : (Floats)((Bits)entry(2 * word) >> 16 | (Bits)entry(2 * word + 1));
    }

    // Copies LANES words of as many lines, with a vector for each word, or else for each line.
    void copy_square(float* to, Index stride, Index line, Index word, bool by_word) const {
        Floats square[LANES];
#pragma GCC unroll 16
        for (int at = 0; at < LANES; at++)
            square[at] = depth_stride == 1 ? along(line + at, word) : across(line, word + at);
        if (by_word == (depth_stride == 1)) transpose(square);
#pragma GCC unroll 16
        for (int at = 0; at < LANES; at++) store(to + at * stride, square[at], LANES);
    }

    void copy_panel(float* to, Index column, Index start, Index count) const {
        EACH_VECTOR(word, count) EACH_VECTOR(at, PANEL)
            copy_square(to + word * PANEL + at, PANEL, column + at, start + word, true);
    }
};

INLINE Index rounded(Index count, Index unit) { return (count + unit - 1) / unit * unit; }

INLINE auto scratch(Index count) {
    return std::unique_ptr<float[], void (*)(void*)>((float*)aligned_alloc(64, rounded(4 * count, 64)), free);
}

struct Product {
    Stored* outputs;
    const float *left, *packed;
    Index rows, left_stride, tiles;
    Side right;

    // Some of the tiles that the rows are cut into, times one panel.
    void by_panel(Index column, Index first, Index end, float* own_panel, float* totals) const {
        Index words = right.words(), width = right.lines, wide = std::min(PANEL, width - column);
        Index share = rounded(PANEL * sizeof(float), end - first) / (end - first);  // For each tile to fetch.
        for (Index start = 0; start < words; start += DEPTH) {
            Index depth = std::min(words - start, DEPTH);
            const float* panel = packed ? packed + column * rounded(words, LANES) + start * PANEL : own_panel;
            if (!packed) right.copy_panel(own_panel, column, start, depth);
            for (Index number = first; number < end; number++) {
                Index row = rows * number / tiles, count = rows * (number + 1) / tiles - row;
                const char* ahead = (const char*)(panel + depth * PANEL) + (number - first) * depth * share;
                float* sums = totals + (words > DEPTH ? row * PANEL : 0);
                Tile tile = {sums, PANEL, left + row * left_stride + start, left_stride, 1, panel, PANEL, depth,
                             start > 0, packed ? ahead : nullptr, share};
                Stored* corner = outputs + row * width + column;
                for (Index line = 0; line < count; line++)
                    for (Index at = 0; at < wide; at += 64 / sizeof(Stored))
                        __builtin_prefetch(corner + line * width + at, 1);
                multiply<TILE_ROWS, TILE_VECTORS, IN_WORD == 2>(tile, count);
                for (Index line = 0; start + depth == words && line < count; line++) EACH_VECTOR(at, wide)
                    store(corner + line * width + at, load(sums + line * PANEL + at, LANES), wide - at);
            }
        }
    }

    // Threads take runs of the tiles of all panels. The runs shrink, so that a slowed core holds up no other, unless
    // the panels are packed: a run's first is not fetched ahead.
    void take_turns(std::atomic<Index>& taken) const {
        auto panel = scratch(packed ? 1 : DEPTH * PANEL), totals = scratch(rows * PANEL);
        Index all = rounded(right.lines, PANEL) / PANEL * tiles, threads = omp_get_num_threads();
        while (true) {
            Index run = packed ? rounded(all, threads) / threads : std::max((all - taken) / (2 * threads), 24L);
            Index at = taken.fetch_add(run), end = std::min(at + run, all);
            if (at >= all) return;
            for (Index count; at < end; at += count) {
                count = std::min(tiles - at % tiles, end - at);
                by_panel(at / tiles * PANEL, at % tiles, at % tiles + count, panel.get(), totals.get());
            }
        }
    }
};

extern "C" int packed_words(const Side* right) { return rounded(right->lines, PANEL) * rounded(right->words(), LANES); }

extern "C" void pack(float* packed, const Side* right) {
#pragma omp parallel for if (right->lines * right->depth > WORTH_THREADS)
    for (Index column = 0; column < right->lines; column += PANEL)
        right->copy_panel(packed + column * rounded(right->words(), LANES), column, 0, right->words());
}

// `packed` may be null.
extern "C" void product(Stored* outputs, const Side* left, const Side* right, const float* packed) {
    bool in_words = left->depth_stride == 1 && left->depth % IN_WORD == 0 && left->line_stride % IN_WORD == 0;
    Index rows = left->lines, stride = in_words ? left->line_stride / IN_WORD : rounded(left->words(), LANES);
    auto copy = scratch(in_words ? 1 : rounded(rows, LANES) * stride);
    const float* words = in_words ? (const float*)left->entries : copy.get();
    Product whole = {outputs, words, packed, rows, stride, rounded(rows, TILE_ROWS) / TILE_ROWS, *right};
    std::atomic<Index> taken = 0;
#pragma omp parallel if (right->lines * right->depth * rounded(rows, 64) > 64 * WORTH_THREADS)
    {
        if (!in_words)
#pragma omp for
            for (Index first = 0; first < rows; first += PANEL) EACH_VECTOR(word, stride)
                for (Index row = first; row < std::min(first + PANEL, rows); row += LANES)
                    left->copy_square(&copy[row * stride + word], stride, row, word, false);
        whole.take_turns(taken);
    }
}

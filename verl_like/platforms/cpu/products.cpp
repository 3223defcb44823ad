// A few rows times a float32 weight, as in decoding. The weight comes from memory once, and a library would wait for
// each part of it and then compute. This fetches the next part while it computes with the last.
// The weight is packed as [outputs / PANEL, inputs, PANEL]. A row's result does not depend on the other rows.

#include "vectors.h"

static const Index DEPTH = 768;  // Two parts of a panel this deep stay in the second-level cache.

extern "C" int panel_width() { return PANEL; }

extern "C" void packed_product(float* outputs, const float* inputs, const float* packed, Index rows, Index width,
                               Index size) {
    // Each tile fetches its share of the next part.
    Index tiles = (rows + TILE_ROWS - 1) / TILE_ROWS, share = (PANEL * sizeof(float) + tiles - 1) / tiles;
#pragma omp parallel for schedule(static) if (width * size > WORTH_THREADS)
    for (Index column = 0; column < width; column += PANEL)
        for (Index start = 0; start < size; start += DEPTH) {
            Index depth = size - start < DEPTH ? size - start : DEPTH;
            const float* weights = packed + column * size + start * PANEL;
            for (Index number = 0; number < tiles; number++) {
                Index row = rows * number / tiles;
                const char* ahead = (const char*)(weights + depth * PANEL) + number * depth * share;
                Tile tile = {outputs + row * width + column, width, inputs + row * size + start, size, 1,
                             weights, PANEL, depth, start > 0, ahead, share};
                multiply<TILE_ROWS, TILE_VECTORS>(tile, rows * (number + 1) / tiles - row);
            }
        }
}

// One sweep of a block, with a thread for each cell. `halo` and `rim` each have four edges of
// `side` cells: north, south, west and east.
extern "C" __global__ void sweep(const unsigned *old, unsigned *next, const unsigned *halo,
                                 unsigned *rim, size_t side, size_t width, size_t height) {
    const size_t at = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= width * height) return;
    const size_t y = at / width, x = at % width;
    const bool on_edge[] = {y == 0, y + 1 == height, x == 0, x + 1 == width};
    const size_t inside[] = {at - width, at + width, at - 1, at + 1};
    const size_t in_edges[] = {x, side + x, 2 * side + y, 3 * side + y};

    unsigned heat = 4 * old[at];
    for (int i = 0; i < 4; i++) heat += on_edge[i] ? halo[in_edges[i]] : old[inside[i]];
    next[at] = heat /= 8;
    for (int i = 0; i < 4; i++)
        if (on_edge[i]) rim[in_edges[i]] = heat;
}

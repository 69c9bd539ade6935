// Fills stages with the tensor memory accelerator, from one thread of an extra, producer warp.
//
// Each operand of a stage is one box of a tensor map, which swizzles it and gives zeros beyond the
// edges. Every stage has two barriers, which lie after the buffers: `full` completes when its bytes
// have arrived, and `empty` when every consumer warp has finished with them.

constexpr int PRODUCER_THREADS = 32;

static_assert(TRANSPOSED && !BATCHED && GROUPS == 1, "the tensor maps describe one [M, K] and one [N, K] matrix");
static_assert(TILE_M <= 256 && TILE_N <= 256, "a tensor map's box has at most 256 rows");
static_assert(BUFFER_BYTES % sizeof(Barrier) == 0, "the barriers are aligned");

INLINE void produce(const Tile& tile, char* stages, Barrier* full, Barrier* empty,
                    const Sources<const CUtensorMap*>& left, const CUtensorMap* right) {
  auto load_left = [&](int stage, int k) {
    const int column = (tile.first_k + k) * TILE_K;
    const auto source = left.of(column);
    copy_tile(stages + stage * STAGE_BYTES, source.handle, {column - source.first, tile.row}, full + stage);
  };
  auto load_right = [&](int stage, int k) {
    arrive_expecting(full + stage, STAGE_BYTES);
    copy_tile(stages + stage * STAGE_BYTES + LEFT_BYTES, right, {(tile.first_k + k) * TILE_K, tile.column},
              full + stage);
  };
  const int first = smaller(STAGES, tile.k_tiles);
  UNROLL for (const CUtensorMap* map : left.handles) prefetch_map(map);
  if (!CONSTANT_RIGHT) wait_for_inputs();
  for (int k = 0; k < first; ++k) load_right(k, k);
  if (CONSTANT_RIGHT) wait_for_inputs();
  for (int k = 0; k < first; ++k) load_left(k, k);
  for (unsigned k = first; k < tile.k_tiles; ++k) {
    wait_for_phase(empty + k % STAGES, (k / STAGES - 1) & 1);
    load_right(k % STAGES, k);
    load_left(k % STAGES, k);
  }
}

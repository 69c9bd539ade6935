// The same product or convolution as gemm.cu, by one block on each multiprocessor, for sm_90a.
//
// A block works through many tiles. One thread of its last warpgroup keeps a ring of STAGES buffers
// full, by TMA and with no pause between tiles. The two other warpgroups multiply. Either they share
// each tile, or they take TURNS, so that one's epilogue runs under the other's products. The CLUSTER
// blocks of a cluster have tiles one above the other, and take turns to load `right` for both.
//
//   tiles.cuh                        the sizes, and the order of the tiles
//   rows_matrix.cuh, rows_image.cuh  which rows of `left` and of the result a tile has
//   right.cuh                        how `right` is loaded
//   epilogue.cuh                     from the accumulators' registers to the result

INLINE void produce(const Arguments& args, Ring<STAGES>& ring, char* stages, const Sources<const CUtensorMap*>& left,
                    const CUtensorMap* right) {
  const Tiles tiles(args, Rows::tile_count(args));
  Cursor<STAGES> at;
  auto load_right = [&](const Tile& tile, const Rows& rows, const Cursor<STAGES>& place, int k) {
    Barrier* full = ring.expect(place, Rows::BYTES + RIGHT_BYTES);
    if (k % CLUSTER == tiles.rank)
      copy_right(stages + place.stage * STAGE_BYTES + LEFT_BYTES, right, rows.matrix(tile), tile.column, Rows::first_k(k), full);
  };
  // Weights need not wait for the kernel before.
  int early = CONSTANT_RIGHT && tiles.first < tiles.count ? smaller(STAGES, Rows::K_TILES) : 0;
  for (int k = 0; k < early; ++k) load_right(tiles[tiles.first], Rows(args, tiles[tiles.first]), {k, 0}, k);
  UNROLL for (const CUtensorMap* map : left.handles) prefetch_map(map);
  wait_for_inputs();
  for (unsigned number = tiles.first; number < tiles.count; number += tiles.step, early = 0) {
    const Tile tile = tiles[number];
    const Rows rows(args, tile);
    _Pragma("unroll 1") for (int k = 0; k < Rows::K_TILES; ++k, at.next()) {
      if (k >= early) ring.wait_until_empty(at), load_right(tile, rows, at, k);
      rows.copy(stages + at.stage * STAGE_BYTES, left, k, ring.full + at.stage);
    }
  }
  // No block may end while the other can still arrive at its barriers.
  if constexpr (CLUSTER > 1)
    for (int stage = 0; stage < STAGES; ++stage, at.next()) ring.wait_until_empty(at);
}

INLINE void consume(const Arguments& args, Ring<STAGES>& ring, char* stages, const CUtensorMap* result,
                    const CUtensorMap* residual) {
  const Tiles tiles(args, Rows::tile_count(args));
  const int team = warpgroup(), lane = threadIdx.x % 32, first_row = TURNS ? 0 : team * TEAM_ROWS;
  const Operand left = Operand::at(stages + first_row * LINE, 16, LINE), right = Operand::at(stages + LEFT_BYTES, PANEL_BYTES, LINE);
  auto release = [&](int stage) {
    if constexpr (CLUSTER > 1) { if (lane < CLUSTER) arrive_in_block(ring.empty + stage, lane); }
    else if (lane == 0) arrive(ring.empty + stage);
  };
  Cursor<STAGES> at;
  if (TURNS && team) at.skip(Rows::K_TILES);
  wait_for_inputs();
  _Pragma("unroll 1")
  for (unsigned number = tiles.first + TURNS * team * tiles.step; number < tiles.count; number += (1 + TURNS) * tiles.step) {
    RegisterEpilogue epilogue(args, tiles[number], first_row);
    if (FETCH_EARLY) epilogue.start();
#if FETCHES_RESIDUAL
    if (const unsigned next = number + 2 * tiles.step; next < tiles.count && threadIdx.x % 128 == 0) {
      const Rows rows(args, tiles[next]);
      prefetch_tile(residual, {tiles[next].column, rows.first, rows.batch});
    }
#endif
    Sum sums[FRAGMENTS][TILE_N / 2];
    if (TURNS && number != tiles.first) wait_at(1 + team, 256);
    int previous = 0;
    _Pragma("unroll 1") for (int k = 0; k < Rows::K_TILES; ++k, at.next()) {
      ring.wait_until_full(at);
      const Operand a = left + at.stage * STAGE_BYTES, b = right + at.stage * STAGE_BYTES;
      begin_wgmma();
      UNROLL for (int step = 0; step < Rows::STEPS; ++step)
        UNROLL for (int i = 0; i < FRAGMENTS; ++i)
          wgmma<TRANSPOSED>(Left{}, Right{}, sums[i], (a + (i * 64 * LINE + step * 32)).bits,
                            (b + step * (TRANSPOSED ? 32 : 16 * 128)).bits, step || k);
      commit_wgmma();
      wait_for_wgmma<1>();
      if (k) release(previous);
      previous = at.stage;
    }
    if (TURNS && number + tiles.step < tiles.count) pass(2 - team, 256);
    if (!FETCH_EARLY) epilogue.start();
    wait_for_wgmma<0>();
    pin(sums);
    release(previous);
    if (TURNS) at.skip(Rows::K_TILES);
    epilogue.write(sums, stages + STAGES * STAGE_BYTES, result);
  }
  if (STORES_BY_TMA) wait_for_stored_tiles();
}

extern "C" __global__ void __launch_bounds__(384, 1) persistent(PARAMETERS) {
  const Arguments args{ARGUMENTS};
  char* stages = shared_memory(1024);
  auto& ring = *reinterpret_cast<Ring<STAGES>*>(stages + STAGES * STAGE_BYTES + STAGED_BYTES);
  if (threadIdx.x == 256) {
    prefetch_map(&map1);
    ring.init((TURNS ? 4 : 8) * CLUSTER);
    fence_async_shared();
  }
  __syncwarp();
  if constexpr (CLUSTER > 1) sync_cluster(); else __syncthreads();
  if (warpgroup() == 2) {
    lower_registers<40>();
    if (threadIdx.x == 256) produce(args, ring, stages, LEFT_MAPS, &map1);
  } else {
    raise_registers<232>();
    consume(args, ring, stages, &RESULT_MAP, &RESIDUAL_MAP);
  }
}

// How a persistent product loads `right`, for every block of the cluster.
//
// If TRANSPOSED it is [matrices, N, K]. Then if PERMUTED, the tensor map reorders each SPAN columns so that
// the accumulators that a lane has of them are adjacent in the result.
// Otherwise it is [matrices, K, N], and a stage holds it as panels of TILE_K rows by 64 columns.

constexpr int PANEL_BYTES = TRANSPOSED ? 16 : TILE_K * 128;

static_assert(TRANSPOSED || (sizeof(Right) == 2 && TILE_N % 64 == 0), "a tile is whole panels of 16-bit elements");
static_assert(!PERMUTED || (TRANSPOSED && N % SPAN == 0), "only whole runs of columns are reordered");

INLINE void copy_right(char* shared, const CUtensorMap* map, int matrix, int column, int k, Barrier* full) {
  if constexpr (PERMUTED) copy_tile<CLUSTER>(shared, map, {k, 0, 0, 0, matrix * (N / SPAN) + column / SPAN}, full);
  else if constexpr (TRANSPOSED) copy_tile<CLUSTER>(shared, map, {k, column, matrix}, full);
  else
    UNROLL for (int panel = 0; panel < TILE_N / 64; ++panel)
      copy_tile<CLUSTER>(shared + panel * PANEL_BYTES, map, {column + panel * 64, k, matrix}, full);
}

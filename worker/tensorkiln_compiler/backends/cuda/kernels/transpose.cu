// An elementwise kernel whose input runs along another axis than its result, and whose vectors are
// too narrow to fill a sector. The result is [outer, crossing, inner] vectors. A block computes a tile of
// 32 x 32 with its lanes along the input's rows, and turns it in shared memory.

constexpr int WARPS = THREADS / 32, TURNS = 32 / WARPS;

extern "C" __global__ void __launch_bounds__(THREADS) transpose(PARAMETERS) {
  const Arguments args{ARGUMENTS};
  auto tile = reinterpret_cast<Pack<Result, VECTOR>(*)[33]>(shared_memory(16));
  const unsigned crossing = args.crossing(), inner = args.inner(), across = args.columns() / VECTOR;
  const unsigned tiles = (inner + 31) / 32, bands = (crossing + 31) / 32, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const unsigned left = blockIdx.x % tiles * 32, top = blockIdx.x / tiles % bands * 32;
  const UnsignedIndex outer = blockIdx.x / tiles / bands;
  auto visit = [&](unsigned line, unsigned vector, auto action) {
    const UnsignedIndex id = (outer * crossing + top + line) * inner + left + vector;
    if (top + line < crossing && left + vector < inner) action(Index(id / across), int(id % across * VECTOR), tile[line][vector]);
  };
  wait_for_inputs();

  Pack<Result, VECTOR> results[TURNS];
  UNROLL for (int turn = 0; turn < TURNS; ++turn)
    visit(lane, turn * WARPS + warp, [&](Index row, int column, auto&) {
      Epilogue epilogue;
      epilogue.load(args, row, column);
      args.finish(results[turn].at, epilogue.by_column, epilogue.by_row, row, column, nullptr);
    });
  UNROLL for (int turn = 0; turn < TURNS; ++turn) tile[lane][turn * WARPS + warp] = results[turn];
  __syncthreads();
  UNROLL for (int turn = 0; turn < TURNS; ++turn)
    visit(turn * WARPS + warp, lane, [&](Index row, int column, auto& turned) { store_pack(args.result(row, column), turned.at); });
}

// Attention in fp32 by plain fused multiply-adds, in one pass and with no scores in memory.
//
// A warp has 4 * ROWS queries of one head, and its lanes form a grid of 4 x 8. A lane has every fourth
// of those queries, with OWN adjacent keys of their scores and every eighth run of four columns of their
// results. Keys and values have one buffer each, which is filled while the other is read.
// Rows in shared memory are an odd number of 16-byte chunks apart, which keeps reads free of conflicts.

constexpr int THREADS = 32 * WARPS, QUERIES = 4 * ROWS * WARPS;
constexpr int OWN = KEYS / 8, RUNS = ceil_div(DEPTH, 32);
constexpr int PITCH = (DEPTH / 4 | 1) * 4, WEIGHT_PITCH = KEYS + 4;

static_assert(DEPTH % 4 == 0 && OWN % 4 == 0, "a head and a lane's keys are whole chunks");

// If DEALT, a lane's keys go to every eighth row, so that the lanes read adjacent rows at once.
template <int COUNT, bool DEALT>
INLINE void load_rows(float* shared, const float* source, int stride, int rows) {
  constexpr int ACROSS = DEPTH / 4;
  UNROLL for (int first = 0; first < COUNT * ACROSS; first += THREADS) {
    const int row = (first + threadIdx.x) / ACROSS, column = (first + threadIdx.x) % ACROSS * 4;
    const int place = DEALT ? row % OWN * 8 + row / OWN : row;
    if (COUNT * ACROSS % THREADS == 0 || row < COUNT)
      copy_async(shared + place * PITCH + column, source + (row < rows ? Index(row) * stride + column : 0), row < rows);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) fma_attention(PARAMETERS) {
  const Arguments args{ARGUMENTS};
  const int queries = args.queries(), keys = args.keys();
  // Under a causal mask the last queries have the most to do, so they start first.
  const unsigned tiles = larger(ceil_div(queries, QUERIES), 1);
  const int first_query = (tiles - 1 - blockIdx.x % tiles) * QUERIES, head = blockIdx.x / tiles % HEADS;
  const Index batch = blockIdx.x / tiles / HEADS;
  // The same grid as in gemm/mainloop_fma.cuh, for the same reason.
  const int own_row = threadIdx.x / 32 * 4 * ROWS + (threadIdx.x >> 1 & 1) + (threadIdx.x >> 3 & 2);
  const int across = (threadIdx.x & 1) + (threadIdx.x >> 1 & 6);
  auto along_row = [](float value, auto combine) {
    value = combine(value, __shfl_xor_sync(~0u, value, 1));
    value = combine(value, __shfl_xor_sync(~0u, value, 4));
    return combine(value, __shfl_xor_sync(~0u, value, 8));
  };
  float* query_rows = reinterpret_cast<float*>(shared_memory(16));
  float* key_rows = query_rows + QUERIES * PITCH;
  float* value_rows = key_rows + KEYS * PITCH;
  float* weights = value_rows + KEYS * PITCH + own_row * WEIGHT_PITCH;
  wait_for_inputs();
  if (batch >= args.batches() || first_query >= queries) return;

  auto load_keys = [&](int first) {
    load_rows<KEYS, true>(key_rows, args.key_at(batch, head, first), KEY_STRIDE, keys - first);
  };
  const Index first_row = batch * queries + first_query;
  load_rows<QUERIES, false>(query_rows, args.query_at(batch, head, first_query), QUERY_STRIDE, queries - first_query);
  if (keys) load_keys(0);
  commit_copies();

  float mixed[ROWS][RUNS][4] = {}, peak[ROWS], total[ROWS] = {};
  UNROLL for (float& each : peak) each = -INFINITY;
  _Pragma("unroll 1") for (int first = 0; first < keys; first += KEYS) {
    Arguments::Mask masks[ROWS];
    UNROLL for (int i = 0; i < ROWS; ++i)
      args.load_mask(masks[i], batch, head, smaller(first_query + own_row + 4 * i, queries - 1), first + across * OWN);
    auto score_of = [&](int i, int j, float dot) {
      return WHOLE_TILES || first + across * OWN + j < keys ? args.score(masks[i], j, dot) : -INFINITY;
    };
    wait_for_copies<0>();
    __syncthreads();
    load_rows<KEYS, false>(value_rows, args.value_at(batch, head, first), VALUE_STRIDE, keys - first);
    commit_copies();
    // A warp passes over keys that the mask hides from all its queries.
    bool sees = !MAY_HIDE;
    UNROLL for (int i = 0; i < ROWS; ++i)
      UNROLL for (int j = 0; j < OWN; ++j) sees |= score_of(i, j, 0.0f) != -INFINITY;
    sees = __any_sync(~0u, sees && first_query + own_row < queries);

    if (sees) {
      float scores[ROWS][OWN] = {};
      _Pragma("unroll 2") for (int d = 0; d < DEPTH; d += 4) {
        Pack<float, 4> a[ROWS];
        UNROLL for (int i = 0; i < ROWS; ++i) a[i] = load_pack<4>(query_rows + (own_row + 4 * i) * PITCH + d);
        UNROLL for (int j = 0; j < OWN; ++j) {
          const auto b = load_pack<4>(key_rows + (8 * j + across) * PITCH + d);
          UNROLL for (int e = 0; e < 4; ++e)
            UNROLL for (int i = 0; i < ROWS; ++i) scores[i][j] += a[i].at[e] * b.at[e];
        }
      }
      UNROLL for (int i = 0; i < ROWS; ++i) {
        float highest = peak[i];  // It may drop a NaN, which reaches the results through the total.
        UNROLL for (int j = 0; j < OWN; ++j) highest = fmaxf(highest, scores[i][j] = score_of(i, j, scores[i][j]));
        highest = along_row(highest, [](float a, float b) { return fmaxf(a, b); });
        const float shift = highest == -INFINITY ? 0.0f : highest, decay = quick::exp(peak[i] - shift);
        float sum = 0.0f;
        UNROLL for (float& score : scores[i]) sum += score = quick::exp(score - shift);
        peak[i] = highest, total[i] = total[i] * decay + sum;
        UNROLL for (int c = 0; c < 4 * RUNS; ++c) mixed[i][c / 4][c % 4] *= decay;
        store_pack(weights + 4 * i * WEIGHT_PITCH + across * OWN, scores[i]);
      }
    }

    wait_for_copies<0>();
    __syncthreads();
    if (first + KEYS < keys) load_keys(first + KEYS);
    commit_copies();
    if (!sees) continue;
    _Pragma("unroll 2") for (int j = 0; j < KEYS; j += 4) {
      Pack<float, 4> a[ROWS];
      UNROLL for (int i = 0; i < ROWS; ++i) a[i] = load_pack<4>(weights + 4 * i * WEIGHT_PITCH + j);
      UNROLL for (int e = 0; e < 4; ++e)
        UNROLL for (int run = 0; run < RUNS; ++run) {
          const auto b = load_pack<4>(value_rows + (j + e) * PITCH + smaller(32 * run + 4 * across, DEPTH - 4));
          UNROLL for (int c = 0; c < 4; ++c)
            UNROLL for (int i = 0; i < ROWS; ++i) mixed[i][run][c] += a[i].at[e] * b.at[c];
        }
    }
  }

  wait_for_copies<0>();
  UNROLL for (int i = 0; i < ROWS; ++i) {
    const float sum = along_row(total[i], [](float a, float b) { return a + b; }), scale = 1.0f / sum;
    const bool empty = HIDES_NAN ? !(sum > 0.0f) : SAFE && sum == 0.0f;
    UNROLL for (int c = 0; c < 4 * RUNS; c += VECTOR) {
      const int row = own_row + 4 * i, column = c / 4 * 32 + 4 * across + c % 4;
      if (first_query + row >= queries || column >= DEPTH) continue;
      float results[VECTOR];
      UNROLL for (int e = 0; e < VECTOR; ++e) results[e] = empty ? 0.0f : mixed[i][c / 4][c % 4 + e] * scale;
      Epilogue epilogue;
      epilogue.load(args, first_row + row, head * DEPTH + column);
      epilogue.store(args, first_row + row, head * DEPTH + column, results);
    }
  }
}

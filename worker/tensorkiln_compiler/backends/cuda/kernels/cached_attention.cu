// Attention over a cache, of which it reads only the rows between the edges of a query's mask.
//
// A block takes one query of one head. LANES threads share a key, each with PIECE adjacent columns,
// so the block has TEAMS keys in hand at once. Each team keeps a running softmax of its own keys,
// and the block merges the teams' sums in shared memory.

constexpr int TEAMS = THREADS / LANES;
// The rounds of keys whose loads are in flight together.
constexpr int ROUNDS = 4;
// The peak starts here, so that a score of minus infinity gets the weight 0.
constexpr float LOWEST = -3.4028234663852886e38f;
static_assert(KEY_DEPTH % PIECE == 0 && KEY_DEPTH <= LANES * PIECE && LANES <= 32);
static_assert(DEPTH % PIECE == 0 && DEPTH <= LANES * PIECE && DEPTH <= THREADS && VECTOR == 1);

extern "C" __global__ void __launch_bounds__(THREADS) cached_attention(PARAMETERS) {
  const Arguments args{ARGUMENTS};
  float* peaks = reinterpret_cast<float*>(shared_memory(16));
  float *totals = peaks + TEAMS, *parts = totals + TEAMS;
  const int head = blockIdx.x % HEADS, query = blockIdx.x / HEADS;
  const int team = threadIdx.x / LANES, column = threadIdx.x % LANES * PIECE;
  // A thread with no columns of its own reads the first, and adds nothing.
  const int key_column = column < KEY_DEPTH ? column : 0, value_column = column < DEPTH ? column : 0;
  const Index first_row = Index(head / GROUP) * ROOM;
  wait_for_inputs();

  int begin = larger(args.first()[query], 0), end = smaller(args.end()[query], args.keys());
  if (begin >= end) begin = 0, end = args.keys();
  const auto own = load_pack<PIECE>(args.query() + (Index(head) * args.queries() + query) * KEY_DEPTH + key_column);
  float peak = LOWEST, total = 0.0f, sums[PIECE] = {};
  for (int start = begin; start < end; start += ROUNDS * TEAMS) {
    Pack<Element, PIECE> keys[ROUNDS], values[ROUNDS];
    UNROLL for (int round = 0; round < ROUNDS; ++round) {
      const Index row = first_row + smaller(start + round * TEAMS + team, end - 1);
      keys[round] = load_pack<PIECE>(args.key() + row * KEY_DEPTH + key_column);
      values[round] = load_pack<PIECE>(args.value() + row * DEPTH + value_column);
    }
    UNROLL for (int round = 0; round < ROUNDS; ++round) {
      const int key = start + round * TEAMS + team;
      float dot = 0.0f;
      if (column < KEY_DEPTH) UNROLL for (int i = 0; i < PIECE; ++i) dot += widen(own.at[i]) * widen(keys[round].at[i]);
      UNROLL for (int distance = LANES / 2; distance; distance /= 2) dot += __shfl_xor_sync(~0u, dot, distance);
      if (key < end) {
        // The peak may drop a NaN, which reaches every result through the total.
        const float score = args.score(head, query, key, dot), higher = fmaxf(peak, score);
        const float decay = math::exp(peak - higher), weight = math::exp(score - higher);
        peak = higher, total = total * decay + weight;
        UNROLL for (int i = 0; i < PIECE; ++i) sums[i] = sums[i] * decay + weight * widen(values[round].at[i]);
      }
    }
  }
  if (column == 0) peaks[team] = peak, totals[team] = total;
  if (column < DEPTH) UNROLL for (int i = 0; i < PIECE; ++i) parts[team * DEPTH + column + i] = sums[i];
  __syncthreads();

  if (threadIdx.x >= DEPTH) return;
  Epilogue epilogue;
  epilogue.load(args, query, head * DEPTH + threadIdx.x);
  float highest = LOWEST, divisor = 0.0f, mixed = 0.0f;
  for (int each = 0; each < TEAMS; ++each) highest = fmaxf(highest, peaks[each]);
  for (int each = 0; each < TEAMS; ++each) {
    const float factor = math::exp(peaks[each] - highest);
    divisor += factor * totals[each], mixed += factor * parts[each * DEPTH + threadIdx.x];
  }
  const bool is_blank = HIDES_NAN ? !(divisor > 0.0f) : SAFE && divisor == 0.0f;
  const float result[VECTOR] = {is_blank ? 0.0f : mixed / divisor};
  epilogue.store(args, query, head * DEPTH + threadIdx.x, result);
}

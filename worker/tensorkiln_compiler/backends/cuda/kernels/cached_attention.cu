// Attention of a few queries over a cache, of which it reads only the rows between a mask's edges.
//
// The PARTS blocks of a cluster share one query's rows, for TOGETHER heads that have the same keys.
// LANES threads share a key, each with PIECE adjacent columns, so a block has TEAMS keys in hand at
// once. Each team keeps a running softmax. Those are merged in a warp, in a block and in the cluster.

constexpr int TEAMS = THREADS / LANES, WARPS = THREADS / 32;
// The rounds of keys whose loads are in flight together.
constexpr int ROUNDS = 5;
// The peak starts here, so that a score of minus infinity gets the weight 0.
constexpr float LOWEST = -3.4028234663852886e38f;
static_assert(KEY_DEPTH % PIECE == 0 && KEY_DEPTH <= LANES * PIECE && LANES <= 32);
static_assert(DEPTH % PIECE == 0 && DEPTH <= LANES * PIECE && VECTOR == 1 && GROUP % TOGETHER == 0);

// The softmax of some keys. Its peak may drop a NaN, which reaches every result through the total.
struct Share { float peak, total, sums[DEPTH]; };
struct Merged { float peak, total, sum; };

template <int COUNT>
INLINE Merged merge(const Share (&shares)[COUNT], int column) {
  Merged all = {LOWEST, 0.0f, 0.0f};
  UNROLL for (const Share& share : shares) all.peak = fmaxf(all.peak, share.peak);
  UNROLL for (const Share& share : shares) {
    const float factor = math::exp(share.peak - all.peak);
    all.total += factor * share.total, all.sum += factor * share.sums[column];
  }
  return all;
}

struct Shared { Share of_warps[TOGETHER][WARPS], of_blocks[TOGETHER][PARTS]; };

extern "C" __global__ void __launch_bounds__(THREADS) cached_attention(PARAMETERS) {
  const Arguments args{ARGUMENTS};
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory(16));
  const int part = blockIdx.x % PARTS, head = blockIdx.x / PARTS % (HEADS / TOGETHER) * TOGETHER;
  const int row = blockIdx.x / PARTS / (HEADS / TOGETHER), batch = row / args.queries(), query = row % args.queries();
  const int team = threadIdx.x / LANES, column = threadIdx.x % LANES * PIECE;
  // A thread with no columns of its own reads the first, and adds nothing.
  const int key_column = column < KEY_DEPTH ? column : 0, value_column = column < DEPTH ? column : 0;
  const Index first_row = Index(batch * HEADS + head) / GROUP * ROOM;
  int begin, end;
  auto find_rows = [&] {
    begin = larger(*static_cast<const volatile int*>(args.first() + row), 0);
    end = smaller(*static_cast<const volatile int*>(args.end() + row), args.keys());
    if (begin >= end) begin = 0, end = args.keys();
    const int share = ceil_div(end - begin, PARTS);
    begin += part * share, end = smaller(end, begin + share);
  };
  if constexpr (PARTS > 1) {
    // The edges may not be written yet, but a wrong guess only fetches the wrong rows.
    if (threadIdx.x == 0 && (find_rows(), begin < end)) {
      const int count = smaller(end - begin, 2 * ROUNDS * TEAMS);
      prefetch_bytes(args.key() + (first_row + begin) * KEY_DEPTH, count * KEY_DEPTH * sizeof(Element));
      prefetch_bytes(args.value() + (first_row + begin) * DEPTH, count * DEPTH * sizeof(Element));
    }
    __syncwarp();
    // A block's shared memory may be written only once it has started.
    meet_cluster();
  }
  wait_for_inputs();

  find_rows();
  float own[TOGETHER][PIECE], peak[TOGETHER], total[TOGETHER] = {}, sums[TOGETHER][PIECE] = {};
  UNROLL for (int h = 0; h < TOGETHER; ++h) {
    const Index place = QUERY_COLUMNS ? Index(row) * QUERY_COLUMNS + (FIRST_QUERY + head + h) * KEY_DEPTH
                                      : (Index(batch * HEADS + head + h) * args.queries() + query) * KEY_DEPTH;
    const auto piece = load_pack<PIECE>(args.query() + place + key_column);
    UNROLL for (int i = 0; i < PIECE; ++i) own[h][i] = widen(piece.at[i]);
    peak[h] = LOWEST;
  }
  for (int start = begin; start < end; start += ROUNDS * TEAMS) {
    Pack<Element, PIECE> keys[ROUNDS], values[ROUNDS];
    Arguments::Mask masks[TOGETHER][ROUNDS];
    UNROLL for (int round = 0; round < ROUNDS; ++round) {
      const int key = smaller(start + round * TEAMS + team, end - 1);
      keys[round] = load_pack<PIECE>(args.key() + (first_row + key) * KEY_DEPTH + key_column);
      values[round] = load_pack<PIECE>(args.value() + (first_row + key) * DEPTH + value_column);
      UNROLL for (int h = 0; h < TOGETHER; ++h) args.load_mask(masks[h][round], batch, head + h, query, key);
    }
    UNROLL for (int h = 0; h < TOGETHER; ++h) {
      float scores[ROUNDS], higher = peak[h];
      UNROLL for (int round = 0; round < ROUNDS; ++round) {
        float dot = 0.0f;
        if (column < KEY_DEPTH) UNROLL for (int i = 0; i < PIECE; ++i) dot += own[h][i] * widen(keys[round].at[i]);
        UNROLL for (int distance = LANES / 2; distance; distance /= 2) dot += __shfl_xor_sync(~0u, dot, distance);
        scores[round] = start + round * TEAMS + team < end ? args.score(masks[h][round], 0, dot) : -INFINITY;
        higher = fmaxf(higher, scores[round]);
      }
      const float decay = math::exp(peak[h] - higher);
      peak[h] = higher, total[h] *= decay;
      UNROLL for (float& sum : sums[h]) sum *= decay;
      UNROLL for (int round = 0; round < ROUNDS; ++round) {
        const float weight = math::exp(scores[round] - higher);
        total[h] += weight;
        if (start + round * TEAMS + team < end)
          UNROLL for (int i = 0; i < PIECE; ++i) sums[h][i] += weight * widen(values[round].at[i]);
      }
    }
  }

  UNROLL for (int h = 0; h < TOGETHER; ++h) {
    float highest = peak[h];
    UNROLL for (int distance = LANES; distance < 32; distance *= 2) highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, distance));
    auto add_up = [factor = math::exp(peak[h] - highest)](float value) {
      value *= factor;
      UNROLL for (int distance = LANES; distance < 32; distance *= 2) value += __shfl_xor_sync(~0u, value, distance);
      return value;
    };
    Share& share = shared.of_warps[h][threadIdx.x / 32];
    total[h] = add_up(total[h]);
    UNROLL for (float& sum : sums[h]) sum = add_up(sum);
    if (threadIdx.x % 32 == 0) share.peak = highest, share.total = total[h];
    if (threadIdx.x % 32 < DEPTH / PIECE) UNROLL for (int i = 0; i < PIECE; ++i) share.sums[column + i] = sums[h][i];
  }
  __syncthreads();
  if constexpr (PARTS > 1) {
    for (int i = threadIdx.x; i < TOGETHER * DEPTH; i += THREADS) {
      const Merged all = merge(shared.of_warps[i / DEPTH], i % DEPTH);
      Share& share = *in_block(&shared.of_blocks[i / DEPTH][part], 0);
      share.sums[i % DEPTH] = all.sum;
      if (i % DEPTH == 0) share.peak = all.peak, share.total = all.total;
    }
    __syncwarp();
    sync_cluster();
  }
  for (int i = threadIdx.x; i < TOGETHER * DEPTH && part == 0; i += THREADS) {
    Epilogue epilogue;
    epilogue.load(args, row, head * DEPTH + i);
    const Merged all = PARTS > 1 ? merge(shared.of_blocks[i / DEPTH], i % DEPTH) : merge(shared.of_warps[i / DEPTH], i % DEPTH);
    const bool is_blank = HIDES_NAN ? !(all.total > 0.0f) : SAFE && all.total == 0.0f;
    const float result = is_blank ? 0.0f : all.sum / all.total;
    epilogue.store(args, row, head * DEPTH + i, &result);
  }
}

// Attention in one pass, with no scores in memory.
//
// A block has 16 queries for each of its WARPS warps, of one head. Keys and values pass through two
// buffers of shared memory, KEYS at a time, while each row keeps its running maximum and total.
// The scores' fragments are already laid out as the left operand of the second product.
// Rows in shared memory are 16 bytes longer than their data, which keeps ldmatrix free of conflicts.

constexpr int THREADS = 32 * WARPS, QUERIES = 16 * WARPS;
constexpr int PADDED = ceil_div(DEPTH, 16) * 16;
constexpr int PITCH = PADDED * 2 + 16;
constexpr int STAGED_PITCH = PADDED + 8;

template <int ROWS>
INLINE void load_rows(char* shared, const Element* source, int stride, int rows) {
  constexpr int ACROSS = PADDED / 8;
  UNROLL for (int first = 0; first < ROWS * ACROSS; first += THREADS) {
    const int row = (first + threadIdx.x) / ACROSS, chunk = (first + threadIdx.x) % ACROSS;
    const bool valid = row < rows && chunk * 8 < DEPTH;
    if (ROWS * ACROSS % THREADS == 0 || row < ROWS)
      copy_async(shared + row * PITCH + chunk * 16, source + (valid ? Index(row) * stride + chunk * 8 : 0), valid);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) attention(PARAMETERS) {
  const Arguments args{ARGUMENTS};
  const int queries = args.queries(), keys = args.keys();
  const unsigned tiles = larger(ceil_div(queries, QUERIES), 1);
  const int first_query = blockIdx.x % tiles * QUERIES, head = blockIdx.x / tiles % HEADS;
  const Index batch = blockIdx.x / tiles / HEADS;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  char* query_rows = shared_memory(16);
  char* buffers = query_rows + QUERIES * PITCH;
  wait_for_inputs();
  if (batch >= args.batches() || first_query >= queries) return;

  auto load_keys = [&](int first) {
    char* buffer = buffers + first / KEYS % 2 * 2 * KEYS * PITCH;
    load_rows<KEYS>(buffer, args.key_at(batch, head, first), KEY_STRIDE, keys - first);
    load_rows<KEYS>(buffer + KEYS * PITCH, args.value_at(batch, head, first), VALUE_STRIDE, keys - first);
  };
  const Index first_row = batch * queries + first_query;
  load_rows<QUERIES>(query_rows, args.query_at(batch, head, first_query), QUERY_STRIDE, queries - first_query);
  if (keys) load_keys(0);
  commit_copies();

  // Index 0 is this lane's upper row and 1 its lower, eight further down.
  float mixed[PADDED / 8][4] = {}, peak[2] = {-INFINITY, -INFINITY}, total[2] = {};
  _Pragma("unroll 1") for (int first = 0; first < keys; first += KEYS) {
    // What the scores need of masks is on its way while the keys are.
    Arguments::Mask masks[KEYS / 8][2];
    auto query_of = [&](int half) { return smaller(first_query + warp * 16 + half * 8 + lane / 4, queries - 1); };
    auto key_of = [&](int j) { return first + j * 8 + lane % 4 * 2; };
    UNROLL for (int j = 0; j < KEYS / 8; ++j)
      UNROLL for (int half = 0; half < 2; ++half)
        args.load_mask(masks[j][half], batch, head, query_of(half), key_of(j));
    wait_for_copies<0>();
    __syncthreads();
    if (first + KEYS < keys) load_keys(first + KEYS);
    commit_copies();
    const char* key_rows = buffers + first / KEYS % 2 * 2 * KEYS * PITCH;
    const char* value_rows = key_rows + KEYS * PITCH;

    float scores[KEYS / 8][4] = {};
    UNROLL for (int d = 0; d < PADDED / 16; ++d) {
      unsigned a[4], b[4];
      load_matrices(a, query_rows + (warp * 16 + lane % 16) * PITCH + d * 32 + lane / 16 * 16);
      UNROLL for (int j = 0; j < KEYS / 16; ++j) {
        load_matrices(b, key_rows + (j * 16 + lane / 16 * 8 + lane % 8) * PITCH + d * 32 + lane / 8 % 2 * 16);
        mma(Element{}, Element{}, scores[2 * j], a, b[0], b[1]);
        mma(Element{}, Element{}, scores[2 * j + 1], a, b[2], b[3]);
      }
    }

    UNROLL for (int half = 0; half < 2; ++half) {
      float highest = peak[half];  // It may drop a NaN, which reaches the results through the total.
      UNROLL for (int j = 0; j < KEYS / 8; ++j)
        UNROLL for (int i = 0; i < 2; ++i) {
          float& score = scores[j][half * 2 + i];
          const bool exists = WHOLE_TILES || key_of(j) + i < keys;
          score = exists ? args.score(masks[j][half], i, score) : -INFINITY;
          highest = fmaxf(highest, score);
        }
      highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, 1));
      highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, 2));
      const float shift = highest == -INFINITY ? 0.0f : highest;
      const float decay = quick::exp(peak[half] - shift);
      peak[half] = highest;
      total[half] *= decay;
      UNROLL for (int j = 0; j < KEYS / 8; ++j)
        UNROLL for (int i = half * 2; i < half * 2 + 2; ++i)
          total[half] += scores[j][i] = quick::exp(scores[j][i] - shift);
      UNROLL for (int d = 0; d < PADDED / 8; ++d) mixed[d][half * 2] *= decay, mixed[d][half * 2 + 1] *= decay;
    }

    UNROLL for (int j = 0; j < KEYS / 16; ++j) {
      unsigned a[4], b[4];
      UNROLL for (int i = 0; i < 4; ++i)
        a[i] = pack_pair(Element{}, scores[2 * j + i / 2][i % 2 * 2], scores[2 * j + i / 2][i % 2 * 2 + 1]);
      UNROLL for (int d = 0; d < PADDED / 16; ++d) {
        load_matrices<true>(b, value_rows + (j * 16 + lane % 16) * PITCH + d * 32 + lane / 16 * 16);
        mma(Element{}, Element{}, mixed[2 * d], a, b[0], b[1]);
        mma(Element{}, Element{}, mixed[2 * d + 1], a, b[2], b[3]);
      }
    }
  }

  wait_for_copies<0>();
  __syncthreads();
  float* staged = reinterpret_cast<float*>(query_rows) + warp * 16 * STAGED_PITCH;
  UNROLL for (int half = 0; half < 2; ++half) {
    total[half] += __shfl_xor_sync(~0u, total[half], 1);
    total[half] += __shfl_xor_sync(~0u, total[half], 2);
    const bool empty = HIDES_NAN ? !(total[half] > 0.0f) : SAFE && total[half] == 0.0f;
    const float scale = 1.0f / total[half];
    UNROLL for (int d = 0; d < PADDED / 8; ++d) {
      const float pair[2] = {empty ? 0.0f : mixed[d][half * 2] * scale, empty ? 0.0f : mixed[d][half * 2 + 1] * scale};
      store_pack(staged + (half * 8 + lane / 4) * STAGED_PITCH + d * 8 + lane % 4 * 2, pair);
    }
  }
  __syncwarp();
  constexpr int ACROSS = DEPTH / VECTOR;
  UNROLL for (int first = 0; first < 16 * ACROSS; first += 32) {
    const int row = (first + lane) / ACROSS, column = (first + lane) % ACROSS * VECTOR;
    if (row >= 16 || first_query + warp * 16 + row >= queries) continue;
    Epilogue epilogue;
    epilogue.load(args, first_row + warp * 16 + row, head * DEPTH + column);
    epilogue.store(args, first_row + warp * 16 + row, head * DEPTH + column,
               load_pack<VECTOR>(staged + row * STAGED_PITCH + column).at);
  }
}

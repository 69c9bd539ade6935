// Attention for sm_90a, with no scores in memory, over only the keys that the queries can see.
//
// A block works through tiles of 64 queries for each of its TEAMS warpgroups, of one head and PART of
// its values' columns. A warp of one more warpgroup finds each tile's span, and loads its keys and
// values by TMA, KEYS at a time from the span's end backwards. A team starts the next scores and the
// last values' product together, and takes the softmax under the second. If TURNS, the teams start
// theirs in order, so that one's softmax runs under the others' products too.
//
// Shared memory holds each operand as panels of 64 columns, with zeros beyond a head's depth.

constexpr int QUERIES = 64 * TEAMS, PARTS = ceil_div(VALUE_DEPTH, PART);
constexpr int PANELS = ceil_div(DEPTH, 64), VALUE_PANELS = ceil_div(PART, 64);
constexpr int QUERY_BYTES = PANELS * QUERIES * 128, KEY_BYTES = PANELS * KEYS * 128, VALUE_BYTES = VALUE_PANELS * KEYS * 128;

static_assert(KEYS % 16 == 0 && PART % 8 == 0 && PART <= 256 && KEYS <= 256, "both products are single instructions");
static_assert(8 % VECTOR == 0 && STAGES >= 2 && 1 <= TEAMS && TEAMS <= 3);

struct Shared {
  char queries[QUERY_BYTES], keys[STAGES][KEY_BYTES], values[STAGES][VALUE_BYTES];
  Ring<1> query_ring;
  Ring<STAGES> key_ring, value_ring;
  // Of the queries that `query_ring` holds.
  int end, steps, plain;
};

struct Tile { int batch, head, part, query; };

// If PAIRED, a block takes a late tile and an early one, which under a causal mask always cost the same.
template <typename Visit>
INLINE void each_tile(const Arguments& args, Visit visit) {
  const unsigned tiles = ceil_div(args.queries(), QUERIES), units = larger(PAIRED ? (tiles + 1) / 2 : tiles, 1u);
  const unsigned count = tiles ? args.batches() * HEADS * PARTS * units : 0;
  // On a smaller card than the target, the blocks that would have to wait have nothing to do.
  const unsigned step = smaller(int(gridDim.x), multiprocessor_count());
  _Pragma("unroll 1") for (unsigned unit = blockIdx.x < step ? blockIdx.x : count; unit < count; unit += step) {
    const unsigned early = unit % units, late = tiles - 1 - early, rest = unit / units;
    _Pragma("unroll 1") for (int side = 0; side < 1 + (PAIRED && early != late); ++side)
      visit(Tile{int(rest / PARTS / HEADS), int(rest / PARTS % HEADS), int(rest % PARTS), int((side ? early : late) * QUERIES)});
  }
}

INLINE Arguments::Span span_of(const Arguments& args, const Tile& tile, int row) {
  auto span = args.span(tile.batch, tile.head, smaller(tile.query + row, args.queries() - 1));
  return {larger(span.first, 0), smaller(span.end, args.keys()), span.plain};
}

INLINE void produce(const Arguments& args, Shared& shared, const CUtensorMap* query, const CUtensorMap* key,
                    const CUtensorMap* value) {
  const int lane = threadIdx.x % 32;
  Cursor<1> query_at;
  Cursor<STAGES> key_at, value_at;
  wait_for_inputs();
  each_tile(args, [&](const Tile& tile) {
    int first = args.keys(), end = 0, plain = 1;
    UNROLL for (int row = 0; row < QUERIES; row += 32) {
      const auto span = span_of(args, tile, row + lane);
      if (span.first < span.end) first = smaller(first, span.first), end = larger(end, span.end);
      plain &= span.plain;
    }
    if (HAS_SPANS) UNROLL for (int distance = 16; distance; distance /= 2) {
      first = smaller(first, __shfl_xor_sync(~0u, first, distance));
      end = larger(end, __shfl_xor_sync(~0u, end, distance));
      plain &= __shfl_xor_sync(~0u, plain, distance);
    }
    end += EVEN_KEYS && end % 2;
    const int steps = larger(ceil_div(end - first, KEYS), 1);
    auto load_keys = [&](int step) {
      shared.key_ring.wait_until_empty(key_at);
      Barrier* full = shared.key_ring.expect(key_at, KEY_BYTES);
      UNROLL for (int panel = 0; panel < PANELS; ++panel)
        copy_tile(shared.keys[key_at.stage] + panel * KEYS * 128, key,
                  {panel * 64, end - (step + 1) * KEYS, FIRST_KEY + tile.head / (HEADS / KEY_HEADS), tile.batch}, full);
      key_at.next();
    };
    if (lane == 0) {
      load_keys(0);
      shared.query_ring.wait_until_empty(query_at);
      shared.end = end, shared.steps = steps, shared.plain = plain;
      Barrier* full = shared.query_ring.expect(query_at, QUERY_BYTES);
      UNROLL for (int panel = 0; panel < PANELS; ++panel)
        copy_tile(shared.queries + panel * QUERIES * 128, query, {panel * 64, tile.query, FIRST_QUERY + tile.head, tile.batch}, full);
      query_at.next();
      _Pragma("unroll 1") for (int step = 0; step < steps; ++step, value_at.next()) {
        if (step + 1 < steps) load_keys(step + 1);
        shared.value_ring.wait_until_empty(value_at);
        full = shared.value_ring.expect(value_at, VALUE_BYTES);
        UNROLL for (int panel = 0; panel < VALUE_PANELS; ++panel)
          copy_tile(shared.values[value_at.stage] + panel * KEYS * 128, value,
                    {tile.part * PART + panel * 64, end - (step + 1) * KEYS, FIRST_VALUE + tile.head / (HEADS / VALUE_HEADS), tile.batch}, full);
      }
    }
    __syncwarp();
  });
}

// The running softmax of a lane's two rows, the second of which is eight further down.
struct Softmax {
  const Arguments& args;
  const Tile& tile;
  const int row;
  Arguments::Span spans[2];
  float peak[2] = {-INFINITY, -INFINITY}, total[2] = {}, decay[2];

  INLINE Softmax(const Arguments& args, const Tile& tile, int row) : args(args), tile(tile), row(row) {
    UNROLL for (int half = 0; half < 2; ++half) spans[half] = span_of(args, tile, row + half * 8);
  }

  // Makes weights of the dots of the keys from `first` on. If PLAIN, the scores are those times SCALE.
  template <bool PLAIN>
  INLINE void take(float (&dots)[KEYS / 2], int first) {
    const int own = first + threadIdx.x % 4 * 2;
    if (!PLAIN && args.keys())
      UNROLL for (int j = 0; j < KEYS / 8; ++j)
        UNROLL for (int half = 0; half < 2; ++half) {
          const int query = smaller(tile.query + row + half * 8, args.queries() - 1);
          Arguments::Mask mask;
          args.load_mask(mask, tile.batch, tile.head, query, own + j * 8);
          UNROLL for (int i = 0; i < 2; ++i) dots[j * 4 + half * 2 + i] = args.score(mask, i, dots[j * 4 + half * 2 + i]);
        }
    if (__any_sync(~0u, first < larger(spans[0].first, spans[1].first) || first + KEYS > smaller(spans[0].end, spans[1].end))) {
      // Without this the compiler would run the comparisons in every step, under a predicate.
      __syncwarp();
      UNROLL for (int i = 0; i < KEYS / 2; ++i) {
        const auto& span = spans[i / 2 % 2];
        if (i / 4 * 8 + i % 2 < span.first - own || i / 4 * 8 + i % 2 >= span.end - own) dots[i] = -INFINITY;
      }
    }
    constexpr float FACTOR = PLAIN ? SCALE * LOG2_E : LOG2_E;
    float shift[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      // It may drop a NaN, which reaches the results through the total.
      float highest[2] = {peak[half], -INFINITY};
      UNROLL for (int j = 0; j < KEYS / 4; ++j) highest[j % 2] = fmaxf(highest[j % 2], dots[j / 2 * 4 + half * 2 + j % 2]);
      float top = fmaxf(highest[0], highest[1]);
      UNROLL for (int distance = 1; distance <= 2; ++distance) top = fmaxf(top, __shfl_xor_sync(~0u, top, distance));
      shift[half] = top == -INFINITY ? 0.0f : top;
      decay[half] = quick_exp2((peak[half] - shift[half]) * FACTOR);
      peak[half] = top, total[half] *= decay[half];
    }
    // A mask's lowest number times FACTOR would overflow, so there the difference comes first.
    UNROLL for (int i = 0; i < KEYS / 2; ++i)
      total[i / 2 % 2] += dots[i] = quick_exp2(PLAIN ? fmaf(dots[i], FACTOR, -(shift[i / 2 % 2] * FACTOR))
                                                     : (dots[i] - shift[i / 2 % 2]) * FACTOR);
  }

  INLINE void write(const float (&mixed)[PART / 2]) {
    UNROLL for (int half = 0; half < 2; ++half) {
      UNROLL for (int distance = 1; distance <= 2; ++distance) total[half] += __shfl_xor_sync(~0u, total[half], distance);
      const bool empty = HIDES_NAN ? !(total[half] > 0.0f) : SAFE && total[half] == 0.0f;
      const float scale = quick::divide(1.0f, total[half]);
      const int query = tile.query + row + half * 8;
      const Index result_row = (BY_HEAD ? Index(tile.batch) * HEADS + tile.head : tile.batch) * args.queries() + query;
      UNROLL for (int run = 0; run < ceil_div(PART, 32); ++run) {
        float values[8];
        UNROLL for (int i = 0; i < 8; ++i) {
          const int place = smaller(run * 16 + i / 2 * 4, PART / 2 - 4) + half * 2 + i % 2;
          values[i] = empty ? 0.0f : mixed[place] * scale;
        }
        gather_run(values);
        const int own = run * 32 + threadIdx.x % 4 * 8, column = tile.part * PART + own;
        if (query >= args.queries() || own >= PART || column >= VALUE_DEPTH) continue;
        UNROLL for (int i = 0; i < 8; i += VECTOR) {
          Epilogue epilogue;
          epilogue.load(args, result_row, (BY_HEAD ? 0 : tile.head * VALUE_DEPTH) + column + i);
          epilogue.store(args, result_row, (BY_HEAD ? 0 : tile.head * VALUE_DEPTH) + column + i, values + i);
        }
      }
    }
  }
};

INLINE void consume(const Arguments& args, Shared& shared) {
  const int team = warpgroup(), lane = threadIdx.x % 32;
  const Operand queries = Operand::at(shared.queries + team * 64 * 128), keys = Operand::at(shared.keys);
  const Operand values = Operand::at(shared.values, KEYS * 128);
  Cursor<1> query_at;
  Cursor<STAGES> key_at, value_at;
  auto release = [&](auto& ring, auto& at) {
    if (lane == 0) arrive(ring.empty + at.stage);
    at.next();
  };
  if (TURNS && team == TEAMS - 1) pass(1, 256);
  wait_for_inputs();
  each_tile(args, [&](const Tile& tile) {
    Softmax softmax(args, tile, threadIdx.x / 32 * 16 + lane / 4);
    float dots[KEYS / 2], mixed[PART / 2];
    unsigned weights[KEYS / 16][4];
    auto start_dots = [&] {
      const Operand own = keys + key_at.stage * KEY_BYTES;
      begin_wgmma();
      UNROLL for (int k = 0; k < ceil_div(DEPTH, 16); ++k)
        wgmma<true>(Element{}, Element{}, dots, (queries + (k / 4 * QUERIES * 128 + k % 4 * 32)).bits,
                    (own + (k / 4 * KEYS * 128 + k % 4 * 32)).bits, k > 0);
      commit_wgmma();
    };
    auto start_mixing = [&] {
      shared.value_ring.wait_until_full(value_at);
      const Operand own = values + value_at.stage * VALUE_BYTES;
      pin(weights), pin(mixed);
      begin_wgmma();
      UNROLL for (int k = 0; k < KEYS / 16; ++k) wgmma<false>(Element{}, Element{}, mixed, weights[k], (own + k * 16 * 128).bits, 1);
      commit_wgmma();
    };
    auto finish_mixing = [&] {
      wait_for_wgmma<0>();
      pin(weights), pin(mixed);
      release(shared.value_ring, value_at);
    };
    auto round_weights = [&] {
      UNROLL for (int i = 0; i < KEYS / 4; ++i) weights[i / 4][i % 4] = pack_pair(Element{}, dots[2 * i], dots[2 * i + 1]);
    };
    shared.query_ring.wait_until_full(query_at);
    const int end = __shfl_sync(~0u, shared.end, 0), steps = __shfl_sync(~0u, shared.steps, 0);
    const bool plain = SCALE > 0 && (!MASKED || __shfl_sync(~0u, shared.plain, 0));
    auto take = [&](int step) {
      pin(dots);
      release(shared.key_ring, key_at);
      if (step == steps - 1) release(shared.query_ring, query_at);
      if (plain) softmax.take<true>(dots, end - (step + 1) * KEYS);
      else softmax.take<false>(dots, end - (step + 1) * KEYS);
    };

    shared.key_ring.wait_until_full(key_at);
    start_dots();
    wait_for_wgmma<0>();
    take(0);
    round_weights();
    UNROLL for (int i = 0; i < PART / 2; ++i) mixed[i] = 0.0f;
    if (steps > 1) shared.key_ring.wait_until_full(key_at);
    _Pragma("unroll 1") for (int step = 1; step < steps; ++step) {
      if (TURNS) wait_at(1 + team, 256);
      start_dots();
      start_mixing();
      if (TURNS) pass(1 + (team + 1) % TEAMS, 256);
      wait_for_wgmma<1>();
      take(step);
      pin(dots);
      // Here, this also keeps the compiler from moving the wait for the values ahead of the softmax.
      if (step + 1 < steps) shared.key_ring.wait_until_full(key_at);
      finish_mixing();
      round_weights();
      UNROLL for (int i = 0; i < PART / 2; ++i) mixed[i] *= softmax.decay[i / 2 % 2];
    }
    start_mixing();
    finish_mixing();
    softmax.write(mixed);
  });
  if (TURNS && team == 0) wait_at(1, 256);
}

extern "C" __global__ void __launch_bounds__(128 * (TEAMS + 1), 1) span_attention(PARAMETERS) {
  const Arguments args{ARGUMENTS};
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory(1024));
  if (threadIdx.x == 128 * TEAMS) {
    prefetch_map(&map0), prefetch_map(&map1), prefetch_map(&map2);
    shared.query_ring.init(4 * TEAMS), shared.key_ring.init(4 * TEAMS), shared.value_ring.init(4 * TEAMS);
    fence_async_shared();
  }
  __syncthreads();
  if (warpgroup() == TEAMS) {
    if constexpr (TEAMS > 1) lower_registers<TEAMS == 2 ? 40 : 32>();
    if (threadIdx.x / 32 == 4 * TEAMS) produce(args, shared, &map0, &map1, &map2);
  } else {
    if constexpr (TEAMS > 1) raise_registers<TEAMS == 2 ? 232 : 160>();
    consume(args, shared);
  }
}

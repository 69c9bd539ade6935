// Picks each text's next token from its logits, in the stages of runtime/device/picking.h.
//
// A block has one tile of one text's logits. No block waits for another: each works out for itself
// what the launch before it has found. The last launch has one block for each text.

constexpr int EACH = TILE_TOKENS / PICK_THREADS, WARPS = PICK_THREADS / 32;
// Shared memory adds 32 bits at a time, so an amount goes there in two halves.
constexpr int HALF_BITS = WEIGHT_BITS / 2;
static_assert((Amount(TILE_TOKENS) << HALF_BITS) < (1ull << 32) && BINS == TILE_TOKENS);

struct Found { int place; Amount wanted; };
struct Shared { unsigned halves[2][BINS]; Amount of_warps[WARPS]; Found found; };
static_assert(sizeof(Shared) + 16 <= PICK_SHARED_BYTES);

// 0, which is below the key of any logit, beyond the last.
INLINE unsigned key_at(const void* logits, const Picking& job, int text, int token) {
  const long long at = text * job.stride + smaller(token, job.tokens - 1);
  const float logit = job.type == PICK_FLOAT32   ? static_cast<const float*>(logits)[at]
                      : job.type == PICK_FLOAT16 ? widen(static_cast<const half_t*>(logits)[at])
                                                 : widen(static_cast<const bfloat_t*>(logits)[at]);
  return token < job.tokens ? key_of_logit(logit) : 0;
}

template <typename Combine>
INLINE Amount over_block(Shared& shared, Amount own, Combine combine) {
  UNROLL for (int distance = 16; distance; distance /= 2) own = combine(own, __shfl_xor_sync(~0u, own, distance));
  if (threadIdx.x % 32 == 0) shared.of_warps[threadIdx.x / 32] = own;
  __syncthreads();
  Amount all = 0;
  UNROLL for (Amount each : shared.of_warps) all = combine(all, each);
  __syncthreads();
  return all;
}

// The first of `count` amounts with which their sum reaches `goal(total)`.
template <typename At, typename Goal>
INLINE Found find(Shared& shared, int count, At amount_at, Goal goal) {
  const int each = ceil_div(count, PICK_THREADS), first = threadIdx.x * each, lane = threadIdx.x % 32;
  Amount own = 0;
  UNROLL for (int i = 0; i < each; ++i) own += first + i < count ? amount_at(first + i) : 0;
  Amount through = own, total = 0;
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const Amount lower = __shfl_sync(~0u, through, larger(lane - distance, 0));
    if (lane >= distance) through += lower;
  }
  if (lane == 31) shared.of_warps[threadIdx.x / 32] = through;
  __syncthreads();
  UNROLL for (int warp = 0; warp < WARPS; ++warp) {
    total += shared.of_warps[warp];
    if (warp < threadIdx.x / 32) through += shared.of_warps[warp];
  }
  const Amount wanted = goal(total);
  if (through - own < wanted && wanted <= through) {
    Found found = {first, wanted - (through - own)};
    for (Amount amount; (amount = amount_at(found.place)) < found.wanted; ++found.place) found.wanted -= amount;
    shared.found = found;
  }
  __syncthreads();
  return shared.found;
}

INLINE Search search_so_far(Shared& shared, const Picking& job, const TextScratch& scratch) {
  if (job.previous == STAGE_PEAKS) return {};
  const Search search = scratch.searches[job.previous];
  if (job.previous == STAGE_SUMS) return search;
  const Amount* histogram = scratch.histograms[job.previous - STAGE_TOP_K];
  const Found found = find(shared, BINS, [&](int bin) { return histogram[bin]; }, [&](Amount total) {
    if (job.previous == STAGE_TOP_K) return Amount(job.top_k);
    return job.previous == STAGE_TOP_P ? share_of(total, job.top_p) : search.wanted;
  });
  return narrowed(search, (job.previous - STAGE_TOP_K) % DIGITS, found.place, found.wanted);
}

extern "C" __global__ void __launch_bounds__(PICK_THREADS)
tensorkiln_pick(const void* logits, TextScratch* texts, TileScratch* all_tiles, volatile Draw* draws, const Picking job) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory(16));
  const int tile_count = ceil_div(job.tokens, TILE_TOKENS), blocks = job.stage == STAGE_CHOICE ? 1 : tile_count;
  const int text = blockIdx.x / blocks, tile = blockIdx.x % blocks, first = tile * TILE_TOKENS + threadIdx.x;
  TextScratch& scratch = texts[text];
  TileScratch* tiles = all_tiles + text * tile_count;
  // The host wrote it before the first launch, and it is slow to read.
  const double uniform = job.stage == STAGE_CHOICE && job.temperature && !threadIdx.x ? draws[text].uniform : 0.0;
  wait_for_inputs();

  unsigned keys[EACH];
  if (job.stage != STAGE_CHOICE) UNROLL for (int i = 0; i < EACH; ++i) keys[i] = key_at(logits, job, text, first + i * PICK_THREADS);
  // A key, and then its token's complement, so that the first of equals wins.
  Amount best = 0;
  const auto higher = [](Amount a, Amount b) { return larger(a, b); };
  const auto plus = [](Amount a, Amount b) { return a + b; };
  if (job.stage == STAGE_PEAKS) {
    UNROLL for (int i = 0; i < EACH; ++i) best = larger(best, Amount(keys[i]) << 32 | ~unsigned(first + i * PICK_THREADS));
    best = over_block(shared, best, higher);
    if (!threadIdx.x) tiles[tile].best = best;
    if (job.temperature && (job.top_k || job.top_p < 1))
      for (int i = tile * PICK_THREADS + threadIdx.x; i < 2 * DIGITS * BINS; i += tile_count * PICK_THREADS)
        scratch.histograms[i / BINS][i % BINS] = 0;
    return;
  }

  for (int i = threadIdx.x; i < tile_count; i += PICK_THREADS) best = larger(best, tiles[i].best);
  best = over_block(shared, best, higher);
  const float peak = logit_of_key(best >> 32);
  if (flaw_of(peak) || !job.temperature) {
    if (job.stage == STAGE_CHOICE && !threadIdx.x) draws[text].token = flaw_of(peak) ? flaw_of(peak) : int(~unsigned(best));
    return;
  }
  const Search search = search_so_far(shared, job, scratch);
  const auto kept_weight = [&](unsigned key) { return key && key >= search.floor ? weight_of(key, peak, job.temperature) : 0; };

  if (job.stage == STAGE_CHOICE) {
    const double share = __longlong_as_double(over_block(shared, __double_as_longlong(uniform), plus));
    const Found in_text = find(shared, tile_count, [&](int i) { return tiles[i].sum; }, [&](Amount total) { return share_of(total, share); });
    const int start = in_text.place * TILE_TOKENS;
    const Found in_tile = find(shared, TILE_TOKENS, [&](int i) { return kept_weight(key_at(logits, job, text, start + i)); },
                               [&](Amount) { return in_text.wanted; });
    if (!threadIdx.x) draws[text].token = start + in_tile.place;
    return;
  }

  if (!tile && !threadIdx.x) scratch.searches[job.stage] = search;
  if (job.stage == STAGE_SUMS) {
    Amount sum = 0;
    UNROLL for (unsigned key : keys) sum += kept_weight(key);
    sum = over_block(shared, sum, plus);
    if (!threadIdx.x) tiles[tile].sum = sum;
    return;
  }

  UNROLL for (int i = 0; i < EACH; ++i) shared.halves[0][i * PICK_THREADS + threadIdx.x] = shared.halves[1][i * PICK_THREADS + threadIdx.x] = 0;
  __syncthreads();
  UNROLL for (unsigned key : keys) {
    const int bin = key ? bin_of(key, search, (job.stage - STAGE_TOP_K) % DIGITS) : -1;
    const Amount amount = bin < 0 ? 0 : job.stage < STAGE_TOP_P ? 1 : kept_weight(key);
    if (const unsigned low = amount & ((1u << HALF_BITS) - 1)) atomicAdd(&shared.halves[0][bin], low);
    if (const unsigned high = amount >> HALF_BITS) atomicAdd(&shared.halves[1][bin], high);
  }
  __syncthreads();
  UNROLL for (int i = 0; i < EACH; ++i) {
    const int bin = i * PICK_THREADS + threadIdx.x;
    if (const Amount amount = shared.halves[0][bin] + (Amount(shared.halves[1][bin]) << HALF_BITS))
      atomicAdd(&scratch.histograms[job.stage - STAGE_TOP_K][bin], amount);
  }
}

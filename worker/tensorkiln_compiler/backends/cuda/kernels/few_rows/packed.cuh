// Weights of 4 or 8 bits, laid out as operators/packed.py says. A tile has 32 columns, and a step four words.
//
// Lane l multiplies word l % 4 of a step for four adjacent columns. Each four bits go to the top of a
// 16-bit float's fraction, which makes them 16 + code, or 256 + 16 * code for a byte's upper half. So
// tensor cores multiply whole numbers, and the offset, the zero and the scale are applied to a step's
// sum. An fp32 row is multiplied as three terms of bfloat16, which add up to it exactly.

constexpr int RUN = 32 / BITS;

static_assert(WIDTH == 32 && (BITS == 4 || BITS == 8), "a tile is two fragments of whole nibbles");
static_assert(BLOCK % (4 * RUN) == 0, "a step has one scale");

struct Weights {
  static constexpr int DEPTH = 4 * RUN, STEPS = ceil_div(K, DEPTH);
  static constexpr int TERMS = sizeof(Left) == 4 ? 3 : 1;
  // A lane copies what others multiply, so that each eight lanes read one line of memory.
  static constexpr bool SHARED = true;
  struct Step {
    Pack<unsigned, 4> words[THREADS];
    Pack<Scale, 4> scales[THREADS / 4];
    Pack<Zero, 4> zeros[HAS_ZEROS ? THREADS / 4 : 1];
  };
  const unsigned* own_words;
  const Scale* own_scales;
  const Zero* own_zeros;
  // Where all columns have one zero, the products start from what it takes away.
  unsigned factors[4];

  // Of a lane's pair of sums, in its tile.
  INLINE static int place(int pair) { return threadIdx.x % 32 / 4 * 4 + pair; }
  // Where a warp keeps a word of four columns. No eight lanes then meet in a bank.
  INLINE static int slot(int word, int four) { return threadIdx.x / 32 * 32 + word * 8 + (four ^ 2 * word); }

  INLINE Weights(const Arguments& args, int tile) {
    const int column = smaller(column_of(tile, threadIdx.x % 8 * 4), ceil_div(N, 64) * 64 - 4);
    const Index first_scale = Index(column / 64) * BLOCKS * 64 + column % 64;
    own_words = args.words() + (Index(column / 64) * WORDS + threadIdx.x % 32 / 8) * 64 + column % 64;
    own_scales = args.scales() + first_scale, own_zeros = args.zeros() + first_scale;
    // The last term is 0. If the compiler knew, it would fill these registers anew for each step.
    UNROLL for (int i = 0; i < 4; ++i) factors[i] = number(HAS_ZEROS ? 1 : -offset_of(1 << BITS - 1)) + (threadIdx.y << i);
  }

  // Of the step `first + more`. Only `more` is a constant.
  INLINE void load(Step& to, int first, int more) const {
    constexpr int SHARERS = BLOCK / 4 / RUN;
    const int word = threadIdx.x % 32 / 8, four = threadIdx.x % 8, at = threadIdx.x / 32 * 8 + four;
    const bool exists = first < STEPS - more, takes_scales = exists & word == 0;
    auto of_block = [&](auto* own) { return settled(own + unsigned(first + more % SHARERS) / SHARERS * 64) + more / SHARERS * 64; };
    stream_async<16>(to.words + slot(word, four), settled(own_words + first * 256) + more * 256, exists);
    stream_async<4 * sizeof(Scale)>(to.scales + at, of_block(own_scales), takes_scales);
    if constexpr (HAS_ZEROS) stream_async<4 * sizeof(Zero)>(to.zeros + at, of_block(own_zeros), takes_scales);
  }

  // What a code of `zero` counts as. With bytes, each element of the row is in a step's total twice.
  INLINE static float offset_of(float zero) { return BITS == 4 ? 16 + zero : (272 + zero) / 2; }

  INLINE static unsigned number(float value) { return pack_pair(Half{}, value, value); }

  // Nibbles i and i + 4 of a word.
  INLINE static unsigned pair_of(unsigned word, int i) {
    const unsigned moved = FRACTION - 4 >= 4 * i ? word << FRACTION - 4 - 4 * i : word >> 4 * i - (FRACTION - 4);
    const unsigned exponent = (1 << 14 - FRACTION) - 1 + (BITS == 8 && i % 2 ? 8 : 4);
    return and_or(moved, 0x10001 * (15 << FRACTION - 4), 0x10001 * (exponent << FRACTION));
  }

  // `row` is at the lane's part of the step.
  INLINE void multiply(float (&sums)[8], const Step& from, const Left* row, int step) const {
    const int k = (step * 4 + int(threadIdx.x % 4)) * RUN;
    Pack<Left, RUN> x = {};
    if (K % (4 * RUN) == 0 || k < K) x = load_pack<RUN>(row);
    const auto words = from.words[slot(threadIdx.x % 4, threadIdx.x % 32 / 4)];
    const auto scales = from.scales[threadIdx.x / 4];
    const auto zeros = from.zeros[HAS_ZEROS ? threadIdx.x / 4 : 0];
    unsigned pairs[TERMS][4];
    UNROLL for (auto& term : pairs) {
      UNROLL for (int i = 0; i < 4; ++i) {
        if (BITS == 8 && i % 2) { term[i] = term[i - 1]; continue; }
        Left &low = x.at[i * RUN / 8], &high = x.at[i * RUN / 8 + RUN / 2];
#if SPLIT_ROWS
        term[i] = pack_pair(Half{}, low, high);
        low -= __uint_as_float(term[i] << 16), high -= __uint_as_float(term[i] & 0xffff0000);
#else
        term[i] = low.bits | high.bits << 16;
#endif
      }
    }
    float total[4] = {}, products[8];
    UNROLL for (const auto& term : pairs)
      UNROLL for (int i = 0; i < 4; i += 2) mma(Half{}, Half{}, total, factors, term[i], term[i + 1]);
    UNROLL for (int i = 0; i < 8; ++i) products[i] = HAS_ZEROS ? 0.0f : total[i % 4];
    UNROLL for (const auto& term : pairs)
      UNROLL for (int i = 0; i < 4; i += 2)
        UNROLL for (int j = 0; j < 4; j += 2)
          mma(Half{}, Half{}, products + 2 * j,
              {pair_of(words.at[j], i), pair_of(words.at[j + 1], i), pair_of(words.at[j], i + 1), pair_of(words.at[j + 1], i + 1)},
              term[i], term[i + 1]);
    UNROLL for (int i = 0; i < 8; ++i) {
      if (HAS_ZEROS) products[i] -= offset_of(widen(zeros.at[i / 2])) * total[i % 2];
      sums[i] += widen(scales.at[i / 2]) * products[i];
    }
  }
};

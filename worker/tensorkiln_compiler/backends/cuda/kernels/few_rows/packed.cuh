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
  static constexpr int STEPS = ceil_div(K, 4 * RUN);
  static constexpr int TERMS = sizeof(Left) == 4 ? 3 : 1;
  // A lane copies what others multiply, so that each eight lanes read one line of memory.
  static constexpr bool SHARED = true;
  struct Step {
    Pack<unsigned, 4> words[THREADS];
    Pack<Scale, 4> scales[THREADS / 4];
    Pack<Zero, 4> zeros[HAS_ZEROS ? THREADS / 4 : 1];
  };
  const Arguments& args;
  Index first_word, first_scale;

  // Of a lane's pair of sums, in its tile.
  INLINE static int place(int pair) { return threadIdx.x % 32 / 4 * 4 + pair; }
  // Where a warp keeps a word of four columns. No eight lanes then meet in a bank.
  INLINE static int slot(int word, int four) { return threadIdx.x / 32 * 32 + word * 8 + (four ^ 2 * word); }

  INLINE Weights(const Arguments& args, int tile) : args(args) {
    const int column = smaller(column_of(tile, threadIdx.x % 8 * 4), ceil_div(N, 64) * 64 - 4);
    first_word = (Index(column / 64) * WORDS + threadIdx.x % 32 / 8) * 64 + column % 64;
    first_scale = Index(column / 64) * BLOCKS * 64 + column % 64;
  }

  INLINE void load(Step& to, int step) const {
    const int own = smaller(step, STEPS - 1), word = threadIdx.x % 32 / 8, four = threadIdx.x % 8;
    const Index shared = first_scale + own / (BLOCK / 4 / RUN) * 64;
    stream_async<16>(to.words + slot(word, four), args.words() + first_word + own * 256, step < STEPS);
    if (word > 0) return;
    const int at = threadIdx.x / 32 * 8 + four;
    stream_async<4 * sizeof(Scale)>(to.scales + at, args.scales() + shared, step < STEPS);
    if constexpr (HAS_ZEROS) stream_async<4 * sizeof(Zero)>(to.zeros + at, args.zeros() + shared, step < STEPS);
  }

  INLINE static unsigned number(float value) { return pack_pair(Half{}, value, value); }

  // Nibbles i and i + 4 of a word.
  INLINE static unsigned pair_of(unsigned word, int i) {
    const unsigned moved = FRACTION - 4 >= 4 * i ? word << FRACTION - 4 - 4 * i : word >> 4 * i - (FRACTION - 4);
    const unsigned exponent = (1 << 14 - FRACTION) - 1 + (BITS == 8 && i % 2 ? 8 : 4);
    return moved & 0x10001 * (15 << FRACTION - 4) | 0x10001 * (exponent << FRACTION);
  }

  INLINE void multiply(float (&sums)[8], const Step& from, const Left* row, int step) const {
    const int k = (step * 4 + threadIdx.x % 4) * RUN;
    Pack<Left, RUN> x = {};
    if (k < K) x = load_pack<RUN>(row + k);
    const auto words = from.words[slot(threadIdx.x % 4, threadIdx.x % 32 / 4)];
    const auto scales = from.scales[threadIdx.x / 4];
    const auto zeros = from.zeros[HAS_ZEROS ? threadIdx.x / 4 : 0];
    float products[8] = {}, total[4] = {};
    UNROLL for (int term = 0; term < TERMS; ++term) {
      unsigned pairs[4];
      UNROLL for (int i = 0; i < 4; ++i) {
        if (BITS == 8 && i % 2) { pairs[i] = pairs[i - 1]; continue; }
        Left &low = x.at[i * RUN / 8], &high = x.at[i * RUN / 8 + RUN / 2];
#if SPLIT_ROWS
        pairs[i] = pack_pair(Half{}, low, high);
        low -= __uint_as_float(pairs[i] << 16), high -= __uint_as_float(pairs[i] & 0xffff0000);
#else
        pairs[i] = low.bits | high.bits << 16;
#endif
      }
      UNROLL for (int i = 0; i < 4; i += 2) {
        mma(Half{}, Half{}, total, {number(1), number(1), number(1), number(1)}, pairs[i], pairs[i + 1]);
        UNROLL for (int j = 0; j < 4; j += 2)
          mma(Half{}, Half{}, products + 2 * j,
              {pair_of(words.at[j], i), pair_of(words.at[j + 1], i), pair_of(words.at[j], i + 1), pair_of(words.at[j + 1], i + 1)},
              pairs[i], pairs[i + 1]);
      }
    }
    UNROLL for (int i = 0; i < 8; ++i) {
      const float zero = HAS_ZEROS ? float(widen(zeros.at[i / 2])) : 1 << BITS - 1;
      // With bytes, each element of the row is in the total twice.
      const float offset = BITS == 4 ? 16 + zero : (272 + zero) / 2;
      sums[i] += widen(scales.at[i / 2]) * (products[i] - offset * total[i % 2]);
    }
  }
};

// Weights of 16 bits, as [N, K]. A tile has 16 columns, or only 8 where there are few. A step has 64 of K.
//
// Lane l loads 16 bytes from l % 4 * 8 on, of each half of a step, in columns l / 4 and l / 4 + 8. That
// is not the order in which tensor cores count K, but it takes the same elements of `left`.

static_assert((WIDTH == 8 || WIDTH == 16) && sizeof(Left) == 2, "a tile is at most one fragment of 16-bit weights");

struct Weights {
  static constexpr int DEPTH = 64, STEPS = ceil_div(K, DEPTH), OWN = WIDTH / 8;
  static constexpr bool SHARED = false;
  struct Step { Pack<unsigned, 4> words[OWN][2][THREADS]; };
  const Left* columns[OWN];

  // Of a lane's pair of sums, in its tile.
  INLINE static int place(int pair) { return threadIdx.x % 32 / 4 + pair * 8; }
  INLINE static int k_of(int step, int half) { return step * 64 + half * 32 + threadIdx.x % 4 * 8; }
  INLINE static bool is_within(int step, int half) { return K % 64 == 0 || k_of(step, half) < K; }

  INLINE Weights(const Arguments& args, int tile) {
    UNROLL for (int i = 0; i < OWN; ++i) columns[i] = args.right() + Index(smaller(column_of(tile, place(i)), N - 1)) * K;
  }

  INLINE void load(Step& to, int first, int more) const {
    const int step = first + more;
    UNROLL for (int i = 0; i < OWN; ++i)
      UNROLL for (int half = 0; half < 2; ++half)
        stream_async<16>(&to.words[i][half][threadIdx.x], columns[i] + (K % 64 ? smaller(k_of(step, half), K - 8) : k_of(step, half)),
                         step < STEPS, is_within(step, half));
  }

  INLINE void multiply(float (&sums)[4], const Step& from, const Left* row, int step) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      Pack<unsigned, 4> x = {};
      if (is_within(step, half)) x = load_pack<4>(reinterpret_cast<const unsigned*>(row + half * 32));
      const auto upper = from.words[0][half][threadIdx.x], lower = from.words[OWN - 1][half][threadIdx.x];
      UNROLL for (int i = 0; i < 4; i += 2)
        mma(Left{}, Left{}, sums, {upper.at[i], lower.at[i], upper.at[i + 1], lower.at[i + 1]}, x.at[i], x.at[i + 1]);
    }
  }
};

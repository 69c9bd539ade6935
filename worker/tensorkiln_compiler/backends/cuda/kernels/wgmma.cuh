// What kernels with warpgroup products share: operands in shared memory, and the rings that hold them.

// Rows of `line` bytes, 128 or 64, with the swizzle of that width, in groups of eight. Where the
// rows are along K, each 128 bytes of N are a panel of their own, and those lie `panel_bytes` apart.
struct Operand {
  unsigned long long bits;

  INLINE static Operand at(const void* tile, unsigned panel_bytes = 16, unsigned long long line = 128) {
    return {(shared_address(tile) & 0x3ffff) >> 4 | panel_bytes >> 4 << 16 | line / 2 << 32 | 128 / line << 62};
  }

  INLINE Operand operator+(unsigned bytes) const { return {bits >> 32 << 32 | (unsigned(bits) + (bytes >> 4))}; }
};

template <typename Value, int COUNT>
INLINE void pin(Value (&values)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; ++i) pin(values[i]);
}

// The compiler can see that this is the same for a whole warp.
INLINE int warpgroup() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }

// A place in a ring of COUNT buffers, and the parity of the laps made so far.
template <int COUNT>
struct Cursor {
  int stage = 0, lap = 0;

  INLINE void next() {
    if (++stage == COUNT) stage = 0, lap ^= 1;
  }

  INLINE void skip(unsigned steps) {
    lap ^= (stage + steps) / COUNT & 1;
    stage = (stage + steps) % COUNT;
  }
};

// `full` completes when a buffer's bytes have arrived, and `empty` when its readers have finished.
template <int COUNT>
struct Ring {
  Barrier full[COUNT], empty[COUNT];

  INLINE void init(int readers) {
    for (int stage = 0; stage < COUNT; ++stage) init_barrier(full + stage, 1), init_barrier(empty + stage, readers);
  }

  INLINE void wait_until_full(const Cursor<COUNT>& at) { wait_for_phase(full + at.stage, at.lap); }
  INLINE void wait_until_empty(const Cursor<COUNT>& at) { wait_for_phase(empty + at.stage, at.lap ^ 1); }

  INLINE Barrier* expect(const Cursor<COUNT>& at, int bytes) {
    arrive_expecting(full + at.stage, bytes);
    return full + at.stage;
  }
};

// Of 32 columns of accumulators, a lane holds two in each run of eight. It trades them with the other
// three lanes of its row for the whole run numbered lane % 4.
template <typename Value, int COUNT>
INLINE void gather_run(Value (&values)[COUNT]) {
  UNROLL for (int bit = 1; bit <= 2; ++bit) {
    const bool upper = threadIdx.x & bit;
    UNROLL for (int i = 0; i < 8; ++i)
      if (!(i / 2 & bit)) {
        const Value got = __shfl_xor_sync(~0u, upper ? values[i] : values[i + 2 * bit], bit);
        values[i] = upper ? got : values[i];
        values[i + 2 * bit] = upper ? values[i + 2 * bit] : got;
      }
  }
}

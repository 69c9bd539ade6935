// A tile's rows when `left` is a channels-last image or volume under a convolution's window.
//
// They are a box of BOX_N x BOX_Z x BOX_Y x BOX_X pixels of the result. For each tap of the window, the
// pixels under it are a box of the image, which one copy fetches, with zeros in the padding. A tap has
// RUN elements: a pixel's channels, or those of the window's whole width where TAPS_X is 1.
// If UPSAMPLED, the four groups read the same channels, each with its window shifted by its two bits.

static_assert(GROUPS == (UPSAMPLED ? 4 : 1), "the channels are one group");
static_assert(K == WINDOW_Z * WINDOW_Y * TAPS_X * RUN, "K is one window");

struct Rows {
  static constexpr int PIXELS = BOX_N * BOX_Z * BOX_Y * BOX_X, BYTES = PIXELS * LINE;
  static constexpr unsigned PER_TAP = ceil_div(RUN, TILE_K);
  static constexpr int K_TILES = WINDOW_Z * WINDOW_Y * TAPS_X * PER_TAP, STEPS = steps_for(RUN);
  static_assert(PIXELS <= TILE_M, "a tile has room for the box");
  int x, y, z, image, group;

  INLINE static int tile_count(const Arguments& args) {
    return ceil_div(args.images(), BOX_N) * ceil_div(args.out_slices(), BOX_Z) *
           ceil_div(args.out_height(), BOX_Y) * ceil_div(args.out_width(), BOX_X);
  }

  // Past the end of a tap, `left` has zeros for what `right` has of the next.
  INLINE static int first_k(unsigned k_tile) { return k_tile / PER_TAP * RUN + k_tile % PER_TAP * TILE_K; }

  INLINE Rows(const Arguments& args, const Tile& tile) : group(tile.group) {
    unsigned rest = tile.row;
    auto take = [&](int size, int box) {
      const unsigned count = larger(ceil_div(size, box), 1), place = rest % count;
      rest /= count;
      return int(place * box);
    };
    x = take(args.out_width(), BOX_X), y = take(args.out_height(), BOX_Y), z = take(args.out_slices(), BOX_Z);
    image = rest * BOX_N;
  }

  INLINE int matrix(const Tile& tile) const { return tile.group; }

  INLINE void copy(char* stage, const Sources<const CUtensorMap*>& maps, unsigned k_tile, Barrier* full) const {
    const unsigned tap = k_tile / PER_TAP;
    const int left = x * STRIDE_X - PAD_LEFT + int(tap % TAPS_X) * DILATION_X + (UPSAMPLED ? group % 2 : 0);
    const int top = y * STRIDE_Y - PAD_TOP + int(tap / TAPS_X % WINDOW_Y) * DILATION_Y + (UPSAMPLED ? group / 2 : 0);
    const int front = z * STRIDE_Z - PAD_FRONT + int(tap / TAPS_X / WINDOW_Y) * DILATION_Z;
    const int channel = k_tile % PER_TAP * TILE_K;
    const auto source = maps.of(channel);
    copy_tile(stage, source.handle, {channel - source.first, left, top, front, image}, full);
  }

  // Negative if there is none.
  INLINE Index result_row(const Arguments& args, const Tile& tile, unsigned row) const {
    const int column = x + row % BOX_X, line = y + row / BOX_X % BOX_Y;
    const int slice = z + row / (BOX_X * BOX_Y) % BOX_Z, n = image + row / (BOX_X * BOX_Y * BOX_Z);
    if (row >= PIXELS || column >= args.out_width() || line >= args.out_height() || slice >= args.out_slices() ||
        n >= args.images())
      return -1;
    const Index pixel = ((Index(n) * args.out_slices() + slice) * args.out_height() + line) * args.out_width() + column;
    return UPSAMPLED ? args.upsampled_row(pixel, tile.group) : pixel;
  }
};

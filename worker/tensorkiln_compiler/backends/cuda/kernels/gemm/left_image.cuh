// Where the rows of `left` lie when it is an NHWC image under a convolution's window.
//
// A row is one pixel of the result, and its K runs over [WINDOW_Y, WINDOW_X, CHANNELS] of one group.
// That matrix is never written out: each chunk is copied from the image, or is zeros in the padding.

static_assert(CHANNELS % CHUNK == 0, "a 16-byte chunk lies within one pixel");
static_assert(K == WINDOW_Y * WINDOW_X * CHANNELS, "K is one window of one group's channels");
static_assert(!BATCHED, "a convolution counts its images among the rows");

// The same element of K in every row, as a distance from the window's corner.
struct LeftColumn {
  int y, x;
  Index offset;

  INLINE LeftColumn(const Arguments& args, unsigned k) {
    y = k / CHANNELS / WINDOW_X * DILATION_Y, x = k / CHANNELS % WINDOW_X * DILATION_X;
    offset = (Index(y) * args.width() + x) * (GROUPS * CHANNELS) + int(k % CHANNELS);
  }
};

// A window's corner, which may lie in the padding.
struct LeftRow {
  Index offset;
  int top, left;

  INLINE void locate(const Arguments& args, const Tile& tile, unsigned row, bool exists) {
    const unsigned width = args.out_width(), height = args.out_height();
    top = int(row / width % height) * STRIDE_Y - PAD_TOP;
    left = int(row % width) * STRIDE_X - PAD_LEFT;
    const Index image = row / width / height;
    const Index pixel = (image * args.height() + top) * args.width() + left;
    offset = (pixel * GROUPS + tile.group) * CHANNELS;
    // A row beyond the last is put far above the image, where it reads only zeros.
    if (!exists) top = -(1 << 30);
  }

  INLINE bool has(const Arguments& args, const LeftColumn& column) const {
    return unsigned(top + column.y) < args.height() && unsigned(left + column.x) < args.width();
  }
};

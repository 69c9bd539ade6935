// Where the rows of `left` lie when it is a channels-last image or volume under a convolution's window.
//
// A row is one pixel of the result, and its K runs over [WINDOW_Z, WINDOW_Y, WINDOW_X, CHANNELS] of one
// group. That matrix is never written out: each chunk is copied from the image, or is zeros in the padding.
// If UPSAMPLED, the four groups read the same channels, each with its window shifted by its two bits.

static_assert(CHANNELS % CHUNK == 0, "a 16-byte chunk lies within one pixel");
static_assert(K == WINDOW_Z * WINDOW_Y * WINDOW_X * CHANNELS, "K is one window of one group's channels");
static_assert(!BATCHED, "a convolution counts its images among the rows");

// The same element of K in every row, as a distance from the window's corner.
struct LeftColumn {
  Source<const Left*> source;
  int z, y, x;
  Index offset;

  INLINE LeftColumn(const Arguments& args, unsigned k) : source(args.sources().of(k % CHANNELS)) {
    const unsigned line = k / CHANNELS / WINDOW_X;
    z = VOLUME ? line / WINDOW_Y * DILATION_Z : 0;
    y = (VOLUME ? line % WINDOW_Y : line) * DILATION_Y, x = k / CHANNELS % WINDOW_X * DILATION_X;
    offset = ((Index(z) * args.height() + y) * args.width() + x) * source.width + (int(k % CHANNELS) - source.first);
  }
};

// A window's corner, which may lie in the padding.
struct LeftRow {
  Index offset;
  int front, top, left;

  INLINE void locate(const Arguments& args, const Tile& tile, unsigned row, bool exists) {
    const unsigned width = args.out_width(), height = args.out_height(), slices = args.out_slices();
    front = int(row / width / height % slices) * STRIDE_Z - PAD_FRONT;
    top = int(row / width % height) * STRIDE_Y - PAD_TOP + (UPSAMPLED ? tile.group / 2 : 0);
    left = int(row % width) * STRIDE_X - PAD_LEFT + (UPSAMPLED ? tile.group % 2 : 0);
    const Index image = row / width / height / slices;
    const Index pixel = ((image * args.slices() + front) * args.height() + top) * args.width() + left;
    offset = SOURCES > 1 ? pixel : (UPSAMPLED ? pixel : pixel * GROUPS + tile.group) * CHANNELS;
    // A row beyond the last is put far above the image, where it reads only zeros.
    if (!exists) top = -(1 << 30);
  }

  INLINE bool has(const Arguments& args, const LeftColumn& column) const {
    return unsigned(top + column.y) < args.height() && unsigned(left + column.x) < args.width() &&
           (!VOLUME || unsigned(front + column.z) < args.slices());
  }
};

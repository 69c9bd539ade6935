// Depthwise convolution and pooling of an NHWC image.
//
// A thread has one vector of channels of PIXELS neighbours in a row of the result, so that it reads
// the inputs that their windows share only once. Adjacent threads have adjacent channels.

constexpr int SPAN = (PIXELS - 1) * STRIDE_X + (WINDOW_X - 1) * DILATION_X + 1;

extern "C" __global__ void __launch_bounds__(THREADS) window(PARAMETERS) {
  const Arguments args{ARGUMENTS};
  const int width = args.width(), height = args.height();
  const unsigned runs = larger(ceil_div(args.out_width(), PIXELS), 1), out_height = larger(args.out_height(), 1);
  UnsignedIndex id = UnsignedIndex(blockIdx.x) * THREADS + threadIdx.x;
  const int channel = id % (N / VECTOR) * VECTOR;
  id /= N / VECTOR;
  const int first_x = id % runs * PIXELS, y = id / runs % out_height;
  const Index image = id / runs / out_height;
  const Index first_row = (image * args.out_height() + y) * args.out_width() + first_x;
#if WEIGHTED
  if (CONSTANT_RIGHT && blockIdx.x == 0)
    for (int i = threadIdx.x * 32; i < WINDOW_Y * WINDOW_X * N; i += THREADS * 32) prefetch_line(args.weights() + i);
#endif
  wait_for_inputs();
  if (first_row >= args.rows()) return;

  Arguments::ByColumn by_column;
  Arguments::ByRow by_row[PIXELS];
  args.load_by_column(by_column, channel);
  float results[PIXELS][VECTOR];
  UNROLL for (int p = 0; p < PIXELS; ++p) {
    if (first_x + p < args.out_width()) args.load_by_row(by_row[p], first_row + p, channel);
    UNROLL for (float& result : results[p]) result = MAXIMUM ? -INFINITY : 0.0f;
  }
  _Pragma(UNROLL_ROWS) for (int ky = 0; ky < WINDOW_Y; ++ky) {
    const int source_y = y * STRIDE_Y + ky * DILATION_Y - PAD_TOP, left = first_x * STRIDE_X - PAD_LEFT;
    const Element* source = args.source() + ((image * height + source_y) * width + left) * N + channel;
    auto inside = [&](int x) { return unsigned(source_y) < height && unsigned(left + x) < width; };
    Pack<Element, VECTOR> pixels[SPAN] = {};
    UNROLL for (int x = 0; x < SPAN; ++x)
      if (inside(x)) pixels[x] = load_pack<VECTOR>(source + x * N);
    UNROLL for (int kx = 0; kx < WINDOW_X; ++kx) {
#if WEIGHTED
      const auto weights = load_pack<VECTOR>(args.weights() + (ky * WINDOW_X + kx) * N + channel);
#endif
      UNROLL for (int p = 0; p < PIXELS; ++p) {
        const int x = p * STRIDE_X + kx * DILATION_X;
        UNROLL for (int i = 0; i < VECTOR; ++i) {
          const float value = widen(pixels[x].at[i]);
#if WEIGHTED
          results[p][i] += value * widen(weights.at[i]);
#else
          if (!MAXIMUM) results[p][i] += value;
          else if (inside(x)) results[p][i] = max_nan(results[p][i], value);
#endif
        }
      }
    }
  }
  UNROLL for (int p = 0; p < PIXELS; ++p)
    if (first_x + p < args.out_width()) args.store(by_column, by_row[p], first_row + p, channel, results[p]);
}

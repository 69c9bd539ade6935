// A grouped convolution of an NHWC image, whose groups have too few channels for the tiled product.
//
// A thread has one vector of one group's filters, for PIXELS neighbours in a row of the result.

extern "C" __global__ void __launch_bounds__(THREADS) narrow_groups(PARAMETERS) {
  const Arguments args{ARGUMENTS};
  const int width = args.width(), height = args.height();
  const unsigned runs = larger(ceil_div(args.out_width(), PIXELS), 1), out_height = larger(args.out_height(), 1);
  UnsignedIndex id = UnsignedIndex(blockIdx.x) * THREADS + threadIdx.x;
  const int filter = id % (N / VECTOR) * VECTOR, group = filter / (N / GROUPS);
  id /= N / VECTOR;
  const int first_x = id % runs * PIXELS, y = id / runs % out_height;
  const Index image = id / runs / out_height;
  const Index first_row = (image * args.out_height() + y) * args.out_width() + first_x;
  wait_for_inputs();
  if (first_row >= args.rows()) return;

  float results[PIXELS][VECTOR] = {};
  for (int ky = 0; ky < WINDOW_Y; ++ky) {
    const int source_y = y * STRIDE_Y + ky * DILATION_Y - PAD_TOP;
    const Element* source = args.source() + ((image * height + source_y) * width * GROUPS + group) * CHANNELS;
    for (int channel = 0; channel < CHANNELS; channel += RUN) {
      UNROLL for (int kx = 0; kx < WINDOW_X; ++kx) {
        Pack<Element, RUN> weights[VECTOR];
        UNROLL for (int i = 0; i < VECTOR; ++i)
          weights[i] = load_pack<RUN>(args.weights() + (((filter + i) * WINDOW_Y + ky) * WINDOW_X + kx) * CHANNELS + channel);
        UNROLL for (int p = 0; p < PIXELS; ++p) {
          const int x = (first_x + p) * STRIDE_X + kx * DILATION_X - PAD_LEFT;
          Pack<Element, RUN> pixel = {};
          if (unsigned(source_y) < height && unsigned(x) < width)
            pixel = load_pack<RUN>(source + Index(x) * (GROUPS * CHANNELS) + channel);
          UNROLL for (int k = 0; k < RUN; ++k)
            UNROLL for (int i = 0; i < VECTOR; ++i) results[p][i] += widen(pixel.at[k]) * widen(weights[i].at[k]);
        }
      }
    }
  }
  Arguments::ByColumn by_column;
  args.load_by_column(by_column, filter);
  UNROLL for (int p = 0; p < PIXELS; ++p) {
    if (first_x + p >= args.out_width()) break;
    Arguments::ByRow by_row;
    args.load_by_row(by_row, first_row + p, filter);
    args.store(by_column, by_row, first_row + p, filter, results[p]);
  }
}

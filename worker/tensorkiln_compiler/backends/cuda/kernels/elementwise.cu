// A kernel that is all epilogue: each thread computes ITEMS vectors along the result's last axis.
// IN_PLACE finishes what a vendor library has left in the result.

// The number of a thread's vector, in one of the runs of THREADS that the result is cut into.
INLINE UnsignedIndex vector_in(const Arguments& args, UnsignedIndex run) {
#if CROSSING
  // The result is [outer, crossing, inner] vectors. A run has four of the inner, which is enough to
  // write whole sectors, and spends its other threads on the axis along which the input is read.
  const unsigned crossing = args.crossing(), inner = args.inner();
  const unsigned fours = (inner + 3) / 4, bands = (crossing + THREADS / 4 - 1) / (THREADS / 4);
  const unsigned vector = run % fours * 4 + threadIdx.x % 4;
  const unsigned line = run / fours % bands * (THREADS / 4) + threadIdx.x / 4;
  return vector < inner && line < crossing ? (run / fours / bands * crossing + line) * inner + vector : ~UnsignedIndex(0);
#else
  return run * THREADS + threadIdx.x;
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS) elementwise(PARAMETERS) {
  const Arguments args{ARGUMENTS};
  const unsigned across = args.columns() / VECTOR;
  const UnsignedIndex count = UnsignedIndex(args.rows()) * across;
  // Past the end, a thread computes the last vector again, so that no branch keeps its loads apart.
  auto each_vector = [&](auto visit) {
    UNROLL for (int item = 0; item < ITEMS; ++item) {
      const UnsignedIndex own = vector_in(args, UnsignedIndex(blockIdx.x) * ITEMS + item), id = smaller(own, count - 1);
      visit(item, Index(id / across), int(id % across * VECTOR), own < count);
    }
  };
  wait_for_inputs();
  Epilogue epilogue[ITEMS];
  // The stores come last, as the compiler moves no load above one.
  Pack<Result, VECTOR> results[ITEMS];
  each_vector([&](int item, Index row, int column, bool) { epilogue[item].load(args, row, column); });
  each_vector([&](int item, Index row, int column, bool) {
    float anchor[VECTOR] = {};
#if IN_PLACE
    const auto unfinished = load_pack<VECTOR>(args.unfinished() + row * args.columns() + column);
    UNROLL for (int i = 0; i < VECTOR; ++i) anchor[i] = widen(unfinished.at[i]);
#endif
    args.finish(results[item].at, epilogue[item].by_column, epilogue[item].by_row, row, column, anchor);
  });
  each_vector([&](int item, Index row, int column, bool is_own) {
    if (is_own) *reinterpret_cast<Pack<Result, VECTOR>*>(args.result(row, column)) = results[item];
  });
}

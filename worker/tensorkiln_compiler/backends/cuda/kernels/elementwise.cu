// A kernel that is all epilogue: each thread computes one vector along the result's last axis.
// IN_PLACE finishes what a vendor library has left in the result.

extern "C" __global__ void __launch_bounds__(THREADS) elementwise(PARAMETERS) {
  const Arguments args{ARGUMENTS};
  const UnsignedIndex id = UnsignedIndex(blockIdx.x) * THREADS + threadIdx.x;
  const unsigned across = args.columns() / VECTOR;
  wait_for_inputs();
  if (id >= UnsignedIndex(args.rows()) * across) return;
  const Index row = id / across;
  const int column = id % across * VECTOR;
  float anchor[VECTOR] = {};
#if IN_PLACE
  const auto unfinished = load_pack<VECTOR>(args.unfinished() + row * args.columns() + column);
  UNROLL for (int i = 0; i < VECTOR; ++i) anchor[i] = widen(unfinished.at[i]);
#endif
  Epilogue epilogue;
  epilogue.load(args, row, column);
  epilogue.store(args, row, column, anchor);
}

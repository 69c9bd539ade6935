// A kernel that is all epilogue: each thread computes one vector along the result's last axis.

extern "C" __global__ void __launch_bounds__(THREADS) elementwise(PARAMETERS) {
  const Arguments args{ARGUMENTS};
  const UnsignedIndex id = UnsignedIndex(blockIdx.x) * THREADS + threadIdx.x;
  const unsigned across = args.columns() / VECTOR;
  wait_for_inputs();
  if (id >= UnsignedIndex(args.rows()) * across) return;
  const Index row = id / across;
  const int column = id % across * VECTOR;
  const float unused[VECTOR] = {};
  Epilogue epilogue;
  epilogue.load(args, row, column);
  epilogue.store(args, row, column, unused);
}

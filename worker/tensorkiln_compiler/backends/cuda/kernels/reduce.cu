// A sum, product, minimum or maximum of `args.term(result, step)` over the steps.
//
// LANES threads share a result. Between them lie the threads of ACROSS adjacent results, so that a warp
// reads adjacent terms whichever axis is reduced. With PARTS above one, so many blocks share the same
// results and each leaves a partial one. A second launch has those as its terms.

static_assert(THREADS % (LANES * ACROSS) == 0 && VECTOR == 1);

extern "C" __global__ void __launch_bounds__(THREADS) reduce(PARAMETERS) {
  const Arguments args{ARGUMENTS};
  const int part = blockIdx.x % PARTS, lane = threadIdx.x / ACROSS % LANES;
  const int slot = threadIdx.x / (ACROSS * LANES) * ACROSS + threadIdx.x % ACROSS;
  const UnsignedIndex result = UnsignedIndex(blockIdx.x / PARTS) * (THREADS / LANES) + slot, columns = args.columns();
  const bool exists = result < args.rows() * columns;
  auto combine = [](Sum a, Sum b) -> Sum { return COMBINATION; };
  wait_for_inputs();

  Sum total = NEUTRAL;
  if (exists) {
    const auto steps = args.steps();
    _Pragma("unroll 8") for (decltype(+steps) step = part * LANES + lane; step < steps; step += PARTS * LANES)
      total = combine(total, args.term(result, step));
  }
  total = across_lanes<LANES, ACROSS>(total, reinterpret_cast<Sum*>(shared_memory(16)), combine);
  if (!exists || lane) return;
#if PARTS > 1
  args.partial()[result * PARTS + part] = total;
#else
  Epilogue epilogue;
  epilogue.load(args, result / columns, result % columns);
  epilogue.store(args, result / columns, result % columns, &total);
#endif
}

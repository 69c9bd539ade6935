// Sums, products, minima and maxima over the same steps, each of which may use those before it.
// reduction_terms.py describes the members of `Arguments`.
//
// LANES threads share a result. Between them lie the threads of ACROSS adjacent results, so that a warp
// reads adjacent terms whichever axis is reduced. A thread reads ITEMS steps at a time, and if those are all
// that it has, they are HELD for every pass. With PARTS above one, so many blocks share the same results and
// each leaves a partial one. A second launch has those as its terms. A thread's steps come in RUNs, whose reads
// the compiler can join.

static_assert(THREADS % (LANES * ACROSS) == 0 && ITEMS % RUN == 0);

extern "C" __global__ void __launch_bounds__(THREADS) reduce(PARAMETERS) {
  using Step = Arguments::Step;
  constexpr int STRIDE = PARTS * LANES;
  const Arguments args{ARGUMENTS};
  const int part = blockIdx.x % PARTS, lane = threadIdx.x / ACROSS % LANES;
  const int slot = threadIdx.x / (ACROSS * LANES) * ACROSS + threadIdx.x % ACROSS;
  const UnsignedIndex result = UnsignedIndex(blockIdx.x / PARTS) * (THREADS / LANES) + slot;
  const Step own = (part * LANES + lane) * RUN, steps = args.steps();
  const bool exists = result < args.results();

  Arguments::Read reads[ITEMS];
  auto batch = [&](Step first, auto visit) {
    UNROLL for (int i = 0; i < ITEMS; i += RUN)
      if (first + i * STRIDE < steps) UNROLL for (int j = 0; j < RUN; ++j) visit(reads[i + j], first + i * STRIDE + j);
  };
  auto read = [&](Arguments::Read& into, Step step) { args.read(into, result, step); };
  auto each_step = [&](auto visit) {
    if (!exists) return;
    if constexpr (HELD) batch(own, visit);
    else _Pragma("unroll 1") for (Step first = own; first < steps; first += ITEMS * STRIDE) batch(first, read), batch(first, visit);
  };
  wait_for_inputs();
  if (HELD && exists) batch(own, read);

  Arguments::Totals totals;
  int passes = 0;
  args.reduce(totals, result, [&](auto total, auto combine, auto term) {
    each_step([&](const Arguments::Read& from, Step step) { total = combine(total, term(from, step)); });
    char* scratch = shared_memory(16) + passes++ % 2 * (THREADS / 32 * ACROSS * 8);
    return across_lanes<LANES, ACROSS>(total, reinterpret_cast<decltype(total)*>(scratch), combine);
  });
#if SPREADS
  each_step([&](const Arguments::Read& from, Step step) { args.store(totals, result, from, step); });
#elif PARTS > 1
  if (exists && !lane) args.partial()[result * PARTS + part] = totals.t0;
#else
  if (exists && !lane) args.store(totals, result);
#endif
}

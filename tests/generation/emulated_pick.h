// Follows the source of kernels/pick.cu in emulation, and runs the launches of the stand-in driver.

extern "C" void run_pick(const char* name, unsigned blocks, unsigned threads, unsigned shared, void** arguments) {
  if (strcmp(name, "tensorkiln_pick")) return;
  const char* fault = emulation::launch(blocks, threads, shared, 1, [=] {
    tensorkiln_pick(*static_cast<void**>(arguments[0]), *static_cast<TextScratch**>(arguments[1]),
                    *static_cast<TileScratch**>(arguments[2]), *static_cast<Draw**>(arguments[3]),
                    *static_cast<Picking*>(arguments[4]));
  });
  if (fault) fprintf(stderr, "%s\n", fault), abort();
}

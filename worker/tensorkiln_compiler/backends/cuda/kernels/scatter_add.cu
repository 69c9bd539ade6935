// Adds `source`, which is [outer, lines, inner] vectors, to the lines of `result` that `places` name.
// BY_ROW, a line has one place, and otherwise each element has. A launch that COPIES comes first.

extern "C" __global__ void __launch_bounds__(THREADS)
scatter_add(const Element* source, const int64_t* places, Element* result, Index count, Index size, Index lines, Index inner) {
  const Index id = Index(blockIdx.x) * THREADS + threadIdx.x, line = id / inner;
  wait_for_inputs();
  if (id >= count) return;
  const auto pack = load_pack<VECTOR>(source + id * VECTOR);
  if (COPIES) return store_pack(result + id * VECTOR, pack.at);
  const uint64_t place = places[BY_ROW ? line : id];
  if (place < size) add_at(result + ((line / lines * size + Index(place)) * inner + id % inner) * VECTOR, pack.at);
}

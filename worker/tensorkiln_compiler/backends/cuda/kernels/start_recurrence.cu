// Gives a recurrence its first state, which is also the last of a sequence with no steps.

extern "C" __global__ void __launch_bounds__(THREADS)
start_recurrence(const float* first_hidden, const float* first_memory, float* hidden, float* memory, int64_t count) {
  const int64_t i = int64_t(blockIdx.x) * THREADS + threadIdx.x;
  wait_for_inputs();
  if (i < count) hidden[i] = first_hidden[i], memory[i] = first_memory[i];
}

// Picks a language model's next tokens from its logits: by a kernel if there is one, or on the host.

#include <float.h>

#include "entry.h"

static int check_sampling(const TkSampling* sampling) {
  if (sampling->size != sizeof *sampling)
    return refuse(TK_BAD_ARGUMENT, "Set the sampling's `size` to sizeof(TkSampling), not %zu.", sampling->size);
  if (!(sampling->temperature >= 0 && sampling->temperature <= DBL_MAX))
    return refuse(TK_BAD_ARGUMENT, "`temperature` is %g, and not a number from 0 up.", sampling->temperature);
  if (sampling->top_k < 0) return refuse(TK_BAD_ARGUMENT, "`top_k` is negative.");
  if (!(sampling->top_p >= 0 && sampling->top_p <= 1))
    return refuse(TK_BAD_ARGUMENT, "`top_p` is %g, outside 0 to 1.", sampling->top_p);
  return TK_OK;
}

int check_picks(const Machine* machine, const Picks* picks) {
  if (picks->count < 1 || picks->count > MOST_TEXTS)
    return refuse(TK_BAD_ARGUMENT, "The number of texts is %d, outside 1 to %d.", picks->count, MOST_TEXTS);
  if (!picks->tokens) return refuse(TK_BAD_ARGUMENT, "The place for the tokens is NULL.");
  if (ON_GPU && machine->team.device->is_captured)
    return refuse(TK_BAD_ARGUMENT, "Tokens go to the host, so picking them cannot be captured into a graph.");
  if (picks->sampling && check_sampling(picks->sampling)) return TK_BAD_ARGUMENT;
  for (int i = 0; picks->sampling && picks->sampling->temperature && i < picks->count; ++i)
    if (!picks->uniforms || !(picks->uniforms[i] >= 0 && picks->uniforms[i] <= 1))
      return refuse(TK_BAD_ARGUMENT, "With a temperature, each text needs a uniform number from 0 to 1.");
  return TK_OK;
}

// -1 for any other.
static int type_of(DLDataType type) {
  if (type.lanes != 1) return -1;
  if (type.code == kDLFloat) return type.bits == 32 ? PICK_FLOAT32 : type.bits == 16 ? PICK_FLOAT16 : -1;
  return type.code == kDLBfloat && type.bits == 16 ? PICK_BFLOAT16 : -1;
}

static int describe_picking(const DLTensor* logits, const Picks* picks, Picking* job) {
  const int64_t tokens = logits->ndim ? logits->shape[logits->ndim - 1] : 0;
  if (type_of(logits->dtype) < 0 || !is_row_major(logits) || (uintptr_t)start_of(logits) % (logits->dtype.bits / 8))
    return refuse(TK_BAD_INPUT, "The logits must be float32, float16 or bfloat16, aligned, and row-major.");
  if (tokens < 1 || tokens > MOST_TOKENS)
    return refuse(TK_BAD_INPUT, "The logits' last size is %lld, outside 1 to %d.", (long long)tokens, MOST_TOKENS);
  const int64_t rows = (int64_t)(bytes_of(logits) / (logits->dtype.bits / 8)) / tokens;
  if (!rows || rows % picks->count)
    return refuse(TK_BAD_INPUT, "%lld rows of logits cannot be those of %d texts.", (long long)rows, picks->count);
  *job = (Picking){.stride = rows / picks->count * tokens, .type = type_of(logits->dtype), .tokens = (int)tokens, .top_p = 1};
  const TkSampling* sampling = picks->sampling;
  if (!sampling || !sampling->temperature) return TK_OK;
  job->temperature = (float)fmin(fmax(sampling->temperature, FLT_MIN), FLT_MAX);
  job->top_k = sampling->top_k < tokens ? (int)sampling->top_k : 0;
  job->top_p = sampling->top_p ? sampling->top_p : 1;
  return TK_OK;
}

static float from_bits(uint32_t bits) {
  float value;
  return memcpy(&value, &bits, sizeof value), value;
}

static float from_float16(uint32_t bits) {
  const uint32_t size = (bits & 0x7fff) << 13;
  const float value = (bits & 0x7c00) == 0x7c00 ? from_bits(size | 0x7f800000) : from_bits(size) * 0x1p112f;
  return bits >> 15 ? -value : value;
}

static const float* as_floats(const void* row, const Picking* job, float* room) {
  if (job->type == PICK_FLOAT32) return row;
  const uint16_t* halves = row;
  for (int i = 0; i < job->tokens; ++i)
    room[i] = job->type == PICK_FLOAT16 ? from_float16(halves[i]) : from_bits((uint32_t)halves[i] << 16);
  return room;
}

// The first of the largest, or a NaN. Most runs hold nothing larger, which is seen in vectors.
static int find_likeliest(const float* logits, int count) {
  enum { RUN = 64 };
  int best = 0;
  for (int first = 0; first < count; first += RUN) {
    int may_be_larger = first + RUN > count;
    if (!may_be_larger)
      for (int i = 0; i < RUN; ++i) may_be_larger |= !(logits[first + i] <= logits[best]);
    for (int i = first; may_be_larger && i < first + RUN && i < count; ++i) {
      if (isnan(logits[i])) return i;
      if (logits[i] > logits[best]) best = i;
    }
  }
  return best;
}

// The highest floor at or above which the tokens' weights make up `wanted`. With none, each is 1.
static unsigned find_floor(const unsigned* keys, const Amount* weights, int count, Amount wanted) {
  Search search = {.wanted = wanted};
  for (int digit = 0; digit < DIGITS; ++digit) {
    Amount histogram[BINS] = {0};
    for (int i = 0, bin; i < count; ++i)
      if ((bin = bin_of(keys[i], search, digit)) >= 0) histogram[bin] += weights ? weights[i] : 1;
    int bin = 0;
    while (histogram[bin] < search.wanted) search.wanted -= histogram[bin++];
    search = narrowed(search, digit, bin, search.wanted);
  }
  return search.floor;
}

static int pick_from_row(const float* logits, unsigned* keys, Amount* weights, const Picking* job, double uniform) {
  const int count = job->tokens, best = find_likeliest(logits, count);
  const float peak = logits[best];
  if (flaw_of(peak) || !job->temperature) return flaw_of(peak) ? flaw_of(peak) : best;
  for (int i = 0; i < count; ++i) keys[i] = key_of_logit(logits[i]);
  unsigned least = job->top_k ? find_floor(keys, NULL, count, (Amount)job->top_k) : 0;
  Amount total = 0;
  for (int i = 0; i < count; ++i) total += weights[i] = keys[i] < least ? 0 : weight_of(keys[i], peak, job->temperature);
  if (job->top_p < 1) {
    least = find_floor(keys, weights, count, share_of(total, job->top_p)), total = 0;
    for (int i = 0; i < count; ++i) total += weights[i] = keys[i] < least ? 0 : weights[i];
  }
  int token = 0;
  for (Amount wanted = share_of(total, uniform); weights[token] < wanted; ++token) wanted -= weights[token];
  return token;
}

// `row` is the first text's.
static int pick_on_host(Machine* machine, const DLTensor* logits, const char* row, const Picking* job, const Picks* picks) {
  const size_t count = (size_t)job->tokens, width = logits->dtype.bits / 8;
  if (buffer_fit(&machine->staging, count * (sizeof(Amount) + sizeof(unsigned) + 2 * sizeof(float)))) return TK_NO_MEMORY;
  Amount* weights = (Amount*)machine->staging.data;
  unsigned* keys = (unsigned*)(weights + count);
  float *widened = (float*)(keys + count), *copy = widened + count;
  for (int i = 0; i < picks->count; ++i) {
    const char* own = row + (size_t)(i * job->stride) * width;
    const bool is_copied = ON_GPU && !is_on_host(logits);
    if (is_copied && device_copy(machine->team.device, (char*)copy, own, count * width, TO_HOST)) return last_error.status;
    const float* floats = as_floats(is_copied ? (const char*)copy : own, job, widened);
    picks->tokens[i] = pick_from_row(floats, keys, weights, job, job->temperature ? picks->uniforms[i] : 0);
  }
  return TK_OK;
}

static bool has_stage(const Picking* job, int stage) {
  if (stage == STAGE_PEAKS || stage == STAGE_CHOICE) return true;
  return stage == STAGE_SUMS ? job->temperature != 0 : stage >= STAGE_TOP_P ? job->top_p < 1 : job->top_k != 0;
}

static int pick_on_gpu(Machine* machine, const char* row, Picking job, const Picks* picks) {
  Device* device = machine->team.device;
  const uint32_t count = (uint32_t)picks->count, tile_count = (uint32_t)(job.tokens + TILE_TOKENS - 1) / TILE_TOKENS;
  machine->picking.device = device;
  if (buffer_fit(&machine->picking, count * (sizeof(TextScratch) + tile_count * sizeof(TileScratch)))) return last_error.status;
  char *texts = machine->picking.data, *tiles = texts + count * sizeof(TextScratch);
  volatile Draw* draws = (volatile Draw*)(queue_latch(device->queue) + LATCH_DRAWS);
  for (uint32_t i = 0; job.temperature && i < count; ++i) draws[i].uniform = picks->uniforms[i];
  void* arguments[] = {&row, &texts, &tiles, &draws, &job};
  for (; job.stage <= STAGE_CHOICE; ++job.stage) {
    if (!has_stage(&job, job.stage)) continue;
    const uint32_t blocks = job.stage == STAGE_CHOICE ? count : count * tile_count;
    const KernelLaunch launch = {DEVICE_CODE.pick, arguments, {blocks, 1, 1, PICK_THREADS, 1, 1, 1, 1, 1, PICK_SHARED_BYTES}};
    if (queue_launch(device->queue, &launch)) return last_error.status;
    job.previous = job.stage;
  }
  if (device_wait(device)) return last_error.status;
  for (uint32_t i = 0; i < count; ++i) picks->tokens[i] = draws[i].token;
  return TK_OK;
}

int pick_tokens(Machine* machine, const DLTensor* logits, const Picks* picks) {
  Picking job = {0};
  int status = describe_picking(logits, picks, &job);
  if (status) return status;
  const char* row = start_of(logits) + (job.stride - job.tokens) * (logits->dtype.bits / 8);
  const bool has_kernel = ON_GPU && DEVICE_CODE.pick >= 0 && !is_on_host(logits);
  status = has_kernel ? pick_on_gpu(machine, row, job, picks) : pick_on_host(machine, logits, row, &job, picks);
  if (status || (ON_GPU && (status = device_fault(machine->team.device)))) return status;
  static const char* const flaws[] = {[-PICKED_NAN] = "nan", [-PICKED_INFINITY] = "inf", [-PICKED_MINUS_INFINITY] = "-inf"};
  for (int i = 0; i < picks->count; ++i)
    if (picks->tokens[i] < 0) return refuse(TK_BAD_LOGITS, "The model's logits hold %s.", flaws[-picks->tokens[i]]);
  return TK_OK;
}

int tk_pick(TkModel* model, const DLTensor* logits, const TkSampling* sampling, const double* uniforms,
            int64_t* tokens, int count, void* stream) {
  if (!logits) return refuse(TK_BAD_ARGUMENT, "The logits are NULL.");
  if (claim(model)) return TK_BAD_ARGUMENT;
  const Picks picks = {sampling, uniforms, tokens, count};
  int status = begin_work(model, stream, false);
  if (!status && !(status = check_picks(&model->machine, &picks)) &&
      !(status = check_sound(&model->machine, "logits", logits, TK_BAD_INPUT)))
    status = pick_tokens(&model->machine, logits, &picks);
  return end_work(model, status);
}

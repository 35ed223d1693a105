// What the scan's kernels share. scanfuse.backends.gpu.scan divides the work into jobs.
//
// A block is one warp, so nothing waits at a block's barrier, and a thread is one channel. It holds
// a chunk of that channel's steps in registers and takes the states through them one by one, with B
// and C broadcast from shared memory. So N is a loop count, and any N costs the same per update.
// Between chunks the states rest in a workspace in shared memory.
#pragma once

#include "common/activations.h"
#include "cuda/scan/ranks.cuh"

#ifndef SF_DYNAMIC_SHARED
#define SF_DYNAMIC_SHARED(name) extern __shared__ __align__(16) float name[]
#endif

namespace scanfuse {

constexpr int kSegment = 128;  // steps between saved states
constexpr int kGroup = 16;     // states that are staged at once
constexpr int kRanks = 8;      // in one product
constexpr i64 kLargestShared = 24 << 10;
constexpr int kWeightPitch = kLanes + 8;

// The workspace has these rows for each state, of a value per thread. Then come the weights that
// make Δ, a row per rank, and in the backward pass their gradients.
enum Row {
  kRate = 0,
  kState = kLanes,
  kCarry = 2 * kLanes,
  kdA = 3 * kLanes,
  kBScale = 4 * kLanes,
  kCScale = 5 * kLanes,
  kdBScale = 6 * kLanes,
  kdCScale = 7 * kLanes
};

SF_INLINE constexpr int floats_per_state(bool scaled, bool backward) {
  return (scaled ? kdCScale : backward ? kdA : kState) + kLanes;
}

// What every kernel is given.
struct Scan {
  ScanJobs jobs;
  Series series[kSlots];
  View scratch;  // a row per program: the checkpoints of a segment, and any workspace
  int length, channels, states, rank, padded_rank, blocks;
  unsigned height, reciprocal, shift;  // step / height = step · reciprocal >> shift
  bool backward, summed, scaled;
  bool spacious;  // whether the workspace is too large for shared memory
  Form form;

  Scan(const ScanJobs& jobs, const View& scratch, bool backward, const ScanMaps& maps = {},
       const View& dy = {}, const ScanGradients& gradients = {})
      : jobs(jobs),
        series{jobs.inputs.u,
               jobs.inputs.delta,
               jobs.inputs.B,
               jobs.inputs.C,
               jobs.inputs.z,
               maps.even,
               maps.odd,
               dy,
               gradients.delta,
               gradients.z,
               gradients.by_step[0]},
        scratch(scratch),
        length(int(jobs.inputs.u.shape[2])),
        channels(series[kU].columns),
        states(series[kB].columns),
        rank(int(jobs.inputs.dt_weight.shape[2])),
        padded_rank(int(round_up(rank, kRanks))),
        blocks(int(ceil_div(channels, kLanes))),
        height(unsigned(length / std::max<i64>(jobs.walk.width, 1))),
        shift(31),
        backward(backward),
        summed(maps.summed),
        scaled(jobs.inputs.B_scale || jobs.inputs.C_scale),
        spacious(workspace_size() * i64(sizeof(float)) > kLargestShared),
        form(rank == 0     ? kSequence
             : states <= 2 ? kFewStates
                           : kMap) {
    while (i64(1) << (shift - 31) < height) ++shift;
    reciprocal = unsigned(ceil_div(i64(1) << shift, height));
    if (rank && (series[kDelta].type != DType::f32 || series[kDelta].column > 4))
      throw std::invalid_argument("a low-rank delta must be float32, with its ranks side by side");
    const bool is_plain = jobs.softplus && !series[kZ] && series[kB].type == DType::f32 &&
                          series[kC].type == DType::f32;
    if (scaled || spacious || (is_map(form) && !is_plain)) form = kGeneral;
    for (const Series& one : series)
      if (std::max(one.step, one.column) > UINT32_MAX) form = kGeneral;
  }

  i64 workspace_size() const {
    return i64(states) * floats_per_state(scaled, backward) +
           i64(padded_rank) * (kWeightPitch + (backward ? kLanes : 0));
  }
  SF_INLINE i64 checkpoints_size() const {
    return backward ? (i64(states) * (kSegment / kSteps) + 1) * kLanes
                    : 0;  // one row is only read ahead
  }
  Grid grid() const {
    return {jobs.programs, kLanes, spacious ? 0 : workspace_size() * i64(sizeof(float))};
  }
};

SF_DEVICE float sigmoid(float x) { return 1.f / (1.f + exp2f(x * -kLog2E)); }

template <Form F, bool Backward>
struct ScanWorker {
  static constexpr bool General = F == kGeneral;
  using Channels = Reading<kLanes, F>;
  using States = Reading<F == kFewStates ? 2 : kGroup, F>;

  const Scan& scan;
  const ScanTensors& in;
  Chunk<F> chunk;
  float *workspace, *weights;
  const int lane;
  int first_channel, channel;  // a thread past the last channel repeats it, and is not `real`
  bool real;
  unsigned group, job;
  int span, begin, end;  // the job's span, and its steps
  float bias;

  SF_DEVICE ScanWorker(const Scan& scan, Staging& staging, float* shared)
      : scan(scan),
        in(scan.jobs.inputs),
        chunk{scan.series, staging, staging.tile, int(threadIdx.x % kLanes), 0, 0, 0, 0},
        lane(chunk.lane) {
    const unsigned column = blockIdx.x / scan.blocks;
    first_channel = blockIdx.x % scan.blocks * kLanes;
    chunk.k = scan.jobs.first_k + column % scan.jobs.directions;
    job = group = column / scan.jobs.directions;
    real = first_channel + lane < scan.channels;
    channel = min(first_channel + lane, scan.channels - 1);
    workspace = General && scan.spacious
                    ? &element(scan.scratch, blockIdx.x) + scan.checkpoints_size()
                    : shared;
    weights = workspace + scan.states * pitch();
    workspace += lane;

    bias = value_of(in.dt_bias, chunk.k, channel);
    gather(in.A, 0.f, [&](int n, float A) { held(n, kRate) = A * kLog2E; });
    if (scaled()) {
      gather(in.B_scale, 1.f, [&](int n, float scale) { held(n, kBScale) = scale; });
      gather(in.C_scale, 1.f, [&](int n, float scale) { held(n, kCScale) = scale; });
    }
    if (!low_rank()) return;
    gather(in.dt_weight, 0.f, [&](int r, float w) { weights[r * kWeightPitch + lane] = w; });
    SF_KEEP_ROLLED
    for (int r = scan.rank; r < scan.padded_rank; ++r) weights[r * kWeightPitch + lane] = 0.f;
  }

  SF_DEVICE bool low_rank() const { return General ? scan.rank > 0 : is_map(F); }
  SF_DEVICE bool gated() const { return !is_map(F) && scan.series[kZ]; }
  SF_DEVICE bool scaled() const { return General && scan.scaled; }
  SF_DEVICE int pitch() const { return floats_per_state(scaled(), Backward); }
  SF_DEVICE float& held(int n, Row row) const { return workspace[n * pitch() + row]; }
  SF_DEVICE float scale(const float* own, Row row) const { return scaled() ? own[row] : 1.f; }

  // Calls use(i, tensor[(b,) k, channel, i]) along the last axis; for None, along the states.
  template <class Use>
  SF_DEVICE void gather(const View& view, float otherwise, Use use) const {
    if (!view) {
      SF_KEEP_ROLLED
      for (int n = 0; n < scan.states; ++n) use(n, otherwise);
      return;
    }
    const bool batched = view.rank == 4;
    const i64 first =
        batched ? offset_of(view, chunk.b, chunk.k, channel) : offset_of(view, chunk.k, channel);
    const i64 stride = batched ? view.stride[3] : view.stride[2];
    const int count = int(batched ? view.shape[3] : view.shape[2]);
    with_data(view, [&](auto* data) {
      _Pragma("unroll 4") for (int i = 0; i < count; ++i) use(i, float(data[first + i * stride]));
    });
  }

  // Moves on to this program's next job, if there is one.
  SF_DEVICE bool next_job() {
    chunk.b = job / scan.jobs.spans, span = job % scan.jobs.spans;
    begin = span * scan.jobs.span, end = begin + min(scan.jobs.span, scan.length - begin);
    job += unsigned(scan.jobs.groups);
    if (chunk.b >= in.u.shape[0]) return false;
    __syncwarp();
    if (lane < kSlots) {
      const Series& own = scan.series[lane];
      chunk.staging.origins[lane] = own.data + chunk.b * own.item + chunk.k * own.direction;
    }
    return true;
  }

  // This thread's place in the first row of `states[b, k, index]`.
  SF_DEVICE float* place(const View& states, int index) const {
    return &element(states, chunk.b, chunk.k, index) + first_channel + lane;
  }
  SF_DEVICE i64 padded_channels() const { return i64(scan.blocks) * kLanes; }

  // Takes the sequence's first state, or its last one's gradient, to this job's span.
  SF_DEVICE void enter(Row row, const View& outermost, const View& summaries) const {
    gather(outermost, 0.f, [&](int n, float value) { held(n, row) = value; });
    const int count = Backward ? scan.jobs.spans - 1 - span : span;
    if (count == 0) return;
    constexpr int kAtOnce = F == kFewStates ? 1 : 4;
    const auto stride = unsigned(summaries.stride[2] * sizeof(float));
    const auto start = [&](int n) {
      return reinterpret_cast<char*>(place(summaries, 0) + n * padded_channels());
    };
    SF_KEEP_ROLLED
    for (int first = 0; first < scan.states; first += kAtOnce) {
      float rate[kAtOnce], h[kAtOnce];
      char *added[kAtOnce], *const elapsed = start(scan.states);
      SF_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const int n = min(first + i, scan.states - 1);
        rate[i] = held(n, kRate), h[i] = held(n, row), added[i] = start(n);
      }
      _Pragma("unroll 4") for (int done = 0; done < count; ++done) {
        const auto of_span = [&](char* rows) {
          const int s = Backward ? scan.jobs.spans - 1 - done : done;
          return __ldg(reinterpret_cast<float*>(moved_by(rows, s, stride)));
        };
        const float time = of_span(elapsed);
        SF_UNROLL
        for (int i = 0; i < kAtOnce; ++i) h[i] = exp2f(rate[i] * time) * h[i] + of_span(added[i]);
      }
      SF_UNROLL
      for (int i = 0; i < kAtOnce; ++i) held(min(first + i, scan.states - 1), row) = h[i];
    }
  }

  // As Walk::position, with no division. An order cannot lead outside the tensors.
  SF_DEVICE unsigned position(unsigned step) const {
    const Walk& walk = scan.jobs.walk;
    const unsigned last = scan.length - 1, width = unsigned(walk.width);
    step = min(step, last);
    if (walk.order) {
      rarely();
      return min(unsigned(element<i64>(walk.order, chunk.b, chunk.k, step)), last);
    }
    const int way = width ? chunk.k : 0;
    if (way >= 2) step = last - step;
    const auto column = unsigned(std::uint64_t(step) * scan.reciprocal >> scan.shift);
    return way % 2 ? (step - column * scan.height) * width + column : step;
  }

  // `next` is the first step of the chunk that will follow.
  SF_DEVICE void start_chunk(int first, int next) {
    chunk.live = min(kSteps, scan.length - first);
    const unsigned own = position((lane < kSteps ? first : next) + lane % kSteps);
    __syncwarp();
    chunk.staging.positions[lane] = own;
    __syncwarp();
    chunk.ahead = chunk.staging.positions[lane | kSteps];
  }

  SF_DEVICE Channels channels(Slot slot) const { return {chunk, slot, first_channel}; }
  SF_DEVICE States states(Slot slot) const { return {chunk, slot, 0}; }

  // Zeroes the steps and channels that do not exist.
  SF_DEVICE void mask(Steps& values) const {
    const int live = real ? chunk.live : 0;
    if (live == kSteps) return;
    rarely();
    SF_EACH_STEP(t) values[t] = t < live ? values[t] : 0.f;
  }

  // Where r lies for one step of the chunk, from some rank on.
  SF_DEVICE const float* ranks_at(int step, int first) const {
    char* const start = chunk.staging.origins[kDelta] + first * sizeof(float);
    return reinterpret_cast<float*>(chunk.at(kDelta, start, chunk.staging.positions[step]));
  }

  // Δ before its bias: the weights times r, a row per channel and a column per step.
  SF_DEVICE void project(Steps& raw) const {
    const int g = lane / 4, q = lane % 4;
    float sums[2][4][2] = {};
    const float* low[2] = {ranks_at(g, q), ranks_at(g + 8, q)};
    const float* own = weights + q * kWeightPitch + 2 * g;
    chunk.prefetch(kDelta, chunk.start(kDelta, lane < kSteps ? 0 : scan.rank - 1));
    const auto add_ranks = [&](int r) {
      Split weight[4][2];  // channels 2g + i % 2 + i / 2 · 16
      SF_UNROLL
      for (int i = 0; i < 4; ++i) {
        const auto two =
            *reinterpret_cast<const float2*>(own + i % 2 * 4 * kWeightPitch + i / 2 * 16);
        weight[i / 2 * 2][i % 2] = two.x, weight[i / 2 * 2 + 1][i % 2] = two.y;
      }
      SF_UNROLL
      for (int j = 0; j < 2; ++j) {
        add_product(
            sums[j], weight,
            {r < scan.rank ? __ldg(low[j]) : 0.f, r + 4 < scan.rank ? __ldg(low[j] + 4) : 0.f});
        low[j] += kRanks;
      }
      own += kRanks * kWeightPitch;
    };
    add_ranks(q);
    SF_KEEP_ROLLED
    for (int first = kRanks; first < scan.rank; first += kRanks) add_ranks(first + q);
    __syncwarp();
    SF_UNROLL
    for (int i = 0; i < 8; ++i)
      *reinterpret_cast<float2*>(&chunk.tile[2 * g + i % 2 + i % 4 / 2 * 16][i / 4 * 8 + 2 * q]) =
          float2{sums[i / 4][i % 4][0], sums[i / 4][i % 4][1]};
    __syncwarp();
    load_row(raw, chunk.tile[lane]);
  }

  // Past the end Δ is 0, which leaves the state as it is. The slope is Δ's derivative.
  SF_DEVICE void make_delta(Steps& delta, Steps& slope) const {
    if (!low_rank()) channels(kDelta).take(delta);
    else project(delta);
    if (is_map(F) || scan.jobs.softplus) {
      SF_EACH_STEP(t) {
        const float raw = delta[t] + bias;
        const auto step = softplus_from(raw, exp2f(fabsf(raw) * -kLog2E));
        delta[t] = step.value, slope[t] = step.slope;
      }
    } else {
      rarely();
      SF_EACH_STEP(t) delta[t] += bias, slope[t] = 1.f;
    }
    mask(delta);
  }

  SF_DEVICE void make_delta(Steps& delta) const {
    Steps unused;
    make_delta(delta, unused);
  }

  SF_DEVICE void apply_gate(Steps& values) const {
    if (!gated()) return;
    Steps z;
    channels(kZ).take(z);
    SF_EACH_STEP(t) values[t] *= z[t] * sigmoid(z[t]);
  }

  // Calls body(its place in the workspace, its row of B or C) for each state. `reading` has the
  // first group of them.
  template <class Body>
  SF_DEVICE void for_states(States& reading, Body body) const {
    for (int first = 0;;) {
      __syncwarp();
      reading.put(0);
      __syncwarp();
      for_group(first, body);
      if (F == kFewStates || (first += kGroup) >= scan.states) break;
      reading.start(first);
    }
  }

  // The same with B, and C's row kGroup rows later. Calls done(first state) after each group.
  template <class Body, class Done>
  SF_DEVICE void for_states(States& B, States& C, Body body, Done done) const {
    for (int first = 0;;) {
      __syncwarp();
      B.put(0), C.put(kGroup);
      __syncwarp();
      for_group(first, body), done(first);
      if (F == kFewStates || (first += kGroup) >= scan.states) break;
      B.start(first), C.start(first);
    }
  }

  template <class Body>
  SF_DEVICE void for_group(int first, Body body) const {
    const auto end = chunk.tile + min(kGroup, scan.states - first);
    float* own = &held(first, kRate);
    auto row = chunk.tile;
    const auto one = [&] { body(own, row++), own += pitch(); };
    if constexpr (!Backward && (F == kMap || F == kSequence)) {
      SF_KEEP_ROLLED
      for (int left = int(end - row); left >= 4; left -= 4) one(), one(), one(), one();
    }
    SF_KEEP_ROLLED
    while (row != end) one();
  }

  // Writes y or du, or adds it to this direction's map.
  SF_DEVICE void deliver(Steps& values) const {
    if (!scan.summed) return chunk.write(kEven, first_channel, values);
    mask(values);
    char* const map = chunk.staging.origins[kEven + chunk.k % 2];
    if (real) chunk.add(kEven, map + channel * sizeof(float), values);
  }
};

}  // namespace scanfuse

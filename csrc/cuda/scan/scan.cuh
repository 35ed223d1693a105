// What the scan's kernels share. scanfuse.backends.gpu.scan divides the work into jobs.
//
// A block is one warp, and a thread is one channel. It holds kSteps steps of that channel in
// registers and takes the states through them one by one, with B and C broadcast from shared
// memory, so N is a loop count and any N costs the same per update. Between such chunks the
// states rest in a workspace: shared memory where it fits, and else global scratch.
#pragma once

#include "common/activations.h"
#include "cuda/core/tiles.cuh"

#define SF_EACH_STEP(t) \
  SF_UNROLL             \
  for (int t = 0; t < kSteps; ++t)

#ifndef SF_DYNAMIC_SHARED
#define SF_DYNAMIC_SHARED(name) extern __shared__ float name[]
#endif

namespace scanfuse {

constexpr int kGroup = 16;                  // states, or ranks, that are staged at once
constexpr int kPairPitch = 2 * kSteps + 4;  // of rows that hold two values per step
constexpr i64 kLargestSharedWorkspace = 16 << 10;

using Steps = float[kSteps];

// The workspace has these rows for each state, and then two for each rank. A row is a value per
// thread.
enum Row { kRate, kState, kCarry, kReach, kBScale, kCScale, kdBScale, kdCScale, kdA = kState };

SF_INLINE bool is_scaled(const ScanJobs& jobs) {
  return jobs.inputs.B_scale || jobs.inputs.C_scale;
}

inline i64 workspace_size(const ScanJobs& jobs, int rows_unless_scaled) {
  const i64 rows = is_scaled(jobs) ? kdCScale + 1 : rows_unless_scaled;
  return (rows * jobs.inputs.B.shape[3] + 2 * jobs.inputs.dt_weight.shape[2]) * kScanChannels;
}

inline Grid scan_grid(const ScanJobs& jobs, const View& scratch, int rows_unless_scaled) {
  return {jobs.programs, kScanChannels,
          scratch ? 0 : workspace_size(jobs, rows_unless_scaled) * i64(sizeof(float))};
}

SF_DEVICE float sigmoid(float x) { return 1.f / (1.f + exp2f(x * -kLog2E)); }

struct Staging {
  alignas(16) float group[kGroup][kPairPitch];  // per state B and then C; or per rank r
  float tile[kSteps][kScanChannels + 1];
  i64 positions[kSteps];
};

template <bool Scaled, int RowsUnlessScaled>
struct ScanWorker {
  static constexpr int kRows = Scaled ? kdCScale + 1 : RowsUnlessScaled;
  using ChannelCells = Cells<kSteps, kScanChannels, kScanChannels>;
  using GroupCells = Cells<kSteps, kGroup, kScanChannels>;

  const ScanJobs& jobs;
  const ScanTensors& in;
  Staging& staging;
  float* const workspace;
  const int lane, states, rank;
  int b, slot, k, span, block, channel, live;  // `slot` is k within the launch; `live` counts steps
  bool real;                                   // whether this thread's channel exists

  SF_DEVICE ScanWorker(const ScanJobs& jobs, const View& scratch, Staging& staging, float* shared)
      : jobs(jobs),
        in(jobs.inputs),
        staging(staging),
        workspace((scratch ? &element(scratch, blockIdx.x) : shared) + threadIdx.x),
        lane(threadIdx.x),
        states(int(in.B.shape[3])),
        rank(int(in.dt_weight.shape[2])) {}

  SF_DEVICE float& held(int n, Row row) const {
    return workspace[(n * kRows + row) * kScanChannels];
  }
  SF_DEVICE float& weight(int r, bool gradient = false) const {
    return workspace[(states * kRows + 2 * r + gradient) * kScanChannels];
  }
  SF_DEVICE float scaled(float value, float scale) const { return Scaled ? value * scale : value; }
  SF_DEVICE float scale(int n, Row row) const { return Scaled ? held(n, row) : 1.f; }

  SF_DEVICE i64 first_step() const { return span * jobs.span; }
  SF_DEVICE i64 end_step() const { return min((span + 1) * jobs.span, in.u.shape[2]); }

  SF_DEVICE void start(i64 job) {
    const i64 blocks = ceil_div(in.u.shape[3], kScanChannels), sequence = job / blocks / jobs.spans;
    block = int(job % blocks), span = int(job / blocks % jobs.spans);
    b = int(sequence / jobs.directions), slot = int(sequence % jobs.directions),
    k = int(jobs.first_k) + slot;
    channel = block * kScanChannels + lane, real = channel < in.u.shape[3];
    for (int n = 0; n < states; ++n) {
      held(n, kRate) = element(in.A, k, channel, n) * kLog2E;
      if constexpr (Scaled) {
        held(n, kBScale) = in.B_scale ? element(in.B_scale, k, channel, n) : 1.f;
        held(n, kCScale) = in.C_scale ? element(in.C_scale, k, channel, n) : 1.f;
        held(n, kdBScale) = held(n, kdCScale) = 0.f;
      }
    }
    for (int r = 0; r < rank; ++r)
      weight(r) = real ? value_of(in.dt_weight, k, channel, r) : 0.f, weight(r, true) = 0.f;
  }

  SF_DEVICE float own(const View& vector) const {
    return real ? value_of(vector, k, channel) : 0.f;
  }

  // The state at a chunk's start, in a layout that only these kernels read.
  SF_DEVICE float* checkpoint(const View& checkpoints, i64 first) const {
    return &element(checkpoints, b, slot, first / kSteps, block * kScanChannels) + lane;
  }

  SF_DEVICE void start_chunk(i64 first) {
    live = int(min(i64(kSteps), in.u.shape[2] - first));
    __syncthreads();
    if (lane < live)
      staging.positions[lane] = jobs.walk.position(b, k, first + lane, in.u.shape[2]);
    __syncthreads();
  }

  // The offsets of the chunk's steps × `count` columns, from `base`, in a tensor whose last two
  // axes those are.
  SF_DEVICE auto offsets(i64 base, i64 down, i64 across, i64 count) const {
    return [=, live = live, positions = staging.positions](int t, int c) {
      return t < live && c < count ? base + positions[t] * down + c * across : kAbsent;
    };
  }

  SF_DEVICE auto offsets(const View& view, i64 first, i64 end) const {
    return offsets(offset_of(view, b, k, 0, first), view.stride[2], view.stride[3], end - first);
  }

  SF_DEVICE void read(Steps& values, const View& view) const {
    __syncthreads();
    ChannelCells(view.stride[2] == 1)
        .fetch(view, offsets(view, block * kScanChannels, view.shape[3]),
               [&](int t, int c) -> float& { return staging.tile[t][c]; });
    __syncthreads();
    SF_EACH_STEP(t) values[t] = staging.tile[t][lane];
  }

  SF_DEVICE void write(const View& view, const Steps& values, bool adding = false) const {
    __syncthreads();
    SF_EACH_STEP(t) staging.tile[t][lane] = values[t];
    __syncthreads();
    ChannelCells(view.stride[2] == 1)
        .deposit(view, adding, offsets(view, block * kScanChannels, view.shape[3]),
                 [&](int t, int c, float before) { return before + staging.tile[t][c]; });
  }

  // Stages columns from `first` of one tensor, and of another in the rows' second halves.
  SF_DEVICE void stage(int first, const View& left, const View* right = nullptr) const {
    __syncthreads();
    SF_KEEP_ROLLED
    for (int half = 0; half < (right ? 2 : 1); ++half) {
      const View& view = half ? *right : left;
      GroupCells(view.stride[2] == 1)
          .fetch(view, offsets(view, first, view.shape[3]),
                 [&](int t, int n) -> float& { return staging.group[n][half * kSteps + t]; });
    }
    __syncthreads();
  }

  // Calls body(index, its staged row) for each state or rank.
  template <class Body>
  SF_DEVICE void for_group(int first, int end, Body body) const {
    const int count = min(kGroup, end - first);
    SF_KEEP_ROLLED
    for (int i = 0; i < count; ++i) body(first + i, staging.group[i]);
  }

  // Past the end Δ is 0, which leaves the state as it is. Calls keep(t, Δ's derivative).
  template <class Keep>
  SF_DEVICE void make_delta(Steps& delta, Keep keep) const {
    if (rank == 0) read(delta, in.delta);
    else
      SF_EACH_STEP(t) delta[t] = 0.f;
    for (int first = 0; first < rank; first += kGroup) {
      stage(first, in.delta);
      for_group(first, rank, [&](int r, const float* row) {
        Steps low;
        load_row(low, row);
        SF_EACH_STEP(t) delta[t] += weight(r) * low[t];
      });
    }
    const float bias = own(in.dt_bias);
    SF_EACH_STEP(t) {
      const float raw = delta[t] + bias;
      const auto step = jobs.softplus ? softplus_from(raw, exp2f(fabsf(raw) * -kLog2E))
                                      : ValueAndSlope<float>{raw, 1.f};
      delta[t] = t < live ? step.value : 0.f;
      keep(t, t < live ? step.slope : 0.f);
    }
  }

  SF_DEVICE void apply_gate(Steps& values) const {
    if (!in.z) return;
    Steps z;
    read(z, in.z);
    SF_EACH_STEP(t) values[t] *= z[t] * sigmoid(z[t]);
  }
};

}  // namespace scanfuse

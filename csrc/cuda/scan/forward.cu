// The scan's forward sweep, and the summaries of spans for both passes. See scan.cuh.
#include <array>

#include "cuda/scan/scan.cuh"

namespace scanfuse {
namespace {

constexpr int kForwardWarps = 16;  // per multiprocessor

constexpr int kCleared = 8 * kLanes * 4;  // floats, by a warp at once

SF_DEVICE void clear(const View& vector) {
  const bool aligned = reinterpret_cast<std::uintptr_t>(vector.data) % sizeof(float4) == 0;
  SF_KEEP_ROLLED
  for (i64 first = i64(blockIdx.x) * kCleared; first < vector.shape[0];
       first += i64(gridDim.x) * kCleared) {
    float* const start = vector.as<float>() + first;
    const int count = int(min(vector.shape[0] - first, i64(kCleared)));
    if (aligned && count == kCleared) {
      SF_UNROLL
      for (int i = 0; i < kCleared / 4; i += kLanes)
        (reinterpret_cast<float4*>(start) + threadIdx.x)[i] = float4{};
    } else {
      SF_KEEP_ROLLED
      for (int i = threadIdx.x; i < count; i += kLanes) start[i] = 0.f;
    }
  }
}

__global__ void __launch_bounds__(kLanes)
    scan_clear_kernel(SF_PARAMETER View first, SF_PARAMETER View second) {
  clear(first), clear(second);
}

// A step adds B·Δ·u to the state at its span's end, and C·dy to the gradient at its start, each
// decayed by the ΣΔ in between. So both are one sum, taken from that edge inwards. For the
// gradient, dy and C are in the slots of u and B.
template <Form F>
__global__ void __launch_bounds__(kLanes, kForwardWarps)
    scan_summary_kernel(SF_PARAMETER Scan scan, bool of_gradient, SF_PARAMETER View summaries,
                        SF_PARAMETER View first_zeros, SF_PARAMETER View second_zeros) {
  __shared__ Staging staging;
  SF_DYNAMIC_SHARED(shared);
  clear(first_zeros), clear(second_zeros);
  ScanWorker<F, false> w(scan, staging, shared);
  while (w.next_job()) {
    if (w.span == (of_gradient ? 0 : scan.jobs.spans - 1)) continue;
    for (int n = 0; n < scan.states; ++n) w.held(n, kState) = 0.f;
    const int stride = of_gradient ? kSteps : -kSteps;
    float elapsed = 0.f;
    for (int first = of_gradient ? w.begin : w.end - kSteps; first >= w.begin && first < w.end;
         first += stride) {
      w.start_chunk(first, first + stride);
      auto incoming = w.channels(kU);
      auto rows = w.states(kB);
      Steps time, x;
      w.make_delta(time);
      incoming.take(x);
      float within = 0.f;
      if (of_gradient) {
        w.apply_gate(x), w.mask(x);
        SF_EACH_STEP(t) time[t] = elapsed + (within += time[t]);
      } else {
        SF_UNROLL
        for (int t = kSteps - 1; t >= 0; --t) {
          const float delta = time[t];
          x[t] *= delta, time[t] = elapsed + within, within += delta;
        }
      }
      elapsed += within;
      w.for_states(rows, [&](float* own, auto row) {
        Steps factor;
        load_row(factor, row[0]);
        const float rate = own[kRate];
        float sum = own[kState];
        SF_EACH_STEP(t) sum += exp2f(time[t] * rate) * (factor[t] * x[t]);
        own[kState] = sum;
      });
    }
    float* const summary = w.place(summaries, w.span);
    for (int n = 0; n < scan.states; ++n)
      summary[n * w.padded_channels()] =
          w.held(n, kState) * w.scale(&w.held(n, kRate), of_gradient ? kCScale : kBScale);
    summary[scan.states * w.padded_channels()] = elapsed;
  }
}

template <Form F>
__global__ void __launch_bounds__(kLanes, kForwardWarps)
    scan_sweep_kernel(SF_PARAMETER Scan scan, SF_PARAMETER View summaries, SF_PARAMETER View last,
                      SF_PARAMETER View saved) {
  __shared__ Staging staging;
  SF_DYNAMIC_SHARED(shared);
  ScanWorker<F, false> w(scan, staging, shared);
  const float D = value_of(w.in.D, w.chunk.k, w.channel);
  while (w.next_job()) {
    w.enter(kState, w.in.initial, summaries);
    for (int first = w.begin; first < w.end; first += kSteps) {
      if (first % kSegment == 0 && first > 0 && saved) {
        float* const kept = w.place(saved, first / kSegment - 1);
        for (int n = 0; n < scan.states; ++n) kept[n * w.padded_channels()] = w.held(n, kState);
      }
      w.start_chunk(first, first + kSteps);
      auto u = w.channels(kU);
      auto Bs = w.states(kB), Cs = w.states(kC);
      Steps delta, x, y;
      w.make_delta(delta);
      u.take(x);
      SF_EACH_STEP(t) y[t] = D * x[t], x[t] *= delta[t];
      const auto update = [&](float* own, auto row) {
        Steps B, C;
        load_row(B, row[0]), load_row(C, row[kGroup]);
        const float rate = own[kRate];
        const float B_scale = w.scale(own, kBScale), C_scale = w.scale(own, kCScale);
        float h = own[kState];
        SF_EACH_STEP(t) {
          h = scan_step(h, exp2f(delta[t] * rate), B[t] * B_scale, x[t]);
          y[t] += C[t] * C_scale * h;
        }
        own[kState] = h;
      };
      w.for_states(Bs, Cs, update, [](int) {});
      w.apply_gate(y);
      w.deliver(y);
    }
    if (last && w.end == scan.length && w.real)
      for (int n = 0; n < scan.states; ++n)
        element(last, w.chunk.b, w.chunk.k, w.channel, n) = w.held(n, kState);
  }
}

}  // namespace

i64 scan_scratch_size(const ScanJobs& jobs, bool backward) {
  const Scan scan(jobs, {}, backward);
  return scan.checkpoints_size() + (scan.spacious ? scan.workspace_size() : 0);
}

void scan_clear(Stream stream, const View& first, const View& second) {
  launch(stream, scan_clear_kernel,
         {ceil_div(std::max(first.shape[0], second.shape[0]), 4 * kCleared), kLanes}, first,
         second);
}

void scan_summarise(Stream stream, const View& scratch, const ScanJobs& jobs, const View& dy,
                    const View& summaries, const View& first, const View& second) {
  Scan scan(jobs, scratch, false, {}, dy);
  if (dy) scan.series[kU] = scan.series[kDy], scan.series[kB] = scan.series[kC];
  const std::array kernels{scan_summary_kernel<kMap>, scan_summary_kernel<kFewStates>,
                           scan_summary_kernel<kSequence>, scan_summary_kernel<kGeneral>};
  launch(stream, kernels[scan.form], scan.grid(), scan, bool(dy), summaries, first, second);
}

void scan_sweep(Stream stream, const View& scratch, const ScanJobs& jobs, const View& summaries,
                const ScanMaps& y, const View& last, const View& saved) {
  const Scan scan(jobs, scratch, false, y);
  const std::array kernels{scan_sweep_kernel<kMap>, scan_sweep_kernel<kFewStates>,
                           scan_sweep_kernel<kSequence>, scan_sweep_kernel<kGeneral>};
  launch(stream, kernels[scan.form], scan.grid(), scan, summaries, last, saved);
}

}  // namespace scanfuse

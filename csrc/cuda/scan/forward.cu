// The scan's sweeps forward in time, and the carry between spans. See scan.cuh.
#include "cuda/scan/scan.cuh"

namespace scanfuse {
namespace {

enum class Sweep {
  summary,     // each span's end state from zero
  output,      // the scan itself
  checkpoint,  // the states, and what the span gives to the gradient of its first one
};

constexpr int rows_for(Sweep sweep) { return (sweep == Sweep::checkpoint ? kReach : kState) + 1; }

struct SweepTensors {
  View scratch, starts, ends, elapsed, y,
      checkpoints;  // for checkpoints, y is dy and `ends` the carries
};

template <Sweep Kind, bool Scaled, int Rows = rows_for(Kind)>
__global__ void __launch_bounds__(kScanChannels, 12)
    sweep_kernel(SF_PARAMETER ScanJobs jobs, SF_PARAMETER SweepTensors tensors) {
  __shared__ Staging staging;
  SF_DYNAMIC_SHARED(shared);
  ScanWorker<Scaled, Rows> w(jobs, tensors.scratch, staging, shared);
  for (i64 job = blockIdx.x; job < jobs.total; job += gridDim.x) {
    w.start(job);
    for (int n = 0; n < w.states; ++n) {
      w.held(n, kState) =
          Kind == Sweep::summary ? 0.f : element(tensors.starts, w.b, w.k, w.span, w.channel, n);
      if constexpr (Kind == Sweep::checkpoint) w.held(n, kCarry) = 0.f, w.held(n, kReach) = 1.f;
    }
    const float D = w.own(jobs.inputs.D);
    float elapsed = 0.f;
    for (i64 step = w.first_step(); step < w.end_step(); step += kSteps) {
      w.start_chunk(step);
      Steps delta, x, y;
      w.make_delta(delta, [](int, float) {});
      w.read(x, jobs.inputs.u);
      float span_of_chunk = 0.f;
      SF_EACH_STEP(t) y[t] = D * x[t], x[t] *= delta[t], span_of_chunk += delta[t];
      elapsed += span_of_chunk;
      if constexpr (Kind == Sweep::checkpoint) w.read(y, tensors.y), w.apply_gate(y);
      float* const kept =
          Kind == Sweep::checkpoint ? w.checkpoint(tensors.checkpoints, step) : nullptr;

      for (int first = 0; first < w.states; first += kGroup) {
        w.stage(first, jobs.inputs.B, Kind == Sweep::summary ? nullptr : &jobs.inputs.C);
        w.for_group(first, w.states, [&](int n, const float* row) {
          Steps B, C, decay;
          load_row(B, row);
          if constexpr (Kind != Sweep::summary) load_row(C, row + kSteps);
          const float rate = w.held(n, kRate), B_scale = w.scale(n, kBScale),
                      C_scale = w.scale(n, kCScale);
          float h = w.held(n, kState);
          if constexpr (Kind == Sweep::checkpoint) kept[n * kScanChannels] = h;
          SF_EACH_STEP(t) {
            decay[t] = exp2f(delta[t] * rate);
            h = scan_step(h, decay[t], w.scaled(B[t], B_scale), x[t]);
            if constexpr (Kind == Sweep::output) y[t] += w.scaled(C[t], C_scale) * h;
          }
          w.held(n, kState) = h;
          if constexpr (Kind == Sweep::checkpoint) {
            float carry = 0.f;
            SF_UNROLL
            for (int t = kSteps - 1; t >= 0; --t) carry = (carry + C[t] * y[t]) * decay[t];
            w.held(n, kCarry) += w.held(n, kReach) * w.scaled(carry, C_scale);
            w.held(n, kReach) *= exp2f(span_of_chunk * rate);
          }
        });
      }
      if constexpr (Kind == Sweep::output)
        w.apply_gate(y), w.write(tensors.y, y, jobs.summed && w.k > 0);
    }
    if constexpr (Kind != Sweep::output) {
      element(tensors.elapsed, w.b, w.slot, w.span, w.channel) = elapsed;
      for (int n = 0; n < w.states; ++n)
        element(tensors.ends, w.b, w.slot, w.span, w.channel, n) =
            w.held(n, Kind == Sweep::summary ? kState : kCarry);
    } else if (tensors.ends && w.span == jobs.spans - 1) {
      for (int n = 0; n < w.states; ++n)
        element(tensors.ends, w.b, w.k, w.channel, n) = w.held(n, kState);
    }
  }
}

template <Sweep Kind>
void sweep(Stream stream, const ScanJobs& jobs, const SweepTensors& tensors) {
  launch(stream, is_scaled(jobs) ? sweep_kernel<Kind, true> : sweep_kernel<Kind, false>,
         scan_grid(jobs, tensors.scratch, rows_for(Kind)), jobs, tensors);
}

constexpr int kCarryThreads = 128;

// A thread is one state of one channel. It loads a few spans ahead, as the loads set its pace.
__global__ void __launch_bounds__(kCarryThreads)
    carry_kernel(SF_PARAMETER View sums, SF_PARAMETER View elapsed, SF_PARAMETER View A,
                 SF_PARAMETER View first, bool reverse) {
  constexpr int kAhead = 8;
  const i64 index = i64(blockIdx.x) * kCarryThreads + threadIdx.x, spans = sums.shape[2],
            sequence = index / sums.shape[4] / sums.shape[3];
  const i64 b = sequence / sums.shape[1], k = sequence % sums.shape[1],
            channel = index / sums.shape[4] % sums.shape[3], n = index % sums.shape[4];
  if (b >= sums.shape[0]) return;
  const float rate = element(A, k, channel, n) * kLog2E;
  const auto span = [&](i64 done) { return reverse ? spans - 1 - done : done; };
  float h = first ? element(first, b, k, channel, n) : 0.f;
  for (i64 done = 0; done < spans; done += kAhead) {
    float added[kAhead], time[kAhead];
    SF_UNROLL
    for (int i = 0; i < kAhead; ++i) {
      const i64 s = span(min(done + i, spans - 1));
      added[i] = element(sums, b, k, s, channel, n), time[i] = element(elapsed, b, k, s, channel);
    }
    SF_UNROLL
    for (int i = 0; i < kAhead; ++i) {
      if (done + i < spans) element(sums, b, k, span(done + i), channel, n) = h;
      h = exp2f(rate * time[i]) * h + added[i];
    }
  }
}

}  // namespace

i64 scan_scratch_size(const ScanJobs& jobs) {
  const i64 size = workspace_size(jobs, rows_for(Sweep::checkpoint));
  return size * i64(sizeof(float)) > kLargestSharedWorkspace ? size : 0;
}

void scan_sweep(Stream stream, const ScanJobs& jobs, const View& scratch, const View& starts,
                const View& ends, const View& elapsed, const View& y) {
  (y ? sweep<Sweep::output> : sweep<Sweep::summary>)(stream, jobs,
                                                     {scratch, starts, ends, elapsed, y, {}});
}

void scan_checkpoint(Stream stream, const ScanJobs& jobs, const View& scratch, const View& dy,
                     const View& starts, const View& checkpoints, const View& carries,
                     const View& elapsed) {
  sweep<Sweep::checkpoint>(stream, jobs, {scratch, starts, carries, elapsed, dy, checkpoints});
}

void scan_carry(Stream stream, const View& sums, const View& elapsed, const View& A,
                const View& first, bool reverse) {
  const i64 threads = sums.shape[0] * sums.shape[1] * sums.shape[3] * sums.shape[4];
  launch(stream, carry_kernel, {ceil_div(threads, kCarryThreads), kCarryThreads}, sums, elapsed, A,
         first, reverse);
}

}  // namespace scanfuse

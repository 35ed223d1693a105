// The scan's sweep back in time. See scan.cuh.
//
// Each state is run through a chunk again from its checkpoint, with its history in registers, and
// then back. The warp sums dB and dC over its channels in shared memory, in a fixed order.
#include "cuda/scan/scan.cuh"

namespace scanfuse {
namespace {

constexpr int kReverseRows = kCarry + 1;

struct ReverseTensors {
  View scratch, dy, checkpoints, carries;
  ScanResults out;
};

// Each thread brings two values per step, and thread i gets the sum of all the threads' i-th.
struct LaneSums {
  alignas(16) float rows[kScanChannels][kPairPitch];

  SF_DEVICE void put(int half, const Steps& values) {
    store_row(rows[threadIdx.x] + half * kSteps, values);
  }

  SF_DEVICE float total() const {
    __syncthreads();
    float sums[4];
    SF_UNROLL
    for (int i = 0; i < kScanChannels; ++i)
      sums[i % 4] = i < 4 ? rows[i][threadIdx.x] : sums[i % 4] + rows[i][threadIdx.x];
    __syncthreads();
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
};

// Writes one half of the staged rows to this job's part of by_step.
template <class Worker>
SF_DEVICE void write_group(const Worker& w, const View& by_step, int half, int column, int count) {
  const auto offsets =
      w.offsets(offset_of(by_step, w.block, w.b, w.slot, 0, column), by_step.stride[3], 1, count);
  typename Worker::GroupCells(false).deposit(by_step, false, offsets, [&](int t, int n, float) {
    return w.staging.group[n][half * kSteps + t];
  });
}

// The gradients of r and of the weight that makes Δ from it.
template <class Worker>
SF_DEVICE void reverse_projection(const Worker& w, const View& by_step, LaneSums& lane_sums,
                                  const Steps& draw) {
  for (int first = 0; first < w.rank; first += kGroup) {
    w.stage(first, w.in.delta);
    for (int i = 0; i < min(kGroup, w.rank - first); i += 2) {
      SF_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int r = first + i + half;
        Steps values;
        load_row(values, w.staging.group[i + half]);
        const float weight = r < w.rank ? w.weight(r) : 0.f;
        float dweight = 0.f;
        SF_EACH_STEP(t) dweight += draw[t] * values[t], values[t] = draw[t] * weight;
        if (r < w.rank) w.weight(r, true) += dweight;
        lane_sums.put(half, values);
      }
      w.staging.group[i + w.lane / kSteps][w.lane % kSteps] = lane_sums.total();
    }
    __syncthreads();
    write_group(w, by_step, 0, 2 * w.states + first, w.rank - first);
  }
}

template <bool Scaled, bool Gated>
__global__ void __launch_bounds__(kScanChannels, 8)
    reverse_kernel(SF_PARAMETER ScanJobs jobs, SF_PARAMETER ReverseTensors tensors) {
  __shared__ Staging staging;
  __shared__ LaneSums lane_sums;
  __shared__ float slopes[kSteps][kScanChannels];
  SF_DYNAMIC_SHARED(shared);
  ScanWorker<Scaled, kReverseRows> w(jobs, tensors.scratch, staging, shared);
  const ScanResults& out = tensors.out;
  for (i64 job = blockIdx.x; job < jobs.total; job += gridDim.x) {
    w.start(job);
    for (int n = 0; n < w.states; ++n)
      w.held(n, kCarry) = element(tensors.carries, w.b, w.slot, w.span, w.channel, n),
                w.held(n, kdA) = 0.f;
    const float D = w.own(jobs.inputs.D);
    float dD = 0.f, dbias = 0.f;
    for (i64 step = (w.end_step() - 1) / kSteps * kSteps; step >= w.first_step(); step -= kSteps) {
      w.start_chunk(step);
      const float* const kept = w.checkpoint(tensors.checkpoints, step);
      float next_state = kept[0];
      Steps delta, x, dy, y, dx = {}, ddelta = {};
      w.make_delta(delta, [&](int t, float slope) { slopes[t][w.lane] = slope; });
      w.read(dy, tensors.dy);
      if constexpr (Gated) w.apply_gate(dy);
      w.read(x, jobs.inputs.u);
      SF_EACH_STEP(t) y[t] = D * x[t], x[t] *= delta[t];

      for (int first = 0; first < w.states; first += kGroup) {
        w.stage(first, jobs.inputs.B, &jobs.inputs.C);
        w.for_group(first, w.states, [&](int n, float* row) {
          Steps B, C, decay, before, terms;
          load_row(B, row), load_row(C, row + kSteps);
          const float rate = w.held(n, kRate), B_scale = w.scale(n, kBScale),
                      C_scale = w.scale(n, kCScale);
          float h = next_state, carry = w.held(n, kCarry), dA = 0.f, dB_scale = 0.f, dC_scale = 0.f;
          next_state = kept[min(n + 1, w.states - 1) * kScanChannels];
          SF_EACH_STEP(t) {
            before[t] = h, decay[t] = exp2f(delta[t] * rate);
            h = scan_step(h, decay[t], w.scaled(B[t], B_scale), x[t]);
            terms[t] = w.scaled(h * dy[t], C_scale), dC_scale += h * dy[t] * C[t];
            if constexpr (Gated) y[t] += w.scaled(C[t], C_scale) * h;
          }
          lane_sums.put(1, terms);
          SF_UNROLL
          for (int t = kSteps - 1; t >= 0; --t) {
            const float dh =
                scan_step_backward(carry, before[t], decay[t], rate, w.scaled(B[t], B_scale),
                                   w.scaled(C[t], C_scale), delta[t], dy[t], dx[t], ddelta[t], dA);
            terms[t] = w.scaled(dh * x[t], B_scale), dB_scale += dh * x[t] * B[t];
          }
          lane_sums.put(0, terms);
          w.held(n, kCarry) = carry, w.held(n, kdA) += dA;
          if constexpr (Scaled) w.held(n, kdBScale) += dB_scale, w.held(n, kdCScale) += dC_scale;
          row[w.lane] = lane_sums.total();
        });
        __syncthreads();
        SF_KEEP_ROLLED
        for (int half = 0; half < 2; ++half)
          write_group(w, out.by_step, half, half * w.states + first, w.states - first);
      }

      w.read(x, jobs.inputs.u);
      float dD_of_chunk = 0.f, dbias_of_chunk = 0.f;
      SF_EACH_STEP(t) {
        ddelta[t] = (ddelta[t] * kLn2 + dx[t] * x[t]) * slopes[t][w.lane];
        dx[t] = dx[t] * delta[t] + dy[t] * D;
        dD_of_chunk += dy[t] * x[t], dbias_of_chunk += ddelta[t];
      }
      dD += dD_of_chunk, dbias += dbias_of_chunk;
      w.write(out.du, dx, jobs.summed && w.k > 0);
      if constexpr (Gated) {
        w.read(x, jobs.inputs.z), w.read(dy, tensors.dy);
        SF_EACH_STEP(t) y[t] *= dy[t] * silu_from(x[t], sigmoid(x[t])).slope;
        w.write(out.dz, y);
      }
      if (w.rank == 0) w.write(out.ddelta, ddelta);
      else reverse_projection(w, out.by_step, lane_sums, ddelta);
    }

    if (w.real) {
      float* const sums = &element(out.by_channel, w.b, w.slot, w.span, w.channel);
      sums[0] = dD, sums[1] = dbias;
      for (int r = 0; r < w.rank; ++r) sums[2 + r] = w.weight(r, true);
    }
    for (int n = 0; n < w.states; ++n) {
      const auto sum = [&](int which) -> float& {
        return element(out.by_state, w.b, w.slot, w.span, which, w.channel, n);
      };
      element(tensors.carries, w.b, w.slot, w.span, w.channel, n) = w.held(n, kCarry);
      sum(0) = w.held(n, kdA);
      if constexpr (Scaled) sum(1) = w.held(n, kdBScale), sum(2) = w.held(n, kdCScale);
    }
  }
}

}  // namespace

void scan_reverse(Stream stream, const ScanJobs& jobs, const View& scratch, const View& dy,
                  const View& checkpoints, const View& carries, const ScanResults& results) {
  const auto kernel =
      is_scaled(jobs)
          ? (jobs.inputs.z ? reverse_kernel<true, true> : reverse_kernel<true, false>)
          : (jobs.inputs.z ? reverse_kernel<false, true> : reverse_kernel<false, false>);
  launch(stream, kernel, scan_grid(jobs, scratch, kReverseRows), jobs,
         ReverseTensors{scratch, dy, checkpoints, carries, results});
}

}  // namespace scanfuse

// The scan's sweep back in time. See scan.cuh.
//
// A segment is first run forward from its saved state, for a checkpoint at each chunk. Then each
// state is run through a chunk again, with its history in registers, and back. The warp sums dB and
// dC over its channels in shared memory, in a fixed order.
#include <array>

#include "cuda/scan/scan.cuh"

namespace scanfuse {
namespace {

constexpr int kBackwardWarps = 8;  // per multiprocessor

struct Reversal {
  View summaries, saved, dlast, dinitial, by_channel;
  i64 part;  // the bytes from one part of by_step to the next
};

// Each thread brings two values per step, and thread i gets the sum of all the threads' i-th.
struct LaneSums {
  alignas(16) float rows[kLanes][2 * kSteps + 4];

  SF_DEVICE void put(int half, const Steps& values) {
    store_row(rows[threadIdx.x] + half * kSteps, values);
  }

  SF_DEVICE float total() const {
    __syncwarp();
    float sums[4];
    SF_UNROLL
    for (int i = 0; i < kLanes; ++i)
      sums[i % 4] = i < 4 ? rows[i][threadIdx.x] : sums[i % 4] + rows[i][threadIdx.x];
    __syncwarp();
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
};

template <Form F, bool Gated>
struct Reverser : ScanWorker<F, true> {
  using Worker = ScanWorker<F, true>;
  using Worker::chunk, Worker::held, Worker::in, Worker::lane, Worker::scale, Worker::scaled,
      Worker::scan;

  const Reversal& out;
  LaneSums& lane_sums;
  float* const checkpoints;  // this thread's, as (chunks of a segment, N)
  float2* const dweights;    // this thread's, four for each product's ranks
  const float D;
  float dD = 0.f, dbias = 0.f;

  SF_DEVICE Reverser(const Scan& scan, const Reversal& out, Staging& staging, LaneSums& lane_sums,
                     float* shared)
      : Worker(scan, staging, shared),
        out(out),
        lane_sums(lane_sums),
        checkpoints(&element(scan.scratch, blockIdx.x) + lane),
        dweights(reinterpret_cast<float2*>(this->weights + scan.padded_rank * kWeightPitch) + lane),
        D(value_of(in.D, chunk.k, this->channel)) {
    for (int n = 0; n < scan.states; ++n) {
      held(n, kdA) = 0.f;
      if (scaled()) held(n, kdBScale) = held(n, kdCScale) = 0.f;
    }
    for (int i = 0; i < scan.padded_rank / 2; ++i) dweights[i * kLanes] = float2{};
  }

  SF_DEVICE float* checkpoint(int first) const {
    return checkpoints + i64(first % kSegment / kSteps) * scan.states * kLanes;
  }

  SF_DEVICE char* part_start(int column) const {
    return chunk.start(kByStep, column) + this->first_channel / (2 * kLanes) * out.part;
  }

  // Fills the checkpoints of the chunks from `begin` to `last`.
  SF_DEVICE void run_forward(int begin, int last) {
    const auto keep = [&](int n, float h) { checkpoints[n * kLanes] = held(n, kState) = h; };
    if (begin == 0) {
      this->gather(in.initial, 0.f, keep);
    } else {
      const float* const saved = this->place(out.saved, begin / kSegment - 1);
      _Pragma("unroll 8") for (int n = 0; n < scan.states; ++n)
          keep(n, __ldg(saved + n * this->padded_channels()));
    }
    for (int first = begin; first < last; first += kSteps) {
      this->start_chunk(first, first + kSteps);
      auto u = this->channels(kU);
      auto Bs = this->states(kB);
      Steps delta, x;
      this->make_delta(delta);
      u.take(x);
      SF_EACH_STEP(t) x[t] *= delta[t];
      float* kept = checkpoint(first + kSteps);
      this->for_states(Bs, [&](float* own, auto row) {
        Steps B;
        load_row(B, row[0]);
        const float rate = own[kRate], B_scale = scale(own, kBScale);
        float h = own[kState];
        SF_EACH_STEP(t) h = scan_step(h, exp2f(delta[t] * rate), B[t] * B_scale, x[t]);
        *kept = own[kState] = h, kept += kLanes;
      });
    }
  }

  SF_DEVICE void run_back(int first, int next) {
    this->start_chunk(first, next);
    const float* kept = checkpoint(first);
    float next_state = *kept;
    auto us = this->channels(kU), dys = this->channels(kDy);
    auto Bs = this->states(kB), Cs = this->states(kC);
    Steps delta, slope, u, x, dy, y, dz_per_y, dx = {}, ddelta = {};
    this->make_delta(delta, slope);
    us.take(u), dys.take(dy);
    this->mask(dy);
    if (Gated && this->gated()) {
      this->channels(kZ).take(x);
      SF_EACH_STEP(t) {
        const auto gate = silu_from(x[t], sigmoid(x[t]));
        dz_per_y[t] = dy[t] * gate.slope, dy[t] *= gate.value;
      }
    }
    SF_EACH_STEP(t) y[t] = D * u[t], x[t] = u[t] * delta[t];

    const auto reverse = [&](float* own, auto row) {
      Steps B, C, decay, before, terms;
      load_row(B, row[0]), load_row(C, row[kGroup]);
      const float rate = own[kRate], B_scale = scale(own, kBScale), C_scale = scale(own, kCScale);
      float h = next_state, carry = own[kCarry], dA = 0.f, dB_scale = 0.f, dC_scale = 0.f;
      next_state = *(kept += kLanes);
      SF_EACH_STEP(t) {
        before[t] = h, decay[t] = exp2f(delta[t] * rate);
        h = scan_step(h, decay[t], B[t] * B_scale, x[t]);
        terms[t] = h * dy[t] * C_scale, dC_scale += h * dy[t] * C[t];
        if constexpr (Gated) y[t] += C[t] * C_scale * h;
      }
      lane_sums.put(1, terms);
      SF_UNROLL
      for (int t = kSteps - 1; t >= 0; --t) {
        const float dh = scan_step_backward(carry, before[t], decay[t], rate, B[t] * B_scale,
                                            C[t] * C_scale, delta[t], dy[t], dx[t], ddelta[t], dA);
        terms[t] = dh * x[t] * B_scale, dB_scale += dh * x[t] * B[t];
      }
      lane_sums.put(0, terms);
      own[kCarry] = carry, own[kdA] += dA;
      if (scaled()) own[kdBScale] += dB_scale, own[kdCScale] += dC_scale;
      row[lane / kSteps * kGroup][lane % kSteps] = lane_sums.total();
    };
    this->for_states(Bs, Cs, reverse, [&](int first_state) {
      __syncwarp();
      const int n = first_state + lane % kGroup;
      if (n >= scan.states) return;
      Steps sums;
      load_row(sums, chunk.tile[lane]);
      chunk.add(kByStep, part_start(scan.rank + lane / kGroup * scan.states + n), sums);
    });

    if constexpr (F == kGeneral) this->channels(kU).take(u);  // kept until now, it would spill
    float dD_of_chunk = 0.f, dbias_of_chunk = 0.f;
    SF_EACH_STEP(t) {
      ddelta[t] = (ddelta[t] * kLn2 + dx[t] * u[t]) * slope[t];
      dx[t] = dx[t] * delta[t] + dy[t] * D, dD_of_chunk += dy[t] * u[t];
    }
    this->mask(ddelta);
    SF_EACH_STEP(t) dbias_of_chunk += ddelta[t];
    dD += dD_of_chunk, dbias += dbias_of_chunk;
    this->deliver(dx);
    if (Gated && this->gated()) {
      SF_EACH_STEP(t) y[t] *= dz_per_y[t];
      chunk.write(kdZ, this->first_channel, y);
    }
    if (!this->low_rank()) chunk.write(kdDelta, this->first_channel, ddelta);
    else reverse_projection(ddelta);
  }

  // The gradients of r and of the weights that make Δ from it.
  SF_DEVICE void reverse_projection(const Steps& draw) {
    const int g = lane / 4, q = lane % 4;
    __syncwarp();
    store_row(chunk.tile[lane], draw);
    __syncwarp();
    Split by_channel[4][4], by_step[2][8];  // channels g + 8i; steps 2g + i
    SF_UNROLL
    for (int i = 0; i < 4; ++i) split_four(by_channel[i], &chunk.tile[g + 8 * i][4 * q]);
    SF_UNROLL
    for (int d = 0; d < 8; ++d) {
      const float2 two = *reinterpret_cast<float2*>(&chunk.tile[d / 4 * 16 + 4 * q + d % 4][2 * g]);
      by_step[0][d] = two.x, by_step[1][d] = two.y;
    }
    const float* ranks[4];
    SF_UNROLL
    for (int i = 0; i < 4; ++i) ranks[i] = this->ranks_at(4 * q + i, g);
    float* dr[2];
    SF_UNROLL
    for (int i = 0; i < 2; ++i)
      dr[i] = reinterpret_cast<float*>(
          chunk.at(kByStep, part_start(2 * q), chunk.staging.positions[2 * g + i]));

    SF_KEEP_ROLLED
    for (int first = 0; first < scan.rank; first += kRanks) {
      Split low[4], weight[8];
      SF_UNROLL
      for (int i = 0; i < 4; ++i) low[i] = first + g < scan.rank ? __ldg(ranks[i] + first) : 0.f;
      const float* const weights = this->weights + (first + g) * kWeightPitch + 4 * q;
      split_four(weight, weights), split_four(weight + 4, weights + 16);
      float dweight[4][2] = {}, dlow[2][2] = {};
      add_product(dweight, by_channel, low), add_product(dlow, by_step, weight);
      SF_UNROLL
      for (int i = 0; i < 4; ++i) {
        float2& sum = dweights[(first / 2 + i) * kLanes];
        sum = float2{sum.x + dweight[i][0], sum.y + dweight[i][1]};
      }
      SF_UNROLL
      for (int e = 0; e < 2; ++e)
        if (first + 2 * q + e < scan.rank)
          for (int i = 0; i < 2; ++i)
            add_atomically(reinterpret_cast<char*>(dr[i] + first + e), dlow[i][e]);
    }
  }

  SF_DEVICE void write_sums() const {
    const auto row = [&](int channel) {
      return &element(out.by_channel, this->group, 0, chunk.k, channel);
    };
    for (int i = 0; i < scan.padded_rank / 2; ++i) {
      const int channel = this->first_channel + lane / 4 + i % 4 * 8, r = i / 4 * 8 + lane % 4 * 2;
      const float2 sum = dweights[i * kLanes];
      if (channel < scan.channels && r < scan.rank) row(channel)[r] = sum.x;
      if (channel < scan.channels && r + 1 < scan.rank) row(channel)[r + 1] = sum.y;
    }
    if (!this->real) return;
    float* const sums = row(this->channel) + scan.rank + 2;
    sums[-2] = dbias, sums[-1] = dD;
    for (int n = 0; n < scan.states; ++n) {
      sums[n] = held(n, kdA);
      if (scaled())
        sums[scan.states + n] = held(n, kdBScale), sums[2 * scan.states + n] = held(n, kdCScale);
    }
  }
};

template <Form F, bool Gated>
__global__ void __launch_bounds__(kLanes, kBackwardWarps)
    scan_reverse_kernel(SF_PARAMETER Scan scan, SF_PARAMETER Reversal out) {
  __shared__ Staging staging;
  __shared__ LaneSums lane_sums;
  SF_DYNAMIC_SHARED(shared);
  Reverser<F, Gated> w(scan, out, staging, lane_sums, shared);
  while (w.next_job()) {
    w.enter(kCarry, out.dlast, out.summaries);
    for (int last = (w.end - 1) / kSteps * kSteps; last >= w.begin;) {
      const int begin = last / kSegment * kSegment;
      w.run_forward(begin, last);
      for (; last >= begin; last -= kSteps)
        w.run_back(last, last > begin ? last - kSteps : begin - kSegment);
    }
    if (out.dinitial && w.span == 0 && w.real)
      with_data(out.dinitial, [&](auto* data) {
        SF_KEEP_ROLLED
        for (int n = 0; n < scan.states; ++n)
          data[offset_of(out.dinitial, w.chunk.b, w.chunk.k, w.channel, n)] = w.held(n, kCarry);
      });
  }
  w.write_sums();
}

}  // namespace

void scan_reverse(Stream stream, const View& scratch, const ScanJobs& jobs, const View& summaries,
                  const View& saved, const View& dy, const View& dlast, const ScanMaps& du,
                  const ScanGradients& gradients) {
  const Scan scan(jobs, scratch, true, du, dy, gradients);
  const std::array kernels{
      scan_reverse_kernel<kMap, false>, scan_reverse_kernel<kFewStates, false>,
      jobs.inputs.z ? scan_reverse_kernel<kSequence, true> : scan_reverse_kernel<kSequence, false>,
      scan_reverse_kernel<kGeneral, true>};
  const i64 part = gradients.by_step.stride[0] * i64(sizeof(float));
  launch(stream, kernels[scan.form], scan.grid(), scan,
         Reversal{summaries, saved, dlast, gradients.initial, gradients.by_channel, part});
}

}  // namespace scanfuse

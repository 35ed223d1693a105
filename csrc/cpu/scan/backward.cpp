// The scan's backward pass; scan.h says how the work is divided.
//
// Chunks go last to first. Each is run forward again from its saved state, keeping its states and
// decays in cache, and then backward. dB and dC are summed lane by lane over a worker's channels,
// and across the lanes once per chunk. Every sum has a fixed order.
#include "cpu/scan/scan.h"

namespace scanfuse {
namespace {

constexpr int kStateBlock = kLanes >= 8 || kRegisters == 32 ? 4 : 2;
constexpr i64 kSegment = 32;  // chunks between meetings of the workers that share a sequence

struct Gradients {
  const View &dy, &dlast;
  const ScanTensors& out;
  std::vector<PackedMatrix> dt_weights;  // (channels, rank) per direction
};

// One worker's share of the gradients that are sums over channels, for one chunk.
struct ChunkSums {
  Scratch dr, dBC;  // dBC: two rows, each (steps, states) without padding

  ChunkSums(const ScanPlan& plan, i64 steps)
      : dr(steps, plan.rank), dBC(2, steps * plan.states + kLanes) {
    dr.clear(), dBC.clear();
  }
};

class Backward : ScanWorker {
 public:
  Backward(const ScanPlan& plan, const Gradients& grads, const ScanParameters& dparameters,
           i64 chunks_held)
      : ScanWorker(plan),
        grads(grads),
        dparameters(dparameters),
        carry(plan.states, plan.channels),
        initial(plan.states, plan.channels),
        x(steps, kStrip),
        slope(steps, kStrip),
        dy(steps, kStrip),
        dx(steps, kStrip),
        ddelta(steps, kStrip),
        history(steps, 2 * kStateBlock * kLanes),
        lane_sums(Scratch::zeros(2, padded(steps * plan.states) * kLanes)) {
    for (i64 i = 0; i < chunks_held; ++i) sums.emplace_back(plan, steps);
  }

  // What the span adds to the gradient of the state before it: C·dy, decayed back to there.
  void summarise(ScanPlan::Task task, i64 pass, Tile summaries) {
    start(task, pass);
    const Range chunks = plan.chunks_of(span);
    for (i64 chunk = chunks.first; span > 0 && chunk < chunks.end(); ++chunk) {
      const Rows rows = read_chunk(chunk);
      for (i64 c = own.first; c < own.end(); c += kStrip)
        summarise_strip(chunk, rows, block(c, kStrip, own.end()),
                        summary(summaries, span).from(0, c - own.first));
    }
  }

  void begin_pass(ScanPlan::Task task, i64 pass, Tile summaries = {}) {
    start(task, pass);
    read_state(grads.dlast, carry);
    for (i64 later = plan.spans - 1; later > span; --later) fold(carry, summary(summaries, later));
    read_state(plan.in.initial, initial);
  }

  void end_pass() const {
    if (span == 0) write_state(grads.out.initial, carry);
  }

  void run_chunk(i64 chunk) {
    const Rows rows = read_chunk(chunk);
    ChunkSums& sum = sums_of(chunk);
    sum.dr.clear();
    for (i64 c = own.first; c < own.end(); c += kStrip)
      run_strip(chunk, rows, block(c, kStrip, own.end()), sum.dr);
    for_vectors(2, rows.count * plan.states, [&](i64 which, i64 i) {
      float* vectors = lane_sums[which] + i * kLanes;
      store(sum.dBC[which] + i, sum_rows([&](int j) { return load(vectors + j * kLanes); }));
      SF_UNROLL
      for (int j = 0; j < kLanes; ++j) store(vectors + j * kLanes, Vec{});
    });
  }

  ChunkSums& sums_of(i64 chunk) { return sums[chunk % sums.size()]; }

  void write_sums(i64 chunk) {
    ChunkRows finder;
    const Rows rows = finder.find(plan, b, k, chunk);
    const ChunkSums& sum = sums_of(chunk);
    if (plan.in.dt_weight) write(of(grads.out.delta), rows, {0, plan.rank}, sum.dr);
    if (grads.out.B) write(of(grads.out.B), rows, {0, plan.states}, {sum.dBC[0], plan.states});
    if (grads.out.C) write(of(grads.out.C), rows, {0, plan.states}, {sum.dBC[1], plan.states});
  }

 private:
  using Field = ScanParameters::Field;

  void summarise_strip(i64 chunk, Rows rows, Range strip, Tile total) {
    read_strip(rows, strip);
    read(of(grads.dy), rows, strip, dy);
    look_ahead(rows, strip, chunk + 1, {&grads.dy}, ceil_div(strip.count, kLanes) * plan.states);
    const Tile time = delta, dy = this->dy, Cs = C, rates = parameter(Field::A, strip.first),
               scales = parameter(Field::C_scale, strip.first);
    for (i64 c = 0; c < strip.count; c += kLanes) {
      const Vec before = load(total[plan.states] + c);
      Vec within{};
      for (i64 t = 0; t < rows.count; ++t) {
        within += plan.softplus ? softplus(load(time[t] + c)) : load(time[t] + c);
        store(time[t] + c, before + within);
        if (plan.in.z) store(dy[t] + c, load(dy[t] + c) * silu(load(z[t] + c)));
      }
      store(total[plan.states] + c, before + within);
      for (i64 n = 0; n < plan.states; ++n) {
        ahead.request();
        const Vec rate = load(rates[n] + c);
        Vec sum{};
        for (i64 t = 0; t < rows.count; ++t)
          sum += exp2(rate * load(time[t] + c)) * (Cs[t][n] * load(dy[t] + c));
        add_to(total[n] + c, plan.scaled ? sum * load(scales[n] + c) : sum);
      }
    }
  }

  void run_strip(i64 chunk, Rows rows, Range strip, Tile dr) {
    const i64 count = rows.count;
    read_strip(rows, strip);
    read(of(grads.dy), rows, strip, dy);
    look_ahead(rows, strip, chunk - 1,
               {&grads.dy, &grads.out.u, &grads.out.z,
                plan.in.dt_weight ? &grads.out.z : &grads.out.delta},
               count * ceil_div(strip.count, kLanes) * ceil_div(plan.states, kStateBlock));
    const Tile u = this->u, delta = this->delta, y = this->y, z = this->z, x = this->x,
               slope = this->slope, dy = this->dy, dx = this->dx, ddelta = this->ddelta;
    const float* D = parameter(Field::D, strip.first).data;
    const bool gated = bool(plan.in.z), with_softplus = plan.softplus;

    for_vectors(count, strip.count, [&](i64 t, i64 c) {
      const Vec raw = load(delta[t] + c);
      const WithSlope step = with_softplus ? softplus_with_slope(raw) : WithSlope{raw, splat(1.f)};
      store(delta[t] + c, step.value);
      store(slope[t] + c, step.slope);
      store(x[t] + c, step.value * load(u[t] + c));
      store(dx[t] + c, Vec{});
      store(ddelta[t] + c, Vec{});
    });
    if (gated)  // z becomes the factor that turns the ungated y into dz
      for_vectors(count, strip.count, [&](i64 t, i64 c) {
        const WithSlope gate = silu_with_slope(load(z[t] + c));
        store(z[t] + c, load(dy[t] + c) * gate.slope);
        store(dy[t] + c, load(dy[t] + c) * gate.value);
        store(y[t] + c, load(D + c) * load(u[t] + c));
      });

    const Tile from = chunk > 0 ? plan.saved_state(b, k, chunk).from(0, strip.first)
                                : initial.from(0, strip.first - own.first);
    for_state_blocks<kStateBlock>(0, plan.states, [&](auto size, i64 n) {
      for (i64 c = 0; c < strip.count; c += kLanes) {
        if (plan.scaled) recur<size(), true>(count, strip.first, c, n, from.from(n, c));
        else recur<size(), false>(count, strip.first, c, n, from.from(n, c));
      }
    });

    for (i64 c = 0; c < strip.count; c += kLanes) {
      Vec dD{}, dbias{};
      for (i64 t = 0; t < count; ++t) {
        const Vec input = load(u[t] + c), dxt = load(dx[t] + c), dyt = load(dy[t] + c);
        const Vec draw = (load(ddelta[t] + c) * kLn2 + dxt * input) * load(slope[t] + c);
        store(ddelta[t] + c, draw);
        store(dx[t] + c, dxt * load(delta[t] + c) + dyt * load(D + c));
        dD += dyt * input;
        dbias += draw;
      }
      add_to(dparameters.at(k, Field::D, strip.first + c).data, dD);
      add_to(dparameters.at(k, Field::dt_bias, strip.first + c).data, dbias);
    }
    write(of(grads.out.u), rows, strip, dx, first_pass ? Write::set : Write::add);
    if (gated) {
      for_vectors(count, strip.count,
                  [&](i64 t, i64 c) { store(z[t] + c, load(z[t] + c) * load(y[t] + c)); });
      write(of(grads.out.z), rows, strip, z);
    }
    if (plan.in.dt_weight) {
      const Tile dweight = dparameters.at(k, Field::dt_weight, strip.first);
      for (i64 first = 0; first < plan.rank; first += steps) {  // summed apart first, for accuracy
        const i64 height = std::min(steps, plan.rank - first);
        gemm(x, Left::transposed(r.from(0, first)), ddelta, height, count, strip.count);
        for_vectors(height, strip.count,
                    [&](i64 i, i64 c) { add_to(dweight[first + i] + c, load(x[i] + c)); });
      }
      gemm(dr, ddelta, grads.dt_weights[k].from(strip.first), count, strip.count, plan.rank, dr);
    } else {
      write(of(grads.out.delta), rows, strip, ddelta);
    }
  }

  // Both sweeps for states [n, n + Size) of one vector of channels.
  template <int Size, bool Scaled>
  __attribute__((noinline)) void recur(i64 count, i64 strip, i64 c, i64 n, Tile from) {
    const auto rows_of = [&](const ScanParameters& p, Field field) {
      return p.at(k, field, strip + c).from(n);
    };
    const Tile A = rows_of(plan.parameters, Field::A),
               B_scale = rows_of(plan.parameters, Field::B_scale),
               C_scale = rows_of(plan.parameters, Field::C_scale);
    const Tile kept = carry.from(n, strip + c - own.first), Bs = B.from(0, n), Cs = C.from(0, n);
    const Tile dB{lane_sums[0] + n * kLanes, plan.states * kLanes},
        dC{lane_sums[1] + n * kLanes, dB.pitch};
    const Tile past{history.data, 2 * Size * kLanes};
    const float *deltas = delta.data + c, *xs = x.data + c, *dys = dy.data + c;
    float *ys = y.data + c, *dxs = dx.data + c, *ddeltas = ddelta.data + c;
    const bool gated = bool(plan.in.z);
    const auto scale = [](Vec v, Tile by, int j) { return Scaled ? v * load(by[j]) : v; };

    Vec rate[Size], h[Size], dB_scale[Size] = {}, dC_scale[Size] = {};
    SF_UNROLL
    for (int j = 0; j < Size; ++j) h[j] = load(from[j]), rate[j] = load(A[j]);
    for (i64 t = 0; t < count; ++t) {
      ahead.request();
      const Vec step = load(deltas + t * kStrip), xt = load(xs + t * kStrip),
                dyt = load(dys + t * kStrip);
      SF_UNROLL
      for (int j = 0; j < Size; ++j) {
        const Vec decay = exp2(step * rate[j]);
        store(past[t] + 2 * j * kLanes, h[j]);
        store(past[t] + (2 * j + 1) * kLanes, decay);
        h[j] = scan_step(h[j], decay, scale(splat(Bs[t][j]), B_scale, j), xt);
        add_to(dC[t] + j * kLanes, scale(dyt, C_scale, j) * h[j]);
        if constexpr (Scaled) dC_scale[j] += dyt * h[j] * Cs[t][j];
      }
      if (gated) {
        Vec sum = load(ys + t * kStrip);
        SF_UNROLL
        for (int j = 0; j < Size; ++j) sum += scale(splat(Cs[t][j]), C_scale, j) * h[j];
        store(ys + t * kStrip, sum);
      }
    }

    Vec later[Size], dA[Size] = {};
    SF_UNROLL
    for (int j = 0; j < Size; ++j) later[j] = load(kept[j]);
    for (i64 t = count - 1; t >= 0; --t) {
      const Vec step = load(deltas + t * kStrip), xt = load(xs + t * kStrip),
                dyt = load(dys + t * kStrip);
      Vec dxt = load(dxs + t * kStrip), dstep = load(ddeltas + t * kStrip);
      SF_UNROLL
      for (int j = 0; j < Size; ++j) {
        const Vec dh = scan_step_backward(
            later[j], load(past[t] + 2 * j * kLanes), load(past[t] + (2 * j + 1) * kLanes), rate[j],
            scale(splat(Bs[t][j]), B_scale, j), scale(splat(Cs[t][j]), C_scale, j), step, dyt, dxt,
            dstep, dA[j]);
        add_to(dB[t] + j * kLanes, scale(xt, B_scale, j) * dh);
        if constexpr (Scaled) dB_scale[j] += xt * dh * Bs[t][j];
      }
      store(dxs + t * kStrip, dxt);
      store(ddeltas + t * kStrip, dstep);
    }
    SF_UNROLL
    for (int j = 0; j < Size; ++j) {
      store(kept[j], later[j]);
      add_to(rows_of(dparameters, Field::A)[j], dA[j]);
      if constexpr (Scaled) {
        add_to(rows_of(dparameters, Field::B_scale)[j], dB_scale[j]);
        add_to(rows_of(dparameters, Field::C_scale)[j], dC_scale[j]);
      }
    }
  }

  const Gradients& grads;
  const ScanParameters& dparameters;
  Scratch carry, initial, x, slope, dy, dx, ddelta, history, lane_sums;
  std::vector<ChunkSums> sums;
};

// Each worker has all the channels of its sequences, and so needs no other.
void run_whole_sequences(const ScanPlan& plan, const Gradients& grads,
                         std::vector<ScanParameters>& dparameters) {
  const Slots slots(plan.jobs, plan.grain(3));
  dparameters.resize(slots.count);
  slots.share_out([&](i64 slot, i64 begin, i64 end) {
    dparameters[slot] = ScanParameters(grads.out);
    Backward worker(plan, grads, dparameters[slot], 1);
    for (i64 job = begin; job < end; ++job)
      for (i64 pass = 0; pass < plan.passes; ++pass) {
        worker.begin_pass({job, 0, 0}, pass);
        for (i64 chunk = plan.chunks - 1; chunk >= 0; --chunk)
          worker.run_chunk(chunk), worker.write_sums(chunk);
        worker.end_pass();
      }
  });
}

// A team of workers shares a span's channels, and adds up its sums after each segment of it.
void run_shared_sequences(const ScanPlan& plan, const Gradients& grads,
                          std::vector<ScanParameters>& dparameters) {
  const i64 teams = plan.jobs * plan.spans, longest = ceil_div(plan.chunks, plan.spans);
  std::vector<Backward> workers;
  for (i64 team = 0; team < teams; ++team) dparameters.emplace_back(grads.out);
  for (i64 task = 0; task < plan.tasks(); ++task)
    workers.emplace_back(plan, grads, dparameters[task / plan.parts], std::min(kSegment, longest));
  const auto each = [](i64 count, auto body) {
    parallel_for(count, 1, [&](i64 begin, i64 end) {
      for (i64 i = begin; i < end; ++i) body(i);
    });
  };
  for (i64 pass = 0; pass < plan.passes; ++pass) {
    const Scratch summaries = plan.new_summaries();
    if (plan.spans > 1)
      each(plan.tasks(), [&](i64 i) { workers[i].summarise(plan.task(i), pass, summaries); });
    for (i64 done = 0; done < longest; done += kSegment) {
      const i64 count = std::min(kSegment, longest - done);
      const auto chunk_of = [&](i64 team, i64 step) {  // or -1 past the span's first
        const Range chunks = plan.chunks_of(team % plan.spans);
        return done + step < chunks.count ? chunks.end() - 1 - done - step : -1;
      };
      each(plan.tasks(), [&](i64 i) {
        if (done == 0) workers[i].begin_pass(plan.task(i), pass, summaries);
        for (i64 step = 0; step < count; ++step)
          if (const i64 chunk = chunk_of(i / plan.parts, step); chunk >= 0)
            workers[i].run_chunk(chunk);
        if (done + count == longest) workers[i].end_pass();
      });
      each(teams * count, [&](i64 i) {
        Backward* team = &workers[i / count * plan.parts];
        const i64 chunk = chunk_of(i / count, i % count);
        if (chunk < 0) return;
        for (i64 part = 1; part < plan.parts; ++part) {
          team->sums_of(chunk).dr += team[part].sums_of(chunk).dr;
          team->sums_of(chunk).dBC += team[part].sums_of(chunk).dBC;
        }
        team->write_sums(chunk);
      });
    }
  }
}

}  // namespace

void scan_backward(const ScanTensors& inputs, const Walk& walk, bool softplus, const View& saved,
                   const View& dy, const View& dlast, const ScanTensors& out) {
  for (const View* gradient : {&out.u, &out.delta, &out.z}) advise_huge_pages(*gradient);
  const ScanPlan plan(inputs, walk, softplus, saved, [](i64) { return 1.3; });
  Gradients grads{dy, dlast, out, {}};
  if (inputs.dt_weight)
    for (i64 k = 0; k < plan.directions; ++k) grads.dt_weights.emplace_back(inputs.dt_weight[k]);
  std::vector<ScanParameters> dparameters;
  (plan.tasks() == plan.jobs ? run_whole_sequences : run_shared_sequences)(plan, grads,
                                                                           dparameters);
  for (std::size_t i = 1; i < dparameters.size(); ++i)
    dparameters[0].values += dparameters[i].values;
  dparameters[0].write_tensors();
}

}  // namespace scanfuse

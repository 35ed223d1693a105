// What the scan's forward and backward kernels share.
//
// Channels lie on the lanes and time is walked in order. A worker owns some channels of one
// sequence. It gathers a chunk of steps into tiles, a strip of channels at a time, makes Δ there,
// and runs the recurrence with a block of states in registers and B and C broadcast.
//
// Where threads outnumber those shares, time is cut into spans too. The recurrence is linear, so a
// span is summed up by what it adds to a state of zero, and by its ΣΔ.
#pragma once

#include "cpu/core/activations.h"
#include "cpu/core/gemm.h"
#include "cpu/kernels.h"

namespace scanfuse {

constexpr i64 kStrip = 64;
constexpr i64 kShortestSpan = 4;  // chunks

// Per direction, a matrix with a column per channel: the parameters, or their gradients.
class ScanParameters {
 public:
  ScanParameters() = default;
  explicit ScanParameters(const ScanTensors& like) {
    const View* views[] = {&like.A,         &like.B_scale, &like.C_scale,
                           &like.dt_weight, &like.dt_bias, &like.D};
    const bool scaled = like.B_scale || like.C_scale;
    const i64 states = like.A.shape[2];
    const i64 rows[] = {
        states, scaled ? states : 0, scaled ? states : 0, like.dt_weight.shape[2], 1, 1};
    for (int i = 0; i < kFields; ++i)
      views_[i] = *views[i], first_row_[i + 1] = first_row_[i] + rows[i];
    values = Scratch::zeros(like.A.shape[0] * first_row_[kFields], like.A.shape[1]);
  }

  enum Field { A, B_scale, C_scale, dt_weight, dt_bias, D, kFields };

  Tile at(i64 k, Field field, i64 channel = 0) const {
    return values.from(k * first_row_[kFields] + first_row_[field], channel);
  }

  void read_tensors() {
    for_fields([&](const View& view, Tile tile, Field field, i64 rows) {
      if (view) read(view, all_rows(view), all_columns(view), tile);
      else if (field == B_scale || field == C_scale) std::fill_n(tile.data, rows * tile.pitch, 1.f);
      if (field == A)
        for_vectors(rows, tile.pitch,
                    [&](i64 n, i64 c) { store(tile[n] + c, load(tile[n] + c) * kLog2E); });
    });
  }

  void write_tensors() const {
    for_fields([](const View& view, Tile tile, Field, i64) { write_all(view, tile); });
  }

  Scratch values;

 private:
  template <class Body>
  void for_fields(Body body) const {
    for (i64 k = 0; k < views_[A].shape[0]; ++k)
      for (int i = 0; i < kFields; ++i)
        body(transposed(views_[i][k]), at(k, Field(i)), Field(i),
             first_row_[i + 1] - first_row_[i]);
  }

  View views_[kFields];
  i64 first_row_[kFields + 1] = {};
};

struct ScanPlan {
  const ScanTensors& in;
  const Walk& walk;
  const bool softplus;
  const View& saved;
  const i64 batch, directions, length, channels, states, rank, chunks;
  const bool summed;  // whether the directions share u and y
  const bool scaled;
  const i64 passes;  // directions that must run one after another, as they add to the same rows
  const i64 jobs;    // sets of passes that are independent
  i64 parts = 1;     // shares into which the threads cut the channels
  i64 spans = 1;     // and time
  ScanParameters parameters;

  // `penalty` gives the factor by which the work grows with spans of that many chunks.
  ScanPlan(const ScanTensors& in, const Walk& walk, bool softplus, const View& saved,
           const std::function<double(i64)>& penalty)
      : in(in),
        walk(walk),
        softplus(softplus),
        saved(saved),
        batch(in.u.shape[0]),
        directions(in.A.shape[0]),
        length(in.u.shape[2]),
        channels(in.u.shape[3]),
        states(in.A.shape[2]),
        rank(in.dt_weight.shape[2]),
        chunks(ceil_div(length, kScanChunk)),
        summed(in.u.shape[1] < directions),
        scaled(in.B_scale || in.C_scale),
        passes(summed ? directions : 1),
        jobs(batch * directions / passes),
        parameters(in) {
    parameters.read_tensors();
    // Each share gathers B and C for itself, which costs about half a vector's work.
    const i64 vectors = ceil_div(channels, kLanes), pieces = vectors * std::max<i64>(chunks, 1),
              threads = std::min(thread_count(), ceil_div(jobs * pieces, grain(pieces)));
    const auto time = [&](i64 shares, i64 cuts) {
      return ceil_div(jobs * shares * cuts, threads) * (2 * ceil_div(vectors, shares) + 1) *
             (cuts == 1 ? 1 : penalty(chunks / cuts) / cuts);
    };
    for (const bool with_spans : {false, true})
      for (i64 shares = 1; shares <= std::min(vectors, threads); ++shares) {
        const i64 cuts =
            with_spans ? std::min(threads / (jobs * shares), chunks / kShortestSpan) : 1;
        if (cuts > 0 && time(shares, cuts) < 0.95 * time(parts, spans))
          parts = shares, spans = cuts;
      }
  }

  struct Task {
    i64 job, span, part;
  };
  i64 tasks() const { return jobs * spans * parts; }
  Task task(i64 i) const { return {i / parts / spans, i / parts % spans, i % parts}; }

  Range chunks_of(i64 span) const {
    const i64 first = chunks * span / spans;
    return {first, chunks * (span + 1) / spans - first};
  }

  // For each job and span, a row per state and then one for ΣΔ.
  Scratch new_summaries() const {
    return Scratch::zeros(spans > 1 ? jobs * spans * (states + 1) : 0, channels);
  }

  // The fewest tasks worth a thread, where a job is cut into `shares` tasks.
  i64 grain(i64 shares) const {
    return grain_for(passes * length * padded(channels) * (10 * states + rank + 30) / shares);
  }

  Range share(i64 part) const {
    const i64 vectors = ceil_div(channels, kLanes), first = vectors * part / parts * kLanes;
    return {first, std::min(channels, vectors * (part + 1) / parts * kLanes) - first};
  }

  // The (states, channels) at the start of a chunk, for every chunk but the first.
  Tile saved_state(i64 b, i64 k, i64 chunk) const {
    return Tile{saved.as<float>(), round_up(channels, kScanRowAlign)}.from(
        ((b * directions + k) * (chunks - 1) + chunk - 1) * states);
  }
};

// The positions of one chunk of a walk.
class ChunkRows {
 public:
  Rows find(const ScanPlan& plan, i64 b, i64 k, i64 chunk) {
    const Range steps = block(chunk * kScanChunk, kScanChunk, plan.length);
    const Walk& walk = plan.walk;
    if (!walk.order && (walk.width == 0 || k == 0)) return steps;
    const i64 stride = walk.order ? 0 : (k % 2 ? walk.width : 1) * (k >= 2 ? -1 : 1);
    for (i64 t = 0, position = -1; t < steps.count; ++t) {
      position += stride;  // spares a division until the walk leaves the map
      if (t == 0 || stride == 0 || position < 0 || position >= plan.length)
        position = walk.position(b, k, steps.first + t, plan.length);
      positions_[t] = position;
    }
    return Rows::listed(positions_, steps.count);
  }

 private:
  i64 positions_[kScanChunk];
};

// Calls body(block size as a constant, first state) for blocks of at most Most states.
template <int Most, class Body>
SF_INLINE void for_state_blocks(i64 first, i64 states, Body body) {
  for (; states - first >= Most; first += Most) body(std::integral_constant<int, Most>{}, first);
  if constexpr (Most > 1) for_state_blocks<Most / 2>(first, states, body);
}

class ScanWorker {
 protected:
  ScanWorker(const ScanPlan& plan)
      : plan(plan),
        steps(std::min(kScanChunk, plan.length)),
        r(steps, plan.rank),
        B(steps, plan.states),
        C(steps, plan.states),
        u(steps, kStrip),
        delta(steps, kStrip),
        y(steps, kStrip),
        z(plan.in.z ? steps : 0, kStrip) {}

  void start(ScanPlan::Task task, i64 pass) {
    job = task.job, span = task.span;
    b = plan.summed ? job : job / plan.directions;
    k = plan.summed ? pass : job % plan.directions;
    own = plan.share(task.part);
    first_pass = pass == 0;
  }

  // This worker's columns.
  Tile summary(Tile summaries, i64 of_span) const {
    return summaries.from((job * plan.spans + of_span) * (plan.states + 1), own.first);
  }

  // Takes a state, or its gradient, through a span.
  void fold(Tile state, Tile summary) const {
    const Tile rates = parameter(ScanParameters::A, own.first);
    for_vectors(plan.states, own.count, [&](i64 n, i64 c) {
      const Vec decay = exp2(load(rates[n] + c) * load(summary[plan.states] + c));
      store(state[n] + c, decay * load(state[n] + c) + load(summary[n] + c));
    });
  }

  View of(const View& tensor) const { return tensor[b][k]; }
  Tile parameter(ScanParameters::Field field, i64 channel) const {
    return plan.parameters.at(k, field, channel);
  }

  // Reads this worker's columns of a (batch, K, channels, states) tensor, or zeros for None.
  void read_state(const View& tensor, Tile state) const {
    if (tensor) read(transposed(of(tensor)), {0, plan.states}, own, state);
    else for_vectors(plan.states, own.count, [&](i64 n, i64 c) { store(state[n] + c, Vec{}); });
  }

  void write_state(const View& tensor, Tile state) const {
    if (tensor) write(transposed(of(tensor)), {0, plan.states}, own, state);
  }

  // Gathers what the channels share.
  Rows read_chunk(i64 chunk) {
    const Rows rows = rows_.find(plan, b, k, chunk);
    if (plan.in.dt_weight) read(of(plan.in.delta), rows, {0, plan.rank}, r);
    read(of(plan.in.B), rows, {0, plan.states}, B);
    read(of(plan.in.C), rows, {0, plan.states}, C);
    return rows;
  }

  // Gathers u, z, and Δ before its softplus.
  void read_strip(Rows rows, Range strip) {
    read(of(plan.in.u), rows, strip, u);
    if (plan.in.z) read(of(plan.in.z), rows, strip, z);
    const float* bias = parameter(ScanParameters::dt_bias, strip.first).data;
    if (plan.in.dt_weight) {
      gemm(delta, r, parameter(ScanParameters::dt_weight, strip.first), rows.count, plan.rank,
           strip.count, repeated(bias));
    } else {
      read(of(plan.in.delta), rows, strip, delta);
      for_vectors(rows.count, strip.count,
                  [&, delta = Tile(delta)](i64 t, i64 c) { add_to(delta[t] + c, load(bias + c)); });
    }
  }

  // Lists what will be touched after this strip: the next one, or the first of `next_chunk`.
  void look_ahead(Rows rows, Range strip, i64 next_chunk, std::initializer_list<const View*> more,
                  i64 turns) {
    ahead.clear();
    if (plan.length * plan.channels < 1 << 16 && plan.jobs == 1) return;
    if (strip.end() < own.end()) {
      strip = block(strip.end(), kStrip, own.end());
    } else {
      if (next_chunk < 0 || next_chunk >= plan.chunks) return;
      strip = block(own.first, kStrip, own.end());
      rows = next_rows_.find(plan, b, k, next_chunk);
      if (plan.in.dt_weight) ahead.add(of(plan.in.delta), rows, {0, plan.rank});
      ahead.add(of(plan.in.B), rows, {0, plan.states});
      ahead.add(of(plan.in.C), rows, {0, plan.states});
    }
    ahead.add(of(plan.in.u), rows, strip);
    ahead.add(of(plan.in.z), rows, strip);
    if (!plan.in.dt_weight) ahead.add(of(plan.in.delta), rows, strip);
    for (const View* tensor : more) ahead.add(of(*tensor), rows, strip);
    ahead.spread_over(turns);
  }

  const ScanPlan& plan;
  const i64 steps;
  i64 job = 0, span = 0, b = 0, k = 0;
  Range own{};
  bool first_pass = true;
  Scratch r, B, C, u, delta, y, z;
  Lookahead ahead;

 private:
  ChunkRows rows_, next_rows_;
};

}  // namespace scanfuse

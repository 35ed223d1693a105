// The launchers that Python calls, from scanfuse.backends.gpu, which give the shapes.
// None allocates or waits.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "common/scan.h"

namespace scanfuse {

using Stream = std::pair<int, std::uintptr_t>;  // a device's index, and a cudaStream_t on it

struct ScanJobs {
  ScanTensors inputs;
  Walk walk;
  bool softplus;
  int first_k, directions, spans, span;
  i64 groups, programs;
  SF_FIELDS(inputs, walk, softplus, first_k, directions, spans, span, groups, programs)
};

struct ScanMaps {
  View even, odd;
  bool summed;
  SF_FIELDS(even, odd, summed)
};

struct ScanGradients {
  View delta, z, initial, by_step, by_channel;
  SF_FIELDS(delta, z, initial, by_step, by_channel)
};

using Columns = std::vector<std::pair<int, View>>;  // tensors, each with its first column

// The floats of global scratch that each program needs.
SF_KERNEL(i64, scan_scratch_size, const ScanJobs& jobs, bool backward);
SF_KERNEL(void, scan_clear, Stream stream, const View& first, const View& second);
SF_KERNEL(void, scan_summarise, Stream stream, const View& scratch, const ScanJobs& jobs,
          const View& dy, const View& summaries, const View& first, const View& second);
SF_KERNEL(void, scan_sweep, Stream stream, const View& scratch, const ScanJobs& jobs,
          const View& summaries, const ScanMaps& y, const View& last, const View& saved);
SF_KERNEL(void, scan_reverse, Stream stream, const View& scratch, const ScanJobs& jobs,
          const View& summaries, const View& saved, const View& dy, const View& dlast,
          const ScanMaps& du, const ScanGradients& gradients);
SF_KERNEL(void, scan_add_up, Stream stream, const View& parts, const Columns& targets);

SF_KERNEL(std::string, load_failure, int device);  // empty if there is none

SF_KERNEL(void, cluster_match, Stream stream, const View& scores, const View& indices,
          const View& norms, const View& x, const View& probes, const View& probe_bias,
          const View& key_weight, const View& key_bias, const View& signs, i64 fold);
SF_KERNEL(void, cluster_gather_parts, Stream stream, const View& parts, const View& x,
          const View& scores, const View& indices, i64 fold);
SF_KERNEL(void, cluster_spread, Stream stream, const View& out, const View& weights,
          const View& scores, const View& indices, i64 fold, bool add);

struct Boxes {
  i64 fold, rows, columns;
  View positions;
  SF_FIELDS(fold, rows, columns, positions)
};

SF_KERNEL(void, box_gather_parts, Stream stream, const View& parts, const View& x,
          const Boxes& boxes);
SF_KERNEL(void, box_spread, Stream stream, const View& out, const View& weights,
          const Boxes& boxes);

SF_KERNEL(void, spectral_product, Stream stream, const View& out, const View& spectrum,
          const View& weight, const View& bias, bool relu, const View& passed, const View& extra,
          float scale);
SF_KERNEL(void, spectral_weight_parts, Stream stream, const View& parts, const View& spectrum,
          const View& passed, i64 width, float scale);
SF_KERNEL(void, hermitian_step, Stream stream, const View& edges);

}  // namespace scanfuse

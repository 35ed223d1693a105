// The launchers that Python calls, from scanfuse.backends.gpu, which give the shapes.
// None allocates or waits.
#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "common/scan.h"

namespace scanfuse {

using Stream = std::pair<int, std::uintptr_t>;  // a device's index, and a cudaStream_t on it

constexpr int kScanChannels = 32;  // per job
constexpr int kSteps = 16;         // that are staged at once, and between checkpoints

struct ScanJobs {
  ScanTensors inputs;
  Walk walk;
  bool softplus, summed;
  i64 first_k, directions, spans, span, programs, total;
  SF_FIELDS(inputs, walk, softplus, summed, first_k, directions, spans, span, programs, total)
};

struct ScanResults {
  View du, ddelta, dz, by_step, by_channel, by_state;
  SF_FIELDS(du, ddelta, dz, by_step, by_channel, by_state)
};

// The floats of global scratch that each program needs.
SF_KERNEL(i64, scan_scratch_size, const ScanJobs& jobs);
SF_KERNEL(void, scan_sweep, Stream stream, const ScanJobs& jobs, const View& scratch,
          const View& starts, const View& ends, const View& elapsed, const View& y);
SF_KERNEL(void, scan_carry, Stream stream, const View& sums, const View& elapsed, const View& A,
          const View& first, bool reverse);
SF_KERNEL(void, scan_checkpoint, Stream stream, const ScanJobs& jobs, const View& scratch,
          const View& dy, const View& starts, const View& checkpoints, const View& carries,
          const View& elapsed);
SF_KERNEL(void, scan_reverse, Stream stream, const ScanJobs& jobs, const View& scratch,
          const View& dy, const View& checkpoints, const View& carries, const ScanResults& results);

SF_KERNEL(std::string, load_failure, int device);  // empty if there is none

SF_KERNEL(void, cluster_match, Stream stream, const View& scores, const View& indices,
          const View& norms, const View& x, const View& probes, const View& probe_bias,
          const View& key_weight, const View& key_bias, const View& signs, i64 fold);
SF_KERNEL(void, cluster_gather_parts, Stream stream, const View& parts, const View& x,
          const View& scores, const View& indices, i64 fold);
SF_KERNEL(void, cluster_spread, Stream stream, const View& out, const View& weights,
          const View& scores, const View& indices, i64 fold, bool add);

SF_KERNEL(void, spectral_product, Stream stream, const View& out, const View& spectrum,
          const View& weight, const View& bias, bool relu, const View& passed, const View& extra,
          float scale);
SF_KERNEL(void, spectral_weight_parts, Stream stream, const View& parts, const View& spectrum,
          const View& passed, i64 width, float scale);
SF_KERNEL(void, hermitian_step, Stream stream, const View& edges);

}  // namespace scanfuse

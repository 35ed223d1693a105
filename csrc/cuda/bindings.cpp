#include "../common/casters.h"
#include "kernels.h"

namespace pybind11::detail {

using scanfuse::i64;

template <>
struct type_caster<scanfuse::ScanJobs>
    : scanfuse::StructCaster<scanfuse::ScanJobs, scanfuse::ScanTensors, scanfuse::Walk, bool, bool,
                             i64, i64, i64, i64, i64, i64> {};

template <>
struct type_caster<scanfuse::ScanResults>
    : scanfuse::StructCaster<scanfuse::ScanResults, View, View, View, View, View, View> {};

}  // namespace pybind11::detail

PYBIND11_MODULE(_cuda, module) {
  using namespace scanfuse;
  learn_tensor_protocol();
  module.attr("SCAN_CHANNELS") = kScanChannels;
  SF_KERNEL(scan_scratch_size);
  SF_KERNEL(scan_sweep);
  SF_KERNEL(scan_carry);
  SF_KERNEL(scan_checkpoint);
  SF_KERNEL(scan_reverse);
  SF_KERNEL(cluster_match);
  SF_KERNEL(cluster_gather_parts);
  SF_KERNEL(cluster_spread);
  SF_KERNEL(spectral_product);
  SF_KERNEL(spectral_weight_parts);
  SF_KERNEL(hermitian_step);
}

#include "../common/casters.h"
#include "kernels.h"

SF_STRUCT(ScanJobs, ScanTensors, Walk, bool, bool, i64, i64, i64, i64, i64, i64);
SF_STRUCT(ScanResults, View, View, View, View, View, View);

PYBIND11_MODULE(_cuda, module) {
  using namespace scanfuse;
  learn_tensor_protocol();
  module.attr("SCAN_CHANNELS") = kScanChannels;
  module.attr("SCAN_STEPS") = kSteps;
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

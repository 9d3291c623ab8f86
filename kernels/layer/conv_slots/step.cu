// The steps for any GPU.
#include "layer/conv_slots/step.cuh"

namespace sennit::layer {

SENNIT_KERNEL(kConvThreads, 8) layer_conv_step_rows_one(SENNIT_PARAMS(ConvSlotParams) p) {
  convolve_step<RowSlot, 1>(p);
}
SENNIT_KERNEL(kConvThreads, 5) layer_conv_step_rows(SENNIT_PARAMS(ConvSlotParams) p) { convolve_step<RowSlot, 4>(p); }
SENNIT_KERNEL(kConvThreads, 4) layer_conv_step_columns_one(SENNIT_PARAMS(ConvSlotParams) p) {
  convolve_step<ColumnSlot<0>, 1>(p);
}
SENNIT_KERNEL(kConvThreads, 4) layer_conv_step_columns(SENNIT_PARAMS(ConvSlotParams) p) {
  convolve_step<ColumnSlot<0>, 4>(p);
}

}  // namespace sennit::layer

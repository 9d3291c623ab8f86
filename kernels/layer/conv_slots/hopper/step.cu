// The steps whose launch overlaps the end of the kernel before them. Letting the next one start early would crowd them.
#include "layer/conv_slots/step.cuh"
#include "primitives/grid.cuh"

namespace sennit::layer {

SENNIT_KERNEL(kConvThreads, 8) layer_conv_overlapped_rows_one(SENNIT_PARAMS(ConvSlotParams) p) {
  wait_for_previous_grid();
  convolve_step<RowSlot, 1>(p);
}
SENNIT_KERNEL(kConvThreads, 5) layer_conv_overlapped_rows(SENNIT_PARAMS(ConvSlotParams) p) {
  wait_for_previous_grid();
  convolve_step<RowSlot, 4>(p);
}
SENNIT_KERNEL(kConvThreads, 4) layer_conv_overlapped_columns_one(SENNIT_PARAMS(ConvSlotParams) p) {
  wait_for_previous_grid();
  convolve_step<ColumnSlot<0>, 1>(p);
}
SENNIT_KERNEL(kConvThreads, 4) layer_conv_overlapped_columns(SENNIT_PARAMS(ConvSlotParams) p) {
  wait_for_previous_grid();
  convolve_step<ColumnSlot<0>, 4>(p);
}
SENNIT_KERNEL(kConvThreads, 4) layer_conv_overlapped_history_one(SENNIT_PARAMS(ConvSlotParams) p) {
  wait_for_previous_grid();
  convolve_step<ColumnSlot<kPast>, 1>(p);
}
SENNIT_KERNEL(kConvThreads, 4) layer_conv_overlapped_window_one(SENNIT_PARAMS(ConvSlotParams) p) {
  wait_for_previous_grid();
  convolve_step<ColumnSlot<kTaps>, 1>(p);
}

}  // namespace sennit::layer

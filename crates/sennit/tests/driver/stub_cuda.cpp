// A libcuda like the one that a CUDA toolkit has for linking: a call returns CUDA_ERROR_STUB_LIBRARY.
extern "C" int cuDriverGetVersion() { return 34; }
extern "C" int cuGetErrorName() { return 34; }
extern "C" int cuGetErrorString() { return 34; }

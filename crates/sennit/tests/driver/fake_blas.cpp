// A libcublasLt that multiplies nothing. A product prints the path of the copy that was asked for it.
#include <dlfcn.h>

#include <cstdio>
#include <cstring>

#define SUCCEEDS(name) \
  extern "C" int name() { return 0; }

SUCCEEDS(cublasLtCreate)
SUCCEEDS(cublasLtMatrixLayoutCreate)
SUCCEEDS(cublasLtMatrixLayoutDestroy)
SUCCEEDS(cublasLtMatmulDescCreate)
SUCCEEDS(cublasLtMatmulDescSetAttribute)
SUCCEEDS(cublasLtMatmulDescDestroy)
SUCCEEDS(cublasLtMatmulPreferenceCreate)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceDestroy)

extern "C" int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void* suggestion,
                                              int* found) {
  std::memset(suggestion, 0, 96);
  *found = 1;
  return 0;
}

extern "C" int cublasLtMatmul() {
  static const char inside = 0;
  Dl_info self;
  dladdr(&inside, &self);
  std::fprintf(stderr, "product by %s\n", self.dli_fname);
  return 0;
}

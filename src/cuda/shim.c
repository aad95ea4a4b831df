/*
 * libcuda, libcudart and libgdrapi. Their state is in libsoftefa.so, where the provider finds it. The build makes symbols.h
 * from the names in ffi/.
 */
#define LOOKUP "softefa_cuda_function"
#include "../cli/preload/pass_on.h"
#include "symbols.h"

#ifdef RUNTIME_VERSION
int cudaRuntimeGetVersion(int *version)
{
	return version ? (*version = RUNTIME_VERSION, 0) : 1;
}
#endif

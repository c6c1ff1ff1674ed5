// Prints how many GPUs the CUDA runtime can use, which is fewer than nvidia-smi lists if the driver is too old.
#include <cuda_runtime_api.h>
#include <stdio.h>

int main(void) {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess) fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(status));
  printf("%d\n", status == cudaSuccess ? count : 0);
  return 0;
}

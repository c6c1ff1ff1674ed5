// Times MPI_Allreduce of f32 in place, in a bare loop, at sizes from 4 bytes to 64 MiB. It prints the median time of
// each size in microseconds on the slowest rank, as JSON. The benchmark compiles it with each MPI that it finds.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { WARM_UPS = 2, RUNS = 7 };

static int ascending(const void* a, const void* b) {
  return (*(const double*)a > *(const double*)b) - (*(const double*)a < *(const double*)b);
}

static double time_us(float* data, int size_bytes) {
  const int calls = size_bytes <= 16 << 10 ? 500 : 2 + ((8 << 20) / size_bytes);
  MPI_Barrier(MPI_COMM_WORLD);
  double seconds = -MPI_Wtime();
  for (int call = 0; call < calls; ++call)
    MPI_Allreduce(MPI_IN_PLACE, data, size_bytes / 4, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  seconds += MPI_Wtime();
  MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return seconds / calls * 1e6;
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  float* data = calloc(64 << 20, 1);
  for (int size_bytes = 4; size_bytes <= 64 << 20; size_bytes *= 4) {
    double times_us[WARM_UPS + RUNS];
    for (int run = 0; run < WARM_UPS + RUNS; ++run) times_us[run] = time_us(data, size_bytes);
    qsort(times_us + WARM_UPS, RUNS, sizeof(double), ascending);
    if (rank == 0) printf("%s\"%d\": %.3f", size_bytes == 4 ? "{" : ", ", size_bytes, times_us[WARM_UPS + (RUNS / 2)]);
  }
  if (rank == 0) puts("}");
  free(data);
  return MPI_Finalize();
}

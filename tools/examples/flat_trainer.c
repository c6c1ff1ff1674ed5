// The shape of an llm.c-style trainer: one flat buffer of weights and one of gradients, both its own; ranges of them
// marked layer by layer; and its own stream. Built with -DWITH_CUDA it uses NCCL if each rank has a GPU.
//
// The "model" pulls each weight towards rank + 1, so together the ranks must converge to the mean of those. Where a
// real trainer launches kernels, this one computes on the host and copies.
#include <gradsync/gradsync.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#define CUDA(call) require((call) == cudaSuccess, #call)
#else
#define CUDA(call) require(false, "this was built without -DWITH_CUDA")
#endif

enum { LAYERS = 4, WIDTH = 384, LAYER_SIZE = (WIDTH * WIDTH) + WIDTH, MODEL_SIZE = LAYERS * LAYER_SIZE };

static gradsync_group* group = NULL;
static void* stream = NULL;
static bool on_gpu = false;

static void require(bool fine, const char* what) {
  if (fine) return;
  fprintf(stderr, "%s\n", what);
  gradsync_group_abort(group, what);  // so that no rank waits for this one
  exit(1);
}

static void check(gradsync_status status) { require(status == GRADSYNC_OK, gradsync_error_message()); }

static float* allocate(size_t count) {
  void* data = on_gpu ? NULL : malloc(count * sizeof(float));
  if (on_gpu) CUDA(cudaMalloc(&data, count * sizeof(float)));
  require(data != NULL, "out of memory");
  return data;
}

static void copy(float* to, const float* from, size_t count) {
  if (on_gpu) {
    CUDA(cudaMemcpyAsync(to, from, count * sizeof(float), cudaMemcpyDefault, stream));
  } else {
    memcpy(to, from, count * sizeof(float));
  }
}

// Two ranks cannot share a GPU. A launcher that shows each rank only its own does so with CUDA_VISIBLE_DEVICES.
static bool each_rank_has_a_gpu(void) {
  gradsync_launch_info launch = {.size = sizeof launch};
  check(gradsync_launch(&launch));
  int gpus = 0;
#ifdef WITH_CUDA
  if (cudaGetDeviceCount(&gpus) != cudaSuccess) gpus = 0;
#endif
  return gpus > 0 && (gpus >= launch.local_size || (gpus == 1 && getenv("CUDA_VISIBLE_DEVICES") != NULL));
}

static void start(void) {
  int device = GRADSYNC_HOST;
  on_gpu = each_rank_has_a_gpu();
  if (on_gpu) {
    check(gradsync_local_device(&device));
    CUDA(cudaSetDevice(device));
    CUDA(cudaStreamCreateWithFlags((cudaStream_t*)&stream, cudaStreamNonBlocking));
  }
  check(gradsync_init(device, NULL, &group));
}

static gradsync_reducer* make_reducer(float* gradients) {
  static const int64_t shape[] = {LAYER_SIZE};
  static const char* const names[LAYERS] = {"embedding", "block.0", "block.1", "head"};
  gradsync_parameter layers[LAYERS];
  for (size_t id = 0; id < LAYERS; ++id) {
    layers[id] = (gradsync_parameter){
        .size = sizeof(gradsync_parameter), .name = names[id], .shape = shape, .dimensions = 1, .dtype = GRADSYNC_F32};
    layers[id].gradient.data = gradients + (id * LAYER_SIZE);
    layers[id].gradient.count = LAYER_SIZE;
    layers[id].gradient.dtype = GRADSYNC_F32;
  }
  const gradsync_reducer_options options = {.size = sizeof options, .storage = GRADSYNC_INPLACE, .compute_norm = true};
  gradsync_reducer* reducer = NULL;
  check(gradsync_reducer_create(group, layers, LAYERS, &options, &reducer));
  return reducer;
}

static float weights[MODEL_SIZE];
static float scratch[MODEL_SIZE];

static void backward_layer(float* gradients, size_t layer) {
  const float target = (float)(gradsync_group_rank(group) + 1);
  const size_t first = layer * LAYER_SIZE;
  for (size_t i = first; i < first + LAYER_SIZE; ++i) scratch[i] = weights[i] - target;
  copy(gradients + first, scratch + first, LAYER_SIZE);
}

static void update(const float* gradients) {
  copy(scratch, gradients, MODEL_SIZE);
  if (on_gpu) CUDA(cudaStreamSynchronize(stream));
  for (size_t i = 0; i < MODEL_SIZE; ++i) weights[i] -= 0.5F * scratch[i];
}

static double train_step(gradsync_reducer* reducer, float* gradients) {
  const gradsync_pass_options pass = {.size = sizeof pass, .stream = stream};
  check(gradsync_begin(reducer, &pass));
  for (size_t layer = LAYERS; layer-- > 0;) {
    backward_layer(gradients, layer);  // on `stream`
    check(gradsync_mark_ready(reducer, layer, NULL));
  }
  check(gradsync_finish(reducer, NULL));  // `stream` now waits for the means

  double norm = 0;
  bool finite = false;
  check(gradsync_step_norm(reducer, &norm, &finite));
  if (finite) update(gradients);
  return norm;
}

int main(void) {
  start();
  float* gradients = allocate(MODEL_SIZE);
  gradsync_reducer* reducer = make_reducer(gradients);

  double norm = 0;
  for (int step = 0; step < 20; ++step) norm = train_step(reducer, gradients);
  const double miss = (double)weights[MODEL_SIZE - 1] - ((gradsync_group_size(group) + 1) / 2.0);
  printf("rank %d over %s: gradient norm %.2g, last weight %.4f\n", gradsync_group_rank(group),
         gradsync_group_backend(group), norm, (double)weights[MODEL_SIZE - 1]);

  gradsync_reducer_destroy(reducer);
  gradsync_group_destroy(group);
  if (on_gpu) {
    CUDA(cudaFree(gradients));
  } else {
    free(gradients);
  }
  return miss * miss < 1e-8 && norm < 0.1 ? 0 : 1;
}

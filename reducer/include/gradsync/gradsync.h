// gradsync for C11: groups and Reducers. To start a group from an MPI communicator, see <gradsync/gradsync_mpi.h>.
//
// Each call and option behaves like its namesake in the C++ headers, so only the differences are described here.
//
// - A call that can fail returns a status, and sets its outputs only with GRADSYNC_OK. No exception leaves it.
// - A struct that begins with `size` grows at its end in later releases. Set `size` to its `sizeof` and zero the rest,
//   as `gradsync_pass_options options = {.size = sizeof options};` does: zero is every field's default. A pointer to
//   options may be NULL for all the defaults.
// - A stream is a `cudaStream_t`, and NULL is CUDA's default stream. Host memory has no use for one.
// - Strings and arrays are copied, so they need to last only for the call.
#pragma once

// NOLINTBEGIN(modernize-*, performance-enum-size, readability-identifier-naming): this is C
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include <gradsync/config.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct gradsync_group gradsync_group;
typedef struct gradsync_work gradsync_work;
typedef struct gradsync_allocation gradsync_allocation;
typedef struct gradsync_timeout_extension gradsync_timeout_extension;
typedef struct gradsync_reducer gradsync_reducer;
typedef struct gradsync_elastic gradsync_elastic;
struct ncclComm;

/// Returns the version of the library that is loaded. GRADSYNC_VERSION is the version of the headers.
GRADSYNC_API const char* gradsync_version(void);

// Errors

typedef enum gradsync_status {
  GRADSYNC_OK = 0,
  GRADSYNC_USAGE_ERROR = 1,    ///< The call was rejected and nothing has changed.
  GRADSYNC_GROUP_ERROR = 2,    ///< The group and its Reducers have failed permanently, but can be destroyed.
  GRADSYNC_TIMEOUT_ERROR = 3,  ///< The group has failed in the same way, because a wait timed out.
  GRADSYNC_FILE_ERROR = 4,     ///< A file could not be read or written, or is malformed.
  GRADSYNC_SYSTEM_ERROR = 5    ///< Anything else went wrong, such as a lack of memory.
} gradsync_status;

/// Returns the message of this thread's last failed call. It is never NULL, and is valid until the next call fails.
GRADSYNC_API const char* gradsync_error_message(void);
/// Returns how many ranks are to blame for that failure, and points `ranks` to them unless it is NULL.
GRADSYNC_API size_t gradsync_error_culprits(const int** ranks);

// Buffers

/// The values of `dtype`, which has no default.
enum {
  GRADSYNC_F64 = 1,
  GRADSYNC_F32,
  GRADSYNC_F16,
  GRADSYNC_BF16,
  GRADSYNC_I64,
  GRADSYNC_I32,
  GRADSYNC_U8,
  GRADSYNC_I8
};
/// The values of `memory`. Group memory is on the group's GPU, if it has one. An MPI group can always use the host's.
enum { GRADSYNC_GROUP_MEMORY = 0, GRADSYNC_HOST_MEMORY };
/// The value of `device` that means the host instead of a CUDA device.
enum { GRADSYNC_HOST = -1 };

/// A view of `count` contiguous elements, which it does not own.
typedef struct gradsync_buffer {
  void* data;
  size_t count;
  int32_t dtype;
  int32_t memory;
} gradsync_buffer;

typedef struct gradsync_peer_buffer {
  gradsync_buffer buffer;
  int peer;
} gradsync_peer_buffer;

typedef struct gradsync_sparse_rows {
  gradsync_buffer indices;
  gradsync_buffer values;
} gradsync_sparse_rows;

// Groups

enum { GRADSYNC_LOG_DEBUG = 1, GRADSYNC_LOG_INFO, GRADSYNC_LOG_WARN, GRADSYNC_LOG_OFF };

/// Several threads may call `log_sink` and a store's functions at once. Their contexts must last until the group and
/// its Reducers are destroyed, or until the process ends if the group has failed.
typedef struct gradsync_group_options {
  size_t size;
  int64_t timeout_ms;
  const char* flight_record_folder;
  void (*log_sink)(void* context, int level, int rank, const char* line);
  void* log_context;
  int32_t log_level;
  int32_t min_ctas;  ///< Only NCCL uses this and the next four.
  int32_t max_ctas;
  int32_t max_kernel_blocks;
  bool no_register_memory;
  bool blocking_launches;
  bool check_operations;
  bool no_compare_collectives;  ///< Only NCCL uses this.
  bool reserved[4];
} gradsync_group_options;

typedef struct gradsync_store {
  size_t size;
  void* context;
  /// Returns 0 on success, and anything else on an error.
  int (*set)(void* context, const char* key, const char* value);
  /// Copies the value with its terminator into `value` and returns 1. Returns 0 if there is none, and -1 for an error.
  int (*get)(void* context, const char* key, char* value, size_t capacity);
  /// Only an elastic job needs this. Sets the key in one atomic step unless it has a value, and returns 0 in both
  /// cases.
  int (*set_if_absent)(void* context, const char* key, const char* value);
} gradsync_store;

typedef struct gradsync_launch_info {
  size_t size;
  char launcher[32];
  int32_t rank;
  int32_t world_size;
  int32_t local_rank;  ///< -1 if the launcher does not say.
  int32_t local_size;  ///< -1 if the launcher does not say.
} gradsync_launch_info;

typedef struct gradsync_init_options {
  size_t size;
  const gradsync_group_options* group_options;  ///< The timeout, the diagnostics and NCCL's settings, or NULL.
  const gradsync_store* store;                  ///< NULL stands for the store that the launcher's variables name.
  int32_t rank;
  int32_t world_size;  ///< 0 leaves the rank and the world size to the launcher.
} gradsync_init_options;

/// Reads the launcher's variables into `info`, whose `size` must be set.
GRADSYNC_API gradsync_status gradsync_launch(gradsync_launch_info* info);
/// Sets `device` to this rank's GPU, or to GRADSYNC_HOST if the process sees none.
GRADSYNC_API gradsync_status gradsync_local_device(int* device);
/// Creates a group of all ranks that the launcher started: for host memory with GRADSYNC_HOST, and else over NCCL.
GRADSYNC_API gradsync_status gradsync_init(int device, const gradsync_init_options* options, gradsync_group** group);

GRADSYNC_API gradsync_status gradsync_nccl_group_from_store(const gradsync_store* store, int rank, int size, int device,
                                                            const gradsync_group_options* options,
                                                            gradsync_group** group);
GRADSYNC_API gradsync_status gradsync_nccl_group_from_directory(const char* path, int rank, int size, int device,
                                                                const gradsync_group_options* options,
                                                                gradsync_group** group);
GRADSYNC_API gradsync_status gradsync_nccl_group_from_comm(struct ncclComm* communicator, int device,
                                                           const gradsync_group_options* options,
                                                           gradsync_group** group);
/// Splits the group, and sets `part` to NULL for a negative `color`.
GRADSYNC_API gradsync_status gradsync_group_split(gradsync_group* group, int color, int key, gradsync_group** part);
/// Every `destroy` accepts NULL. A rank that leaves because of its own error should call `gradsync_group_abort` first.
GRADSYNC_API void gradsync_group_destroy(gradsync_group* group);

/// These return the rank, the world size and the device, or -1 if `group` is NULL.
GRADSYNC_API int gradsync_group_rank(const gradsync_group* group);
GRADSYNC_API int gradsync_group_size(const gradsync_group* group);
GRADSYNC_API int gradsync_group_device(const gradsync_group* group);
/// Returns "mpi", "nccl" or "ucx", or "" if `group` is NULL.
GRADSYNC_API const char* gradsync_group_backend(const gradsync_group* group);

GRADSYNC_API gradsync_status gradsync_group_abort(gradsync_group* group, const char* reason);
GRADSYNC_API gradsync_status gradsync_group_check(gradsync_group* group);
GRADSYNC_API gradsync_status gradsync_group_write_flight_record(gradsync_group* group, const char* folder);

/// Until the extension is ended, and for at most `limit_ms`, no operation of the group times out on any rank.
GRADSYNC_API gradsync_status gradsync_timeout_extension_begin(gradsync_group* group, int64_t limit_ms,
                                                              gradsync_timeout_extension** extension);
GRADSYNC_API void gradsync_timeout_extension_end(gradsync_timeout_extension* extension);

/// `data` stays valid until the allocation is destroyed.
GRADSYNC_API gradsync_status gradsync_allocate(gradsync_group* group, size_t size_bytes,
                                               gradsync_allocation** allocation, void** data);
GRADSYNC_API void gradsync_allocation_destroy(gradsync_allocation* allocation);

// Operations

// Each operation takes `count` buffers. If `work` is NULL, the call also does `gradsync_work_wait` on its stream.
// Otherwise it sets `work`, which the caller must wait for and destroy.

/// The values of `op`. The default is a sum for a group's operations and a mean for a Reducer.
enum { GRADSYNC_SUM = 1, GRADSYNC_MEAN, GRADSYNC_MIN, GRADSYNC_MAX };

typedef struct gradsync_reduce_options {
  size_t size;
  double scale;  ///< 0 stands for 1.
  int32_t op;
  bool deterministic;
  bool reserved[3];
} gradsync_reduce_options;

GRADSYNC_API gradsync_status gradsync_allreduce(gradsync_group* group, const gradsync_buffer* buffers, size_t count,
                                                const gradsync_reduce_options* options, void* stream,
                                                gradsync_work** work);
GRADSYNC_API gradsync_status gradsync_reduce_scatter(gradsync_group* group, const gradsync_buffer* inputs,
                                                     const gradsync_buffer* outputs, size_t count,
                                                     const gradsync_reduce_options* options, void* stream,
                                                     gradsync_work** work);
GRADSYNC_API gradsync_status gradsync_reduce(gradsync_group* group, const gradsync_buffer* buffers, size_t count,
                                             int root, const gradsync_reduce_options* options, void* stream,
                                             gradsync_work** work);
GRADSYNC_API gradsync_status gradsync_broadcast(gradsync_group* group, const gradsync_buffer* buffers, size_t count,
                                                int root, void* stream, gradsync_work** work);
GRADSYNC_API gradsync_status gradsync_allgather(gradsync_group* group, const gradsync_buffer* inputs,
                                                const gradsync_buffer* outputs, size_t count, void* stream,
                                                gradsync_work** work);
GRADSYNC_API gradsync_status gradsync_alltoall(gradsync_group* group, const gradsync_buffer* inputs,
                                               const gradsync_buffer* outputs, size_t count, void* stream,
                                               gradsync_work** work);
GRADSYNC_API gradsync_status gradsync_send(gradsync_group* group, const gradsync_buffer* buffers, size_t count,
                                           int peer, void* stream, gradsync_work** work);
GRADSYNC_API gradsync_status gradsync_recv(gradsync_group* group, const gradsync_buffer* buffers, size_t count,
                                           int peer, void* stream, gradsync_work** work);
GRADSYNC_API gradsync_status gradsync_send_recv(gradsync_group* group, const gradsync_peer_buffer* sends,
                                                size_t send_count, const gradsync_peer_buffer* recvs, size_t recv_count,
                                                void* stream, gradsync_work** work);

/// In these four, `input` and `output` point to one buffer, and `inputs` and `outputs` to one for each rank. The lists
/// that only `root` uses may be NULL elsewhere.
GRADSYNC_API gradsync_status gradsync_allgatherv(gradsync_group* group, const gradsync_buffer* input,
                                                 const gradsync_buffer* outputs, void* stream, gradsync_work** work);
GRADSYNC_API gradsync_status gradsync_alltoallv(gradsync_group* group, const gradsync_buffer* inputs,
                                                const gradsync_buffer* outputs, void* stream, gradsync_work** work);
GRADSYNC_API gradsync_status gradsync_gather(gradsync_group* group, const gradsync_buffer* input,
                                             const gradsync_buffer* outputs, int root, void* stream,
                                             gradsync_work** work);
GRADSYNC_API gradsync_status gradsync_scatter(gradsync_group* group, const gradsync_buffer* inputs,
                                              const gradsync_buffer* output, int root, void* stream,
                                              gradsync_work** work);

GRADSYNC_API gradsync_status gradsync_barrier(gradsync_group* group, void* stream);
/// Sets `first_different` to a position in the list, or to `count` if the replicas hold the same bits. `outvoted` is
/// NULL, or has an element for each rank, which is set to whether that rank differs from the majority.
GRADSYNC_API gradsync_status gradsync_compare_replicas(gradsync_group* group, const gradsync_buffer* buffers,
                                                       size_t count, void* stream, size_t* first_different,
                                                       bool* outvoted);

GRADSYNC_API gradsync_status gradsync_work_wait(gradsync_work* work, void* stream);
GRADSYNC_API gradsync_status gradsync_work_synchronize(gradsync_work* work);
GRADSYNC_API gradsync_status gradsync_work_done(gradsync_work* work, bool* done);
GRADSYNC_API void gradsync_work_destroy(gradsync_work* work);

// Reducers

/// The value of `hooks` for a number that is not known in advance.
enum { GRADSYNC_UNKNOWN_HOOKS = -1 };
/// The values of `storage`.
enum { GRADSYNC_VIEWS = 0, GRADSYNC_INPLACE, GRADSYNC_STAGED };
/// The values of `shard_rule`.
enum { GRADSYNC_ELEMENTS = 0, GRADSYNC_WHOLE_PARAMETERS };

typedef struct gradsync_parameter {
  size_t size;
  const char* name;
  const int64_t* shape;  ///< Points to `dimensions` extents. A scalar has none.
  size_t dimensions;
  int32_t dtype;
  int32_t hooks;             ///< 0 stands for 1.
  gradsync_buffer gradient;  ///< Set this with GRADSYNC_INPLACE, and only then.
  size_t sparse_rows;
} gradsync_parameter;

GRADSYNC_API gradsync_status gradsync_element_shard(size_t elements, int world_size, int rank, size_t* begin,
                                                    size_t* count);
/// `owners` needs room for `count` ranks.
GRADSYNC_API gradsync_status gradsync_parameter_owners(const gradsync_parameter* parameters, size_t count,
                                                       int world_size, int* owners);

/// What a communication hook is given. It is valid, as is the hook's `group`, until the hook returns.
typedef struct gradsync_grad_bucket {
  size_t size;
  size_t index;
  /// These two have `count` elements.
  const size_t* parameters;
  const gradsync_buffer* gradients;
  size_t count;
  const gradsync_buffer* buffers;
  size_t buffer_count;
  /// On a GPU, pass this to the hook's operations and kernels.
  void* stream;
} gradsync_grad_bucket;

typedef struct gradsync_reducer_options {
  size_t size;
  size_t first_bucket_bytes;
  size_t bucket_bytes;
  /// This is NULL, or with the next two fields a plan in the form that `gradsync_reducer_plan` gives.
  const size_t* plan_order;
  const size_t* plan_bucket_sizes;
  size_t plan_bucket_count;
  const char* trace_folder;
  const char* plan_file;
  int32_t storage;
  int32_t op;
  int32_t wire_dtype;
  bool find_unused_parameters;
  bool send_unused_contents;
  bool deterministic;
  bool no_overlap;
  bool no_copy_back;
  bool record_timings;
  bool step_agreement;
  bool sharded;
  bool compute_norm;
  bool bucket_results;
  int16_t shard_rule;
  const char* comm_hook_name;
  /// Any status but GRADSYNC_OK fails the group. Do not destroy `group`. The context must last until the Reducer is
  /// destroyed, or until the process ends if the group has failed.
  gradsync_status (*comm_hook)(void* context, const gradsync_grad_bucket* bucket, gradsync_group* group);
  void* comm_hook_context;
  bool no_small_last_bucket;
  bool reserved[7];
} gradsync_reducer_options;

typedef struct gradsync_pass_options {
  size_t size;
  /// The hooks of this pass and `gradsync_finish` use this stream, unless they name another.
  void* stream;
  int64_t step;
  double weight;
  bool has_step;
  bool has_weight;
  bool no_sync;  ///< The pass only accumulates.
  bool reserved[5];
} gradsync_pass_options;

typedef struct gradsync_hook_options {
  size_t size;
  /// NULL means the stream of the pass. To name the default stream, use `cudaStreamLegacy`.
  void* stream;
  /// Set this with GRADSYNC_STAGED, and only then.
  gradsync_buffer gradient;
  /// Set this for a sparse parameter, and only then. Zeroed buffers stand for no rows.
  const gradsync_sparse_rows* rows;
} gradsync_hook_options;

/// Creates a Reducer, which may outlive `group`. A parameter's id is its position in `parameters`.
GRADSYNC_API gradsync_status gradsync_reducer_create(gradsync_group* group, const gradsync_parameter* parameters,
                                                     size_t count, const gradsync_reducer_options* options,
                                                     gradsync_reducer** reducer);
GRADSYNC_API void gradsync_reducer_destroy(gradsync_reducer* reducer);

GRADSYNC_API gradsync_status gradsync_reducer_gradient(gradsync_reducer* reducer, size_t id, gradsync_buffer* gradient);
/// Gives the shard of `rank`, or of this rank if `rank` is -1.
GRADSYNC_API gradsync_status gradsync_reducer_shard(gradsync_reducer* reducer, size_t id, int rank, size_t* begin,
                                                    size_t* count);

GRADSYNC_API gradsync_status gradsync_reducer_norm_buffer(gradsync_reducer* reducer, gradsync_buffer* norm);
GRADSYNC_API gradsync_status gradsync_reducer_skip_flag(gradsync_reducer* reducer, gradsync_buffer* flag);
/// `order` receives the ids bucket by bucket, and `bucket_sizes` how many each bucket has. Both need room for as many
/// elements as there are parameters.
GRADSYNC_API gradsync_status gradsync_reducer_plan(gradsync_reducer* reducer, size_t* order, size_t* bucket_sizes,
                                                   size_t* bucket_count);

GRADSYNC_API gradsync_status gradsync_zero_gradients(gradsync_reducer* reducer, void* stream);
GRADSYNC_API gradsync_status gradsync_begin(gradsync_reducer* reducer, const gradsync_pass_options* options);
GRADSYNC_API gradsync_status gradsync_mark_ready(gradsync_reducer* reducer, size_t id,
                                                 const gradsync_hook_options* options);
GRADSYNC_API gradsync_status gradsync_mark_unused(gradsync_reducer* reducer, size_t id);

/// In these three, a `stream` of NULL means the stream of the last `gradsync_begin`. The first sets `count` to 0 after
/// the last bucket. `ids`, and `gradients` unless it is NULL, need room for as many elements as there are parameters.
GRADSYNC_API gradsync_status gradsync_next_bucket(gradsync_reducer* reducer, void* stream, size_t* ids,
                                                  gradsync_buffer* gradients, size_t* count);
GRADSYNC_API gradsync_status gradsync_finish(gradsync_reducer* reducer, void* stream);
GRADSYNC_API gradsync_status gradsync_abandon(gradsync_reducer* reducer, void* stream);

GRADSYNC_API gradsync_status gradsync_cancel(gradsync_reducer* reducer);
/// Sets `took_part` to false once all ranks have joined.
GRADSYNC_API gradsync_status gradsync_join(gradsync_reducer* reducer, void* stream, bool* took_part);

GRADSYNC_API gradsync_status gradsync_allgather_shards(gradsync_reducer* reducer, const gradsync_buffer* parameters,
                                                       size_t count, void* stream, gradsync_work** work);
/// Sets `count` elements of `works`, each of which the caller must destroy.
GRADSYNC_API gradsync_status gradsync_allgather_in_forward_order(gradsync_reducer* reducer,
                                                                 const gradsync_buffer* parameters, size_t count,
                                                                 void* stream, gradsync_work** works);

// Steps

// These calls describe the step that the last `gradsync_finish`, `gradsync_abandon` or `gradsync_join` ended, until the
// next pass begins. The caller sets the `size` of a struct, and the call fills in the rest.

typedef struct gradsync_outcome {
  size_t size;
  int64_t number;
  double total_weight;
  size_t collectives;
  bool reduced;
  bool reserved[7];
} gradsync_outcome;

typedef struct gradsync_statistics {
  size_t size;
  double backward_us;
  double exposed_us;
  double communication_us;
  size_t gradient_bytes;
  size_t wire_bytes;
  size_t bucket_count;
  size_t sparse_bytes;
} gradsync_statistics;

typedef struct gradsync_bucket_timing {
  size_t size;
  size_t size_bytes;
  size_t wire_bytes;
  double ready_us;
  double launched_us;
  double started_us;
  double done_us;
} gradsync_bucket_timing;

GRADSYNC_API gradsync_status gradsync_step_outcome(gradsync_reducer* reducer, gradsync_outcome* outcome);
GRADSYNC_API gradsync_status gradsync_step_used(gradsync_reducer* reducer, size_t id, bool* used);
GRADSYNC_API gradsync_status gradsync_step_gradient(gradsync_reducer* reducer, size_t id, gradsync_buffer* gradient);
GRADSYNC_API gradsync_status gradsync_step_rows(gradsync_reducer* reducer, size_t id, gradsync_sparse_rows* rows);
GRADSYNC_API gradsync_status gradsync_step_norm(gradsync_reducer* reducer, double* norm, bool* finite);
GRADSYNC_API gradsync_status gradsync_step_synchronize(gradsync_reducer* reducer);
GRADSYNC_API gradsync_status gradsync_step_statistics(gradsync_reducer* reducer, gradsync_statistics* statistics);
GRADSYNC_API gradsync_status gradsync_step_bucket_timing(gradsync_reducer* reducer, size_t bucket,
                                                         gradsync_bucket_timing* timing);

// Elastic jobs

/// The values of `recovery`.
enum { GRADSYNC_REPLACE = 0, GRADSYNC_SHRINK };

typedef struct gradsync_elastic_options {
  size_t size;
  const gradsync_init_options* init;
  int64_t replacement_timeout_ms;
  int64_t first_step;
  int64_t first_batch;
  int32_t recovery;
  int32_t min_size;
} gradsync_elastic_options;

typedef struct gradsync_turn {
  size_t size;
  int64_t step;
  int64_t batch;
  int64_t epoch;
  int32_t rank;
  int32_t world_size;
  bool is_over;  ///< All ranks have reached the end, so there is no step to play.
  bool reports;  ///< Once it is over, this is true in exactly one process.
  bool reserved[6];
} gradsync_turn;

GRADSYNC_API gradsync_status gradsync_elastic_create(int device, const gradsync_elastic_options* options,
                                                     gradsync_elastic** job);
GRADSYNC_API void gradsync_elastic_destroy(gradsync_elastic* job);
/// Returns a handle that always stands for the group of the present step. It is the job's, so do not destroy it.
GRADSYNC_API gradsync_group* gradsync_elastic_group(gradsync_elastic* job);

GRADSYNC_API gradsync_status gradsync_elastic_keep_reducer(gradsync_elastic* job, gradsync_reducer* reducer);
GRADSYNC_API gradsync_status gradsync_elastic_keep(gradsync_elastic* job, const gradsync_buffer* state, size_t count);
GRADSYNC_API gradsync_status gradsync_elastic_keep_forward_state(gradsync_elastic* job, const gradsync_buffer* state,
                                                                 size_t count);

/// Fills in `turn`, whose `size` must be set.
GRADSYNC_API gradsync_status gradsync_elastic_next(gradsync_elastic* job, int64_t end, gradsync_turn* turn);
GRADSYNC_API gradsync_status gradsync_elastic_commit(gradsync_elastic* job);
GRADSYNC_API gradsync_status gradsync_elastic_end_early(gradsync_elastic* job);
/// Call this if any call of the step has returned GRADSYNC_GROUP_ERROR or GRADSYNC_TIMEOUT_ERROR.
GRADSYNC_API gradsync_status gradsync_elastic_retry(gradsync_elastic* job);
GRADSYNC_API gradsync_status gradsync_elastic_leave(gradsync_elastic* job, const char* reason);
/// Sets both to -1 if this process has no state worth saving.
GRADSYNC_API gradsync_status gradsync_elastic_progress(gradsync_elastic* job, int64_t* step, int64_t* batch);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, performance-enum-size, readability-identifier-naming)

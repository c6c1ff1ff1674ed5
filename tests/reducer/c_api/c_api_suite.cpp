// Tests that each C function reaches its C++ counterpart, and that errors and struct sizes are handled as documented.
#include <gradsync/gradsync_mpi.h>

#include <atomic>
#include <thread>

#include <gradsync/init.hpp>

#include "tests/harness/setups.hpp"

#define EXPECT_OK(call) EXPECT_EQ(call, GRADSYNC_OK) << gradsync_error_message()

namespace gradsync::test {
namespace {

template <class Struct>
Struct sized() {
  Struct zeros{};
  zeros.size = sizeof(zeros);
  return zeros;
}

testing::AssertionResult is_error(gradsync_status status, gradsync_status expected, std::string_view words) {
  const std::string_view message = gradsync_error_message();
  if (status == expected && message.find(words) != std::string_view::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "status " << status << ": " << message;
}

class FromC : public OnEveryRank {
 protected:
  void SetUp() override {
    OnEveryRank::SetUp();
    if (IsSkipped()) return;
    stream_ = current_stream(group().device()).handle();
    group_ = start(nullptr);
  }

  void TearDown() override {
    gradsync_reducer_destroy(reducer_);
    gradsync_group_destroy(group_);
  }

  static gradsync_group* start(const gradsync_group_options* options) {
    gradsync_group* made = nullptr;
    const int device = group().device().is_host() ? GRADSYNC_HOST : group().device().index();
    EXPECT_OK(
        (GetParam().nccl ? gradsync_nccl_group_from_mpi : gradsync_mpi_group)(MPI_COMM_WORLD, device, options, &made));
    EXPECT_EQ(gradsync_group_device(made), device);
    return made;
  }

  gradsync_buffer buffer(const Values& values) {
    return {machine().buffer(values).data, values.size(), GRADSYNC_F32, 0};
  }
  static Buffer from_c(const gradsync_buffer& buffer) {
    return {buffer.data, buffer.count, static_cast<DType>(buffer.dtype - GRADSYNC_F64), group().device()};
  }
  Values read(const gradsync_buffer& buffer) { return machine().read(from_c(buffer)); }

  gradsync_status make_reducer(const gradsync_reducer_options& options) {
    static constexpr std::array<std::int64_t, 2> kShape{2, 128};
    const std::array<gradsync_parameter, 2> parameters{
        {{sizeof(gradsync_parameter), "w", kShape.data(), 2, GRADSYNC_F32, 0, {}, 0},
         {sizeof(gradsync_parameter), "b", nullptr, 0, GRADSYNC_F32, 0, {}, 0}}};
    return gradsync_reducer_create(group_, parameters.data(), parameters.size(), &options, &reducer_);
  }

  gradsync_group* group_ = nullptr;
  gradsync_reducer* reducer_ = nullptr;
  void* stream_ = nullptr;
};

TEST_P(FromC, ATimeoutExtensionOutlastsTheTimeout) {
  if (size_ != 2) GTEST_SKIP() << "it takes seconds, so it runs at 2 ranks only";
  short_timeout_group();
  gradsync_group_options options{};
  options.size = sizeof(options);
  options.timeout_ms = short_timeout().count();
  gradsync_group* own = start(&options);
  gradsync_timeout_extension* extension = nullptr;
  EXPECT_NE(gradsync_timeout_extension_begin(own, 0, &extension), GRADSYNC_OK);
  if (rank_ == 0) {
    EXPECT_EQ(gradsync_timeout_extension_begin(own, 3'600'000, &extension), GRADSYNC_OK);
    std::this_thread::sleep_for(short_timeout() * 3 / 2);
  }
  gradsync_timeout_extension_end(extension);
  EXPECT_EQ(gradsync_barrier(own, stream_), GRADSYNC_OK) << gradsync_error_message();
  gradsync_group_destroy(own);
}

TEST_P(FromC, OperationsMoveAndReduce) {
  EXPECT_EQ(gradsync_group_rank(group_), rank_);
  EXPECT_EQ(gradsync_group_size(group_), size_);
  EXPECT_EQ(gradsync_group_backend(group_), group().backend());
  const gradsync_buffer one = buffer({rank_ + 1.0});
  const gradsync_buffer all = buffer(Values(ranks_));
  const gradsync_buffer other = buffer(Values(ranks_));
  EXPECT_OK(gradsync_allgather(group_, &one, &all, 1, stream_, nullptr));
  EXPECT_OK(gradsync_alltoall(group_, &all, &other, 1, stream_, nullptr));
  EXPECT_EQ(read(other), Values(ranks_, rank_ + 1));
  EXPECT_OK(gradsync_reduce_scatter(group_, &all, &one, 1, nullptr, stream_, nullptr));
  EXPECT_EQ(read(one), Values{(rank_ + 1.0) * size_});

  std::size_t first = 9;
  const auto outvoted = std::make_unique<bool[]>(ranks_);  // NOLINT(modernize-avoid-c-arrays)
  const std::array pair{all, one};
  EXPECT_OK(gradsync_compare_replicas(group_, pair.data(), 2, stream_, &first, outvoted.get()));
  EXPECT_EQ(first, size_ == 1 ? 2U : 1U);
  EXPECT_EQ(outvoted[0], size_ > 1);
  EXPECT_OK(gradsync_broadcast(group_, pair.data(), 2, size_ - 1, stream_, nullptr));

  const gradsync_reduce_options halved_mean{sizeof(halved_mean), 0.5, GRADSYNC_MEAN, true, {}};
  gradsync_work* work = nullptr;
  bool done = false;
  EXPECT_OK(gradsync_allreduce(group_, &one, 1, &halved_mean, stream_, &work));
  EXPECT_OK(gradsync_work_wait(work, stream_));
  EXPECT_OK(gradsync_work_synchronize(work));
  EXPECT_OK(gradsync_work_done(work, &done));
  gradsync_work_destroy(work);
  EXPECT_TRUE(done);
  EXPECT_EQ(read(one), Values{size_ * size_ / 2.0});

  if (size_ > 1 && rank_ < 2) {
    EXPECT_OK((rank_ == 0 ? gradsync_send : gradsync_recv)(group_, &other, 1, 1 - rank_, stream_, nullptr));
  }
  EXPECT_EQ(read(other)[0], rank_ < 2 ? 1 : rank_ + 1);
  EXPECT_OK(gradsync_barrier(group_, stream_));
}

TEST_P(FromC, InitStartsTheLaunchersRanks) {
  const int device = GetParam().nccl ? group().device().index() : GRADSYNC_HOST;
  gradsync_group* made = nullptr;
  EXPECT_OK(gradsync_init(device, nullptr, &made));
  EXPECT_EQ(gradsync_group_rank(made), rank_);
  EXPECT_EQ(gradsync_group_size(made), size_);
  EXPECT_EQ(gradsync_group_device(made), device);
  EXPECT_STREQ(gradsync_group_backend(made), GetParam().nccl ? "nccl" : "mpi");
  EXPECT_OK(gradsync_barrier(made, GetParam().nccl ? stream_ : nullptr));
  gradsync_group_destroy(made);
}

TEST_P(FromC, SplitsAllocatesAndLogs) {
  std::atomic<int> lines = 0;
  auto options = sized<gradsync_group_options>();
  options.log_level = GRADSYNC_LOG_INFO;
  options.log_context = &lines;
  options.log_sink = [](void* count, int level, int rank, const char* line) {
    if (level == GRADSYNC_LOG_INFO && rank == world::rank() && *line != '\0') ++*static_cast<std::atomic<int>*>(count);
  };
  gradsync_group_destroy(start(&options));
  EXPECT_GT(lines, 0);

  gradsync_group* part = nullptr;
  EXPECT_OK(gradsync_group_split(group_, rank_ == 0 ? -1 : 0, 0, &part));
  EXPECT_EQ(gradsync_group_rank(part), rank_ - 1);
  gradsync_group_destroy(part);
  gradsync_allocation* allocation = nullptr;
  gradsync_buffer zeros{nullptr, 3, GRADSYNC_F32, 0};
  EXPECT_OK(gradsync_allocate(group_, 12, &allocation, &zeros.data));
  EXPECT_EQ(read(zeros), Values(3));
  gradsync_allocation_destroy(allocation);
}

TEST_P(FromC, AShardedStepWithAWireTypeANormAndStatistics) {
  auto options = sized<gradsync_reducer_options>();
  const std::array<std::size_t, 2> order{0, 1};
  const std::array<std::size_t, 2> sizes{1, 1};
  options.plan_order = order.data();
  options.plan_bucket_sizes = sizes.data();
  options.plan_bucket_count = 2;
  options.wire_dtype = GRADSYNC_BF16;
  options.sharded = options.compute_norm = options.record_timings = options.find_unused_parameters =
      options.deterministic = true;
  EXPECT_OK(make_reducer(options));
  gradsync_buffer gradient{};
  EXPECT_OK(gradsync_reducer_gradient(reducer_, 0, &gradient));
  machine().write(from_c(gradient), Values(256, 2.0 * (rank_ + 1)));

  auto pass = sized<gradsync_pass_options>();
  pass.stream = stream_;
  EXPECT_OK(gradsync_begin(reducer_, &pass));
  EXPECT_OK(gradsync_mark_ready(reducer_, 0, nullptr));
  EXPECT_OK(gradsync_mark_unused(reducer_, 1));
  EXPECT_OK(gradsync_finish(reducer_, nullptr));
  std::size_t begin = 0;
  std::size_t count = 0;
  EXPECT_OK(gradsync_reducer_shard(reducer_, 0, -1, &begin, &count));
  EXPECT_EQ(machine().read(part(from_c(gradient), begin, count)), Values(count, size_ + 1));

  double norm = 0;
  bool flag = false;
  gradsync_buffer norm_buffer{};
  EXPECT_OK(gradsync_step_norm(reducer_, &norm, &flag));
  EXPECT_OK(gradsync_reducer_norm_buffer(reducer_, &norm_buffer));
  EXPECT_TRUE(flag && norm == 16 * (size_ + 1));
  EXPECT_EQ(read(norm_buffer), (Values{norm, 0}));
  EXPECT_OK(gradsync_step_used(reducer_, 1, &flag));
  EXPECT_FALSE(flag);

  auto statistics = sized<gradsync_statistics>();
  auto timing = sized<gradsync_bucket_timing>();
  EXPECT_OK(gradsync_step_statistics(reducer_, &statistics));
  EXPECT_OK(gradsync_step_bucket_timing(reducer_, 0, &timing));
  EXPECT_EQ(statistics.bucket_count, 2U);
  EXPECT_EQ(timing.wire_bytes, size_ == 1 ? 1024U : 512U);
  EXPECT_TRUE(is_error(gradsync_step_bucket_timing(reducer_, 2, &timing), GRADSYNC_USAGE_ERROR, "no bucket 2"));

  const std::array<gradsync_buffer, 2> gathered{gradient, {}};
  EXPECT_OK(gradsync_allgather_shards(reducer_, gathered.data(), 2, stream_, nullptr));
  EXPECT_EQ(read(gradient), Values(256, size_ + 1));
  EXPECT_OK(gradsync_zero_gradients(reducer_, stream_));
  EXPECT_EQ(read(gradient), Values(256));

  std::array<std::size_t, 2> got_order{};
  std::array<std::size_t, 2> got_sizes{};
  EXPECT_OK(gradsync_reducer_plan(reducer_, got_order.data(), got_sizes.data(), &count));
  EXPECT_TRUE(got_order == order && got_sizes == sizes && count == 2);
}

TEST_P(FromC, StagedStepsAreWeightedAbandonedAndJoined) {
  auto options = sized<gradsync_reducer_options>();
  options.storage = GRADSYNC_STAGED;
  options.op = GRADSYNC_SUM;
  options.step_agreement = true;
  EXPECT_OK(make_reducer(options));
  auto outcome = sized<gradsync_outcome>();
  EXPECT_TRUE(is_error(gradsync_step_outcome(reducer_, &outcome), GRADSYNC_USAGE_ERROR, "no step"));

  gradsync_pass_options pass{sizeof(pass), stream_, 41, 2, true, false, false, {}};
  EXPECT_TRUE(is_error(gradsync_begin(reducer_, &pass), GRADSYNC_USAGE_ERROR, "has_weight"));
  pass.has_weight = true;
  EXPECT_OK(gradsync_begin(reducer_, &pass));
  for (const std::size_t id : {1U, 0U}) {
    const gradsync_hook_options hook{sizeof(hook), nullptr, buffer(Values(id == 0 ? 256 : 1, 3)), nullptr};
    EXPECT_OK(gradsync_mark_ready(reducer_, id, &hook));
  }
  EXPECT_OK(gradsync_finish(reducer_, nullptr));
  EXPECT_OK(gradsync_step_synchronize(reducer_));
  gradsync_buffer result{};
  EXPECT_OK(gradsync_step_gradient(reducer_, 1, &result));
  EXPECT_EQ(read(result), Values{6.0 * size_});
  EXPECT_OK(gradsync_step_outcome(reducer_, &outcome));
  EXPECT_TRUE(outcome.reduced && outcome.number == 41 && outcome.total_weight == 2 * size_);

  bool took_part = true;
  EXPECT_OK(rank_ == 0 ? gradsync_abandon(reducer_, nullptr) : gradsync_join(reducer_, stream_, &took_part));
  EXPECT_OK(gradsync_step_outcome(reducer_, &outcome));
  EXPECT_TRUE(took_part && !outcome.reduced);
  EXPECT_OK(gradsync_join(reducer_, stream_, &took_part));
  EXPECT_FALSE(took_part);
  EXPECT_OK(gradsync_cancel(reducer_));
}

TEST_P(FromC, StructsMayBeOlderOrNewer) {
  struct Newer {
    gradsync_reduce_options known;
    std::size_t unknown;
  } newer{{sizeof(Newer), 0, GRADSYNC_MAX, false, {}}, 0};
  const gradsync_buffer one = buffer({1});
  const auto reduce = [&] { return gradsync_allreduce(group_, &one, 1, &newer.known, stream_, nullptr); };
  EXPECT_OK(reduce());
  EXPECT_EQ(read(one), Values{1});
  newer.unknown = 1;
  EXPECT_TRUE(is_error(reduce(), GRADSYNC_USAGE_ERROR, "does not have"));
  newer.known.size = offsetof(gradsync_reduce_options, op);
  EXPECT_OK(reduce());
  EXPECT_EQ(read(one), Values{1.0 * size_});
  newer.known = {sizeof(newer.known), 0, 0, false, {true}};
  EXPECT_TRUE(is_error(reduce(), GRADSYNC_USAGE_ERROR, "does not have"));
  newer.known.size = 0;
  EXPECT_TRUE(is_error(reduce(), GRADSYNC_USAGE_ERROR, "sizeof"));
}

TEST_P(FromC, ErrorsHaveAStatusAMessageAndCulprits) {
  const gradsync_buffer untyped{this, 1, 0, 0};
  EXPECT_TRUE(is_error(gradsync_broadcast(group_, &untyped, 1, 0, stream_, nullptr), GRADSYNC_USAGE_ERROR, "`dtype`"));
  EXPECT_TRUE(is_error(gradsync_begin(nullptr, nullptr), GRADSYNC_USAGE_ERROR, "`reducer` is NULL"));
  auto options = sized<gradsync_reducer_options>();
  options.plan_file = "/dev/null/plan";
  EXPECT_TRUE(is_error(make_reducer(options), GRADSYNC_FILE_ERROR, "/dev/null/plan"));
  options.plan_file = nullptr;
  options.trace_folder = "/dev/null/traces";
  EXPECT_TRUE(is_error(make_reducer(options), GRADSYNC_FILE_ERROR, "/dev/null/traces"));
  EXPECT_TRUE(is_error(gradsync_group_write_flight_record(group_, "/dev/null/records"), GRADSYNC_FILE_ERROR,
                       "/dev/null/records"));
  EXPECT_OK(gradsync_group_check(group_));

  world::barrier();
  if (rank_ == size_ - 1) {
    EXPECT_OK(gradsync_group_abort(group_, "no more data"));
  }
  EXPECT_TRUE(is_error(gradsync_barrier(group_, stream_), GRADSYNC_GROUP_ERROR, "no more data"));
  const int* ranks = nullptr;
  ASSERT_EQ(gradsync_error_culprits(&ranks), 1U);
  EXPECT_EQ(*ranks, size_ - 1);
}

TEST(StartFromC, TheLaunchAndTheLocalDeviceAreThoseOfCpp) {
  auto info = sized<gradsync_launch_info>();
  EXPECT_OK(gradsync_launch(&info));
  EXPECT_EQ(info.launcher, launch().launcher);
  EXPECT_EQ(info.rank, world::rank());
  EXPECT_EQ(info.world_size, world::size());
  EXPECT_EQ(info.local_rank, launch().local_rank.value_or(-1));
  EXPECT_EQ(info.local_size, launch().local_size.value_or(-1));

  info.size = offsetof(gradsync_launch_info, local_rank);
  info.local_rank = 99;
  EXPECT_OK(gradsync_launch(&info));
  EXPECT_EQ(info.local_rank, 99);

  int device = 99;
  EXPECT_OK(gradsync_local_device(&device));
  EXPECT_EQ(device, local_device().is_host() ? GRADSYNC_HOST : local_device().index());
}

TEST(StartFromC, InitRejectsInvalidOptions) {
  gradsync_group* made = nullptr;
  auto options = sized<gradsync_init_options>();
  const auto start = [&] { return gradsync_init(GRADSYNC_HOST, &options, &made); };
  options.rank = 1;
  EXPECT_TRUE(is_error(start(), GRADSYNC_USAGE_ERROR, "`world_size` is not set"));
  options.world_size = 1;
  EXPECT_TRUE(is_error(start(), GRADSYNC_USAGE_ERROR, "rank"));
  const auto no_functions = sized<gradsync_store>();
  options = {sizeof(options), nullptr, &no_functions, 0, 1};
  EXPECT_TRUE(is_error(start(), GRADSYNC_USAGE_ERROR, "both `set` and `get`"));
  auto group_options = sized<gradsync_group_options>();
  group_options.log_level = 99;
  options = {sizeof(options), &group_options, nullptr, 0, 1};
  EXPECT_TRUE(is_error(start(), GRADSYNC_USAGE_ERROR, "`log_level`"));
  options.size = 0;
  EXPECT_TRUE(is_error(start(), GRADSYNC_USAGE_ERROR, "sizeof"));
  EXPECT_TRUE(is_error(gradsync_init(GRADSYNC_HOST, nullptr, nullptr), GRADSYNC_USAGE_ERROR, "`group` is NULL"));
  EXPECT_EQ(made, nullptr);
}

#if GRADSYNC_HAS_UCX
/// Returns a C store whose functions call those of `store`.
gradsync_store c_store_over(Store& store) {
  const auto set = [](void* context, const char* key, const char* value) {
    static_cast<Store*>(context)->set(key, value);
    return 0;
  };
  const auto get = [](void* context, const char* key, char* value, std::size_t capacity) {
    const auto found = static_cast<Store*>(context)->get(key);
    if (found) value[found->copy(value, capacity - 1)] = '\0';
    return found ? 1 : 0;
  };
  return {sizeof(gradsync_store), &store, set, get, nullptr};
}

TEST(StartFromC, InitTakesRanksAndAStore) {
  if (world::size() != 1) GTEST_SKIP() << "its ranks are threads, so it runs in one process only";
  Store shared = memory_store();
  const gradsync_store store = c_store_over(shared);
  const auto run_rank = [&](int rank) {
    const gradsync_init_options options{sizeof(options), nullptr, &store, rank, 2};
    gradsync_group* made = nullptr;
    EXPECT_OK(gradsync_init(GRADSYNC_HOST, &options, &made));
    EXPECT_EQ(gradsync_group_rank(made), rank);
    EXPECT_STREQ(gradsync_group_backend(made), "ucx");
    std::int32_t value = rank + 1;
    const gradsync_buffer one{&value, 1, GRADSYNC_I32, 0};
    EXPECT_OK(gradsync_allreduce(made, &one, 1, nullptr, nullptr, nullptr));
    EXPECT_EQ(value, 3);
    gradsync_group_destroy(made);
  };
  const std::jthread other(run_rank, 1);
  run_rank(0);
}
#endif

std::vector<Setup> plain_setups() {
  std::vector<Setup> setups = device_setups();
  setups.push_back({.name = "mpi", .small_rounds = false});
  return setups;
}

TEST_P(FromC, CollectivesOfUnequalCounts) {
  std::vector<gradsync_buffer> gathered;
  std::vector<gradsync_buffer> exchanged;
  for (std::size_t rank = 0; rank < ranks_; ++rank) {
    gathered.push_back(buffer(Values(rank + 1)));
    exchanged.push_back(buffer(Values(self_ + 1)));
  }
  const gradsync_buffer own = buffer(Values(self_ + 1, rank_));
  EXPECT_OK(gradsync_allgatherv(group_, &own, gathered.data(), stream_, nullptr));
  EXPECT_OK(gradsync_alltoallv(group_, gathered.data(), exchanged.data(), stream_, nullptr));
  EXPECT_EQ(read(exchanged[0]), read(own));
  EXPECT_OK(gradsync_reduce(group_, &gathered.back(), 1, 0, nullptr, stream_, nullptr));
  EXPECT_OK(gradsync_scatter(group_, rank_ == 0 ? gathered.data() : nullptr, &own, 0, stream_, nullptr));
  EXPECT_EQ(read(own)[0], rank_ == size_ - 1 ? rank_ * size_ : rank_);
  EXPECT_OK(gradsync_gather(group_, &own, rank_ == size_ - 1 ? gathered.data() : nullptr, size_ - 1, stream_, nullptr));
  EXPECT_TRUE(rank_ != size_ - 1 || read(gathered.back()) == read(own));
  if (size_ == 1) return;
  const gradsync_peer_buffer sent{buffer({rank_ + 0.5}), (rank_ + 1) % size_};
  const gradsync_peer_buffer received{buffer({0}), (rank_ + size_ - 1) % size_};
  EXPECT_OK(gradsync_send_recv(group_, &sent, 1, &received, 1, stream_, nullptr));
  EXPECT_EQ(read(received.buffer), Values{received.peer + 0.5});
}

TEST_P(FromC, AHookSparseRowsAndOwnersBucketByBucket) {
  static constexpr std::array<std::int64_t, 2> kShape{4, 2};
  const std::array<gradsync_parameter, 2> parameters{
      {{sizeof(gradsync_parameter), "table", kShape.data(), 2, GRADSYNC_F32, 0, {}, 1},
       {sizeof(gradsync_parameter), "w", kShape.data(), 1, GRADSYNC_F32, 0, {}, 0}}};
  std::array<int, 2> owners{};
  EXPECT_OK(gradsync_parameter_owners(parameters.data(), 2, size_, owners.data()));
  EXPECT_EQ(owners, (std::array{-1, 0}));
  std::array<std::size_t, 2> ids{};
  std::size_t count = 0;
  EXPECT_OK(gradsync_element_shard(130, 4, 2, ids.data(), &count));
  EXPECT_EQ(std::pair(ids[0], count), std::pair(128UL, 2UL));

  auto options = sized<gradsync_reducer_options>();
  options.sharded = options.bucket_results = true;
  options.shard_rule = GRADSYNC_WHOLE_PARAMETERS;
  options.comm_hook_name = "sum";
  options.comm_hook_context = &count;
  options.comm_hook = [](void* context, const gradsync_grad_bucket* bucket, gradsync_group* ranks) {
    EXPECT_NE(context, nullptr);
    return gradsync_allreduce(ranks, bucket->gradients, bucket->count, nullptr, bucket->stream, nullptr);
  };
  ASSERT_EQ(gradsync_reducer_create(group_, parameters.data(), 2, &options, &reducer_), GRADSYNC_OK);
  auto pass = sized<gradsync_pass_options>();
  pass.stream = stream_;
  EXPECT_OK(gradsync_begin(reducer_, &pass));
  std::array<gradsync_buffer, 2> gradients{};
  EXPECT_OK(gradsync_reducer_gradient(reducer_, 1, gradients.data()));
  machine().write(from_c(gradients[0]), Values(4, 1));
  EXPECT_OK(gradsync_mark_ready(reducer_, 1, nullptr));
  gradsync_sparse_rows rows{{machine().buffer({3}, DType::i64).data, 1, GRADSYNC_I64, 0}, buffer({5, 6})};
  auto hook = sized<gradsync_hook_options>();
  hook.rows = &rows;
  EXPECT_OK(gradsync_mark_ready(reducer_, 0, &hook));
  EXPECT_OK(gradsync_next_bucket(reducer_, nullptr, ids.data(), &gradients[1], &count));
  EXPECT_EQ(std::pair(ids[0], count), std::pair(1UL, 1UL));
  EXPECT_EQ(read(gradients[1]), Values(4, size_));
  EXPECT_OK(gradsync_finish(reducer_, nullptr));
  EXPECT_OK(gradsync_step_rows(reducer_, 0, &rows));
  EXPECT_EQ(read(rows.values), (Values{5, 6}));

  const std::array weights{buffer({}), buffer(Values(4, rank_))};
  std::array<gradsync_work*, 2> works{};
  EXPECT_OK(gradsync_allgather_in_forward_order(reducer_, weights.data(), 2, stream_, works.data()));
  EXPECT_OK(gradsync_work_wait(works[1], stream_));
  EXPECT_EQ(read(weights[1]), Values(4, 0));
  std::ranges::for_each(works, gradsync_work_destroy);
}

GRADSYNC_RUN_ON(FromC, plain_setups());

}  // namespace
}  // namespace gradsync::test

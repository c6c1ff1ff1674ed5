#include "comm/bootstrap/launcher.hpp"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "comm/bootstrap/launch_environment.hpp"
#include "tests/support/throws.hpp"
#include "tests/support/variables.hpp"

namespace gradsync::test {
namespace {

/// Returns "LAUNCHER RANK/SIZE LOCAL_RANK".
std::string launch_under(const std::string& assignments) {
  const Variables variables(assignments);
  const Launch found = launch();
  return fmt::format("{} {}/{} {}", found.launcher, found.rank, found.size, found.local_rank.value_or(-1));
}

detail::StoreLocation store_under(const std::string& assignments) {
  const Variables variables(assignments);
  return detail::find_store(launch());
}

const std::string open_mpi = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 PMIX_RANK=3 ";
const std::string hydra = "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2 ";
const std::string own_mpi = GRADSYNC_MPI_IS_OPEN_MPI != 0 ? open_mpi : hydra;
const std::string other_mpi = GRADSYNC_MPI_IS_OPEN_MPI != 0 ? hydra : open_mpi;
const std::string srun =
    "SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=3 SLURM_LOCALID=0 SLURM_STEP_NODELIST=gpu[07-09] SLURM_JOB_ID=5 ";
const std::string torchrun = "TORCHELASTIC_RUN_ID=none RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 MASTER_ADDR=head ";

TEST(Launchers, EachIsRecognised) {
  EXPECT_EQ(launch_under(""), "none 0/1 -1");
  EXPECT_EQ(launch_under(other_mpi), "another mpi 3/4 1");
  EXPECT_EQ(launch_under(srun), "slurm 2/3 0");
  EXPECT_EQ(launch_under(torchrun), "torchrun 1/2 1");
  EXPECT_EQ(launch_under("GRADSYNC_RUN_ID=1 RANK=1 WORLD_SIZE=2"), "gradsync run 1/2 -1");
  EXPECT_EQ(launch_under("RANK=5 WORLD_SIZE=8"), "variables 5/8 -1");
}

TEST(Launchers, InheritedVariablesDoNotMislead) {
  EXPECT_EQ(launch_under("RANK=0 WORLD_SIZE=1 LOCAL_RANK=0 " + other_mpi), "another mpi 3/4 1");
  EXPECT_EQ(launch_under("RANK=0 WORLD_SIZE=1 " + srun), "slurm 2/3 0");
  EXPECT_EQ(launch_under("RANK=0 WORLD_SIZE=3 " + srun), "slurm 2/3 0") << "exported by the batch script";
  EXPECT_EQ(launch_under("WORLD_SIZE=3 " + srun), "slurm 2/3 0");
  EXPECT_EQ(launch_under("SLURM_PROCID=0 SLURM_NTASKS=8 RANK=16"), "none 0/1 -1") << "a batch script is no rank";
}

TEST(Launchers, TheInnerOfTwoWins) {
  EXPECT_EQ(launch_under(srun + torchrun), "torchrun 1/2 1");
  EXPECT_EQ(launch_under(srun + "PMIX_RANK=2 PMI_RANK=2 PMI_SIZE=3 " + torchrun), "torchrun 1/2 1");
  EXPECT_EQ(launch_under(srun + other_mpi), "another mpi 3/4 1");
  EXPECT_EQ(launch_under(srun + "RANK=9 WORLD_SIZE=12"), "variables 9/12 -1");
}

TEST(Launchers, AnInteractiveShellIsNoRankButTheTasksThatItStartsAre) {
  const auto exit_with_size = [](bool has_terminal, bool is_command, bool in_foreground = true) {
    setsid();
    // The first terminal that the leader of a session opens becomes its own.
    const int master = posix_openpt(O_RDWR | O_NOCTTY);
    const int terminal = has_terminal && unlockpt(master) == 0 ? open(ptsname(master), O_RDWR) : -1;
    if (has_terminal && terminal < 0) _exit(0);
    if (int status = 0; is_command && fork() != 0) _exit(wait(&status) > 0 ? WEXITSTATUS(status) : 0);
    setpgid(0, 0);
    std::ignore = std::signal(SIGTTOU, SIG_IGN);
    if (in_foreground) tcsetpgrp(terminal, getpgrp());
    _exit(detail::evidence_of_other_ranks() ? launch().size : 1);
  };
  const Variables variables(srun + "SLURM_PTY_PORT=1");
  EXPECT_EXIT(exit_with_size(true, true), testing::ExitedWithCode(1), "");
  EXPECT_EXIT(exit_with_size(true, false), testing::ExitedWithCode(3), "") << "srun --pty ./train";
  EXPECT_EXIT(exit_with_size(true, true, false), testing::ExitedWithCode(3), "") << "timeout 1h ./train in a script";
  EXPECT_EXIT(exit_with_size(false, true), testing::ExitedWithCode(3), "");
}

#if GRADSYNC_HAS_MPI
TEST(Launchers, TheBuildsOwnMpiWinsUnlessItHasStartedALauncher) {
  EXPECT_EQ(launch_under(own_mpi), "mpi 3/4 1");
  EXPECT_EQ(launch_under("RANK=0 WORLD_SIZE=1 LOCAL_RANK=0 " + own_mpi), "mpi 3/4 1");
  EXPECT_EQ(launch_under("RANK=0 WORLD_SIZE=16 " + own_mpi), "mpi 3/4 1");
  EXPECT_EQ(launch_under("RANK=worker WORLD_SIZE=many " + own_mpi), "mpi 3/4 1");
  EXPECT_EQ(launch_under(srun + own_mpi), "mpi 3/4 1");
  EXPECT_EQ(launch_under(own_mpi + torchrun + "WORLD_SIZE=32"), "torchrun 1/32 1");
}

TEST(Launchers, RankZeroOfAnUnknownWorldSizeDoesNotRunAlone) {
  const Variables variables("PMIX_RANK=0 PMI_ID=0 GRADSYNC_STORE=/nowhere");
  EXPECT_TRUE(throws<UsageError>([] { init(); }, {"only to MPI"}));
}
#endif

TEST(Launchers, BadVariablesAreNamed) {
  EXPECT_TRUE(throws<UsageError>([] { launch_under("RANK=one WORLD_SIZE=2"); }, {"RANK is \"one\""}));
  EXPECT_TRUE(throws<UsageError>([] { launch_under("RANK=2 WORLD_SIZE=2"); }, {"counted from 0"}));
  EXPECT_TRUE(throws<UsageError>([] { launch_under("WORLD_SIZE=2"); }, {"RANK is not set"}));
  EXPECT_TRUE(throws<UsageError>([] { launch_under("RANK=0 WORLD_SIZE=0"); }, {"WORLD_SIZE is \"0\""}));
  EXPECT_TRUE(throws<UsageError>([] { store_under(other_mpi); }, {"not built with", "MASTER_ADDR"}));
  EXPECT_TRUE(throws<UsageError>([] { store_under(torchrun + "MASTER_PORT=70000"); }, {"MASTER_PORT", "65535"}));
  EXPECT_TRUE(throws<UsageError>([] { store_under(srun + "GRADSYNC_STORE=tcp://head"); }, {"HOST:PORT"}));
  EXPECT_TRUE(throws<UsageError>([] { store_under(srun + "GRADSYNC_STORE=redis://a:1"); }, {"or a directory"}));
  EXPECT_TRUE(throws<UsageError>([] { store_under(srun + "MASTER_ADDR=head:80"); }, {"belongs in MASTER_PORT"}));
  const std::string nested = srun + torchrun + "RANK=0 WORLD_SIZE=1 TORCHELASTIC_USE_AGENT_STORE=True";
  EXPECT_TRUE(throws<UsageError>([&] { store_under(nested); }, {"give it --nnodes"}));
  const Variables alone("SLURM_PROCID=1");
  EXPECT_TRUE(throws<UsageError>([] { init(); }, {"SLURM_PROCID is 1", "alone"}));
}

TEST(Launchers, ValuesMayComeFromAFileWithWindowsLineEnds) {
  Variables variables("");
  variables.set("RANK", "1\r");
  variables.set("WORLD_SIZE", " 2\r");
  variables.set("MASTER_ADDR", "head\r");
  EXPECT_EQ(detail::find_store(launch()).address.text(), "head:29500");
}

TEST(Launchers, TheStoreIsFound) {
  using detail::tcp::ServedBy;
  EXPECT_EQ(store_under(torchrun).server, ServedBy::rank_0);
  EXPECT_EQ(store_under(torchrun + "TORCHELASTIC_USE_AGENT_STORE=True").server, ServedBy::torchrun);
  EXPECT_EQ(store_under(srun + "GRADSYNC_STORE=/shared/job").directory, "/shared/job");
  EXPECT_EQ(store_under(srun + "GRADSYNC_STORE=tcp://[::1]:99").address.host, "::1");
  EXPECT_EQ(store_under(srun + "MASTER_ADDR=[::1]").address.host, "::1");
  EXPECT_EQ(store_under(srun).address.host, "gpu07");
  EXPECT_EQ(store_under(srun + "SLURM_STEP_NUM_NODES=1").address.host, "127.0.0.1");
  EXPECT_NE(store_under(srun + "SLURM_STEP_ID=0").address.port, store_under(srun + "SLURM_STEP_ID=1").address.port);
  EXPECT_EQ(store_under(srun + "MASTER_ADDR=head MASTER_PORT=7").address.text(), "head:7");
  EXPECT_EQ(detail::first_slurm_host("a,b"), "a");
  EXPECT_EQ(detail::first_slurm_host("rack[2,4]-n[010-020],login"), "rack2-n010");
}

}  // namespace
}  // namespace gradsync::test

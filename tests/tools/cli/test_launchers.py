"""`replay` and `bench` take their ranks from any launcher. SIMULATED is the command on the simulated device."""

import json
import os
import shutil
import subprocess
import unittest

from command import PROGRAM, CommandTest, free_port_pair, gradsync

BUILD = gradsync("--version").stdout
# Debian's names for the launchers of both MPIs.
MPI_LAUNCHERS = [["mpirun.openmpi"], ["mpiexec.mpich", "-launcher", "fork", "-hosts", "127.0.0.1"]]
needs_simulated = unittest.skipUnless("SIMULATED" in os.environ, "needs NCCL")


def master():
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port_pair())}


class Launchers(CommandTest):
    def setUp(self):
        super().setUp()
        self.words = ["replay", self.trace(), "--json", "--timeout", 30]

    def report_of(self, *jobs):
        """Runs each (variables, command) at the same time, and returns the backend and size in their one report."""
        processes = []
        for variables, command in jobs:
            env = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | variables
            pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            processes.append(self.enterContext(subprocess.Popen(list(map(str, command)), env=env, text=True, **pipes)))
            self.addCleanup(processes[-1].kill)
        outputs, errors = zip(*(process.communicate(timeout=120) for process in processes), strict=True)
        self.assertEqual([process.returncode for process in processes], [0] * len(jobs), errors)
        self.report = json.loads("".join(outputs))
        self.assertEqual(self.report["wrong"], 0)
        return self.report["backend"], self.report["ranks"]

    def test_its_own_ranks_over_ucx(self):
        result = gradsync("replay", self.trace(), "--backend", "ucx", "--ranks", 3)
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        self.assertIn("3 ranks over UCX", result.stdout)

    def test_its_own_ranks_in_a_containers_world_of_one(self):
        platform = master() | {"RANK": "0", "WORLD_SIZE": "1"}
        expected = "mpi" if "MPI: yes" in BUILD else "ucx"
        self.assertEqual(self.report_of((platform, [PROGRAM, *self.words, "--ranks", 3])), (expected, 3))
        self.assertEqual(self.report_of((platform, [PROGRAM, *self.words]))[1], 2)

    def test_gradsync_run_inside_another_launcher(self):
        outer = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "4", "SLURM_STEP_NUM_TASKS": "4"}
        self.assertEqual(self.report_of((outer, [PROGRAM, "run", "-n", 3, PROGRAM, *self.words])), ("ucx", 3))

    def test_gradsync_run_on_two_hosts(self):
        for secret in ({}, {"GRADSYNC_TOKEN": "shared"}):
            run = [PROGRAM, "run", "-n", 2, "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port"]
            run.append(free_port_pair())
            hosts = [
                (secret | {"GRADSYNC_HOST_ID": host}, [*run, "--node-rank", host, PROGRAM, *self.words])
                for host in "10"
            ]
            self.assertEqual(self.report_of(*hosts), ("ucx", 4))

    def test_plain_variables(self):
        job = master() | {"WORLD_SIZE": "3"}
        self.assertEqual(self.report_of(*[(job | {"RANK": r}, [PROGRAM, *self.words]) for r in "210"]), ("ucx", 3))

    def test_the_variables_of_srun(self):
        job = master() | {"SLURM_JOB_ID": "5", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "3", "SLURM_STEP_NUM_TASKS": "3"}
        ranks = [(job | {"SLURM_PROCID": r, "SLURM_LOCALID": r}, [PROGRAM, *self.words]) for r in "012"]
        self.assertEqual(self.report_of(*ranks), ("ucx", 3))

    @unittest.skipUnless(all(shutil.which(words[0]) for words in MPI_LAUNCHERS), "needs Open MPI and MPICH")
    def test_the_launchers_of_both_mpis(self):
        found = [self.report_of((master(), [*words, "-n", 3, PROGRAM, *self.words])) for words in MPI_LAUNCHERS]
        self.assertEqual(sorted(found), [("mpi" if "MPI: yes" in BUILD else "ucx", 3), ("ucx", 3)])
        for words in MPI_LAUNCHERS:
            command = [*words, "-n", 2, PROGRAM, *self.words, "--backend", "ucx"]
            self.assertEqual(self.report_of((master(), command)), ("ucx", 2))

    def test_flags_that_contradict_the_launcher(self):
        for flags, words in ((["--ranks", 3], "the launcher started 2"), (["--backend", "mpi"], "--backend mpi")):
            self.assert_rejected(gradsync("run", "-n", 2, PROGRAM, *self.words, *flags), words)

    @needs_simulated
    def test_nccl_is_chosen_only_if_every_rank_has_a_gpu_of_its_own(self):
        simulated = os.environ["SIMULATED"]
        for programs, local_ranks, expected in (
            ([simulated, simulated], "01", "nccl"),
            ([simulated, simulated], "00", "ucx"),
            ([simulated, PROGRAM], "01", "ucx"),
        ):
            job = master() | {"WORLD_SIZE": "2"}
            ranks = [
                (job | {"RANK": str(rank), "LOCAL_RANK": local_ranks[rank]}, [programs[rank], *self.words])
                for rank in (0, 1)
            ]
            self.assertEqual(self.report_of(*ranks), (expected, 2))

    def test_bench_over_ucx_has_no_peer_and_gives_a_cost_model(self):
        def rows(*mode):
            command = [PROGRAM, "run", "-n", 2, PROGRAM, "bench", *mode, "-n", 1, "-w", 0, "--runs", 1, "--json"]
            self.assertEqual(self.report_of(({}, command)), ("ucx", 2))
            return [(row["what"], row["peer"]) for row in self.report["rows"]]

        self.assertEqual(rows("trace", self.trace()), [("step", None)])
        self.assertEqual(rows("launch"), [("quiet hook", None), ("launching hook", None)])
        self.assertEqual(rows("-b", "1K", "-e", "1M", "-f", 1024), [("allreduce", None)] * 2)
        (self.folder / "bench.json").write_text(json.dumps(self.report))
        result = gradsync("predict", self.trace(), "--model", self.folder / "bench.json", "--ranks", 2, "--json")
        self.assertIn("gradsync bench over UCX", result.stdout, result.stderr)

"""How a whole program starts under each launcher, and what a straggler does to the launcher's job.

SIMULATED is the package on the simulated device.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from plain_ranks import master, run_ranks
from whole_programs import MPIRUN, TORCHRUN, ProgramTest, run, source_of

EXAMPLES = Path(__file__).resolve().parents[3] / "tools/examples"


class Launching(ProgramTest):
    def test_the_examples(self):
        self.assert_prints(run(MPIRUN, EXAMPLES / "train_torch.py", CUDA_VISIBLE_DEVICES=""), "2 ranks over mpi")
        self.assert_prints(run(TORCHRUN, EXAMPLES / "train_torch.py", CUDA_VISIBLE_DEVICES=""), "2 ranks over ucx")
        self.assert_prints(run(MPIRUN, EXAMPLES / "train_tokens.py", CUDA_VISIBLE_DEVICES=""), "with 1 step skipped")
        self.assert_prints(run([sys.executable], EXAMPLES / "train_numpy.py"), "y = 3.000 x -1.000")

    def test_muon_with_owners_changes_no_bit_and_resumes_on_other_ranks(self):
        def launch(ranks, *options):
            command = ["mpirun", "-n", str(ranks), sys.executable, EXAMPLES / "train_muon.py", *map(str, options)]
            return subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=200, check=True).stdout

        def train(ranks, *options):
            return re.search(r"loss ([\d.]+), weights (\w+)", launch(ranks, *options)).groups()

        for rule in ("whole_parameters", "elements"):
            with tempfile.TemporaryDirectory() as folder:
                options = ["--rule", rule, "--steps"]
                whole = train(3, *options, 12, "--unsharded")
                train(3, *options, 10, "--checkpoint", folder)
                saved = {file: file.read_bytes() for file in Path(folder).iterdir()}
                launch(2, *options, 10, "--checkpoint", folder)
                rewritten = [file.name for file, contents in saved.items() if file.read_bytes() != contents]
                self.assertEqual(rewritten, [], "a job with no steps left must leave its checkpoint alone")
                shutil.copytree(folder, f"{folder}/copy")
                self.assertEqual(train(3, *options, 12, "--checkpoint", folder), whole)
                resumed = train(2, *options, 12, "--checkpoint", f"{folder}/copy")
                self.assertAlmostEqual(float(resumed[0]), float(whole[0]), delta=1e-4)

    def test_ranks_that_a_launcher_has_numbered_meet_at_the_master_address(self):
        program = """
            with gradsync.init() as group:
                group.allreduce(total := np.array([group.rank + 1]))
                say(*gradsync.launch()[:4], gradsync.local_rank(), group.backend, total[0], "torch" in sys.modules)
        """
        step = {"SLURM_STEP_ID": "0", "SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "localhost"}
        for launcher, size, ranks, more in [
            ("variables", "WORLD_SIZE", ("RANK", "LOCAL_RANK"), {}),
            ("slurm", "SLURM_STEP_NUM_TASKS", ("SLURM_PROCID", "SLURM_LOCALID"), step),
            ("another mpi", "PMI_SIZE", ("PMI_RANK", "MPI_LOCALRANKID"), {}),
        ]:
            common = {size: "2", "CUDA_VISIBLE_DEVICES": ""} | more
            variables = [common | dict.fromkeys(ranks, rank) for rank in "01"]
            for rank, result in enumerate(run_ranks([sys.executable, "-c", source_of(program)], variables)):
                with self.subTest(launcher, rank=rank):
                    self.assert_prints(result, f"{launcher} {rank} 2 {rank} {rank} ucx 3 False")

    def test_ranks_may_be_threads_that_meet_in_a_store_of_their_own(self):
        program = """
            from concurrent.futures import ThreadPoolExecutor
            from pathlib import Path
            class InMemory(dict):
                set = dict.__setitem__
            def total(rank, store):
                with gradsync.init(rank=rank, size=2, store=store) as group:
                    group.allreduce(value := np.array([group.rank + 1]))
                    return value[0]
            for store in (InMemory(), Path("store")):
                with ThreadPoolExecutor(2) as threads:
                    say(*threads.map(total, (0, 1), (store, store)))
        """
        self.assert_prints(run([sys.executable], program), "3 3\n3 3\n")

    def test_a_process_that_cannot_reach_the_other_ranks_does_not_train_alone(self):
        program = """
            for start in (gradsync.init, gradsync.mpi_group):
                try:
                    start()
                except gradsync.UsageError as error:
                    say(error)
        """
        result = run([sys.executable], program, WORLD_SIZE="2")
        self.assertEqual(result.stdout.count("WORLD_SIZE is 2"), 2, result.stdout + result.stderr)

    def test_processes_that_torch_spawned_train_together_or_not_at_all(self):
        # The processes are forked, so that PyTorch is imported only once.
        program = """
            import errno, socket, warnings, torch, torch.distributed as dist
            from gradsync.torch import DistributedDataParallel
            def step(name, rank):
                model = DistributedDataParallel(torch.nn.Linear(1, 1))
                model(torch.tensor([1.0 + 2 * rank])).backward()
                say(name, model.group.rank, gradsync.local_rank(), model.module.weight.grad.item())
                if dist.is_initialized():
                    dist.barrier()
                    dist.destroy_process_group()
                model.group.barrier()
            def distributed_in_a_file(rank):
                dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
                del os.environ["MASTER_ADDR"]
                os.environ["WORLD_SIZE"] = "2"
                step("file", rank)
            def distributed_first(rank):
                os.environ.update(RANK=str(rank), WORLD_SIZE="2")
                dist.init_process_group("gloo")
                step("first", rank)
            def distributed_last(rank):
                os.environ["MASTER_ADDR"] = "localhost"
                gradsync.init(rank=rank, size=2)
                dist.init_process_group("gloo", rank=rank, world_size=2)
                with socket.socket() as probe:
                    assert probe.connect_ex(("127.0.0.2", int(os.environ["MASTER_PORT"]))) == errno.ECONNREFUSED
                step("last", rank)
            def name_published_late(rank):
                resolve, answers = socket.getaddrinfo, iter([False, False, True])
                def slowly(*arguments):
                    if not next(answers):
                        raise socket.gaierror(socket.EAI_NONAME, "not known yet")
                    return resolve(*arguments)
                socket.getaddrinfo = slowly
                gradsync.init(rank=rank, size=2)
                step("late", rank)
            def name_of_loopback(rank):
                os.environ["MASTER_ADDR"] = "LOCALHOST"
                with warnings.catch_warnings(record=True) as caught:
                    gradsync.init(rank=rank, size=2)
                assert any("is the loopback address" in str(one.message) for one in caught) == (rank == 0)
                step("loopback", rank)
            def smaller_group_later(rank):
                gradsync.init(rank=rank, size=2)
                gradsync.init(rank=0, size=1)
                step("smaller", rank)
            def torchrun_in_each_task(rank):
                os.environ.update(SLURM_PROCID=str(rank), SLURM_STEP_NUM_TASKS="2", RANK="0", WORLD_SIZE="1")
                os.environ.update(TORCHELASTIC_RUN_ID="1", TORCHELASTIC_USE_AGENT_STORE="True")
                try:
                    gradsync.init(options=gradsync.GroupOptions(timeout=1))
                except gradsync.UsageError as error:
                    say("nested" if "--nnodes" in str(error) else error, rank)
            def no_ranks(rank):
                try:
                    step("alone", rank)
                except gradsync.UsageError as error:
                    say("refused" if f"started this as process {rank}" in str(error) else error, rank)
            together = distributed_in_a_file, distributed_first, distributed_last, smaller_group_later
            for work in (*together, name_published_late, name_of_loopback, torchrun_in_each_task, no_ranks):
                torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
            torch.multiprocessing.start_processes(no_ranks, nprocs=1, start_method="fork")
        """
        with master() as address:
            result = run([sys.executable], program, CUDA_VISIBLE_DEVICES="", **address)
        self.assertEqual(result.returncode, 0, result.stderr)
        names = "file", "first", "last", "smaller", "late", "loopback"
        together = [f"{name} {rank} {rank} 2.0" for name in names for rank in (0, 1)]
        refused = ["nested 0", "nested 1", "refused 0", "refused 1"]
        self.assertCountEqual(result.stdout.splitlines(), [*together, *refused, "alone 0 0 1.0"])

    def test_a_rank_that_was_given_one_gpu_uses_that_one(self):
        program = "say(gradsync.local_rank(), gradsync.launch().local_rank, gradsync.local_device())"
        rank_3 = {"RANK": "3", "LOCAL_RANK": "3", "WORLD_SIZE": "4"}
        self.assert_prints(run([sys.executable], program, CUDA_VISIBLE_DEVICES="", **rank_3), "3 3 cpu")
        one_gpu = "import torch; torch.cuda.device_count = lambda: 1; " + program
        self.assert_prints(run([sys.executable], one_gpu, **rank_3), "3 3 cuda:0")
        if "SIMULATED" in os.environ:
            program = "say(gradsync.local_device(), gradsync.init('cuda', rank=0, size=1).device)"
            self.assert_prints(run([sys.executable], program, PYTHONPATH=os.environ["SIMULATED"], **rank_3), "cuda:3 3")

    def test_a_platforms_variables_around_mpirun_do_not_split_the_job(self):
        platform = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
        self.assert_prints(run(MPIRUN, "say('size', gradsync.init().size)", **platform), "size 2")
        if "SIMULATED" in os.environ:
            program = "say('size', gradsync.init(f'cuda:{gradsync.local_rank()}').size)"
            self.assert_prints(run(MPIRUN, program, PYTHONPATH=os.environ["SIMULATED"], **platform), "size 2")

    @unittest.skipUnless("SIMULATED" in os.environ, "needs NCCL")
    def test_torchrun_starts_nccl_on_the_simulated_device(self):
        program = """
            import ctypes
            group = gradsync.init(gradsync.local_rank(), gradsync.GroupOptions(timeout=60))
            reducer = gradsync.Reducer(group, [gradsync.Parameter("w", (4,))], compute_norm=True)
            # The simulated device's memory is host memory, so ctypes can write to it.
            ctypes.c_float.from_address(gradsync._core.gradient(reducer._handle, 0)).value = 2 + 2 * group.rank
            reducer.begin()
            reducer.mark_ready(0)
            norm = reducer.finish().norm()
            group.allreduce(reducer.gradient(0))
            say(group.backend, group.size, reducer.gradient(0).__dlpack_device__(), norm.value)
        """
        self.assert_prints(run(TORCHRUN, program, PYTHONPATH=os.environ["SIMULATED"]), "nccl 2 (2, 1) 3.0")


class Stragglers(unittest.TestCase):
    """MPI gets at least 10 s to start or end. These programs sleep through that, so they run at the same time."""

    NEVER_STARTS = """
        if gradsync.launch().rank == 1:
            time.sleep(150)
            say("still here")
        gradsync.init(options=gradsync.GroupOptions(timeout=1))
    """
    STARTS_LATE = """
        if gradsync.launch().rank == 0:
            try:
                gradsync.init(options=gradsync.GroupOptions(timeout=1))
            except gradsync.GroupTimeoutError as error:
                say("blamed", error.culprits)
            finally:
                open("timed out", "w").close()
        while not os.path.exists("timed out"):
            time.sleep(0.05)
        say("size", gradsync.init().size)
    """
    NEVER_ENDS = """
        group = gradsync.init(options=gradsync.GroupOptions(timeout=3))
        try:
            time.sleep(150) if group.rank == 0 else group.barrier()
        except gradsync.GroupTimeoutError as error:
            say("timed out on", error.culprits)
    """

    @classmethod
    def setUpClass(cls):
        def run_apart(program):
            # Jobs that start together would race to create Open MPI's one session folder.
            with tempfile.TemporaryDirectory() as session:
                return run(MPIRUN, program, TMPDIR=session)

        with ThreadPoolExecutor(3) as threads:
            results = threads.map(run_apart, (cls.NEVER_STARTS, cls.STARTS_LATE, cls.NEVER_ENDS))
            cls.never_starts, cls.starts_late, cls.never_ends = results

    def test_init_does_not_wait_for_a_rank_that_never_starts(self):
        result = self.never_starts
        self.assertEqual((result.returncode, result.stdout), (1, ""), result.stderr)
        self.assertRegex(result.stderr, "GroupTimeoutError: start-up timed out .* not known")

    def test_init_can_be_retried_once_the_straggler_has_started(self):
        result = self.starts_late
        self.assertEqual((result.returncode, result.stdout), (0, "blamed []\nsize 2\nsize 2\n"), result.stderr)

    def test_a_timeout_has_its_own_class_and_the_straggler_does_not_hold_up_the_exit(self):
        result = self.never_ends
        self.assertIn("timed out on [0]", result.stdout)
        self.assertIn("MPI_Finalize has not returned", result.stderr)
        self.assertEqual(result.returncode, 1)

#!/usr/bin/env bash
# usage: gather.sh BUILD OUT [--simulated]
# Copies into OUT all that `run` needs on a GPU host: the programs of a finished build, Open MPI, and their libraries.
set -euo pipefail
root=$(cd "$(dirname "$(readlink -f "$0")")/../.." && pwd)
source "$root/tools/setup.sh"
build=$1 out=$2

sim='' command=tools/gradsync examples=tools/examples module=tools/python/_core.abi3.so
if [[ ${3-} == --simulated ]]; then
  sim=-sim command=tests/sim/gradsync-sim examples=tests module=tests/tools/python/_core_simulated.so
fi
if [[ -e $out && ! -e $out/gpu-check.packed && -n $(ls -A "$out") ]]; then
  say "$out has other things in it; name an empty folder"
  exit 2
fi

rm -rf "$out"
mkdir -p "$out/python" "$out/elastic"
touch "$out/gpu-check.packed"
"$root/tools/gpu/bundle_mpi.sh" "$out"

install -s "$build/$command" "$out/bin/gradsync"
for program in tests/{suite,kernels,reducer/autograd/autograd,faults/job,elastic/elastic-job,tools/gpu/count-gpus} "$examples"/{flat_trainer,from_nccl}; do
  install -s "$build/$program$sim" "$out/bin/${program##*/}"
done
install -s "$build"/tools/{mpi,thread}_peer "$out/bin/"
install "$root/tools/gpu/as-own-host" "$out/bin/"
ldd "$build/$command" "$build/tests/suite$sim" | awk '/=> \//{print $3}' | sort -u |
  grep -vE '/lib(c|m|dl|pthread|rt|util|gcc_s|stdc\+\+|nccl|cuda)\.so' | xargs -I{} cp -L {} "$out/lib/"

cp -r "$root/tools/python/gradsync" "$root"/tests/tools/python/{test_{torch,drop_in},torch_ranks,whole_programs}.py \
  "$root/tests/tools/python/scripts" "$root"/tests/support/{plain_ranks,run_unittest}.py "$out/python/"
install -s "$build/$module" "$out/python/gradsync/_core.abi3.so"
cp -r "$root"/tools/gpu/{run,checks.sh} "$root"/tools/{traces,peers} "$root/tests/cases" \
  "$root"/tests/tools/cli/{check_cases,reference}.py "$root/tests/faults/campaign.py" "$out/"
cp "$root"/tests/elastic/{recovery_campaign,scheduler}.py "$out/elastic/"
say "packed $(du -sm "$out" | cut -f1) MB into $out; on the GPU host, run its ./run"

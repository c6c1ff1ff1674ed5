# Sourced by tools/run, tools/test, tools/wheel and .ci/run, with `root` set to the top of the sources.

# Debian's packages, each with a command that succeeds if it is already there, however it was installed.
library_needs=(
  'g++: command -v "${CXX:-c++}"'
  'meson: command -v meson'
  'ninja-build: command -v ninja'
  'pkg-config: command -v pkg-config'
  'libucx-dev: pkg-config ucx'
  'libasio-dev: echo "#include <asio/version.hpp>" | "${CXX:-c++}" -E -x c++ -'
  'libspdlog-dev: pkg-config spdlog'
  'libfmt-dev: pkg-config fmt'
  'libhwy-dev: pkg-config libhwy'
  'nlohmann-json3-dev: pkg-config nlohmann_json'
  'zlib1g-dev: pkg-config zlib'
)
build_needs=(
  "${library_needs[@]}"
  'openmpi-bin: command -v mpirun'
  'libopenmpi-dev: pkg-config ompi-c'
  'libcli11-dev: pkg-config CLI11'
  'rapidjson-dev: pkg-config RapidJSON'
)
python_headers_need='python3-dev: python3 -c "import os, sysconfig; os.stat(sysconfig.get_path(\"include\") + \"/Python.h\")"'
test_needs=(
  'ccache: command -v ccache'
  'python3: command -v python3'
  'iproute2: PATH+=:/usr/sbin command -v ip'
  "$python_headers_need"
  'libgtest-dev: pkg-config gtest'
  'librapidcheck-dev: echo "#include <rapidcheck.h>" | "${CXX:-c++}" -E -x c++ -'
)
venv_need='python3-venv: python3 -c "import ensurepip"'
git_need='git: command -v git'
mpich_needs=('mpich: command -v mpirun.mpich' 'libmpich-dev: pkg-config mpich')

# The Meson suites that the quick tier leaves out. Every other test is in it.
slow_suites=(command examples gpu-check install machine-code model pictures python real-nccl)

say() { echo "gradsync: $*" >&2; }

# install_missing NEED...
install_missing() {
  local need missing=() as_root=()
  for need in "$@"; do
    eval "${need#*: }" >/dev/null 2>&1 || missing+=("${need%%: *}")
  done
  ((${#missing[@]} > 0)) || return 0
  if ! command -v apt-get >/dev/null; then
    say "these are missing; install your system's equivalents of Debian's ${missing[*]}"
    exit 1
  fi
  ((EUID == 0)) || as_root=(sudo)
  say "installing ${missing[*]}"
  # One unreachable source should not stop the others from serving.
  "${as_root[@]}" apt-get update -qq >&2 || true
  if ! "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null; then
    say "that failed; as root, run: apt-get install ${missing[*]}"
    exit 1
  fi
}

# install_python FOLDER PACKAGE... makes an environment with the packages, unless it is there already.
install_python() {
  local folder=$1
  shift
  [[ $(cat "$folder/installed" 2>/dev/null) != "$*" ]] || return 0
  say "installing $* into $folder"
  python3 -m venv "$folder" && "$folder/bin/pip" install -q --no-compile "$@" >&2 || return
  echo "$*" >"$folder/installed"
}

# configure FOLDER [-DNAME=VALUE...] makes the build folder, or changes the options of one that exists.
configure() {
  local folder=$1 output option
  shift
  if [[ ! -f $folder/build.ninja ]]; then
    output=$(meson setup "$folder" "$root" "$@" 2>&1) || { echo "$output" >&2 && exit 1; }
    grep WARNING <<<"$output" >&2 || true
    say "building with $(sed -nE 's/^ +(MPI|UCX|CUDA|NCCL) *: (YES|NO)$/\1: \L\2/p' <<<"$output" | paste -sd, | sed 's/,/, /g')"
    return
  fi
  # Even an option that changes nothing would make Meson spend seconds on writing the build files again.
  for option in "$@"; do
    option=${option#-D}
    grep -qsxF "${option/=/ = }" "$folder/meson-private/cmd_line.txt" || meson configure "$folder" "-D$option" >&2
  done
}

# compile FOLDER [TARGET...] keeps standard output clean, and says nothing if there is nothing to do.
compile() {
  local folder=$1
  shift
  [[ $(ninja -C "$folder" -n "$@") == *'no work to do'* ]] || ninja -C "$folder" "$@" >&2
}

# run_tests FOLDER [MESON_TEST_OPTION...] runs three programs at a time; each starts several ranks, but often waits.
run_tests() {
  local folder=$1 status=0 logs
  shift
  # Meson adds the name of a --wrapper to that of the log.
  rm -f "$folder"/meson-logs/testlog*.json
  meson test -C "$folder" --num-processes 3 --print-errorlogs "$@" || status=$?
  logs=("$folder"/meson-logs/testlog*.json)
  if [[ -s ${logs[0]} ]]; then
    python3 "$root/tests/support/summarize.py" "${logs[0]}"
  elif ((status == 0)) && [[ " $* " != *' --list '* ]]; then
    say "no test was chosen; the suites ${slow_suites[*]} need --all or --suite"
    status=1
  fi
  return "$status"
}

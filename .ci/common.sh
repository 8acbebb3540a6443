# Sourced by each script here: strict mode, the repository root, and a cache for tools and downloads.
# shellcheck shell=bash
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

cache=${DELTAFIN_CI_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/deltafin-ci}

# A developer's own settings must not reach what is tested.
export DELTAFIN_CONFIG=/dev/null

fail() {
    echo "error: $*" >&2
    exit 1
}

step() {
    printf '\n==> %s\n' "$*" >&2
    "$@"
}

debian_packages() {
    dpkg --status "$@" >/dev/null 2>&1 && return
    step apt-get update -qq
    DEBIAN_FRONTEND=noninteractive step apt-get install -qq --no-install-recommends "$@" >/dev/null
}

# conda_env PREFIX PACKAGE...: installs the packages there, unless an earlier run installed the same list.
conda_env() {
    local prefix=$1
    shift
    if [[ -f $prefix/.packages && $(<"$prefix/.packages") == "$*" ]]; then return; fi
    command -v micromamba >/dev/null || fail "micromamba is needed to install $*; put it on PATH"
    step micromamba create --yes --log-level error --prefix "$prefix" --override-channels --channel conda-forge "$@" >/dev/null
    echo "$*" >"$prefix/.packages"
}

# Installs the pinned Python and its tools in $cache/python.
python_env() {
    # PyPI's torch brings gigabytes of CUDA libraries; this build is a 340 MB download.
    conda_env "$cache/python" python=3.13 pytorch-cpu=2.14.1 numpy=2.5.4 pip
    "$cache/python/bin/python" -m pip install --quiet --root-user-action ignore --requirement .ci/requirements.txt
}

# Puts a Rust with the Arm targets first on PATH: 1.94, the kernels' oldest supported one.
arm_toolchain() {
    debian_packages gcc-aarch64-linux-gnu libc6-dev-arm64-cross
    conda_env "$cache/rust-arm" {rust,rust-std-aarch64-unknown-linux-gnu,rust-std-aarch64-apple-darwin}=1.94.0
    export PATH=$cache/rust-arm/bin:$PATH CARGO_TARGET_DIR=$PWD/target/arm
}

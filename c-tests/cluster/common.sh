# shellcheck shell=bash
# Shared by the tests of instance types and simulated hosts. `make test-cluster` builds what they need.
# shellcheck disable=SC2034
here=$(dirname "$(realpath "$0")")
build=$(realpath "${BUILD:-build}")
conda=$build/conda
unprivileged=1
# shellcheck source=c-tests/command/common.sh
. "$here/../command/common.sh"
export MPIR_CVAR_ENABLE_HEAVY_YIELD=1

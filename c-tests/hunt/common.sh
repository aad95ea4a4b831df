# shellcheck shell=bash
# Shared by the tests that hunt real programs.
# shellcheck source=c-tests/command/common.sh
. "$(dirname "$0")/../command/common.sh"

top=$(realpath "$(dirname "$0")/../..")
build=$(dirname "$(dirname "$SOFTEFA")")
# shellcheck disable=SC2034
bugs=$build/examples/bugs prey=$build/tests/hunt/prey
# Debian's libfabric would otherwise catch SIGABRT.
export IPATH_NO_BACKTRACE=1
# Some builds of libfabric search this twice as they start, which takes longer than the programs.
[ "${1:-}" != --isolated ] || mount --bind /dev/null /proc/kallsyms || true

# line FILE TEXT: FILE and the number of its last line that has TEXT, as a stack gives them.
line() {
	echo "$1:$(grep -nF -- "$2" "$top/$1" | tail -n 1 | cut -d: -f1)"
}

# names FILTER FILE TEXT: whether the stack of an entry that the filter gives goes through that line.
names() {
	# shellcheck disable=SC2016
	holds "any($1 | .stack[]; endswith(\$line))" --arg line "$(line "$2" "$3")"
}

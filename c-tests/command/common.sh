# shellcheck shell=bash
# Shared by the tests of the command. A test defines functions named case_*, and ends with
# `run_cases "$@"`; arguments select cases by name. Each case runs with `set -e`, in an empty
# directory, on a host of its own, and its processes end with it. A test that sets `unprivileged`
# runs its cases as a user with no privileges, with the 64 MiB of /dev/shm that Docker gives.
set -u
: "${SOFTEFA:?must name the softefa command}"
unset "${!FI_@}" "${!OMPI_MCA_@}" "${!MPIR_CVAR_@}"
export PATH=$PATH:/usr/sbin:/sbin

softefa() {
	"$SOFTEFA" "$@"
}

fail() {
	echo "line ${BASH_LINENO[-4]}: $*" >"$work/why"
	exit 1
}

equal() {
	[ "$1" = "$2" ] || fail "got ${1@Q}, not ${2@Q}"
}

# exits STATUS COMMAND...: leaves its output in the files out and err.
exits() {
	local status=0
	# The note that a job carried no traffic comes just after its end, and must not land in the next one's file.
	command -p rm -f err
	"${@:2}" >out 2>err || status=$?
	[ $status = "$1" ] || fail "exit status $status, not $1: $(cat out err | tail -n 5 | cat -v)"
}

# says FILE TEXT
says() {
	grep -aqF -- "$2" "$1" || fail "no ${2@Q} in: $(cat -v "$1")"
}

# holds FILTER [JQ_ARGUMENT...]: whether the JSON in the file out satisfies a jq filter.
holds() {
	jq -e "$@" out >/dev/null || fail "not $1 in: $(head -c 2000 out)"
}

# inert FILE: it is UTF-8, with nothing that a terminal would act on.
inert() {
	iconv -f UTF-8 -t UTF-8 "$1" >/dev/null || fail "$1 is not UTF-8"
	! LC_ALL=C grep -aqP '[\x00-\x1f\x7f]|\xc2[\x80-\x9f]|\xe2\x80\xae' "$1" || fail "raw in: $(cat -v "$1")"
}

eventually() {
	for _ in {1..600}; do
		if "$@"; then return; fi
		sleep 0.05
	done
	fail "never true: $*"
}

gone() {
	! kill -0 "$1" 2>/dev/null
}

listening() {
	[ -n "$(ss -Hltn "sport = $1")" ]
}

# start_pair PORT SIZE COUNT [FLAG...]: fi_pingpong's server and client, each under `softefa run FLAG...`.
# It sets server and client. Each sends COUNT messages of SIZE bytes, with no header added.
start_pair() {
	local run=("$SOFTEFA" run "${@:4}" -- "${pingpong:-fi_pingpong}" -e rdm -S "$2" -I "$3")
	"${run[@]}" -B "$1" >"server$1" 2>&1 &
	server=$!
	eventually listening "$1"
	"${run[@]}" -P "$1" 127.0.0.1 >"client$1" 2>&1 &
	client=$!
}

transfer() {
	start_pair "$@"
	{ wait $client && wait $server; } || fail "the transfer failed: $(cat "server$1" "client$1")"
}

# ./pair is a short transfer between two processes.
write_pair() {
	cat >pair <<-'END'
		#!/bin/sh
		port=$((9000 + $$))
		fi_pingpong -e rdm -S 1000 -I 5 -B $port &
		until ss -Hltn "sport = $port" | grep -q .; do sleep 0.02; done
		fi_pingpong -e rdm -S 1000 -I 5 -P $port 127.0.0.1 && wait $!
	END
	chmod +x pair
}

# busy COUNT: whether so many queue pairs have sent and received.
busy() {
	softefa qps --json | jq -e "map(select(.counters | .send_wrs > 0 and .recv_wrs > 0)) | length == $1" >/dev/null
}

run_cases() {
	local name names status=0 unshare=(unshare --net --mount --pid --kill-child --mount-proc)
	if [ "${1:-}" = --isolated ]; then
		set -e
		ip link set lo up
		mount -t tmpfs ${unprivileged:+-o size=64m} shm /dev/shm
		if [ -n "${unprivileged:-}" ]; then
			chmod 1777 "$work"
			exec "$(dirname "$0")/../as-user" "$0" --case "$2"
		fi
		run_cases --case "$2"
	elif [ "${1:-}" = --case ]; then
		set -e
		cd "$work"
		export TMPDIR=$work HOME=$work
		"case_$2"
		exit
	fi
	[ "$EUID" = 0 ] || unshare+=(--map-root-user)
	names=("$@")
	[ $# != 0 ] || mapfile -t names < <(compgen -A function case_)
	for name in "${names[@]}"; do
		name=${name#case_}
		if ! "${unshare[@]}" true 2>/dev/null; then
			echo "skip $name: it needs namespaces, which this user may not create"
			continue
		fi
		work=$(mktemp -d)
		if work=$work timeout -s KILL "${TEST_CASE_TIMEOUT:-120}" "${unshare[@]}" "$0" --isolated "$name" </dev/null >"$work/log" 2>&1; then
			echo "ok $name"
		else
			sed 's/^/    /' "$work/log"
			echo "FAIL $name: $(cat "$work/why" 2>/dev/null || echo "a command failed, or time ran out")"
			status=1
		fi
		rm -rf "$work"
	done
	return $status
}

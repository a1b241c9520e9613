# shellcheck shell=bash
# What .ci/container, .ci/deploy and .ci/image share. Sourcing it makes a scratch directory, which goes when the script ends.

# shellcheck source=.ci/tools.sh
source .ci/tools.sh

scratch=$(mktemp -d)
chmod 755 "$scratch"
started=()

clean_up() {
    local status=$?
    kill "${started[@]}" 2>/dev/null || true
    wait
    ((status == 0)) || tail -n 20 "$scratch"/*.log 2>/dev/null || true
    rm -rf "$scratch"
}
trap clean_up EXIT

step() { printf '\n== %s\n' "$*"; }

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

install_packages() {
    dpkg --status "$@" >/dev/null 2>&1 && return
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@" >/dev/null
}

# run_in_background NAME COMMAND…: runs it until the script ends, logging to NAME.log.
run_in_background() {
    "${@:2}" >"$scratch/$1.log" 2>&1 &
    started+=($!)
}

# assert_output DESCRIPTION TEXT COMMAND…: the command must succeed and print the text.
assert_output() {
    local output
    output=$("${@:3}" 2>&1) || fail "$1: $output"
    [[ $output == *"$2"* ]] || fail "$1: expected \"$2\" in: $output"
    echo "ok: $1"
}

# Like assert_output, but retries for up to 60 s.
wait_for_output() {
    local deadline=$((SECONDS + 60))
    until (assert_output "$@") 2>/dev/null; do
        ((SECONDS < deadline)) || { assert_output "$@" && return; }
        sleep 0.5
    done
}

find_free_port() { python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'; }

# Two sites on loopback, of which the browser is allowed one. Sets named and unnamed_port.
start_sites() {
    named=http://127.0.0.2:$(find_free_port)
    unnamed_port=$(find_free_port)
    run_in_background sites python3 .ci/deploy-sites.py "${named##*:}" "$unnamed_port"
    wait_for_output "the sites are up" "the named site" curl --silent --noproxy '*' "$named"
}

assert_unnamed_site_not_contacted() {
    if grep contact "$scratch/sites.log"; then fail "the unnamed site was reached"; fi
    echo "ok: the unnamed site saw nothing"
}

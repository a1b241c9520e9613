# shellcheck shell=bash
# The programs that the checks need. To run one check by hand: source this file, then `use_tools`.

tools=$PWD/target/tools

as_root() { if ((EUID == 0)); then "$@"; else sudo "$@"; fi; }

install_tools() {
    local packages=(chromium git nginx-light postgresql python3-venv shellcheck)
    if ! dpkg --status "${packages[@]}" >/dev/null 2>&1; then
        as_root apt-get update -qq
        as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y "${packages[@]}" >/dev/null
    fi
    [[ $(PATH=$tools/node/bin:$PATH node --version) == v26.* ]] || micromamba create --quiet --yes --prefix "$tools/node" --channel conda-forge nodejs=26
    [[ -x $tools/meilisearch/bin/meilisearch ]] || micromamba create --quiet --yes --prefix "$tools/meilisearch" --channel conda-forge meilisearch=1.5.1
    # Unpacked, since installing Debian's package would start a service.
    [[ -x $tools/prometheus/usr/bin/promtool ]] || (
        mkdir -p "$tools/prometheus" && cd "$tools/prometheus" || exit
        as_root apt-get update -qq
        apt-get download -qq promtool 2>/dev/null || apt-get download -qq prometheus
        dpkg --extract ./*.deb .
    )
    python3 -m venv "$tools/python"
    "$tools/python/bin/pip" install --quiet --requirement tests/clients/requirements.txt
    PATH=$tools/node/bin:$PATH npm ci --silent --no-audit --no-fund --prefix tests/clients
}

use_tools() {
    export PATH=$tools/python/bin:$tools/node/bin:$tools/meilisearch/bin:$tools/prometheus/usr/bin:$PATH
    # Microsoft's wheel holds the library.
    TEST_ONNX_RUNTIME=$(find "$tools/python" -name 'libonnxruntime.so*' -print -quit)
    export TEST_ONNX_RUNTIME ORT_DISABLE_TELEMETRY=1
}

# PostgreSQL refuses to run as root.
postgres_tool() {
    local programs=(/usr/lib/postgresql/*/bin/"$1")
    shift
    if ((EUID == 0)); then (cd / && runuser -u postgres -- "${programs[-1]}" "$@"); else "${programs[-1]}" "$@"; fi
}

# A throwaway server on a free loopback port. Sets postgres_url.
start_postgres() {
    local port
    port=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
    postgres_dir=$(mktemp -d)
    if ((EUID == 0)); then chown postgres "$postgres_dir"; fi
    postgres_tool initdb --pgdata "$postgres_dir" --username postgres --auth trust --encoding UTF8 --no-locale --no-sync >/dev/null
    postgres_tool pg_ctl start --silent --wait --pgdata "$postgres_dir" --log "$postgres_dir/log" \
        --options "-h 127.0.0.1 -p $port -k $postgres_dir -N 300"
    export postgres_url=postgres://postgres@127.0.0.1:$port/postgres
}

stop_postgres() {
    [[ -n ${postgres_dir:-} ]] || return 0
    postgres_tool pg_ctl stop --silent --mode immediate --pgdata "$postgres_dir" || true
    rm -rf "$postgres_dir"
}

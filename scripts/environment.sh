# Shared by the scripts here: a virtual environment in the checkout, and settings that keep Ray and boto3 off the network.
# shellcheck shell=bash
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
VENV=${SHARDMILL_VENV:-$ROOT/.venv}

find_python() {
    for candidate in "${PYTHON:-python3}" python3.13 python3.12 python3.11 python; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "shardmill needs Python 3.11 or later. Install it, or set PYTHON to its path." >&2
    return 1
}

# install EXTRA: does nothing if the environment already has it and the dependencies have not changed.
install() {
    local python stamp=$VENV/.installed-${1:-base} wanted
    wanted="$ROOT $(cat "$ROOT/pyproject.toml" "$ROOT/constraints.txt" | cksum)"
    if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
        echo "Installing shardmill${1:+ and its $1 dependencies} into $VENV" >&2
        if [ ! -x "$VENV/bin/python" ]; then
            python=$(find_python)
            "$python" -m venv "$VENV"
        fi
        "$VENV/bin/python" -m pip install --quiet --constraint "$ROOT/constraints.txt" --editable "$ROOT${1:+[$1]}" >&2
        echo "$wanted" >"$stamp"
    fi
    export PATH=$VENV/bin:$PATH
}

# A Ray head asks cloud metadata addresses who hosts it, unless it finds this file in its home folder.
stay_local() {
    export XDG_CACHE_HOME=${XDG_CACHE_HOME:-$HOME/.cache}
    export HOME=$VENV/home
    mkdir -p "$HOME"
    echo '{}' >"$HOME/ray_bootstrap_config.yaml"
    export RAY_USAGE_STATS_ENABLED=0 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 RAY_ENABLE_UV_RUN_RUNTIME_ENV=0
    export AWS_EC2_METADATA_DISABLED=true HF_HUB_DISABLE_TELEMETRY=1 HF_UPDATE_DOWNLOAD_COUNTS=0
    export PATH=$PATH:$ROOT/.tools/bin
    unset PYTHONDONTWRITEBYTECODE
}

#!/bin/sh
# Sets up Debian or Ubuntu: system libraries, then the project in .venv. Extras are optional: setup.sh test,lint
set -eu
cd "$(dirname "$0")/.."

# Prefer the Python version that the project is tested on.
preferred_python="python$(cat .python-version)"
python=$(command -v "$preferred_python" || echo python3)
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 12))'; then
    echo "Python 3.12 or later is required, but $python is older; install $preferred_python" >&2
    exit 1
fi

# A compiler for torch.compile, and EGL with a software renderer for machines without a GPU driver.
packages="python3-venv python3-dev g++ libegl1 libgl1 libgl1-mesa-dri"
if ! dpkg -s $packages >/dev/null 2>&1; then
    sudo=$([ "$(id -u)" = 0 ] || echo sudo)
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $packages
fi

# venv does not replace the interpreter of an existing .venv.
if [ -e .venv ] && [ "$(.venv/bin/python --version | cut -d. -f-2)" != "$("$python" --version | cut -d. -f-2)" ]; then
    echo ".venv was not created with $("$python" --version); remove it and run this script again" >&2
    exit 1
fi
"$python" -m venv .venv
# Earlier versions of this script wrote this placeholder. It has no RECORD file, so pip can't uninstall it.
rm -rf .venv/lib/python3.*/site-packages/labmaze-0.dist-info
.venv/bin/pip install --editable ".${1:+[$1]}"
.venv/bin/pip install --no-deps "dm_control>=1.0.54"  # requirements.txt explains --no-deps

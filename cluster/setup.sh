#!/usr/bin/env bash
# Install the checkout that `ray up` has copied here into ~/.recsimu. Arguments are additional pip requirements.
set -euo pipefail
cd ~/.recsimu

if [ ! -x venv/bin/python ]; then
    python=python$(cat source/.python-version)
    if ! "$python" -m venv venv; then
        rm -rf venv
        echo "$(hostname) requires $python with the venv module." >&2
        exit 1
    fi
fi

# Ray rejects a node whose version differs from the head's, so all nodes install the versions in constraints.txt.
venv/bin/python -m pip install --quiet --constraint source/constraints.txt ./source "$@"

# `ray exec` and `ray down` search PATH. Only these two executables are added, so the system python is not shadowed.
mkdir -p bin
ln -sf ../venv/bin/ray ../venv/bin/recsimu bin/
path_export='export PATH="$HOME/.recsimu/bin:$PATH"'
grep -qsxF "$path_export" ~/.bashrc || printf '\n%s\n' "$path_export" >>~/.bashrc

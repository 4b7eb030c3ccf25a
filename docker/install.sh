#!/usr/bin/env bash
# Install hotpath and Megatron Core into an NGC PyTorch image, and switch hotpath on.
#
#     install.sh SOURCE [REQUIREMENT...]
#
# SOURCE is hotpath as pip takes it: a folder, a wheel or a git URL.
set -euo pipefail

source=${1:?name the folder, wheel or git URL of megatron-hotpath}
shift
here=$(dirname "$(realpath "$0")")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# -P: a checkout in the current folder must not shadow the installed packages.
python=("${PYTHON:-python3}" -P)
pip=("${python[@]}" -m pip --no-cache-dir --disable-pip-version-check)
packages=("${python[@]}" "$here/packages.py")

# The image pins every package, which blocks what Megatron needs. With no pins at all, pip could
# replace NVIDIA's torch. So pin just the builds that must stay.
"${packages[@]}" kept >"$work/kept.txt"
export PIP_CONSTRAINT=$work/kept.txt

"${pip[@]}" install --no-deps "$source"
"${packages[@]}" needed >"$work/needed.txt"
"${pip[@]}" install --requirement "$work/needed.txt" "$@"
"${packages[@]}" harmful | xargs --no-run-if-empty "${pip[@]}" uninstall --yes
"${packages[@]}" kept | diff "$work/kept.txt" -

"${python[@]}" -m megatron.hotpath vendor --apply "$("${packages[@]}" root)"
# An image build has no GPU driver, which Transformer Engine needs even to be imported.
HOTPATH_DEVICE=cpu "${python[@]}" -m megatron.hotpath patches

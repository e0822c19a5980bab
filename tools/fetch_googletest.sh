#!/bin/sh
# Unpacks GoogleTest's sources into the folder $1, from the system's apt mirror. It needs no root
# and installs nothing: apt keeps its lists in a temporary folder.
set -eu
target=$1
[ -f "$target/CMakeLists.txt" ] && exit

give_up() {
  echo "The C++ tests need GoogleTest, and it could not be downloaded. Install it:" >&2
  echo "  apt install libgtest-dev, dnf install gtest-devel or brew install googletest" >&2
  exit 1
}
command -v apt-get >/dev/null || give_up

echo "Downloading GoogleTest"
mkdir -p "$(dirname "$target")"
work=$(mktemp -d "$target.XXXXXX")
trap 'rm -rf "$work"' EXIT
chmod 755 "$work" # Under root, apt downloads as another user.
mkdir -p "$work/lists/partial" "$work/cache"
apt() {
  apt-get -qq -o Dir::State::Lists="$work/lists" -o Dir::Cache="$work/cache" "$@"
}
(cd "$work" && apt update && apt download googletest) || give_up
dpkg-deb --extract "$work"/googletest_*.deb "$work/package"
mv "$work/package/usr/src/googletest" "$target"

#!/bin/sh
# Builds the fake libcuda.so.1 and libibverbs.so.1 into the folder that is named.
set -eu
mkdir -p "$1"
out=$(cd "$1" && pwd)
cd "$(dirname "$0")"
build() {
  name=$1
  shift
  cc -std=gnu11 -Wall -Wextra -Werror -g -O1 -shared -fPIC -pthread -Wl,-Bsymbolic \
    -Wl,-soname,"$name" -o "$out/$name" "$@"
}
build libcuda.so.1 driver.c host.c device.c copies.c
build libibverbs.so.1 card.c -Wl,--version-script=card.map,-rpath,'$ORIGIN' "$out/libcuda.so.1"

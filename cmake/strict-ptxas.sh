#!/bin/sh
# Runs nvcc, and fails if ptxas serialised wgmma or ignored setmaxnreg. Both are slow, and ptxas only mentions them.
said=$("$@" 2>&1)
status=$?
[ -z "$said" ] || printf '%s\n' "$said" >&2
if printf '%s\n' "$said" | grep -Eq "C751[0-4]|wgmma.*serialized|setmaxnreg'? ignored"; then
  echo "error: ptxas gave up on wgmma pipelining or on setmaxnreg; see above" >&2
  # The object must go, or make would take it for up to date.
  while [ $# -gt 1 ]; do
    [ "$1" != -o ] || rm -f "$2"
    shift
  done
  exit 1
fi
exit $status

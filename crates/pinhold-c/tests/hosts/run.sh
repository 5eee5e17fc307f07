# Sets the guest up for the `hosts` suite, whose script calls `check` for each case, then `report`.

# Every message goes over Soft-RoCE, straight from the caller's buffer.
export UCX_TLS=rc_verbs,ud_verbs UCX_RNDV_THRESH=1024
export OMPI_MCA_pml=ucx OMPI_MCA_pml_ucx_tls=any OMPI_MCA_pml_ucx_devices=any OMPI_MCA_btl=self
# With this check, UCX 1.13 never connects over Soft-RoCE's IPv4 address.
export UCX_UD_VERBS_ETH_DGID_CHECK=n
# In the reloc mode, UCX's own malloc serves. It too must go on unmapping large blocks.
export UCX_MEM_DYNAMIC_MMAP_THRESH=n
# Open MPI 4 starts no daemon.
export OMPI_MCA_ess_singleton_isolated=1
# The rest only shortens each start under emulation.
export UCX_MODULES=ib UCX_IB_RX_QUEUE_LEN=128 UCX_IB_{RX,TX}_BUFS_GROW=128 UCX_IB_SEG_SIZE=1k
export UCX_ALLOC_PRIO=mmap UCX_IB_ALLOC=mmap UCX_WARN_UNUSED_ENV_VARS=n FI_PROVIDER=verbs

results=$(mktemp)

# run_case NAME warns|silent VARIABLE=VALUE... PROGRAM ARGUMENT...
run_case() {
  local output verdict=ok log=silent
  output=$(env "${@:3}" 2>&1) || output+=$'\n'"exit status $?" verdict=FAILED
  [[ $output == *'libpinhold_hooks.so is loaded, but not used'* ]] && log=warns
  [[ $log == "$2" ]] || output+=$'\n'"pinhold's log: expected $2, found $log" verdict=FAILED
  [[ $verdict == ok ]] && output=
  # One write, so that two cases do not mix their lines.
  cat <<<"test $1 ... $verdict"${output:+$'\n'"$output"}
  echo $verdict >>"$results"
}

# Starts a case. Two run at a time.
check() {
  ((++started > 2)) && wait -n
  run_case "$@" &
}

# It reports as Rust's harness does, which the runner reads.
report() {
  wait
  local passed verdict=FAILED
  passed=$(grep -c ok "$results")
  ((passed == started)) && verdict=ok
  echo "test result: $verdict. $passed passed; $((started - passed)) failed"
  [[ $verdict == ok ]]
}

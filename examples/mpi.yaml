# Open MPI, with one process on each node. mpirun starts them over SSH, which needs no setup.
#   sky-ext launch examples/mpi.yaml
name: mpi
num_nodes: 2

resources:
  accelerators: H100:8

workdir: examples/mpi

setup: |
  set -e
  if ! command -v mpirun >/dev/null; then
    sudo apt-get update -qq
    sudo DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends openmpi-bin
  fi
  pip install mpi4py

run: |
  [ "$SKYPILOT_NODE_RANK" = 0 ] || exit 0
  # Open MPI tries every network interface, and hangs on one that leads to no other node.
  if [ "$NCCL_SOCKET_IFNAME" ]; then
    export OMPI_MCA_btl_tcp_if_include=$NCCL_SOCKET_IFNAME OMPI_MCA_oob_tcp_if_include=$NCCL_SOCKET_IFNAME
  else
    export OMPI_MCA_btl_tcp_if_exclude=lo,docker0 OMPI_MCA_oob_tcp_if_exclude=lo,docker0
  fi
  mpirun --allow-run-as-root --host "$(echo "$SKYPILOT_NODE_IPS" | paste -sd,)" \
    sh -c 'cd ~/sky_workdir && python3 total.py'

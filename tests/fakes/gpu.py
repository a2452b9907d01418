"""Stand-ins for nvidia-smi and rocm-smi, in POSIX sh so that they run on any image."""

import json
import shlex
from dataclasses import dataclass

NVIDIA_SMI = r"""
fields= header=1 units=1 list= only=
while [ $# -gt 0 ]; do
  case $1 in
    --query-gpu=*) fields=$(echo "${1#*=}" | tr , ' ') ;;
    --format=*)
      case $1 in *noheader*) header= ;; esac
      case $1 in *nounits*) units= ;; esac ;;
    -L | --list-gpus) list=1 ;;
    -i) shift; only=$1 ;;
    --id=*) only=${1#*=} ;;
    *) echo "ERROR: Option $1 is not recognized. Please run 'nvidia-smi -h'."; exit 2 ;;
  esac
  shift
done
# A test makes the GPUs look busy by writing a percentage here.
busy=$(cat /run/gpu-utilization 2>/dev/null || echo 0)
look_up() {
  unit=
  case $1 in
    index) value=$2 ;;
    count) value=$COUNT ;;
    name | gpu_name) value=$NAME ;;
    uuid | gpu_uuid) value=GPU-00000000-0000-0000-0000-00000000000$2 ;;
    driver_version) value=$DRIVER ;;
    memory.total | memory.free) value=$MEMORY unit=MiB ;;
    memory.used) value=0 unit=MiB ;;
    utilization.gpu | utilization.memory) value=$busy unit=% ;;
    temperature.gpu) value=30 ;;
    *) echo "Field \"$1\" is not a valid field to query."; exit 2 ;;
  esac
}
line=
for field in $fields; do look_up "$field" 0; line="$line${line:+, }$field${unit:+ [$unit]}"; done
if [ "$fields" ]; then
  [ -z "$header" ] || echo "$line"
elif [ -z "$list" ]; then
  echo "| NVIDIA-SMI $DRIVER    Driver Version: $DRIVER    CUDA Version: $CUDA     |"
fi
for index in ${only:-$(seq 0 $((COUNT - 1)))}; do
  line=
  for field in $fields; do
    look_up "$field" "$index"
    line="$line${line:+, }$value${units:+${unit:+ $unit}}"
  done
  look_up uuid "$index"
  if [ "$fields" ]; then echo "$line"
  elif [ "$list" ]; then echo "GPU $index: $NAME (UUID: $value)"
  else echo "|   $index  $NAME    On |    0MiB / ${MEMORY}MiB |    $busy%    Default |"
  fi
done
"""

ROCM_SMI = """
case "$*" in
  *--showuse*--json*)
    echo "$USE" | sed "s/PERCENT/$(cat /run/gpu-utilization 2>/dev/null || echo 0)/g" ;;
  *--json*) echo "$JSON" ;;
  *--csv*) echo "$CSV" ;;
  *) echo "$PLAIN" ;;
esac
"""


@dataclass(frozen=True)
class Gpus:
    name: str = "NVIDIA L4"
    count: int = 1
    memory_mib: int = 23034
    driver: str = "570.86.15"
    cuda: str = "12.8"

    def programs(self):
        """The vendor's tool, by path."""
        if not self.count:
            return {}
        if "AMD" in self.name:
            return {"/usr/bin/rocm-smi": _script(self._rocm_reports(), ROCM_SMI)}
        values = {"NAME": self.name, "COUNT": self.count, "MEMORY": int(self.memory_mib)}
        values |= {"DRIVER": self.driver, "CUDA": self.cuda}
        return {"/usr/bin/nvidia-smi": _script(values, NVIDIA_SMI)}

    def _rocm_reports(self):
        card = {
            "VRAM Total Memory (B)": str(int(self.memory_mib) * 2**20),
            "VRAM Total Used Memory (B)": "0",
            "Card Series": self.name,
        }
        indexes = range(self.count)
        rows = [["device", *card], *([f"card{index}", *card.values()] for index in indexes)]
        lines = [f"GPU[{i}]\t\t: {key}: {value}" for i in indexes for key, value in card.items()]
        return {
            "JSON": json.dumps({f"card{index}": card for index in indexes}),
            "USE": json.dumps({f"card{index}": {"GPU use (%)": "PERCENT"} for index in indexes}),
            "CSV": "\n".join(map(",".join, rows)),
            "PLAIN": "\n".join(lines),
        }


def _script(values, body):
    assignments = "".join(f"{name}={shlex.quote(str(value))}\n" for name, value in values.items())
    return f"#!/bin/sh\n{assignments}{body}"

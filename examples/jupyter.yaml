# JupyterLab, reachable only through SSH. The job holds off autostop, so a duration limit is set.
#   sky-ext launch -d examples/jupyter.yaml
#   sky-ext logs jupyter                              # shows the address, with its token
#   sky-ext ssh jupyter -N -L 8888:localhost:8888     # then open that address here
name: jupyter

resources:
  accelerators: L4
  max_duration: 8h

setup: |
  command -v jupyter-lab >/dev/null || pip install jupyterlab

run: |
  jupyter-lab --ip 127.0.0.1 --port 8888 --no-browser --allow-root

# Ships this checkout and its dependencies to nodes that have only Ray. From the checkout's root:
#   ray job submit --runtime-env cluster/runtime-env.yaml -- python -m shardmill run configs/web-and-code.yaml
# Ray uploads at most 100 MiB, so keep data outside the checkout.
working_dir: .
excludes: [.git, .tools, .venv*, demo-out, docs, out, tests]
env_vars:
  PYTHONPATH: pipeline
pip: # as in constraints.txt; for python-bpe.yaml add black and autopep8
  - backports.zstd==1.9.0
  - boto3==1.45.8
  - cloudpickle==3.1.3
  - datasets==5.2.0
  - duckdb==2.0.1
  - huggingface_hub==2.8.0
  - isal==1.9.1
  - jinja2==3.1.6
  - matplotlib==3.11.2
  - numba==0.68.1
  - numpy==2.4.6
  - protobuf==7.37.1
  - pyarrow==27.0.0
  - pydantic==2.14.4
  - PyYAML==6.0.5
  - rich==15.0.0
  - sentencepiece==0.2.3
  - tiktoken==0.14.0
  - tokenizers==0.23.3
  - typer==0.29.5
  - wcmatch==13.0.2
  - xxhash==4.1.0

# A cluster that lasts for one job, under the KubeRay operator. First upload the checkout, and make the secret:
#   git archive --output shardmill.zip HEAD && aws s3 cp shardmill.zip s3://my-bucket/
#   kubectl create secret generic shardmill --from-env-file=credentials.env      # AWS_* and HF_TOKEN
#   kubectl apply -f cluster/rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: shardmill
spec:
  entrypoint: python -m shardmill run configs/web-and-code.yaml
  backoffLimit: 3 # each new attempt resumes
  shutdownAfterJobFinishes: true
  runtimeEnvYAML: |
    working_dir: s3://my-bucket/shardmill.zip
    env_vars:
      PYTHONPATH: pipeline
    pip:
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
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token} # Ray wants a token, and KubeRay 1.5.1 or later then supplies one
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - name: head
              image: rayproject/ray:2.61.0-py311-cpu
              envFrom:
                - secretRef: {name: shardmill}
              resources:
                limits: {cpu: "4", memory: 32Gi}
    workerGroupSpecs:
      - groupName: workers
        replicas: 1
        minReplicas: 0
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: rayproject/ray:2.61.0-py311-cpu
                envFrom:
                  - secretRef: {name: shardmill}
                resources:
                  limits: {cpu: "16", memory: 48Gi}

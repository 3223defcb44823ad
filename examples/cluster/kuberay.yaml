# A run on two GPU nodes, as a KubeRay job: kubectl apply -f kuberay.yaml
# It needs an image from docker/, and a PersistentVolumeClaim named verl-like with the data, which every pod mounts.
# As it stands, NCCL crosses the pods' ordinary network, which is too slow to shard a model between nodes. For RDMA, give
# the workers your cluster's RDMA resource (such as rdma/ib or vpc.amazonaws.com/efa) and the IPC_LOCK capability.
# NCCL_DEBUG=INFO then logs NET/IB or your provider's plugin, and not NET/Socket.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: verl-like
spec:
  # The head has no GPU, so the device type must be set explicitly.
  entrypoint: >-
    python3 -m main_ppo --config-name /opt/verl-like/examples/scale/qwen2.5_7b.yaml
    trainer.device=cuda trainer.nnodes=2 trainer.default_local_dir=/shared/runs/qwen2.5_7b
    data.train_files=/shared/gsm8k/train.parquet data.val_files=/shared/gsm8k/test.parquet
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"  # Without it, KubeRay probes the pods with wget, which an image may lack.
    headGroupSpec:
      rayStartParams: {num-gpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: verl-like:cuda-vllm
              resources:
                limits: {cpu: "16", memory: 64Gi}
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: verl-like}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: verl-like:cuda-vllm
                resources:
                  limits: {nvidia.com/gpu: "8", cpu: "64", memory: 512Gi}
                volumeMounts: *mounts
            volumes: *volumes

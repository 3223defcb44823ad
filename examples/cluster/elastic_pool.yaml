# Inference servers behind a headless service, and a trainer that finds them by DNS: kubectl apply -f elastic_pool.yaml
# It needs an image from docker/, a PersistentVolumeClaim named verl-like that holds the data, and a token:
#   kubectl create secret generic verl-like --from-literal=VERL_LIKE_TOKEN=$(openssl rand -hex 32)
# To resize the pool during training: kubectl scale deployment engines --replicas=8
apiVersion: v1
kind: Service
metadata:
  name: engines
spec:
  clusterIP: None # Headless: the service's name resolves to the address of each ready pod.
  selector: {app: engines}
  ports:
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: engines
spec:
  replicas: 2
  selector:
    matchLabels: {app: engines}
  template:
    metadata:
      labels: {app: engines}
    spec:
      containers:
        - name: server
          image: verl-like:cuda-vllm
          command: [verl-like, serve]
          args:
            - model.path=Qwen/Qwen2.5-1.5B-Instruct
            - rollout.name=vllm
            - rollout.gpu_memory_utilization=0.85
            - trainer.launcher=local
            - serve.host=0.0.0.0
            - serve.port=8000
          envFrom:
            - secretRef: {name: verl-like}
          readinessProbe:
            httpGet: {path: /health, port: 8000}
            timeoutSeconds: 10
          resources:
            limits: {nvidia.com/gpu: "1", memory: 64Gi}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: trainer
spec:
  template:
    spec:
      restartPolicy: OnFailure # A restarted trainer resumes from its last checkpoint.
      terminationGracePeriodSeconds: 600 # Time to save a checkpoint after SIGTERM.
      containers:
        - name: trainer
          image: verl-like:cuda-vllm
          command: [verl-like, train]
          args:
            - algorithm=grpo
            - model.path=Qwen/Qwen2.5-1.5B-Instruct
            - data.train_files=/shared/gsm8k/train.parquet
            - data.train_batch_size=128
            - rollout.name=remote
            - rollout.remote.dns_name=engines:8000
            - rollout.max_staleness=2
            - trainer.default_local_dir=/shared/runs/elastic
          envFrom:
            - secretRef: {name: verl-like}
          resources:
            limits: {nvidia.com/gpu: "2", memory: 128Gi}
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: memory, mountPath: /dev/shm}
      volumes:
        - name: shared
          persistentVolumeClaim: {claimName: verl-like}
        - name: memory
          emptyDir: {medium: Memory}

# Trains across evictions and spot preemptions:  kubectl apply -f configs/kubernetes-job.yaml
# Set the image, which must hold ckptkeeper and the training script. Needs Kubernetes 1.29 or later.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: checkpoints
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 10Gi
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 3
  # The next pod starts only once the last has ended, so it resumes from the save that SIGTERM caused.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      # Neither an eviction nor Preempted's exit codes (128 + SIGUSR1, 128 + SIGTERM) use up the backoffLimit.
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
      - action: Ignore
        onExitCodes:
          containerName: train
          operator: In
          values: [138, 143]
  template:
    spec:
      restartPolicy: Never
      # From SIGTERM to SIGKILL. Give the Keeper a `grace` no longer than this, or than the cloud's own spot notice.
      terminationGracePeriodSeconds: 120
      containers:
        - name: train
          image: your-image
          # No shell in between: it would not pass SIGTERM on.
          command: [python, configs/train.py, /checkpoints/demo, "100000"]
          resources:
            limits:
              memory: 4Gi
          volumeMounts:
            - name: checkpoints
              mountPath: /checkpoints
      volumes:
        - name: checkpoints
          persistentVolumeClaim:
            claimName: checkpoints

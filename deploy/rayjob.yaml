# examples/train.py as a KubeRay job, with token authentication.
# Build the image from Ray's own, adding `pip install .` and the examples folder at /app/examples.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: lorasync-train
spec:
  entrypoint: python /app/examples/train.py --replicas 2 --output /data/adapter
  entrypointNumGpus: 1 # the trainer's own card
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - name: head
              image: lorasync:0.2.0
              resources:
                limits: { cpu: "2", memory: 8Gi }
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            securityContext:
              fsGroup: 100 # Ray's image runs as user 1000 in this group, and a new volume belongs to root
            containers:
              - name: worker
                image: lorasync:0.2.0
                resources:
                  limits: { cpu: "12", memory: 64Gi, nvidia.com/gpu: "3" }
                volumeMounts:
                  - { name: shared-memory, mountPath: /dev/shm }
                  - { name: data, mountPath: /data }
            volumes:
              # Holds Ray's object store and the replicas' one host copy of the weights.
              - name: shared-memory
                emptyDir: { medium: Memory }
              - name: data
                persistentVolumeClaim: { claimName: lorasync-data }

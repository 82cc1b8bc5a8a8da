# A KubeRay job: it creates an autoscaling Ray cluster, runs recsimu on it, and deletes the cluster.
# Replace IMAGE, BUCKET and SERVICE_ACCOUNT, then run `kubectl create -f cluster-kuberay.yaml`. See docs/cluster.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: recsimu
spec:
  entrypoint: recsimu run s3://BUCKET/events.csv --out s3://BUCKET/run --budget 30m
  # A retry gets a new cluster, and resumes from --out.
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      idleTimeoutSeconds: 300
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          # Only the head reads and writes the bucket. The autoscaler also needs this account to manage the pods.
          serviceAccountName: SERVICE_ACCOUNT
          containers:
            - name: ray-head
              image: IMAGE
              env: &environment
                - { name: RAY_USAGE_STATS_ENABLED, value: "0" }
                - { name: RAY_USAGE_STATS_REPORT_URL, value: "" }
                - { name: RAY_worker_niceness, value: "0" }
                - { name: OMP_WAIT_POLICY, value: PASSIVE }
              resources: &resources
                requests: { cpu: "8", memory: 32Gi }
                limits: { cpu: "8", memory: 32Gi }
    workerGroupSpecs:
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: IMAGE
                env: *environment
                resources: *resources

# Logs every change to the pods of its own namespace, and catches up after a restart.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: vigil-watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: vigil-watch
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: vigil-watch
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: vigil-watch
subjects:
  - kind: ServiceAccount
    name: vigil-watch
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: vigil-watch
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 1Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vigil-watch
spec:
  # One process at a time can hold the state file.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: vigil-watch
  template:
    metadata:
      labels:
        app.kubernetes.io/name: vigil-watch
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9090"
    spec:
      serviceAccountName: vigil-watch
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: vigil
          image: kubectl-vigil:0.2.0
          # Metadata only keeps the log small. Annotations are part of it, and one that
          # `kubectl apply` writes repeats the whole object.
          args:
            - watch
            - pods
            - --metadata-only
            - --output=json
            - --state=/var/lib/vigil/pods.state
            - --admin-addr=:9090
          ports:
            - name: vigil-admin
              containerPort: 9090
          readinessProbe:
            httpGet: {path: /readyz, port: vigil-admin}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /livez, port: vigil-admin}
            timeoutSeconds: 10
            periodSeconds: 20
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: state
              mountPath: /var/lib/vigil
      volumes:
        - name: state
          persistentVolumeClaim:
            claimName: vigil-watch

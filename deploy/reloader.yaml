# Two replicas, of which one runs a script whenever the data of the namespace's ConfigMaps changes.
# A new leader starts with one run, for all that exists and all that was deleted during the takeover.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: vigil-reloader
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: vigil-reloader
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: vigil-reloader
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: vigil-reloader
subjects:
  - kind: ServiceAccount
    name: vigil-reloader
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vigil-reloader
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: vigil-reloader
  template:
    metadata:
      labels:
        app.kubernetes.io/name: vigil-reloader
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9090"
    spec:
      serviceAccountName: vigil-reloader
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: vigil
          image: kubectl-vigil:0.2.0
          args:
            - watch
            - configmaps
            - --leader-elect=vigil-reloader
            - --when-changed={['data','binaryData']}
            - --debounce=2s
            - --batch
            - --admin-addr=:9090
            - --
            # Put your own script here. It gets the events on stdin, one on each line.
            - sh
            - -c
            - echo "reloading for $(wc -l) events"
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

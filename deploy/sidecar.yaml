# Puts the proxy beside an unmodified application. Replace the container `app` with yours, and the
# Role's rules with what it needs: the proxy asks for nothing of its own.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: vigil-app
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: vigil-app
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: vigil-app
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: vigil-app
subjects:
  - kind: ServiceAccount
    name: vigil-app
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vigil-app
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: vigil-app
  template:
    metadata:
      labels:
        app.kubernetes.io/name: vigil-app
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9090"
    spec:
      serviceAccountName: vigil-app
      # The kubeconfig has mode 0600, so both containers run as one user.
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        - name: vigil
          # A sidecar (Kubernetes 1.29 or later): it starts before the application and stops after it.
          restartPolicy: Always
          image: kubectl-vigil:0.1.0
          args:
            - proxy
            - --write-kubeconfig=/run/vigil/kubeconfig
            - --admin-addr=:9090
          ports:
            - name: vigil-admin
              containerPort: 9090
          # Not /readyz, which an API outage fails: the kubelet would restart the proxy for it.
          startupProbe:
            exec:
              command: [test, -s, /run/vigil/kubeconfig]
            periodSeconds: 1
            failureThreshold: 60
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
            - name: vigil
              mountPath: /run/vigil
      containers:
        - name: app
          image: kubectl-vigil:0.1.0
          args: [watch, pods]
          env:
            - name: KUBECONFIG
              value: /run/vigil/kubeconfig
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: vigil
              mountPath: /run/vigil
              readOnly: true
      volumes:
        - name: vigil
          emptyDir:
            medium: Memory
            sizeLimit: 1Mi

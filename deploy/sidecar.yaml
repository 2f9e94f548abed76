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
      # Only the proxy gets the real token, from the volume `real-account`.
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        # It lets an application that runs as another user read the proxy's files.
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        - name: vigil
          # A sidecar (Kubernetes 1.29 or later): it starts before the application and stops after it.
          restartPolicy: Always
          image: kubectl-vigil:0.2.0
          args:
            - proxy
            - --write-service-account=/run/vigil
            - --port=6444
            - --admin-addr=:9090
          ports:
            - name: vigil-admin
              containerPort: 9090
          # Not /readyz, which an API outage fails: the kubelet would restart the proxy for it.
          startupProbe:
            exec:
              command: [test, -s, /run/vigil/token]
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
            - name: real-account
              mountPath: /var/run/secrets/kubernetes.io/serviceaccount
              readOnly: true
      containers:
        - name: app
          image: kubectl-vigil:0.2.0
          args: [watch, pods]
          env:
            - name: KUBERNETES_SERVICE_HOST
              value: 127.0.0.1
            - name: KUBERNETES_SERVICE_PORT
              value: "6444"
            - name: VIGIL_STATUS_URL
              value: http://127.0.0.1:9090/status
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: vigil
              mountPath: /var/run/secrets/kubernetes.io/serviceaccount
              readOnly: true
      volumes:
        - name: vigil
          emptyDir:
            medium: Memory
            sizeLimit: 1Mi
        - name: real-account
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap:
                  name: kube-root-ca.crt
                  items: [{key: ca.crt, path: ca.crt}]
              - downwardAPI:
                  items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]

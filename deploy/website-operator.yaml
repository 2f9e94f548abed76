# The example `website_operator`: its rights and two replicas. docs/guides/operators.md explains it.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: website-operator
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: website-operator
rules:
  - apiGroups: [example.com]
    resources: [websites]
    verbs: [get, list, watch]
  - apiGroups: [example.com]
    resources: [websites/status]
    verbs: [patch]
  # Some clusters ask for this before they accept an owner reference.
  - apiGroups: [example.com]
    resources: [websites/finalizers]
    verbs: [update]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch, create, patch]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [list, watch, create, patch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: website-operator
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: website-operator
subjects:
  - kind: ServiceAccount
    name: website-operator
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: website-operator
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: website-operator
  template:
    metadata:
      labels:
        app.kubernetes.io/name: website-operator
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9090"
    spec:
      serviceAccountName: website-operator
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: operator
          # An image of your own, with the operator as its entry point.
          image: website-operator:0.2.0
          args: ["0.0.0.0:9090"]
          ports:
            - name: admin
              containerPort: 9090
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /livez, port: admin}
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

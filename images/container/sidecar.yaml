# A tenant's application, with the proxy beside it in one pod. Replace the two images and the address.
#
#     kubectl create secret generic anchorite-tenant --from-file=tenant.key
#     kubectl create secret generic anchorite-proxy --from-literal=api-key="$(openssl rand -hex 32)"
#     kubectl create configmap anchorite-policy --from-file=policy.toml
#     kubectl apply --filename sidecar.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: application
spec:
  replicas: 1
  selector:
    matchLabels: {app: application}
  template:
    metadata:
      labels: {app: application}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # A sidecar: the application starts once the proxy has verified the appliance, and stops first.
        - name: anchorite-proxy
          restartPolicy: Always
          image: registry.example.com/anchorite-proxy:0.1.0
          args:
            - llm.example.com:8443
            - --key=/etc/tenant/tenant.key
            - --policy=/etc/policy/policy.toml
            - --allow-host=localhost
            # For Prometheus. It gives counts of requests to whatever can reach the pod.
            # - --monitor=0.0.0.0:9465
          env:
            - name: ANCHORITE_PROXY_KEY
              valueFrom:
                secretKeyRef: {name: anchorite-proxy, key: api-key}
          # The proxy listens on loopback alone, where the kubelet's HTTP probes cannot reach.
          startupProbe:
            exec:
              command: [/usr/local/bin/anchorite, proxy, --probe]
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 30
          livenessProbe:
            exec:
              command: [/usr/local/bin/anchorite, proxy, --probe]
            periodSeconds: 30
            timeoutSeconds: 5
          resources:
            requests: {cpu: 50m, memory: 64Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # Only this container sees the tenant's key. The proxy follows both files, unless they are
          # mounted with subPath.
          volumeMounts:
            - {name: tenant, mountPath: /etc/tenant, readOnly: true}
            - {name: policy, mountPath: /etc/policy, readOnly: true}
      containers:
        - name: application
          image: registry.example.com/application:1.0
          env:
            - name: OPENAI_BASE_URL
              value: http://127.0.0.1:8080/v1
            - name: OPENAI_API_KEY
              valueFrom:
                secretKeyRef: {name: anchorite-proxy, key: api-key}
          securityContext:
            runAsUser: 1000
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - name: tenant
          secret: {secretName: anchorite-tenant, defaultMode: 0440}
        - name: policy
          configMap: {name: anchorite-policy}

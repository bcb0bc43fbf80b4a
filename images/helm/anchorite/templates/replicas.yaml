{{- $self := list . "replica" }}
{{- $simulated := eq .Values.platform "simulated" }}
{{- $gpu := .Values.devices.gpu }}
{{- $quoteSocket := and (eq .Values.platform "tdx") (not (dig "vm" "quote_service" nil .Values.config)) }}
{{- /* QEMU and the launcher get 1 GiB beside the guest's memory, and KVM's tables 1%. */}}
{{- $guest := mul .Values.memoryGiB 1024 }}
{{- $memory := printf "%dMi" (add $guest (ternary 0 (add 1024 (div $guest 100)) $simulated)) }}
{{- $limits := dict "memory" $memory }}
{{- $devices := dict "snp" (list .Values.devices.kvm .Values.devices.sev $gpu) "tdx" (list .Values.devices.kvm $gpu) "simulated" list }}
{{- range get $devices .Values.platform | compact }}{{ $_ := set $limits . 1 }}{{ end }}
{{- $resources := dict "requests" (dict "cpu" (int .Values.cpus) "memory" $memory) "limits" $limits }}
{{- $feature := get (dict "snp" "sev.snp" "tdx" "tdx") .Values.platform }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "anchorite.metadata" $self | nindent 2 }}
spec:
  replicas: {{ int .Values.replicas }}
  serviceName: {{ include "anchorite.name" . }}-replicas
  podManagementPolicy: Parallel
  updateStrategy:
    type: RollingUpdate
  selector:
    matchLabels: {{- include "anchorite.selector" $self | nindent 6 }}
  template:
    metadata:
      labels: {{- include "anchorite.selector" $self | nindent 8 }}
      annotations:
        # It leaves out tenants and quotas, which change without a restart.
        checksum/settings: {{ print (include "anchorite.settings" .) .Values.release | sha256sum | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # After the drain, sealing and the last usage record take up to 15 seconds.
      terminationGracePeriodSeconds: {{ add .Values.stopDelaySeconds .Values.drainSeconds 30 }}
      securityContext:
        # A passed-through GPU pins all guest memory. Only root keeps the capability for that.
        runAsNonRoot: {{ empty $gpu }}
        runAsUser: {{ empty $gpu | ternary 65532 0 }}
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        {{- if and $quoteSocket .Values.quoteServiceGroup }}
        supplementalGroups: [{{ int .Values.quoteServiceGroup }}]
        {{- end }}
        seccompProfile:
          {{- with .Values.seccompProfile }}
          type: Localhost
          localhostProfile: {{ quote . }}
          {{- else }}
          type: RuntimeDefault
          {{- end }}
      nodeSelector:
        {{- $selector := .Values.nodeSelector }}
        {{- if and $feature (empty $selector) }}
        {{- $selector = dict (printf "feature.node.kubernetes.io/cpu-security.%s.enabled" $feature) "true" }}
        {{- end }}
        {{- merge (dict "kubernetes.io/arch" "amd64") $selector | toYaml | nindent 8 }}
      topologySpreadConstraints:
        {{- .Values.topologySpreadConstraints | default (include "anchorite.spread" $self | fromYamlArray) | toYaml | nindent 8 }}
      {{- range $key := list "imagePullSecrets" "tolerations" "affinity" "priorityClassName" }}
      {{- with get $.Values $key }}{{ dict $key . | toYaml | nindent 6 }}{{ end }}
      {{- end }}
      containers:
        - name: anchorite
          image: {{ .Values.image | quote }}
          args:
            {{- if $simulated }}
            - serve
            {{- else }}
            - launch
            - --image=/usr/local/share/anchorite/image
            {{- end }}
            - --config=/etc/anchorite/anchorite.toml
            - --json
            {{- if $gpu }}
            # The device plugin sets this variable to the address of the GPU that it chose.
            - --gpu=$(PCI_RESOURCE_{{ regexReplaceAll "[./]" $gpu "_" | upper }})
            {{- end }}
          env:
            - name: HF_HOME
              value: /var/lib/anchorite/huggingface
            {{- with .Values.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- with list .Values.secrets.s3 .Values.secrets.huggingFace | compact }}
          envFrom:
            {{- range . }}
            - secretRef:
                name: {{ quote . }}
            {{- end }}
          {{- end }}
          ports:
            - {name: tls, containerPort: 8443}
            - {name: monitor, containerPort: 9464}
          startupProbe:
            httpGet: {path: /readyz, port: monitor}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div .Values.startSeconds 2 }}
          readinessProbe:
            httpGet: {path: /readyz, port: monitor}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: monitor}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              sleep:
                seconds: {{ int .Values.stopDelaySeconds }}
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{- mergeOverwrite $resources .Values.resources | toYaml | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              {{- if $gpu }}
              add: [IPC_LOCK]
              {{- end }}
          volumeMounts:
            - {name: config, mountPath: /etc/anchorite, readOnly: true}
            - {name: state, mountPath: /var/lib/anchorite}
            - {name: tmp, mountPath: /tmp}
            {{- if $simulated }}
            - {name: simulator, mountPath: /etc/simulator, readOnly: true}
            {{- end }}
            {{- if $quoteSocket }}
            - {name: quote-service, mountPath: /run/tdx-qgs, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: config
          configMap:
            name: {{ include "anchorite.name" . }}
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 64Mi}
        {{- if $simulated }}
        - name: simulator
          secret:
            secretName: {{ .Values.secrets.simulator | quote }}
            defaultMode: 0440
        {{- end }}
        {{- if $quoteSocket }}
        - name: quote-service
          hostPath:
            path: {{ .Values.quoteServiceFolder | quote }}
            type: Directory
        {{- end }}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
  # The claims outlive the pods and the release, since they hold the billing records.
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.storage.size }}
---
# It names each replica from its start to its end. The balancer's own checks judge readiness.
apiVersion: v1
kind: Service
metadata:
  {{- set (include "anchorite.metadata" $self | fromYaml) "name" (print (include "anchorite.name" .) "-replicas") | toYaml | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "anchorite.selector" $self | nindent 4 }}
  ports:
    - {name: tls, port: 8443}
    - {name: monitor, port: 9464}

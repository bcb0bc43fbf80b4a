{{/* Short enough for the suffixes that a StatefulSet adds. */}}
{{- define "anchorite.name" -}}
{{- $name := contains "anchorite" .Release.Name | ternary .Release.Name (print .Release.Name "-anchorite") -}}
{{- $name | replace "." "-" | trunc 50 | trimSuffix "-" -}}
{{- end }}

{{/* These take a list of the root context and a component: replica or balancer. */}}
{{- define "anchorite.selector" -}}
app.kubernetes.io/name: anchorite
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "anchorite.metadata" -}}
{{- $root := first . -}}
name: {{ include "anchorite.name" $root }}{{ eq (last .) "balancer" | ternary "-balancer" "" }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "anchorite.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{- define "anchorite.spread" -}}
{{- range $key := list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
- topologyKey: {{ $key }}
  maxSkew: 1
  whenUnsatisfiable: ScheduleAnyway
  labelSelector:
    matchLabels: {{- include "anchorite.selector" $ | nindent 6 }}
{{- end }}
{{- end }}

{{/* The rules that the schema cannot state clearly. */}}
{{- define "anchorite.check" -}}
{{- $simulated := eq .Values.platform "simulated" -}}
{{- $_ := required "set `image` to your build of appliance.Containerfile" .Values.image -}}
{{- if not (or .Values.config.model .Values.config.models) -}}
  {{- fail "set `config.model` to a Hugging Face id or a mounted folder, or list `config.models`" -}}
{{- end -}}
{{- if $simulated -}}
  {{- $_ = required "set `secrets.simulator` to a Secret that holds simulator.key" .Values.secrets.simulator -}}
  {{- if .Values.devices.gpu }}{{ fail "`devices.gpu` needs the platform snp or tdx" }}{{ end -}}
{{- end -}}
{{- if dig "store" "s3" nil .Values.config -}}
  {{- $_ = required "`config.store.s3` needs `secrets.s3`, a Secret with its credentials" .Values.secrets.s3 -}}
{{- else if .Values.secrets.s3 -}}
  {{- fail "`secrets.s3` needs `config.store.s3.bucket`" -}}
{{- end -}}
{{- if gt (int .Values.replicas) (int .Values.balancer.slots) -}}
  {{- fail "`replicas` is more than `balancer.slots`, so some would get no requests" -}}
{{- end -}}
{{- $owners := dict -}}
{{- range $name, $tenant := .Values.tenants }}{{ with $tenant -}}
  {{- $delay := dig "wipe_delay" "2s" . -}}
  {{- $seconds := mul (regexFind "^[0-9]+" $delay | atoi) (dig (regexFind "[a-z]*$" $delay) 0 (dict "s" 1 "m" 60 "h" 3600)) -}}
  {{- if not (and (regexMatch "^[0-9]{1,4}[smh]$" $delay) (ge $seconds 1) (le $seconds 3600)) -}}
    {{- fail (printf "the tenant `%s` needs a `wipe_delay` from 1s to 1h, in whole s, m or h" $name) -}}
  {{- end -}}
  {{- with get $owners (lower .public_key) -}}
    {{- fail (printf "the tenants `%s` and `%s` have the same public key" . $name) -}}
  {{- end -}}
  {{- $_ = set $owners (lower .public_key) $name -}}
{{- end }}{{ end -}}
{{- end }}

{{/* Takes a prefix and a map, and writes dotted keys. Helm's toToml would write 8 as 8.0. */}}
{{- define "anchorite.toml" -}}
{{- $prefix := first . -}}
{{- range $key, $value := last . -}}
  {{- $path := print $prefix (regexMatch "^[a-z0-9_]+$" $key | ternary $key (toJson $key)) -}}
  {{- if kindIs "map" $value -}}
    {{- include "anchorite.toml" (list (print $path ".") $value) -}}
  {{- else if and (kindIs "slice" $value) $value (kindIs "map" (first $value)) -}}
    {{- $tables := list -}}
    {{- range $value -}}
      {{- $keys := include "anchorite.toml" (list "" .) | trim | replace "\n" ", " -}}
      {{- $tables = append $tables (printf "{%s}" $keys) -}}
    {{- end -}}
    {{- printf "%s = [%s]\n" $path (join ", " $tables) -}}
  {{- else if not (kindIs "invalid" $value) -}}
    {{- printf "%s = %s\n" $path (toRawJson $value) -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/* The keys that the pod depends on, which `config` may not set. */}}
{{- define "anchorite.fixed" -}}
version: 1
listen: 0.0.0.0:8443
monitor: 0.0.0.0:9464
watch: true
admin_socket: /tmp/admin.sock
usage_log: /var/lib/anchorite/usage.jsonl
timers:
  drain: {{ int .Values.drainSeconds }}s
{{- if .Values.release }}
release: /etc/anchorite/release
{{- end }}
{{- if eq .Values.platform "simulated" }}
platform: simulated
simulator: /etc/simulator/simulator.key
{{- else }}
platform: hardware
attest_gpu: {{ not (empty .Values.devices.gpu) }}
vm:
  machine: {{ .Values.platform }}
  vcpus: {{ int .Values.cpus }}
  memory: {{ int .Values.memoryGiB }}GiB
{{- end }}
{{- end }}

{{/* The keys that `config` may replace. The config's own folder is read-only. */}}
{{- define "anchorite.defaults" -}}
log: json
collateral_cache: /var/lib/anchorite/collateral
threads: {{ int .Values.cpus }}
{{- if .Values.devices.gpu }}
device: cuda
{{- end }}
{{- if not (dig "store" "s3" nil .Values.config) }}
store:
  folder: /var/lib/anchorite/blocks
{{- end }}
{{- if ne .Values.platform "simulated" }}
vm:
  scratch: /var/lib/anchorite
  boot_timeout: {{ int .Values.startSeconds }}s
  {{- if eq .Values.platform "tdx" }}
  quote_service: unix:/run/tdx-qgs/qgs.socket
  {{- end }}
{{- end }}
{{- end }}

{{/* All that a replica reads only when it starts. */}}
{{- define "anchorite.settings" -}}
{{- $fixed := include "anchorite.fixed" . | fromYaml -}}
{{- $given := omit .Values.config "quota" | deepCopy -}}
{{- $lines := print "\n" (include "anchorite.toml" (list "" $given)) -}}
{{- range include "anchorite.toml" (list "" $fixed) | print "tenant = \nvm.gpu = \n" | trim | splitList "\n" -}}
  {{- $key := splitList " = " . | first -}}
  {{- if or (contains (printf "\n%s = " $key) $lines) (contains (printf "\n%s." $key) $lines) -}}
    {{- fail (printf "remove `config.%s`: the chart sets it from its other values" $key) -}}
  {{- end -}}
{{- end -}}
{{- include "anchorite.toml" (list "" (mergeOverwrite (include "anchorite.defaults" . | fromYaml) $given $fixed)) -}}
{{- end }}

{{/* All that it reads again when the file changes. */}}
{{- define "anchorite.roster" -}}
{{- include "anchorite.toml" (list "" (pick .Values.config "quota")) -}}
{{- range $name, $tenant := .Values.tenants }}{{ with $tenant }}
[[tenant]]
name = {{ toRawJson $name }}
{{ include "anchorite.toml" (list "" .) }}
{{- end }}{{ end -}}
{{- end }}

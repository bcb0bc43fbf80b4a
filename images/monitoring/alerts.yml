# Prometheus alert rules. They assume a scrape job named "anchorite".
groups:
  - name: anchorite
    rules:
      - alert: AnchoriteDown
        expr: up{job="anchorite"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."
          action: Look for the code `fatal` in its log.
      - alert: AnchoriteNotReady
        expr: anchorite_ready == 0
        for: 15m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} takes no connections."
          action: Its /healthz says whether it is starting, stopping or has lost its guest.
      - alert: AnchoriteUsageNotRecorded
        expr: increase(anchorite_events_total{code="usage_log_failed"}[1h]) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} could not write its usage log."
          action: Free space for `usage_log`. Until then the records wait in memory, and a stop prints them.
      - alert: AnchoriteGuestStalled
        expr: increase(anchorite_events_total{code="guest_silent"}[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: The guest of {{ $labels.instance }} stopped reporting.
          action: If the log has no `guest_recovered` after it, restart the appliance.
      - alert: AnchoriteOutOfDescriptors
        expr: increase(anchorite_events_total{code="out_of_descriptors"}[1h]) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} ran out of file descriptors."
          action: Raise its hard limit on open files, and restart it.
      - alert: AnchoriteProcessesFailing
        expr: sum without (code) (increase(anchorite_events_total{code=~"process_crashed|process_hung"}[10m])) > 3
        labels: { severity: warning }
        annotations:
          summary: Processes keep failing on {{ $labels.instance }}.
          action: The log names the role and the tenant. Check the guest's memory against the quotas.
      - alert: AnchoriteProcessStrayed
        expr: increase(anchorite_events_total{code="process_strayed"}[1h]) > 0
        labels: { severity: critical }
        annotations:
          summary: A process on {{ $labels.instance }} broke the supervisor's protocol.
          action: It may have been taken over. Suspend the tenant that the log names, and report it.
      - alert: AnchoriteStoreFailing
        expr: increase(anchorite_events_total{code="store_failed"}[30m]) > 0
        labels: { severity: warning }
        annotations:
          summary: The block store of {{ $labels.instance }} failed, so prompts are recomputed.
          action: The log gives the store's own error.
      - alert: AnchoriteCollateralStale
        expr: increase(anchorite_events_total{code="collateral_failed"}[6h]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} could not refresh vendor collateral."
          action: Clients refuse it once the cached copy expires. Check its route to the vendor's service.
      - alert: AnchoriteEnginesExhausted
        expr: anchorite_engines_awaited > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Tenants keep waiting for an engine on {{ $labels.instance }}.
          action: Add a replica, or raise `max_engines`.
      - alert: AnchoriteTenantFailing
        expr: increase(anchorite_tenant_refusals_total{cause="failed"}[10m]) > 5
        labels: { severity: warning }
        annotations:
          summary: Requests of {{ $labels.tenant }} fail on {{ $labels.instance }}.
          action: Look for that tenant in the log.
      - alert: AnchoriteTenantOverQuota
        expr: rate(anchorite_tenant_refusals_total{cause="over_quota"}[5m]) > 0.1
        for: 30m
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.tenant }} keeps meeting its quota."
          action: "`anchorite tenant quota` raises it without a restart."
